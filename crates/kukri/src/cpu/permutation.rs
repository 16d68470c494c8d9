//! An invertible rearrangement of some of a row's bits, applied to a panel's rows at once.

use super::simd::Simd;
use std::collections::BTreeMap;

/// A bit's place in the file, and whether packing inverts it.
pub type Bit = (u32, bool);

/// A run of up to 32 packed bits.
#[derive(Clone, Copy)]
pub struct Field {
    word: u32,
    shift: u32,
    /// The word in whose low bits the run goes on, if it passes the end of the first, and the bits before those.
    spill: Option<(u32, u32)>,
}

impl Field {
    /// The run in the low bits of each lane, under whatever follows it.
    #[inline(always)]
    pub fn read<S: Simd>(&self, simd: S, words: &[S::Ints]) -> S::Ints {
        let low = simd.shift_right(simd.stream(&words[self.word as usize]), self.shift);
        match self.spill {
            None => low,
            Some((word, shift)) => simd.xor(low, simd.shift_left(simd.stream(&words[word as usize]), shift)),
        }
    }
}

/// A [`Permutation`] under construction.
#[derive(Default)]
pub struct Moves {
    words: Vec<Recipe<BTreeMap<(usize, u32), u32>>>,
    /// The word and the bit after the last field, unless that filled its word.
    vacancy: Option<(usize, u32)>,
}

impl Moves {
    pub fn words(&self) -> usize {
        self.words.len()
    }

    /// Adds whole words, and returns the first.
    pub fn reserve(&mut self, count: usize) -> usize {
        let first = self.words();
        self.words.resize_with(first + count, Recipe::default);
        first
    }

    /// Places `bits` right after those of the last field.
    pub fn append(&mut self, bits: &[Bit]) -> Field {
        let (word, shift) = self.vacancy.unwrap_or_else(|| (self.reserve(1), 0));
        let (low, high) = bits.split_at(bits.len().min(32 - shift as usize));
        self.place(low, word, shift);
        let spill = (!high.is_empty()).then(|| self.reserve(1));
        spill.inspect(|&word| self.place(high, word, 0));
        self.vacancy = Some((spill.unwrap_or(word), (shift + bits.len() as u32) % 32)).filter(|&(_, bit)| bit > 0);
        Field { word: word as u32, shift, spill: spill.map(|word| (word as u32, 32 - shift)) }
    }

    /// Places `bits` in a reserved word, from bit `shift` up.
    pub fn place(&mut self, bits: &[Bit], word: usize, shift: u32) {
        let Recipe { flips, moves } = &mut self.words[word];
        for (shift, &(position, flipped)) in (shift..).zip(bits) {
            // Bits from one file word that need the same rotation move together.
            *moves.entry((position as usize / 32, shift.wrapping_sub(position) % 32)).or_default() |= 1 << shift;
            *flips |= u32::from(flipped) << shift;
        }
    }

    pub fn finish(self, file_bytes: usize) -> Permutation {
        let moved_bits: u32 =
            self.words.iter().flat_map(|word| word.moves.values()).map(|mask| mask.count_ones()).sum();
        assert_eq!(moved_bits as usize, 8 * file_bytes, "a description accounts for every bit of its format");
        let step = |((file, left), mask)| Move { file, left, right: (32 - left) % 32, mask };
        let words = self.words.into_iter();
        let words = words.map(|Recipe { flips, moves }| Recipe { flips, moves: moves.into_iter().map(step).collect() });
        Permutation { file_bytes, words: words.collect() }
    }
}

pub struct Permutation {
    pub file_bytes: usize,
    words: Vec<Recipe<Vec<Move>>>,
}

/// How to make one packed word.
#[derive(Default)]
struct Recipe<M> {
    flips: u32,
    moves: M,
}

/// Rotating a file word brings the bits of `mask` into place. A rotation is two shifts.
struct Move {
    file: usize,
    left: u32,
    right: u32,
    mask: u32,
}

impl Permutation {
    pub fn packed_words(&self) -> usize {
        self.words.len()
    }

    /// `packed` may be cut short, as a row's last pair is.
    #[inline(always)]
    pub fn pack<S: Simd>(&self, simd: S, file: &[S::Ints], packed: &mut [S::Ints]) {
        for (to, Recipe { flips, moves }) in packed.iter_mut().zip(&self.words) {
            let mut word = simd.splat_int(*flips);
            for step in moves {
                let from = file[step.file];
                let rotated = simd.or(simd.shift_left(from, step.left), simd.shift_right(from, step.right));
                word = simd.xor(word, simd.and(rotated, simd.splat_int(step.mask)));
            }
            *to = word;
        }
    }

    /// Each word is `lanes` numbers.
    pub fn unpack(&self, lanes: usize, packed: &[u32], file: &mut [u32]) {
        file.fill(0);
        for (from, Recipe { flips, moves }) in packed.chunks_exact(lanes).zip(&self.words) {
            for step in moves {
                for (to, from) in file[step.file * lanes..].iter_mut().zip(from) {
                    *to |= ((from ^ flips) & step.mask).rotate_right(step.left);
                }
            }
        }
    }
}
