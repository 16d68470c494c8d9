//! The vocabulary in which a weight format is described, once, for every backend.
//!
//! A row is an optional header and then whole blocks. A weight is `code * scale + offset`, in f32,
//! where the scale and the offset are each a float, perhaps times a small integer.

use crate::DType;

/// Everything that a decoder needs to know about a format.
#[derive(Clone, Copy, Debug)]
pub struct Description {
    /// Weights in a block; divides 256.
    pub block_len: u32,
    pub block_bytes: u32,
    /// Bytes before a row's first block.
    pub row_header_bytes: u32,
    pub code: Integer,
    /// One, where absent.
    pub scale: Option<Factor>,
    /// Where absent nothing is added, not even zero, so that -0.0 survives.
    pub offset: Option<Factor>,
}

/// An array of small integers, scattered over a block.
#[derive(Clone, Copy, Debug)]
pub struct Integer {
    /// Consecutive weights that share one integer.
    pub every: u32,
    /// The runs of bits that make up one integer, least significant first.
    pub parts: &'static [Part],
    pub coding: Coding,
}

/// A run of bits of an [`Integer`], inside one byte.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub bits: u32,
    /// Where the run starts for the block's i-th integer, in bits from the start of the block.
    pub at: fn(u32) -> u32,
}

/// How an integer's bits map to its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    /// The unsigned number less this.
    Biased(u32),
    TwosComplement,
}

/// A scale or an offset: `±float * multiplier`.
#[derive(Clone, Copy, Debug)]
pub struct Factor {
    pub float: Float,
    pub multiplier: Option<Integer>,
    pub negated: bool,
}

/// A float that belongs to a block or to a whole row.
#[derive(Clone, Copy, Debug)]
pub struct Float {
    pub dtype: DType,
    pub home: Home,
    /// Bytes from the start of its home.
    pub byte: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    Block,
    RowHeader,
}

impl Description {
    /// Consecutive weights of a block that share their scale and offset.
    pub fn group_len(&self) -> u32 {
        let multipliers = self.factors().filter_map(|factor| factor.multiplier);
        multipliers.fold(self.block_len, |len, integer| len.min(integer.every))
    }

    /// The scale, then the offset, where the format has them.
    pub fn factors(&self) -> impl Iterator<Item = Factor> {
        self.scale.into_iter().chain(self.offset)
    }

    /// The unsigned code about which kernels expand weights. With an offset it is mid-range, which keeps the rest small.
    pub fn centre(&self) -> u32 {
        if self.offset.is_some() { 1 << (self.code.bits() - 1) } else { self.code.zero() }
    }

    /// Where the block that holds `column` starts, in bits from a row's first block.
    pub fn block_start(&self, column: u32) -> u32 {
        column / self.block_len * self.block_bytes * 8
    }

    /// Each bit of the integer for `column`: its place from a row's first block, and whether to flip it to make it unsigned.
    pub fn integer_bits(&self, integer: Integer, column: u32) -> impl Iterator<Item = (u32, bool)> + use<> {
        let start = self.block_start(column);
        let positions = integer.bit_positions(column % self.block_len / integer.every);
        positions.enumerate().map(move |(bit, position)| (start + position, integer.flip() >> bit & 1 == 1))
    }
}

impl Integer {
    pub fn bits(&self) -> u32 {
        self.parts.iter().map(|part| part.bits).sum()
    }

    /// The bits to flip so that the stored number is its value plus [`Integer::zero`].
    pub fn flip(&self) -> u32 {
        match self.coding {
            Coding::Biased(_) => 0,
            Coding::TwosComplement => 1 << (self.bits() - 1),
        }
    }

    /// The stored number, once flipped, that means zero.
    pub fn zero(&self) -> u32 {
        match self.coding {
            Coding::Biased(zero) => zero,
            Coding::TwosComplement => self.flip(),
        }
    }

    /// The largest magnitude that the integer can take.
    pub fn magnitude(&self) -> u32 {
        self.zero().max((1 << self.bits()) - 1 - self.zero())
    }

    /// Where each bit of the block's `index`-th integer lies, least significant first.
    pub fn bit_positions(&self, index: u32) -> impl Iterator<Item = u32> + use<> {
        self.parts.iter().flat_map(move |part| {
            let start = (part.at)(index);
            start..start + part.bits
        })
    }

    /// The value of the block's `index`-th integer.
    #[inline]
    pub fn read(&self, block: &[u8], index: u32) -> i32 {
        let stored = self.parts.iter().rev().fold(0, |high, part| {
            let at = (part.at)(index);
            let run = u32::from(block[at as usize / 8]) >> (at % 8);
            high << part.bits | run & ((1 << part.bits) - 1)
        });
        (stored ^ self.flip()) as i32 - self.zero() as i32
    }

    /// Stores `value`, which must be in range, as the block's `index`-th integer.
    #[inline]
    pub fn write(&self, block: &mut [u8], index: u32, value: i32) {
        let mut stored = (value + self.zero() as i32) as u32 ^ self.flip();
        for part in self.parts {
            let (at, mask) = ((part.at)(index), (1 << part.bits) - 1);
            let byte = &mut block[at as usize / 8];
            *byte = (u32::from(*byte) & !(mask << (at % 8)) | (stored & mask) << (at % 8)) as u8;
            stored >>= part.bits;
        }
    }
}

impl Float {
    #[inline]
    pub fn read(&self, row_header: &[u8], block: &[u8]) -> f32 {
        let home = match self.home {
            Home::Block => block,
            Home::RowHeader => row_header,
        };
        self.dtype.read(&home[self.byte as usize..])
    }

    #[inline]
    pub fn write(&self, row_header: &mut [u8], block: &mut [u8], value: f32) {
        let home = match self.home {
            Home::Block => block,
            Home::RowHeader => row_header,
        };
        self.dtype.write(value, &mut home[self.byte as usize..]);
    }
}

impl Factor {
    /// The factor that applies to the block's weight number `weight`.
    #[inline]
    pub fn read(&self, row_header: &[u8], block: &[u8], weight: u32) -> f32 {
        let mut value = self.float.read(row_header, block);
        if let Some(multiplier) = self.multiplier {
            value *= multiplier.read(block, weight / multiplier.every) as f32;
        }
        if self.negated { -value } else { value }
    }
}
