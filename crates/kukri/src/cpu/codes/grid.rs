//! Codes that choose 4 or 8 weights from a codebook.
//!
//! A codebook has at most eight distinct numbers, so a weight and its sign are one of 16 levels. One gather then
//! fetches an entry's nibbles for every row, the signs become their top bits, and a byte shuffle does the rest.
//!
//! Nibbles lie as in a plane of four bits: a word's low ones are a quad, and its high ones the next.

use super::levels::Table;
use super::{ChunkWords, Codes, each_byte};
use crate::cpu::layout::{Builder, CHUNK, QUADS};
use crate::cpu::permutation::Field;
use crate::cpu::simd::{GATHER_LEN, Simd};
use kukri_formats::description::{self, Integer, Signing};
use std::{array::from_fn, collections::BTreeSet};

/// Runs of eight columns in a chunk.
const OCTETS: usize = CHUNK / 8;
const BITS: usize = 7;

/// Entries of `WIDTH` weights. A chunk starts with its codes' low bytes.
pub struct Grid<const WIDTH: usize> {
    grid: description::Grid,
    entries: Box<[u32; GATHER_LEN]>,
    levels: Table<BITS>,
    /// The bits of a code above its low byte.
    high_bits: u32,
    /// The bits that a chunk has for signs.
    sign_bits: u32,
    chunks: Vec<Fields>,
}

struct Fields {
    /// The high bits of each code in turn.
    high: Option<Field>,
    signs: Field,
}

impl<const WIDTH: usize> Grid<WIDTH> {
    pub fn new(code: Integer, grid: description::Grid) -> Self {
        let numbers = Vec::from_iter(BTreeSet::from_iter(grid.entries.iter().copied()));
        assert!(numbers.len() <= 8, "a codebook has too many distinct numbers: {numbers:?}");
        let level = |nibble: usize| numbers.get(nibble % 8).map_or(0, |&e| grid.signing.apply(e, nibble as u32 / 8, 0));
        let mut entries = Box::new([0; GATHER_LEN]);
        for (index, number) in grid.entries.iter().enumerate() {
            let rank = numbers.partition_point(|other| other < number) as u32;
            entries[index / WIDTH] |= rank << (4 * nibble(index % WIDTH));
        }
        let sign_bits = CHUNK as u32 / grid.signs.every * grid.signs.bits();
        let levels = Table::new(&from_fn(level));
        Grid { grid, entries, levels, high_bits: code.bits() - 8, sign_bits, chunks: Vec::new() }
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

    /// The nibbles of the chunk's `index`-th entry, with no signs. Its high bits are taken from bit 8 of `rest` on.
    #[inline(always)]
    fn entry<S: Simd>(&self, simd: S, chunk: ChunkWords, rest: &mut S::Ints, index: usize) -> S::Ints {
        let low = simd.shift_right(simd.ints(&chunk.own[index / 4]), 8 * (index % 4) as u32);
        let high = simd.and(*rest, simd.splat_int(((1 << self.high_bits) - 1) << 8));
        *rest = simd.shift_right(*rest, self.high_bits % 32);
        simd.gather(&self.entries, simd.or(simd.and(low, simd.splat_int(0xff)), high))
    }
}

/// The nibble of a word that holds an octet's column.
fn nibble(column: usize) -> usize {
    column % 4 * 2 + column / 4
}

impl<const WIDTH: usize> Codes for Grid<WIDTH> {
    const WORDS: usize = CHUNK / WIDTH / 4;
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
            high.extend(&bits[8..]);
        }
        let sets: Vec<_> = columns(self.grid.signs).map(|column| builder.bits(self.grid.signs, column)).collect();
        let mut signs = vec![(0, false); self.sign_bits as usize];
        for (octet, bits) in sets.iter().enumerate() {
            bits.iter().enumerate().for_each(|(column, &bit)| signs[OCTETS * nibble(column) + octet] = bit);
        }
        let high = (!high.is_empty()).then(|| builder.pair.append(&high));
        self.chunks.push(Fields { high, signs: builder.pair.append(&signs) });
    }

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, chunk: ChunkWords) -> [S::Ints; QUADS] {
        let fields = &self.chunks[chunk.index];
        let signs = self.signs(simd, fields.signs.read(simd, chunk.pair));
        let mut high = match &fields.high {
            Some(high) => simd.shift_left(high.read(simd, chunk.pair), 8),
            None => simd.splat_int(0),
        };
        let (mut codes, low_nibbles) = ([simd.splat_int(0); QUADS], simd.splat_int(each_byte(0xf)));
        for octet in 0..OCTETS {
            let mut nibbles = simd.and(simd.shift_left(signs, 3 - octet as u32), simd.splat_int(each_byte(0x88)));
            for part in 0..8 / WIDTH {
                let entry = self.entry(simd, chunk, &mut high, octet * 8 / WIDTH + part);
                nibbles = simd.or(nibbles, simd.shift_left(entry, 4 * part as u32));
            }
            codes[2 * octet] = simd.shuffle(&self.levels.0, simd.and(nibbles, low_nibbles));
            codes[2 * octet + 1] = simd.shuffle(&self.levels.0, simd.and(simd.shift_right(nibbles, 4), low_nibbles));
        }
        codes
    }
}
