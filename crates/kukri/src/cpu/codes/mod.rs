//! The families of codes. Each lays out a chunk's codes, and reads them back as a byte for each weight.

mod grid;
mod integers;
mod levels;
mod trits;

pub use grid::Grid;
pub use integers::Integers;
pub use levels::Levels;
pub use trits::Trits;

use super::layout::{Builder, QUADS};
use super::simd::Simd;

pub trait Codes: Send + Sync + 'static {
    /// The words that a chunk starts with.
    const WORDS: usize;
    /// Whether it has no others, so that the next chunk follows them.
    const IS_REGULAR: bool = true;
    /// The width of the numbers that it is read as. Only those of 8 bits are signed.
    const BITS: usize;

    /// The number that stands for a value of zero.
    fn zero(&self) -> i32;

    /// Lays out the chunk that starts at this column of a pair. Chunks come in order.
    fn place(&mut self, builder: &mut Builder, first_column: usize);

    /// Four consecutive columns in each lane, a byte each: the operand of an int8 dot product.
    fn read<S: Simd>(&self, simd: S, chunk: ChunkWords<S>) -> [S::Ints; QUADS];
}

/// What a chunk is read from.
#[derive(Clone, Copy)]
pub struct ChunkWords<'a, S: Simd> {
    /// Its first [`Codes::WORDS`] words.
    pub own: &'a [S::Ints],
    pub pair: &'a [S::Ints],
    /// Its place among the pair's chunks.
    pub index: usize,
}

/// A word with `byte` in each of its bytes.
pub const fn each_byte(byte: u32) -> u32 {
    byte * 0x0101_0101
}
