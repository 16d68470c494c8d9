//! Nibbles that choose among 16 levels, which is one byte shuffle.

use super::{Codes, Integers, Own};
use crate::cpu::layout::{Builder, QUADS};
use crate::cpu::simd::Simd;
use kukri_formats::description::Integer;

/// Levels that fit `BITS` bits with their sign. Narrow ones multiply faster.
pub struct Levels<const BITS: usize> {
    nibbles: Integers<4>,
    table: Table<BITS>,
}

impl<const BITS: usize> Levels<BITS> {
    pub fn new(code: Integer, levels: &[i8; 16]) -> Self {
        Levels { nibbles: Integers::new(code), table: Table::new(levels) }
    }
}

impl<const BITS: usize> Codes for Levels<BITS> {
    const WORDS: usize = Integers::<4>::WORDS;
    const BITS: usize = BITS;
    const IS_COARSE: bool = true;

    fn largest(&self) -> i32 {
        self.table.0.iter().map(|&number| i32::from(number as i8)).fold(0, i32::max)
    }

    fn zero(&self) -> i32 {
        Table::<BITS>::ZERO
    }

    fn place(&mut self, builder: &mut Builder, first_column: usize) {
        self.nibbles.place(builder, first_column);
    }

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, own: &Own<S>) -> [S::Ints; QUADS] {
        let mut codes = self.nibbles.read(simd, own);
        for code in &mut codes {
            *code = simd.shuffle(*code, &self.table.0);
        }
        codes
    }
}

/// Levels as the numbers of `BITS` bits that [`Simd::dot`] takes.
pub struct Table<const BITS: usize>(pub [u8; 16]);

impl<const BITS: usize> Table<BITS> {
    pub const ZERO: i32 = if BITS == 8 { 0 } else { 1 << (BITS - 1) };

    pub fn new(levels: &[i8; 16]) -> Self {
        let table = levels.map(|level| (i32::from(level) + Self::ZERO) as u8);
        assert!(table.iter().all(|&number| usize::from(number) < 1 << BITS), "{levels:?} exceed {BITS} bits");
        Table(table)
    }
}
