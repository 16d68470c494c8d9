//! The families of codes. Each lays out a chunk's codes, and reads them back as a byte for each weight.

mod grid;
mod integers;
mod levels;
mod trits;

pub use grid::Grid;
pub use integers::Integers;
pub use levels::Levels;
pub use trits::Trits;

use super::layout::{Builder, CHUNK, QUADS, SPAN};
use super::simd::Simd;

pub trait Codes: Send + Sync + 'static {
    /// The words that a chunk starts with.
    const WORDS: usize;
    /// Whether it has no others, so that the next chunk follows them. If not, [`Codes::prepare`] is called.
    const IS_REGULAR: bool = true;
    /// The width of the numbers that it is read as. Only those of 8 bits are signed.
    const BITS: usize;
    /// Whether those take so few values that a slightly wider step for activations is lost in the weights' own error.
    const IS_COARSE: bool = false;

    /// No number exceeds it.
    fn largest(&self) -> i32 {
        i32::from(i8::MAX)
    }

    /// The number that stands for a value of zero.
    fn zero(&self) -> i32;

    /// Lays out the chunk that starts at this column of a pair. Chunks come in order.
    fn place(&mut self, builder: &mut Builder, first_column: usize);

    /// Starts on all the chunks of a span, and leaves each the words that [`Codes::read`] takes as its own.
    ///
    /// A chunk's whole decoding is too long a chain for the processor to overlap with the next one's.
    fn prepare<S: Simd>(&self, _simd: S, _span: SpanWords<S>, _own: &mut [Own<S>; SPAN / CHUNK]) {}

    /// Four consecutive columns in each lane, a byte each: the operand of an int8 dot product.
    fn read<S: Simd>(&self, simd: S, own: &Own<S>) -> [S::Ints; QUADS];
}

/// A chunk's first [`Codes::WORDS`] words, or what was prepared for it.
pub type Own<S> = [<S as Simd>::Ints; QUADS];

/// What a span is read from.
#[derive(Clone, Copy)]
pub struct SpanWords<'a, S: Simd> {
    pub pair: &'a [S::Ints],
    /// The first word of each chunk that it has.
    pub chunks: &'a [usize],
    /// The place of its first among the pair's chunks.
    pub first: usize,
}

/// A word with `byte` in each of its bytes.
pub const fn each_byte(byte: u32) -> u32 {
    byte * 0x0101_0101
}
