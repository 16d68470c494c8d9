//! The floating-point types of activations and dense tensors.

use half::{bf16, f16};
use std::fmt;

/// A floating-point element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE 754's binary16.
    F16,
    /// The top half of an f32.
    Bf16,
    /// IEEE 754's binary32.
    F32,
}

impl DType {
    /// Every type.
    pub const ALL: [DType; 3] = [DType::F16, DType::Bf16, DType::F32];

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            DType::F16 | DType::Bf16 => 2,
            DType::F32 => 4,
        }
    }

    /// The little-endian element at the start of `bytes`.
    #[inline]
    pub fn read(self, bytes: &[u8]) -> f32 {
        match self {
            DType::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            DType::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            DType::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        }
    }

    /// Rounds `value` to the nearest element and writes it at the start of `bytes`.
    #[inline]
    pub fn write(self, value: f32, bytes: &mut [u8]) {
        match self {
            DType::F16 => bytes[..2].copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            DType::Bf16 => bytes[..2].copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            DType::F32 => bytes[..4].copy_from_slice(&value.to_le_bytes()),
        }
    }

    /// The nearest value that this type holds.
    #[inline]
    pub fn round(self, value: f32) -> f32 {
        let mut bytes = [0; 4];
        self.write(value, &mut bytes);
        self.read(&bytes)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            DType::F16 => "f16",
            DType::Bf16 => "bf16",
            DType::F32 => "f32",
        })
    }
}
