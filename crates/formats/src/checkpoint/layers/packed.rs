//! Arrays in a file, and small integers packed into arrays of words.

use super::super::file::SharedBytes;
use super::parts::Lines;
use crate::Bits;

/// A stack of matrices of 2- or 4-byte elements, read a line at a time whichever way they are stored.
#[derive(Debug)]
pub struct Array {
    bytes: SharedBytes,
    lines: usize,
    /// Elements in a line.
    pub len: usize,
    size: usize,
    /// In bytes: between matrices, lines and a line's elements.
    strides: [usize; 3],
}

/// Lines of unsigned integers in 32-bit words, the lowest bits first.
#[derive(Debug)]
pub struct Packed {
    pub words: Array,
    pub bits: Bits,
    pub packing: Packing,
    /// Integers in a line.
    pub len: usize,
    pub lowered: Lowered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// One stream of bits, so an integer may straddle two words.
    Gapless,
    /// As many whole integers as fit in a word.
    Padded,
    /// AWQ's nibbles: a word's four even integers, then its four odd ones.
    Interleaved,
}

/// How a writer took one from each integer, as GPTQ v1 does from its zero points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lowered {
    No,
    /// From each by itself.
    Apart,
    /// By subtracting these numbers from a line's words in turn, so that a zero borrows from its neighbour.
    Together([u32; 3]),
}

impl Array {
    pub fn new(bytes: SharedBytes, lines: Lines, size: usize) -> Array {
        let (lines, len, strides) = match lines {
            Lines::Across([lines, len]) => (lines, len, [lines * len, len, 1]),
            Lines::Down([len, lines]) => (lines, len, [lines * len, 1, lines]),
        };
        Array { bytes, lines, len, size, strides: strides.map(|stride| stride * size) }
    }

    /// The bytes of the elements at `[matrix, line, index]` and in the lines after it, to the matrix's end.
    #[inline]
    pub fn column(&self, [matrix, line, index]: [usize; 3]) -> impl Iterator<Item = &[u8]> {
        let rest = self.bytes_from([matrix, line, index]).chunks(self.strides[1]);
        rest.take(self.lines - line).map(|bytes| &bytes[..self.size])
    }

    /// Fills `out` with the words at `at` and in the lines after it.
    #[inline]
    pub fn read_column(&self, at: [usize; 3], out: &mut [u32]) {
        read_words(self.bytes_from(at), self.strides[1], out);
    }

    /// Fills `out` with the words from `at` on in its line.
    #[inline]
    pub fn read_line(&self, at: [usize; 3], out: &mut [u32]) {
        read_words(self.bytes_from(at), self.strides[2], out);
    }

    #[inline]
    fn word(&self, at: [usize; 3]) -> u32 {
        first_word(self.bytes_from(at))
    }

    #[inline]
    fn bytes_from(&self, [matrix, line, index]: [usize; 3]) -> &[u8] {
        &self.bytes[matrix * self.strides[0] + line * self.strides[1] + index * self.strides[2]..]
    }

    /// The matrix and the line of every line.
    fn all_lines(&self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.bytes.len() / self.strides[0]).flat_map(|matrix| (0..self.lines).map(move |line| [matrix, line]))
    }
}

#[inline]
fn read_words(bytes: &[u8], stride: usize, out: &mut [u32]) {
    if stride == 4 {
        out.iter_mut().zip(bytes.as_chunks().0).for_each(|(word, &bytes)| *word = u32::from_le_bytes(bytes));
    } else {
        out.iter_mut().enumerate().for_each(|(index, word)| *word = first_word(&bytes[index * stride..]));
    }
}

#[inline]
fn first_word(bytes: &[u8]) -> u32 {
    u32::from_le_bytes(*bytes.first_chunk().expect("the array's shape was checked"))
}

impl Packing {
    /// The words that hold `len` integers of up to 32 bits.
    pub fn words(self, bits: usize, len: usize) -> usize {
        match self {
            Packing::Gapless => len.saturating_mul(bits).div_ceil(32),
            Packing::Padded | Packing::Interleaved => len.div_ceil(32 / bits),
        }
    }

    /// The bit of its line at which an integer starts.
    #[inline]
    pub fn position(self, bits: usize, index: usize) -> usize {
        match self {
            Packing::Gapless => index * bits,
            Packing::Padded => index / (32 / bits) * 32 + index % (32 / bits) * bits,
            Packing::Interleaved => index / 8 * 32 + index % 2 * 16 + index % 8 / 2 * 4,
        }
    }
}

impl Packed {
    pub fn new(words: Array, bits: Bits, packing: Packing, len: usize) -> Packed {
        Packed { words, bits, packing, len, lowered: Lowered::No }
    }

    pub fn mid_range(&self) -> u8 {
        1 << (self.bits as u32 - 1)
    }

    #[inline]
    pub fn get(&self, [matrix, line, index]: [usize; 3]) -> u8 {
        let (bits, position) = (self.bits as usize, self.packing.position(self.bits as usize, index));
        let word = |index| {
            let taken = if let Lowered::Together(taken) = self.lowered { taken[index % 3] } else { 0 };
            self.words.word([matrix, line, index]).wrapping_add(taken)
        };
        let mut integer = word(position / 32) >> (position % 32);
        if position % 32 + bits > 32 {
            integer |= word(position / 32 + 1) << (32 - position % 32);
        }
        (integer.wrapping_add((self.lowered == Lowered::Apart).into()) & ((1 << bits) - 1)) as u8
    }

    pub fn contains(&self, value: u8) -> bool {
        self.words.all_lines().any(|[matrix, line]| (0..self.len).any(|index| self.get([matrix, line, index]) == value))
    }

    /// The value of all the integers, if they have but one. Only the first line is unpacked.
    pub fn uniform(&self) -> Option<u8> {
        let value = self.get([0; 3]);
        let (mut first, mut other) = (vec![0; self.words.len], vec![0; self.words.len]);
        self.words.read_line([0; 3], &mut first);
        let is_like_first = |[matrix, line]: [usize; 2]| {
            self.words.read_line([matrix, line, 0], &mut other);
            other == first
        };
        ((0..self.len).all(|index| self.get([0, 0, index]) == value) && self.words.all_lines().all(is_like_first))
            .then_some(value)
    }
}
