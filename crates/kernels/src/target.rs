//! The few operations of the portable decoders that have a faster form on CUDA.

use crate::ptx;
use cubecl::prelude::*;
use kukri_formats::DType;

/// Which instructions a kernel may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// Inline PTX, and 64-bit indices.
    Cuda,
    /// What every CubeCL backend has: 32-bit integers and floats.
    Portable,
}

/// The float whose bits are the low end of `bits`, exactly. Higher bits are ignored.
#[cube]
pub fn widen(bits: u32, #[comptime] dtype: DType, #[comptime] target: Target) -> f32 {
    if comptime![dtype == DType::F32] {
        f32::reinterpret(bits)
    } else if comptime![dtype == DType::Bf16] {
        f32::reinterpret(bits << 16)
    } else if comptime![target == Target::Cuda] {
        ptx::widen_f16(bits)
    } else {
        widen_f16_by_fields(bits)
    }
}

/// Subnormals go through an integer, since portable backends may flush them as floats.
#[cube]
fn widen_f16_by_fields(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    let subnormal = u32::reinterpret(f32::cast_from(magnitude) * comptime![2f32.powi(-24)]);
    let exponent_gain = select(magnitude >= 0x7c00, 255u32 - 31u32, 127u32 - 15u32);
    let normal = (magnitude << 13) + (exponent_gain << 23);
    f32::reinterpret(select(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16))
}

/// Each of the low four nibbles of `selectors` picks one of the eight bytes, or zero if its top bit is set.
///
/// A byte that such a nibble's other bits name must be under 128.
#[cube]
pub fn select_bytes(low: u32, high: u32, selectors: u32, #[comptime] target: Target) -> u32 {
    let mut result = 0u32;
    if comptime![target == Target::Cuda] {
        result = ptx::permute_bytes(low, high, selectors);
    } else {
        #[unroll]
        for i in 0..4u32 {
            let selector = (selectors >> (4 * i)) & 15;
            let byte = (select(selector < 4, low, high) >> (selector % 4 * 8)) & 0xff;
            result |= select(selector < 8, byte, 0u32) << (8 * i);
        }
    }
    result
}

/// A constant for the first operand of [`select_bytes`], which must be in a register.
#[cube]
pub fn pinned(constant: u32, #[comptime] target: Target) -> u32 {
    if comptime![target == Target::Cuda] { ptx::pinned(constant) } else { constant }
}

/// A product that is rounded before it meets a sum. CubeCL would fuse the two, and portable drivers still may.
#[cube]
pub fn rounded_product(a: f32, b: f32, #[comptime] target: Target) -> f32 {
    if comptime![target == Target::Cuda] { ptx::rounded_product(a, b) } else { a * b }
}
