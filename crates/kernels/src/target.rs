//! The few operations of the portable kernels that have a faster form on CUDA.

pub mod halves;
pub mod math;
pub mod memory;

use crate::{portable, ptx};
use cubecl::prelude::*;
use kukri_formats::DType;

/// Which instructions a kernel may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// Inline PTX, and 64-bit indices.
    Cuda,
    /// 32-bit integers and floats, narrower stores, and what else that GPU has.
    Portable(portable::Gpu),
}

impl Target {
    /// The threads, up to 32, that are sure to share a plane.
    pub fn plane(self) -> u32 {
        if let Target::Portable(gpu) = self { gpu.least_plane.min(32) } else { 32 }
    }

    /// Whether planes are runs of 32 threads, and no others.
    pub fn has_warps(self) -> bool {
        if let Target::Portable(gpu) = self { (gpu.least_plane, gpu.widest_plane) == (32, 32) } else { true }
    }
}

/// The block's number in its launch. A portable grid has rows, since its sides are short.
#[cube]
pub fn block_index(#[comptime] target: Target) -> u32 {
    if comptime![target == Target::Cuda] { CUBE_POS_X } else { CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X }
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

/// The bits of the nearest value of `dtype`, ties to even.
#[cube]
pub fn narrow(value: f32, #[comptime] dtype: DType, #[comptime] target: Target) -> u32 {
    let bits = u32::reinterpret(value);
    if comptime![dtype == DType::F32] {
        bits
    } else if comptime![target == Target::Cuda] {
        ptx::narrow_pair(value, 0f32, dtype)
    } else {
        let magnitude = bits & 0x7fff_ffff;
        let rounded = if comptime![dtype == DType::Bf16] {
            round_off(magnitude, 16u32)
        } else {
            let normal = min(round_off(magnitude - comptime![(127u32 - 15) << 23], 13u32), 0x7c00u32);
            let subnormal = round_off((magnitude & 0x7f_ffff) | 0x80_0000, 126 - clamp(magnitude >> 23, 96u32, 112u32));
            select(magnitude >> 23 > 112, normal, subnormal)
        };
        select(magnitude > 0x7f80_0000, 0x7fffu32, rounded | ((bits >> 16) & 0x8000))
    }
}

#[cube]
fn round_off(number: u32, bits: u32) -> u32 {
    (number + (1u32 << (bits - 1)) - 1 + ((number >> bits) & 1)) >> bits
}

/// Two floats as a pair of halves, with the first at the low end.
#[cube]
pub fn narrow_pair(first: f32, second: f32, #[comptime] half: DType, #[comptime] target: Target) -> u32 {
    if comptime![target == Target::Cuda] {
        ptx::narrow_pair(first, second, half)
    } else {
        narrow(first, half, target) | (narrow(second, half, target) << 16)
    }
}

/// The word of the lane whose index differs in the bits of `mask`. The whole plane must call it.
#[cube]
pub fn shuffle_xor(word: u32, #[comptime] mask: u32, #[comptime] target: Target) -> u32 {
    if comptime![target == Target::Cuda] { ptx::layer::shuffle_xor(word, mask) } else { plane_shuffle_xor(word, mask) }
}

/// The word of lane `from` of each run of `width` lanes, which is at most [`Target::plane`].
#[cube]
pub fn shuffle(word: u32, from: u32, #[comptime] width: u32, #[comptime] target: Target) -> u32 {
    if comptime![target == Target::Cuda] {
        ptx::shuffle(word, from, width)
    } else {
        plane_shuffle(word, (UNIT_POS_PLANE & comptime![!(width - 1)]) | from)
    }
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

/// A product that is rounded before it meets a sum. CubeCL or a driver would fuse the two.
#[cube]
pub fn rounded_product(a: f32, b: f32, #[comptime] target: Target) -> f32 {
    if comptime![target == Target::Cuda] { ptx::rounded_product(a, b) } else { as_computed(a * b, target) }
}

/// Hides a value's origin from a portable driver, which may otherwise rearrange the arithmetic around it. It also
/// makes a comparison and a choice into a minimum or a maximum, which drops a NaN and prefers one sign of zero.
#[cube]
pub fn as_computed(value: f32, #[comptime] target: Target) -> f32 {
    // No grid has a third side, but no compiler knows that.
    if comptime![target == Target::Cuda] { value } else { f32::reinterpret(u32::reinterpret(value) | CUBE_POS_Z) }
}

/// `a · b − near`, exactly, where `near` is within a few units in the last place of that product.
///
/// Vulkan's multiply-add may round twice, so there the factors are cut in halves, whose products are exact.
#[cube]
pub fn product_less(a: f32, b: f32, near: f32, #[comptime] target: Target) -> f32 {
    if comptime![target == Target::Cuda] {
        fma(a, b, -near)
    } else {
        let (a_high, b_high) = (high_half(a), high_half(b));
        let (a_low, b_low) = (as_computed(a - a_high, target), as_computed(b - b_high, target));
        let first = as_computed(a_high * b_high - near, target);
        let second = as_computed(a_high * b_low + first, target);
        as_computed(a_low * b_high + second, target) + a_low * b_low
    }
}

/// The nearest float to a quotient. Vulkan's own may be 2.5 units off, so there it is corrected once.
#[cube]
pub fn rounded_quotient(a: f32, b: f32, #[comptime] target: Target) -> f32 {
    if comptime![target == Target::Cuda] {
        a / b
    } else {
        // A driver would move a factor out of the divisor, and the rest may be too large to invert.
        let b = as_computed(b, target);
        let near = as_computed(a / b, target);
        let excess = rounded_product(product_less(near, b, a, target), 1f32 / b, target);
        let is_small = u32::reinterpret(excess) & 0x7fff_ffff < comptime![f32::INFINITY.to_bits()];
        as_computed(select(is_small && excess != 0f32, near - excess, near), target)
    }
}

#[cube]
fn high_half(value: f32) -> f32 {
    f32::reinterpret(u32::reinterpret(value) & 0xffff_f000u32)
}
