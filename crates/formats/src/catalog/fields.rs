//! Shorthand for writing descriptions.

use crate::DType;
use crate::description::{Coding, Description, Factor, Float, FloatKind, Home, Integer, Meaning, Part};

pub const fn bit(byte: u32, bit: u32) -> u32 {
    byte * 8 + bit
}

/// Unsigned integers in a block, one for `every` weights, whose parts count from byte `start`.
pub const fn unsigned(every: u32, start: u32, parts: &'static [Part]) -> Integer {
    Integer { home: Home::Block, every, start: bit(start, 0), parts, coding: Coding::Biased(0) }
}

/// Integers of `bits` bits that follow one another with no gap.
pub const fn stream(bits: u32) -> &'static [Part] {
    const fn of<const BITS: u32>() -> &'static [Part] {
        &[Part { bits: BITS, at: |i| i * BITS }]
    }
    match bits {
        1 => of::<1>(),
        2 => of::<2>(),
        3 => of::<3>(),
        4 => of::<4>(),
        5 => of::<5>(),
        6 => of::<6>(),
        8 => of::<8>(),
        16 => of::<16>(),
        32 => of::<32>(),
        _ => panic!("no format has such a stream"),
    }
}

/// A run of `LEN` weights has its first half in low nibbles and its second in the same bytes' high ones.
pub const fn halved<const LEN: u32>() -> Part {
    Part { bits: 4, at: |i| bit(i / LEN * (LEN / 2) + i % (LEN / 2), i / (LEN / 2) % 2 * 4) }
}

impl Integer {
    pub(super) const fn coded(self, coding: Coding) -> Integer {
        Integer { coding, ..self }
    }

    pub(super) const fn less(self, bias: i32) -> Integer {
        self.coded(Coding::Biased(bias))
    }

    pub(super) const fn kept_in(self, home: Home) -> Integer {
        Integer { home, ..self }
    }
}

/// A factor that is a float and no more.
pub const fn plain(kind: FloatKind, bits: Integer) -> Factor {
    Factor { float: Float { kind, bits }, multiplier: None, constant: 1.0 }
}

/// One float at `byte` of its home, for a block of `block_len` weights.
pub const fn float(dtype: DType, home: Home, block_len: u32, byte: u32) -> Factor {
    plain(FloatKind::Ieee(dtype), unsigned(block_len, byte, stream(8 * dtype.size() as u32)).kept_in(home))
}

pub const fn f16_at(block_len: u32, byte: u32) -> Factor {
    float(DType::F16, Home::Block, block_len, byte)
}

impl Factor {
    pub(super) const fn times(self, multiplier: Integer) -> Factor {
        Factor { multiplier: Some(multiplier), ..self }
    }

    pub(super) const fn and(self, constant: f32) -> Factor {
        Factor { constant, ..self }
    }
}

/// Blocks of plain integers, with no scale.
pub const fn unscaled(block_len: u32, block_bytes: u32, code: Integer) -> Description {
    let meaning = Meaning::Integer;
    Description { block_len, block_bytes, row_header_bytes: 0, code, meaning, zero: None, scale: None, offset: None }
}

pub const fn scaled(block_len: u32, block_bytes: u32, code: Integer, scale: Factor) -> Description {
    Description { scale: Some(scale), ..unscaled(block_len, block_bytes, code) }
}

impl Description {
    pub(super) const fn plus(self, offset: Factor) -> Description {
        Description { offset: Some(offset), ..self }
    }

    pub(super) const fn read_as(self, meaning: Meaning) -> Description {
        Description { meaning, ..self }
    }
}
