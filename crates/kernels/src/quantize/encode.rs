//! One block's values to its bytes, in one thread.
//!
//! The arithmetic is that of the host's quantizers, step for step, so the bits are the same wherever division is
//! exact and nothing is fused. Finiteness is judged from bits, which a compiler's fast math cannot assume away.

use super::levels::{Levels, has_levels};
use crate::Target;
use crate::target::math::max_or_nan;
use crate::target::{as_computed, rounded_product, rounded_quotient, widen};
use cubecl::prelude::*;
use kukri_formats::description::{Coding, Integer};
use kukri_formats::{DType, Format};

/// Values in a block.
pub const BLOCK: usize = 32;

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = f32::INFINITY.to_bits();
const HALF_NAN: u32 = 0x7e00;

/// The 32-bit words that hold a block.
fn block_words(format: Format) -> usize {
    format.description().block_bytes.div_ceil(4) as usize
}

/// The block as little-endian words.
#[cube]
pub fn encode_block(
    values: &Sequence<f32>,
    levels: &Levels,
    #[comptime] format: Format,
    #[comptime] target: Target,
) -> Array<u32> {
    let description = comptime![format.description()];
    let mut words = Array::<u32>::new(comptime![block_words(format)]);
    #[unroll]
    for word in 0..comptime![block_words(format)] {
        words[word] = 0u32;
    }
    let mut scale_bits = HALF_NAN.runtime();
    let mut offset_bits = HALF_NAN.runtime();
    let largest = largest_magnitude(values, target);
    if largest < INFINITY {
        let least = comptime![-description.code.bias() as f32];
        let top = comptime![(1u32 << description.code.bits()) - 1];
        if comptime![has_levels(format)] {
            scale_bits = narrow(levels.search(values, first_with(values, Extreme::Magnitude, target), target));
            let cells_per_value = 2f32 * inverse(widen(scale_bits, DType::F16, target), target);
            #[unroll]
            for i in 0..BLOCK {
                place_code(&mut words, levels.code(rounded_product(values[i], cells_per_value, target)), i, format);
            }
        } else if comptime![description.offset.is_some()] {
            let low = first_with(values, Extreme::Least, target);
            let scale =
                rounded_quotient(first_with(values, Extreme::Greatest, target) - low, comptime![top as f32], target);
            let per_scale = inverse(scale, target);
            // With an infinite scale a difference may overflow, and its product would be NaN.
            let base = select(per_scale == 0f32, 0f32, low);
            #[unroll]
            for i in 0..BLOCK {
                let code = u32::cast_from(rounded_product(values[i] - base, per_scale, target) + 0.5f32);
                place_code(&mut words, min(code, top), i, format);
            }
            scale_bits = narrow(scale);
            offset_bits = narrow(low);
        } else if comptime![description.code.coding == Coding::TwosComplement] {
            let scale = rounded_quotient(f32::reinterpret(largest), comptime![top as f32 + least], target);
            let per_scale = inverse(scale, target);
            #[unroll]
            for i in 0..BLOCK {
                let half =
                    f32::reinterpret((u32::reinterpret(values[i]) & SIGN) | comptime![0.5f32.next_down().to_bits()]);
                let code = i32::cast_from(rounded_product(values[i], per_scale, target) + half)
                    + comptime![description.code.bias()];
                place_code(&mut words, u32::cast_from(code), i, format);
            }
            scale_bits = narrow(scale);
        } else {
            let scale = first_with(values, Extreme::Magnitude, target) / least;
            let per_scale = inverse(scale, target);
            #[unroll]
            for i in 0..BLOCK {
                let code = u32::cast_from(rounded_product(values[i], per_scale, target) + comptime![0.5 - least]);
                place_code(&mut words, min(code, top), i, format);
            }
            scale_bits = narrow(scale);
        }
    }
    #[unroll]
    for word in 0..comptime![block_words(format)] {
        words[word] ^= comptime![flips(format, word)];
    }
    words[comptime![float_bit(format, 0) as usize / 32]] |= scale_bits << comptime![float_bit(format, 0) % 32];
    if comptime![description.offset.is_some()] {
        words[comptime![float_bit(format, 1) as usize / 32]] |= offset_bits << comptime![float_bit(format, 1) % 32];
    }
    words
}

/// Where the block's first or second f16 starts.
fn float_bit(format: Format, which: usize) -> u32 {
    let factor = format.description().factors().nth(which).expect("the format has this factor");
    factor.float.bits.bit_positions(0).next().expect("a float has bits")
}

/// The bits of a word that are the inverse of their unsigned codes'.
fn flips(format: Format, word: usize) -> u32 {
    let description = format.description();
    let bits = (0..BLOCK as u32).flat_map(|column| description.integer_bits(description.code, column));
    bits.filter(|&(at, flipped)| flipped && at as usize / 32 == word).map(|(at, _)| 1 << (at % 32)).sum()
}

/// A part of the `index`-th integer: where it starts in the block, its lowest bit in the integer, and its width.
fn run(integer: Integer, part: usize, index: usize) -> (u32, u32, u32) {
    let below = integer.parts[..part].iter().map(|part| part.bits).sum();
    (integer.start + (integer.parts[part].at)(index as u32), below, integer.parts[part].bits)
}

#[cube]
fn place_code(words: &mut Array<u32>, code: u32, #[comptime] index: usize, #[comptime] format: Format) {
    #[unroll]
    for part in 0..comptime![format.description().code.parts.len()] {
        let run = comptime![run(format.description().code, part, index)];
        let bits = (code >> comptime![run.1]) & comptime![(1u32 << run.2) - 1];
        words[comptime![run.0 as usize / 32]] |= bits << comptime![run.0 % 32];
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Extreme {
    Least,
    Greatest,
    Magnitude,
}

/// The first value with that extreme, by a tournament: five dependent steps, where a scan has 31.
#[cube]
fn first_with(values: &Sequence<f32>, #[comptime] extreme: Extreme, #[comptime] target: Target) -> f32 {
    let mut field = Array::<f32>::new(BLOCK);
    #[unroll]
    for i in 0..BLOCK {
        field[i] = values[i];
    }
    #[unroll]
    for round in 0..comptime![BLOCK.ilog2() as usize] {
        #[unroll]
        for i in 0..comptime![BLOCK >> (round + 1)] {
            let (earlier, later) = (field[comptime![2 * i]], field[comptime![2 * i + 1]]);
            let later_wins = if comptime![extreme == Extreme::Least] {
                later < earlier
            } else if comptime![extreme == Extreme::Greatest] {
                later > earlier
            } else {
                f32::abs(later) > f32::abs(earlier)
            };
            field[i] = select(later_wins, as_computed(later, target), earlier);
        }
    }
    field[0]
}

/// As bits. Floats take one instruction each, but a portable backend may flush the subnormal ones.
#[cube]
fn largest_magnitude(values: &Sequence<f32>, #[comptime] target: Target) -> u32 {
    let mut largest = 0u32;
    #[unroll]
    for i in 0..BLOCK {
        largest = if comptime![target == Target::Cuda] {
            u32::reinterpret(max_or_nan(f32::reinterpret(largest), f32::abs(values[i]), target))
        } else {
            max(largest, magnitude(values[i]))
        };
    }
    largest
}

/// As bits, which order as the magnitudes do, with NaN the largest.
#[cube]
fn magnitude(value: f32) -> u32 {
    u32::reinterpret(value) & comptime![!SIGN]
}

/// Zero for a scale too small to invert.
#[cube]
pub fn inverse(scale: f32, #[comptime] target: Target) -> f32 {
    let inverse = rounded_quotient(1f32, scale, target);
    select(magnitude(inverse) < INFINITY, inverse, 0f32)
}

/// The bits of the nearest f16, with ties to even. `value` is not NaN.
#[cube]
fn narrow(value: f32) -> u32 {
    let bits = magnitude(value);
    // Next to one half, f32 has the spacing of f16's subnormals.
    let subnormal = u32::reinterpret(f32::reinterpret(bits) + 0.5f32) - comptime![0.5f32.to_bits()];
    let normal = (bits - comptime![(127u32 - 15) << 23] + 0xfff + ((bits >> 13) & 1)) >> 13;
    let unsigned = select(bits < comptime![2f32.powi(-14).to_bits()], subnormal, min(normal, 0x7c00u32));
    unsigned | ((u32::reinterpret(value) & SIGN) >> 16)
}
