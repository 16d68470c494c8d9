//! Prompts on 16-bit dense weights, as dot products of 16-bit integers, which have twice the rate of f32.
//!
//! A stretch of a row or of a token shares a scale. Its codes have 13 bits, so the error is a sixth of that of rounding
//! the tokens to bf16, and the same instruction serves f16.

use super::decode::{Panel, ieee};
use super::quantize::{ROUNDER, scale_for};
use super::simd::{CACHE_LINE, Simd, prefetch_far};
use crate::DType;
use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};

/// In a stretch.
pub const COLUMNS: usize = 128;
const PAIRS: usize = COLUMNS / 2;
/// The largest code with which a stretch's sum is sure to fit an i32.
const LARGEST: f32 = (i32::MAX as usize / COLUMNS).isqrt() as f32;
/// The tokens that share each load of weights, and cover the latency of a dot product.
const TOGETHER: usize = 8;

/// Some of one token's activations, each `scale * code`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Stretch {
    codes: [[i16; 2]; PAIRS],
    scale: f32,
}

// SAFETY: all fields are plain numbers, and each one's size is a multiple of the alignment, so there is no padding.
unsafe impl Pod for Stretch {}
// SAFETY: as above.
unsafe impl Zeroable for Stretch {}

#[inline(always)]
pub fn round(stretches: &[&[f32; COLUMNS]], out: &mut [Stretch]) {
    for (values, out) in stretches.iter().zip(out) {
        // As in `scale_for`, but along a token.
        let mut largest = (LARGEST * f32::MIN_POSITIVE).to_bits();
        for value in *values {
            largest = largest.max(value.abs().to_bits());
        }
        out.scale = f32::from_bits(largest) / LARGEST;
        let reciprocal = out.scale.recip();
        for (code, value) in out.codes.as_flattened_mut().iter_mut().zip(*values) {
            *code = (value * reciprocal + ROUNDER).to_bits() as i16;
        }
    }
}

/// Adds the panel's product with each token to `sums`. `x` holds every token's first stretch, then their second...
#[inline(always)]
pub fn multiply<S: Simd>(simd: S, dtype: DType, panel: Panel, x: &[Stretch], sums: &mut [f32]) {
    let (sums, mut codes): (&mut [S::Floats], _) = (cast_slice_mut(sums), [simd.splat_int(0); PAIRS]);
    for (words, x) in cast_slice(panel.words).chunks(PAIRS).zip(x.chunks_exact(sums.len())) {
        // In a short last stretch, the codes that stay from the one before meet zeros.
        let scale = round_weights(simd, dtype, words, &mut codes);
        // The next stretch is asked for a little at a time, since a burst would stall the dot products.
        let lines = size_of_val(words).div_ceil(CACHE_LINE * x.len().div_ceil(TOGETHER));
        let mut next = words.as_ptr_range().end.cast::<u8>();
        for (x, sums) in x.chunks(TOGETHER).zip(sums.chunks_mut(TOGETHER)) {
            for _ in 0..lines {
                prefetch_far(next);
                next = next.wrapping_add(CACHE_LINE);
            }
            add_stretch(simd, &codes, scale, x, sums);
        }
    }
}

/// Turns each word's two weights into their codes, and returns each row's scale.
#[inline(always)]
fn round_weights<S: Simd>(simd: S, dtype: DType, words: &[S::Ints], codes: &mut [S::Ints; PAIRS]) -> S::Floats {
    // A float's magnitude grows with its bits, and NaN's are the largest.
    let (mut lows, mut highs) = (simd.splat_int(0), simd.splat_int(0));
    for &word in words {
        lows = simd.max_ints(lows, simd.and(word, simd.splat_int(0x7fff)));
        highs = simd.max_ints(highs, simd.and(word, simd.splat_int(0x7fff_0000)));
    }
    let scale = scale_for(simd, &[ieee(simd, dtype, simd.max_ints(lows, simd.shift_right(highs, 16)))], LARGEST);
    let (reciprocal, rounder) = (simd.div(simd.splat(1.0), scale), simd.splat(ROUNDER));
    for (pair, &word) in codes.iter_mut().zip(words) {
        let low = simd.mul_add(ieee(simd, dtype, word), reciprocal, rounder);
        let high = simd.mul_add(ieee(simd, dtype, simd.shift_right(word, 16)), reciprocal, rounder);
        *pair = simd.or(simd.and(simd.to_bits(low), simd.splat_int(0xffff)), simd.shift_left(simd.to_bits(high), 16));
    }
    scale
}

/// Of up to [`TOGETHER`] tokens.
#[inline(always)]
fn add_stretch<S: Simd>(simd: S, codes: &[S::Ints; PAIRS], scale: S::Floats, x: &[Stretch], sums: &mut [S::Floats]) {
    // The last token stands in for any that are missing, since fewer would mostly wait.
    let (mut tokens, mut dots) = ([&x[x.len() - 1]; TOGETHER], [simd.splat_int(0); TOGETHER]);
    tokens.iter_mut().zip(x).for_each(|(token, x)| *token = x);
    for (step, &weights) in codes.iter().enumerate() {
        for token in 0..TOGETHER {
            dots[token] = simd.dot_halves(weights, simd.splat_int(cast(tokens[token].codes[step])), dots[token]);
        }
    }
    for token in 0..TOGETHER {
        if let Some(sum) = sums.get_mut(token) {
            *sum = simd.mul_add(simd.mul(simd.to_floats(dots[token]), scale), simd.splat(tokens[token].scale), *sum);
        }
    }
}
