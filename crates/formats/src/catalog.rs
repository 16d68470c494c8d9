//! The formats that Kukri knows, each described once.

use crate::DType;
use crate::description::{Coding, Description, Factor, Float, Home, Integer, Part};
use std::fmt;

/// A quantized weight format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(non_camel_case_types)]
#[non_exhaustive]
pub enum Format {
    Q4_0,
    Q8_0,
    Q4_K,
    Q6_K,
    Int4(Int4),
}

/// Signed 4-bit codes, two to a byte, the low nibble first.
///
/// A group is its scale, then its zero, where the mode has them, then its codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Int4 {
    pub mode: Int4Mode,
    pub group: Group,
    /// The type of the scales and zeros.
    pub scales: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Int4Mode {
    /// Mode 0: `q`.
    Plain,
    /// Mode 1: `q * scale`.
    Scaled,
    /// Mode 2: `q * scale + zero`.
    Affine,
}

/// The weights that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Group {
    Of32,
    Of64,
    Of128,
    /// A whole row, whose length is a multiple of 32.
    Row,
}

impl Format {
    /// The ggml types, without int4, which has parameters.
    pub const GGML: [Format; 4] = [Format::Q4_0, Format::Q8_0, Format::Q4_K, Format::Q6_K];

    /// Every format: the ggml types, then int4 with each mode, group and type of scale.
    pub fn all() -> impl Iterator<Item = Format> {
        let modes = [Int4Mode::Plain, Int4Mode::Scaled, Int4Mode::Affine];
        let groups = [Group::Of32, Group::Of64, Group::Of128, Group::Row];
        let int4 = modes.into_iter().flat_map(move |mode| {
            groups
                .into_iter()
                .flat_map(move |group| DType::ALL.map(|scales| Format::Int4(Int4 { mode, group, scales })))
        });
        Format::GGML.into_iter().chain(int4)
    }

    pub const fn description(self) -> Description {
        match self {
            Format::Q4_0 => Q4_0,
            Format::Q8_0 => Q8_0,
            Format::Q4_K => Q4_K,
            Format::Q6_K => Q6_K,
            Format::Int4(int4) => int4.description(),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Format::Q4_0 => "q4_0",
            Format::Q8_0 => "q8_0",
            Format::Q4_K => "q4_k",
            Format::Q6_K => "q6_k",
            Format::Int4(_) => "int4",
        })
    }
}

const fn bit(byte: u32, bit: u32) -> u32 {
    byte * 8 + bit
}

const fn float(dtype: DType, home: Home, byte: u32) -> Factor {
    Factor { float: Float { dtype, home, byte }, multiplier: None, negated: false }
}

const fn f16_at(byte: u32) -> Factor {
    float(DType::F16, Home::Block, byte)
}

const Q4_0: Description = Description {
    block_len: 32,
    block_bytes: 18,
    row_header_bytes: 0,
    code: Integer {
        every: 1,
        parts: &[Part { bits: 4, at: |i| bit(2 + i % 16, i / 16 * 4) }],
        coding: Coding::Biased(8),
    },
    scale: Some(f16_at(0)),
    offset: None,
};

const Q8_0: Description = Description {
    block_len: 32,
    block_bytes: 34,
    row_header_bytes: 0,
    code: Integer { every: 1, parts: &[Part { bits: 8, at: |i| bit(2 + i, 0) }], coding: Coding::TwosComplement },
    scale: Some(f16_at(0)),
    offset: None,
};

/// The 6-bit scales of Q4_K: the last four borrow the top bits of the first four's bytes.
const K_SCALES: Integer = Integer {
    every: 32,
    parts: &[
        Part { bits: 4, at: |j| if j < 4 { bit(4 + j, 0) } else { bit(8 + j, 0) } },
        Part { bits: 2, at: |j| if j < 4 { bit(4 + j, 4) } else { bit(j, 6) } },
    ],
    coding: Coding::Biased(0),
};

const K_MINS: Integer = Integer {
    parts: &[
        Part { bits: 4, at: |j| bit(8 + j, if j < 4 { 0 } else { 4 }) },
        Part { bits: 2, at: |j| if j < 4 { bit(8 + j, 4) } else { bit(4 + j, 6) } },
    ],
    ..K_SCALES
};

const Q4_K: Description = Description {
    block_len: 256,
    block_bytes: 144,
    row_header_bytes: 0,
    code: Integer {
        every: 1,
        parts: &[Part { bits: 4, at: |i| bit(16 + i / 64 * 32 + i % 32, i / 32 % 2 * 4) }],
        coding: Coding::Biased(0),
    },
    scale: Some(Factor { multiplier: Some(K_SCALES), ..f16_at(0) }),
    offset: Some(Factor { multiplier: Some(K_MINS), negated: true, ..f16_at(2) }),
};

const Q6_K: Description = Description {
    block_len: 256,
    block_bytes: 210,
    row_header_bytes: 0,
    code: Integer {
        every: 1,
        parts: &[
            Part { bits: 4, at: |i| bit(i / 128 * 64 + i % 64, i / 64 % 2 * 4) },
            Part { bits: 2, at: |i| bit(128 + i / 128 * 32 + i % 32, i / 32 % 4 * 2) },
        ],
        coding: Coding::Biased(32),
    },
    scale: Some(Factor {
        multiplier: Some(Integer {
            every: 16,
            parts: &[Part { bits: 8, at: |j| bit(192 + j, 0) }],
            coding: Coding::TwosComplement,
        }),
        ..f16_at(208)
    }),
    offset: None,
};

/// Nibbles in their natural order, `START` bytes into the block.
const fn nibbles<const START: u32>() -> &'static [Part] {
    &[Part { bits: 4, at: |i| bit(START, 4 * i) }]
}

/// Mode 1 in groups of 128, with f16 scales.
impl Default for Int4 {
    fn default() -> Int4 {
        Int4 { mode: Int4Mode::Scaled, group: Group::Of128, scales: DType::F16 }
    }
}

impl Int4 {
    const fn description(self) -> Description {
        let size = self.scales.size() as u32;
        let (block_len, home) = match self.group {
            Group::Of32 => (32, Home::Block),
            Group::Of64 => (64, Home::Block),
            Group::Of128 => (128, Home::Block),
            Group::Row => (32, Home::RowHeader),
        };
        let (scale, zero) = (float(self.scales, home, 0), float(self.scales, home, size));
        let (scale, offset, float_bytes) = match self.mode {
            Int4Mode::Plain => (None, None, 0),
            Int4Mode::Scaled => (Some(scale), None, size),
            Int4Mode::Affine => (Some(scale), Some(zero), 2 * size),
        };
        let (row_header_bytes, codes_start) = match home {
            Home::Block => (0, float_bytes),
            Home::RowHeader => (float_bytes, 0),
        };
        let parts = match codes_start {
            0 => nibbles::<0>(),
            2 => nibbles::<2>(),
            4 => nibbles::<4>(),
            _ => nibbles::<8>(),
        };
        Description {
            block_len,
            block_bytes: codes_start + block_len / 2,
            row_header_bytes,
            code: Integer { every: 1, parts, coding: Coding::TwosComplement },
            scale,
            offset,
        }
    }
}
