//! The vocabulary in which a weight format is described, once, for every backend.
//!
//! A row is an optional header and then whole blocks. A weight is `(value - zero) * scale + offset`, in f32.
//! Its value comes from a code, and the scale and the offset are each a float, perhaps times a small integer.

mod factor;
mod integer;
mod meaning;

pub use factor::{Factor, Float, FloatKind};
pub use integer::{Coding, Home, Integer, Part};
pub use meaning::{Grid, Meaning, Signing};

/// Everything that a decoder needs to know about a format.
#[derive(Clone, Copy, Debug)]
pub struct Description {
    /// Weights in a block; divides 256.
    pub block_len: u32,
    /// Of one block, with its scales.
    pub block_bytes: u32,
    /// Bytes before a row's first block.
    pub row_header_bytes: u32,
    /// Where each weight's code lies.
    pub code: Integer,
    /// What a code stands for.
    pub meaning: Meaning,
    /// A group's zero point. Only formats of plain integers with no offset have one.
    pub zero: Option<Integer>,
    /// One, where absent.
    pub scale: Option<Factor>,
    /// Where absent nothing is added, not even zero, so that -0.0 survives.
    pub offset: Option<Factor>,
}

/// The bytes that hold one block's numbers.
#[derive(Clone, Copy, Debug)]
pub struct Block<'a> {
    /// Empty in most formats.
    pub row_header: &'a [u8],
    /// The block itself.
    pub bytes: &'a [u8],
}

/// A [`Block`] to write to.
#[derive(Debug)]
pub struct BlockMut<'a> {
    /// Empty in most formats.
    pub row_header: &'a mut [u8],
    /// The block itself.
    pub bytes: &'a mut [u8],
}

impl BlockMut<'_> {
    /// The same bytes, to read.
    pub fn as_block(&self) -> Block<'_> {
        Block { row_header: self.row_header, bytes: self.bytes }
    }
}

impl Description {
    /// The codes of dense weights, as the floats that they are.
    pub fn dense(&self) -> Option<Float> {
        let Meaning::Float(dtype) = self.meaning else { return None };
        Some(Float { kind: FloatKind::Ieee(dtype), bits: self.code })
    }

    /// Consecutive weights of a block that share their zero, scale and offset.
    pub fn group_len(&self) -> u32 {
        let numbers = self.factors().flat_map(|factor| [Some(factor.float.bits), factor.multiplier]).chain([self.zero]);
        numbers.flatten().fold(self.block_len, |len, integer| len.min(integer.every))
    }

    /// The scale, then the offset, where the format has them.
    pub fn factors(&self) -> impl Iterator<Item = Factor> {
        self.scale.into_iter().chain(self.offset)
    }

    /// Whether a group's weights may all lean to one side of zero.
    pub fn is_asymmetric(&self) -> bool {
        self.offset.is_some() || self.zero.is_some()
    }

    /// What kernels take from a plain integer's unsigned code before they scale it.
    /// With an offset it is mid-range, which keeps the rest small.
    pub fn centre(&self) -> i32 {
        if self.offset.is_some() { 1 << (self.code.bits() - 1) } else { self.code.bias() }
    }

    /// Each bit of the integer for `column`: its place from the start of the row's header or first block,
    /// and whether to flip it to make the integer unsigned.
    pub fn integer_bits(&self, integer: Integer, column: u32) -> impl Iterator<Item = (u32, bool)> + use<> {
        let start = if integer.home == Home::Block { column / self.block_len * self.block_bytes * 8 } else { 0 };
        let positions = integer.bit_positions(column % self.block_len / integer.every);
        positions.enumerate().map(move |(bit, position)| (start + position, integer.flip() >> bit & 1 == 1))
    }

    /// Writes the exact weights of one block.
    pub fn dequantize(&self, block: Block, out: &mut [f32]) {
        let group_len = self.group_len() as usize;
        for (first, out) in (0..).step_by(group_len).zip(out.chunks_exact_mut(group_len)) {
            let zero = self.zero.map_or(0.0, |zero| zero.read(block, first) as f32);
            let scale = self.scale.map_or(1.0, |scale| scale.read(block, first));
            // Adding -0.0 changes no value, not even the sign of a zero.
            let offset = self.offset.map_or(-0.0, |offset| offset.read(block, first));
            for (weight, out) in (first..).zip(out) {
                *out = (self.value(block, weight) - zero) * scale + offset;
            }
        }
    }
}
