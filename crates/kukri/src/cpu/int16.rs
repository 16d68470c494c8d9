//! Prompts on 16-bit dense weights, as dot products of 16-bit integers, which have twice the rate of f32.
//!
//! A stretch of a row or of a token shares a scale. Its codes have 13 bits, so the error is a sixth of that of rounding
//! the tokens to bf16, and the same instruction serves f16.

use super::exact::CHUNKS_PER_VISIT;
use super::layout::CHUNK;
use super::quantize::{ROUNDER, scale_for};
use super::simd::Simd;
use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};

/// In a stretch.
pub const COLUMNS: usize = CHUNKS_PER_VISIT * CHUNK;
/// The largest code with which a stretch's sum is sure to fit an i32.
const LARGEST: f32 = (i32::MAX as usize / COLUMNS).isqrt() as f32;
/// The tokens that share each load of weights, and cover the latency of a dot product.
const TOGETHER: usize = 8;

/// Some of one token's activations, each `scale * code`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Stretch {
    codes: [[i16; 2]; COLUMNS / 2],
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

/// Adds the product of a stretch of a panel, as [`super::exact::Visitor`] takes it, with each token to `sums`.
#[inline(always)]
pub fn accumulate<S: Simd>(simd: S, chunks: &[f32], x: &[Stretch], sums: &mut [f32]) {
    let (columns, sums): (&[S::Floats], &mut [S::Floats]) = (cast_slice(chunks), cast_slice_mut(sums));
    let scale = scale_for(simd, columns, LARGEST);
    let (reciprocal, rounder) = (simd.div(simd.splat(1.0), scale), simd.splat(ROUNDER));
    let mut codes = [simd.splat_int(0); COLUMNS / 2];
    for (pair, &[low, high]) in codes.iter_mut().zip(columns.as_chunks().0) {
        let (low, high) = (simd.mul_add(low, reciprocal, rounder), simd.mul_add(high, reciprocal, rounder));
        *pair = simd.or(simd.and(simd.to_bits(low), simd.splat_int(0xffff)), simd.shift_left(simd.to_bits(high), 16));
    }

    for (x, sums) in x.chunks(TOGETHER).zip(sums.chunks_mut(TOGETHER)) {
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
                *sum =
                    simd.mul_add(simd.mul(simd.to_floats(dots[token]), scale), simd.splat(tokens[token].scale), *sum);
            }
        }
    }
}
