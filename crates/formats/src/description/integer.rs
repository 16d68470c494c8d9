//! Arrays of bit fields, which hold every number of a format.

use super::{Block, BlockMut};

/// An array of integers of up to 32 bits, scattered over a block or kept in a row's header.
#[derive(Clone, Copy, Debug)]
pub struct Integer {
    /// The bytes that the positions count in.
    pub home: Home,
    /// Consecutive weights of a block that share one integer.
    pub every: u32,
    /// Added to every part's position.
    pub start: u32,
    /// The runs of bits that make up one integer, least significant first.
    pub parts: &'static [Part],
    /// What the bits mean.
    pub coding: Coding,
}

/// Where an [`Integer`] lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Home {
    /// In each block.
    Block,
    /// Once for a row, before its first block.
    RowHeader,
}

/// A run of bits of an [`Integer`]. Bits count up from the lowest of the first byte.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    /// The run's length.
    pub bits: u32,
    /// Where the run starts for the block's i-th integer.
    pub at: fn(u32) -> u32,
}

/// How an integer's bits map to its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    /// The unsigned number less this.
    Biased(i32),
    /// Twice the unsigned number less this.
    Doubled(i32),
    /// The top bit is negative.
    TwosComplement,
}

impl Integer {
    /// The width of one integer.
    pub fn bits(&self) -> u32 {
        self.parts.iter().map(|part| part.bits).sum()
    }

    /// The bits to flip to get the unsigned number. The value is that times [`Integer::step`], less [`Integer::bias`].
    pub fn flip(&self) -> u32 {
        if self.coding == Coding::TwosComplement { 1 << (self.bits() - 1) } else { 0 }
    }

    /// The distance between neighbouring values.
    pub fn step(&self) -> i32 {
        if matches!(self.coding, Coding::Doubled(_)) { 2 } else { 1 }
    }

    /// What is taken from the unsigned number after its [`Integer::step`].
    pub fn bias(&self) -> i32 {
        match self.coding {
            Coding::Biased(bias) | Coding::Doubled(bias) => bias,
            Coding::TwosComplement => self.flip() as i32,
        }
    }

    /// The largest magnitude that the value can take.
    pub fn magnitude(&self) -> u32 {
        let largest = ((1i64 << self.bits()) - 1) * i64::from(self.step()) - i64::from(self.bias());
        self.bias().unsigned_abs().max(largest as u32)
    }

    /// Where each bit of the block's `index`-th integer lies, least significant first.
    pub fn bit_positions(&self, index: u32) -> impl Iterator<Item = u32> + use<> {
        let start = self.start;
        self.parts.iter().flat_map(move |part| {
            let first = start + (part.at)(index);
            first..first + part.bits
        })
    }

    /// The stored bits of the integer that applies to the block's weight number `weight`.
    #[inline]
    pub fn read_bits(&self, block: Block, weight: u32) -> u32 {
        let home = if self.home == Home::Block { block.bytes } else { block.row_header };
        let gather = |high: u64, part: &Part| {
            let at = self.start + (part.at)(weight / self.every);
            let window = home[bytes_of(at, part.bits)].iter().rev().fold(0, |high, &byte| high << 8 | u64::from(byte));
            high << part.bits | window >> (at % 8) & ((1 << part.bits) - 1)
        };
        self.parts.iter().rev().fold(0, gather) as u32
    }

    /// Stores the bits of the integer that serves this weight of the block.
    #[inline]
    pub fn write_bits(&self, block: &mut BlockMut, weight: u32, bits: u32) {
        let home = if self.home == Home::Block { &mut *block.bytes } else { &mut *block.row_header };
        let mut bits = u64::from(bits);
        for part in self.parts {
            let at = self.start + (part.at)(weight / self.every);
            let (mask, run) = (((1u64 << part.bits) - 1) << (at % 8), bits << (at % 8));
            for (shift, byte) in (0..).step_by(8).zip(&mut home[bytes_of(at, part.bits)]) {
                *byte = *byte & !(mask >> shift) as u8 | ((run & mask) >> shift) as u8;
            }
            bits >>= part.bits;
        }
    }

    /// The value that applies to the block's weight number `weight`.
    #[inline]
    pub fn read(&self, block: Block, weight: u32) -> i32 {
        (self.read_bits(block, weight) ^ self.flip()) as i32 * self.step() - self.bias()
    }

    /// Stores a `value` that the integer can take.
    #[inline]
    pub fn write(&self, block: &mut BlockMut, weight: u32, value: i32) {
        self.write_bits(block, weight, ((value + self.bias()) / self.step()) as u32 ^ self.flip());
    }
}

#[inline]
fn bytes_of(at: u32, bits: u32) -> std::ops::Range<usize> {
    at as usize / 8..(at + bits).div_ceil(8) as usize
}
