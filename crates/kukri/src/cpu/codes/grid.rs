//! Codes that choose 4 or 8 weights from a codebook.
//!
//! An entry is the ranks of its numbers among the few that the codebook has, in 16 bits. Those spread into nibbles, the
//! signs become their top bits, and a byte shuffle does the rest.
//!
//! Nibbles lie as in a plane of four bits: a word's low ones are a quad, and its high ones the next.

use super::levels::Table;
use super::{Codes, Own, SpanWords, each_byte};
use crate::cpu::layout::{Builder, CHUNK, QUADS, SPAN};
use crate::cpu::permutation::Field;
use crate::cpu::simd::{Codebook, Simd};
use bytemuck::{cast_slice, cast_slice_mut};
use kukri_formats::description::{self, Integer, Signing};
use std::{array::from_fn, collections::BTreeSet, slice::from_ref};

/// Runs of eight columns in a chunk.
const OCTETS: usize = CHUNK / 8;
const BITS: usize = 7;

/// Entries of `WIDTH` weights. A chunk starts with its codes' low bytes, in `HALVES` halves of words.
pub struct Grid<const WIDTH: usize, const HALVES: usize> {
    grid: description::Grid,
    entries: Box<Codebook>,
    /// The same as nibbles, with a place for every index so that none needs a check.
    spread_entries: Box<[u32; 1 << u16::BITS]>,
    levels: Table<BITS>,
    /// The bits of a code above its low byte.
    high_bits: u32,
    /// The bits that a chunk has for signs.
    sign_bits: u32,
    chunks: Vec<Fields>,
}

struct Fields {
    /// The high bits of each code, in the order in which they are looked up.
    high: Option<Field>,
    signs: Field,
}

impl<const WIDTH: usize, const HALVES: usize> Grid<WIDTH, HALVES> {
    const RANK_BITS: usize = 16 / WIDTH;
    /// Bits that lie this far below their place among the nibbles fill the gaps between those that lie in theirs.
    const FOLD: usize = 16 - Self::RANK_BITS;
    /// The bits of an entry's nibbles that hold ranks.
    const RANKS: u32 = each_byte(if WIDTH == 8 { 0x33 } else { 0x0f });

    pub fn new(code: Integer, grid: description::Grid) -> Self {
        let numbers = Vec::from_iter(BTreeSet::from_iter(grid.entries.iter().copied()));
        assert!(numbers.len() <= 8.min(1 << Self::RANK_BITS), "a codebook has too many distinct numbers: {numbers:?}");
        let level = |nibble: usize| numbers.get(nibble % 8).map_or(0, |&e| grid.signing.apply(e, nibble as u32 / 8, 0));
        let mut entries = vec![0; grid.entries.len() / WIDTH];
        for (index, number) in grid.entries.iter().enumerate() {
            let (rank, bit) = (numbers.partition_point(|other| other < number) as u16, 4 * nibble(index % WIDTH));
            entries[index / WIDTH] |= rank << if bit < 16 { bit } else { bit - Self::FOLD };
        }
        let mut spread_entries: Box<[u32; _]> = vec![0; 1 << u16::BITS].try_into().expect("it has that length");
        for (nibbles, entry) in spread_entries.iter_mut().zip(entries.iter().copied().map(u32::from)) {
            *nibbles = (entry | entry << Self::FOLD) & Self::RANKS;
        }
        let entries = Codebook::new(&entries);
        let sign_bits = CHUNK as u32 / grid.signs.every * grid.signs.bits();
        let levels = Table::new(&from_fn(level));
        Grid { grid, entries, spread_entries, levels, high_bits: code.bits() - 8, sign_bits, chunks: Vec::new() }
    }

    /// Bit `4 n + o` is the sign of the `n`-th nibble of octet `o`.
    #[inline(always)]
    fn signs<S: Simd>(&self, simd: S, field: S::Ints) -> S::Ints {
        let stored = simd.and(field, simd.splat_int(u32::MAX >> (32 - self.sign_bits)));
        match self.grid.signing {
            Signing::Each => stored,
            Signing::Even => {
                let mut parity = simd.xor(stored, simd.shift_left(stored, 16));
                parity = simd.xor(parity, simd.shift_left(parity, 8));
                parity = simd.xor(parity, simd.shift_left(parity, 4));
                simd.or(stored, simd.and(parity, simd.splat_int(0xf << 28)))
            }
            // One bit serves the chunk, or one each octet.
            Signing::Nudge if self.sign_bits == 1 => simd.sub_ints(simd.splat_int(0), stored),
            Signing::Nudge => {
                let byte = simd.or(stored, simd.shift_left(stored, 4));
                let half = simd.or(byte, simd.shift_left(byte, 8));
                simd.or(half, simd.shift_left(half, 16))
            }
        }
    }

    /// A chunk's codes. Numbers `4 w + b` and `4 w + b + 2` are the halves of vector `2 w + b`.
    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, pair: &[S::Ints], first_word: usize, high: Option<&Field>) -> [S::Ints; HALVES] {
        let (mut codes, low_bytes) = ([simd.splat_int(0); HALVES], simd.splat_int(0x00ff_00ff));
        let words = &pair[first_word..][..Self::WORDS];
        for (index, (codes, word)) in codes.as_chunks_mut().0.iter_mut().zip(words).enumerate() {
            let word = simd.stream_nth(word, index);
            *codes = [simd.and(word, low_bytes), simd.and(simd.shift_right(word, 8), low_bytes)];
        }
        if let Some(high) = high {
            let (field, len) = (high.read(simd, pair), self.high_bits * HALVES as u32);
            let firsts = simd.and(field, simd.splat_int((1 << len) - 1));
            let mut rest = simd.or(simd.shift_left(firsts, 8), simd.shift_left(simd.shift_right(field, len % 32), 24));
            for codes in &mut codes {
                *codes = simd.or(*codes, simd.and(rest, simd.splat_int(((1 << self.high_bits) - 1) * 0x0100_0100)));
                rest = simd.shift_right(rest, self.high_bits % 32);
            }
        }
        codes
    }

    /// The nibbles of the chunk's `index`-th entry, with no signs.
    #[inline(always)]
    fn nibbles<S: Simd>(&self, simd: S, own: &Own<S>, index: usize) -> S::Ints {
        let (both, half) = (&own[index / 4 * 2 + index % 2], index % 4 / 2);
        if S::LOADS_ENTRIES {
            let (mut nibbles, codes) = ([simd.splat_int(0)], cast_slice::<_, [u16; 2]>(from_ref(both)));
            for (nibbles, codes) in cast_slice_mut(&mut nibbles).iter_mut().zip(codes) {
                *nibbles = self.spread_entries[usize::from(codes[half])];
            }
            return nibbles[0];
        }
        let entry = if half == 0 { simd.and(*both, simd.splat_int(0xffff)) } else { simd.shift_right(*both, 16) };
        simd.and(simd.or(entry, simd.shift_left(entry, Self::FOLD as u32)), simd.splat_int(Self::RANKS))
    }
}

/// The nibble of a word that holds an octet's column.
fn nibble(column: usize) -> usize {
    column % 4 * 2 + column / 4
}

impl<const WIDTH: usize, const HALVES: usize> Codes for Grid<WIDTH, HALVES> {
    const WORDS: usize = HALVES / 2;
    const IS_REGULAR: bool = false;
    const BITS: usize = BITS;

    fn zero(&self) -> i32 {
        Table::<BITS>::ZERO
    }

    fn place(&mut self, builder: &mut Builder, first_column: usize) {
        let columns = |integer: Integer| (first_column..first_column + CHUNK).step_by(integer.every as usize);
        let (code, first_word, mut high) = (builder.description.code, builder.pair.reserve(Self::WORDS), Vec::new());
        for (index, column) in columns(code).enumerate() {
            let bits = builder.bits(code, column);
            builder.pair.place(&bits[..8], first_word + index / 4, 8 * (index % 4) as u32);
            high.push((index % 4 / 2, bits[8..].to_vec()));
        }
        let sets: Vec<_> = columns(self.grid.signs).map(|column| builder.bits(self.grid.signs, column)).collect();
        let mut signs = vec![(0, false); self.sign_bits as usize];
        for (octet, bits) in sets.iter().enumerate() {
            bits.iter().enumerate().for_each(|(column, &bit)| signs[OCTETS * nibble(column) + octet] = bit);
        }
        high.sort_by_key(|&(half, _)| half);
        let high: Vec<_> = high.into_iter().flat_map(|(_, bits)| bits).collect();
        let high = (!high.is_empty()).then(|| builder.pair.append(&high));
        self.chunks.push(Fields { high, signs: builder.pair.append(&signs) });
    }

    /// Leaves a chunk its [codes](Grid::codes), or their entries unless [`Simd::LOADS_ENTRIES`], and then its signs.
    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, span: SpanWords<S>, own: &mut [Own<S>; SPAN / CHUNK]) {
        for ((&first_word, fields), own) in span.chunks.iter().zip(&self.chunks[span.first..]).zip(&mut *own) {
            let mut codes = self.codes(simd, span.pair, first_word, fields.high.as_ref());
            if !S::LOADS_ENTRIES {
                simd.look_up(&mut codes, &self.entries);
            }
            own[..HALVES].copy_from_slice(&codes);
            own[HALVES] = self.signs(simd, fields.signs.read(simd, span.pair));
        }
    }

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, own: &Own<S>) -> [S::Ints; QUADS] {
        let (mut codes, low_nibbles) = ([simd.splat_int(0); QUADS], simd.splat_int(each_byte(0xf)));
        for octet in 0..OCTETS {
            let mut nibbles = simd.and(simd.shift_left(own[HALVES], 3 - octet as u32), simd.splat_int(each_byte(0x88)));
            for part in 0..8 / WIDTH {
                let entry = self.nibbles(simd, own, octet * 8 / WIDTH + part);
                nibbles = simd.or(nibbles, simd.shift_left(entry, 4 * part as u32));
            }
            codes[2 * octet] = simd.shuffle(simd.and(nibbles, low_nibbles), &self.levels.0);
            codes[2 * octet + 1] = simd.shuffle(simd.and(simd.shift_right(nibbles, 4), low_nibbles), &self.levels.0);
        }
        codes
    }
}
