//! Scales and offsets.

use super::{Block, BlockMut, Integer};
use crate::DType;

/// A scale or an offset: `float * multiplier * constant`.
#[derive(Clone, Copy, Debug)]
pub struct Factor {
    /// Often one for a whole block.
    pub float: Float,
    /// One, where absent.
    pub multiplier: Option<Integer>,
    /// A power of two, or its negative.
    pub constant: f32,
}

/// An array of floats, in a block or in a row's header.
#[derive(Clone, Copy, Debug)]
pub struct Float {
    /// What its bits mean.
    pub kind: FloatKind,
    /// Where they lie.
    pub bits: Integer,
}

/// An encoding of a [`Float`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatKind {
    /// Bit for bit that type.
    Ieee(DType),
    /// A byte `e` that means 2^(e - 128). The two smallest are subnormal in f32, and none is NaN.
    Exponent,
    /// E4M3 whose top bit is ignored. The byte 0x7f is zero, and 0xff is 480.
    UnsignedE4m3,
}

impl FloatKind {
    /// The value of the low bits.
    #[inline]
    pub fn decode(self, bits: u32) -> f32 {
        match self {
            FloatKind::Ieee(dtype) => dtype.read(&bits.to_le_bytes()),
            FloatKind::Exponent => f32::from_bits(if bits < 2 { 0x20_0000 << bits } else { (bits - 1) << 23 }),
            FloatKind::UnsignedE4m3 if bits == 0x7f => 0.0,
            FloatKind::UnsignedE4m3 => DType::F16.read(&((bits & 0x7f) << 7).to_le_bytes()) * 256.0,
        }
    }

    /// The bits of the nearest value; for the unsigned kinds, of the one nearest to its magnitude.
    #[inline]
    pub fn encode(self, value: f32) -> u32 {
        let nearest = |count: u32| {
            let above =
                (0..count).position(|bits| self.decode(bits) >= value.abs()).unwrap_or(count as usize - 1) as u32;
            let below = above.saturating_sub(1);
            if value.abs() - self.decode(below) < self.decode(above) - value.abs() { below } else { above }
        };
        match self {
            FloatKind::Ieee(dtype) => {
                let mut bytes = [0; 4];
                dtype.write(value, &mut bytes);
                u32::from_le_bytes(bytes)
            }
            FloatKind::Exponent => (value.abs().log2().round() + 128.0).clamp(0.0, 255.0) as u32,
            FloatKind::UnsignedE4m3 => nearest(0x7f),
        }
    }
}

impl Float {
    /// The float that applies to the block's weight number `weight`.
    #[inline]
    pub fn read(&self, block: Block, weight: u32) -> f32 {
        self.kind.decode(self.bits.read_bits(block, weight))
    }

    /// Rounds `value` into the float that serves this weight of the block.
    #[inline]
    pub fn write(&self, block: &mut BlockMut, weight: u32, value: f32) {
        self.bits.write_bits(block, weight, self.kind.encode(value));
    }
}

impl Factor {
    /// The factor that applies to the block's weight number `weight`.
    #[inline]
    pub fn read(&self, block: Block, weight: u32) -> f32 {
        let multiplier = self.multiplier.map_or(1, |integer| integer.read(block, weight));
        self.float.read(block, weight) * multiplier as f32 * self.constant
    }

    /// The largest magnitude that the float is multiplied by.
    pub fn reach(&self) -> f32 {
        self.multiplier.map_or(1, |integer| integer.magnitude()) as f32 * self.constant.abs()
    }
}
