//! The product on int8 activations.
//!
//! A chunk's codes are decoded into registers once and meet every token of the tile there. A lane is a row, so nothing
//! is summed across lanes, and a token's arithmetic is the same in any company.
//!
//! With `pivot` a code near the middle of the range, a group's weights are `scale * (code - pivot) + middle`. Only the
//! first term meets rounded activations; `middle` multiplies their true sum. So weights that lean to one side, as an
//! offset lets them, do not turn the activations' rounding into an error that all outputs share.

use super::codes::Codes;
use super::decode::{Chunk, Panel, ZeroPoints, for_each_chunk};
use super::layout::{CHUNK, MAX_GROUPS_PER_CHUNK, QUADS};
use super::simd::{Lanes, Quad, Simd};
use bytemuck::{Pod, Zeroable};

/// One token's activations for a chunk, each `scale * code`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Quantized {
    codes: [Quad; QUADS],
    scale: f32,
    /// For each group, the sum of its codes times the pivot of the weights' codes.
    pivot_sums: [i32; MAX_GROUPS_PER_CHUNK],
    /// For each group, the sum of its codes before rounding.
    sums: [f32; MAX_GROUPS_PER_CHUNK],
}

// SAFETY: all fields are plain numbers, and each one's size is a multiple of the alignment, so there is no padding.
unsafe impl Pod for Quantized {}
// SAFETY: as above.
unsafe impl Zeroable for Quantized {}

/// What activations must know of the weights that they will meet.
#[derive(Clone, Copy)]
pub struct Rounding {
    /// In a chunk.
    pub groups: usize,
    pub pivot: i32,
}

/// See [`super::kernels::Common::quantize`].
#[inline(always)]
pub fn quantize_token<const GROUPS: usize>(
    pivot: i32,
    values: &[[f32; CHUNK]],
    out: &mut [Quantized],
    stride: usize,
    refine: bool,
) {
    for (index, values) in values.iter().enumerate() {
        out[index * stride] = quantize::<GROUPS>(pivot, values);
        if refine {
            out[index * stride + 1] = remainder::<GROUPS>(pivot, values, &out[index * stride]);
        }
    }
}

#[inline(always)]
fn quantize<const GROUPS: usize>(pivot: i32, values: &[f32; CHUNK]) -> Quantized {
    // Adding 1.5 x 2²³ leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // Compared as integers NaN is the largest, so it reaches the output. The floor keeps the reciprocal finite.
    let floor = (127.0 * f32::MIN_POSITIVE).to_bits();
    let scale = f32::from_bits(values.iter().fold(floor, |largest, value| largest.max(value.abs().to_bits()))) / 127.0;
    let reciprocal = 1.0 / scale;

    let (mut unrounded, mut codes) = ([0.0; CHUNK], [0; CHUNK]);
    for column in 0..CHUNK {
        unrounded[column] = values[column] * reciprocal;
        codes[column] = (unrounded[column] + ROUNDER).to_bits() as i8;
    }
    let (mut pivot_sums, mut sums) = ([0; MAX_GROUPS_PER_CHUNK], [0.0; MAX_GROUPS_PER_CHUNK]);
    for group in 0..GROUPS {
        let columns = group * CHUNK / GROUPS..(group + 1) * CHUNK / GROUPS;
        let sum: i16 = codes[columns.clone()].iter().map(|&code| i16::from(code)).sum();
        pivot_sums[group] = i32::from(sum) * pivot;
        sums[group] = pairwise_sum(&mut unrounded[columns]);
    }
    Quantized { codes: bytemuck::cast(codes), scale, pivot_sums, sums }
}

/// What `rounded` lost of `values`. Its sums are zero, since `middle` has already met the true ones.
#[inline(always)]
fn remainder<const GROUPS: usize>(pivot: i32, values: &[f32; CHUNK], rounded: &Quantized) -> Quantized {
    let mut lost = *values;
    for (lost, &code) in lost.iter_mut().zip(rounded.codes.as_flattened()) {
        *lost -= rounded.scale * f32::from(code);
    }
    Quantized { sums: [0.0; MAX_GROUPS_PER_CHUNK], ..quantize::<GROUPS>(pivot, &lost) }
}

/// Sums a power of two of values by halves, which vectorizes where a running sum cannot.
#[inline(always)]
fn pairwise_sum(values: &mut [f32]) -> f32 {
    for level in (0..values.len().ilog2()).rev() {
        let (low, high) = values.split_at_mut(1 << level);
        low.iter_mut().zip(high).for_each(|(low, high)| *low += *high);
    }
    values[0]
}

/// Adds the panel's product with each token to `sums`. `x` holds every token's first chunk, then their second...
#[inline(always)]
pub fn multiply<S: Simd, C: Codes, const GROUPS: usize, const LEANS: bool, const BRIEF: bool>(
    simd: S,
    family: &C,
    pivot: i32,
    panel: Panel,
    x: &[Quantized],
    sums: &mut [Lanes],
) {
    let pivot_value = simd.splat((pivot - family.zero()) as f32);
    let mut x = x.chunks_exact(sums.len());
    for_each_chunk::<S, C, GROUPS, BRIEF>(
        simd,
        family,
        panel,
        ZeroPoints::Folded,
        #[inline(always)]
        |Chunk { codes, scales, offsets: mut middles, .. }| {
            for group in 0..GROUPS {
                middles[group] = simd.mul_add(pivot_value, scales[group], middles[group]);
            }
            for (x, sum) in x.next().expect("x has K columns").iter().zip(&mut *sums) {
                let mut product = simd.splat(-0.0);
                for group in 0..GROUPS {
                    let quads = group * QUADS / GROUPS..(group + 1) * QUADS / GROUPS;
                    let dot = simd.dot(C::BITS, &codes[quads.clone()], &x.codes[quads]);
                    let dot = simd.sub_ints(dot, simd.splat_int(x.pivot_sums[group] as u32));
                    product = simd.mul_add(scales[group], simd.to_floats(dot), product);
                    if LEANS {
                        product = simd.mul_add(middles[group], simd.splat(x.sums[group]), product);
                    }
                }
                *sum = simd.store(simd.mul_add(product, simd.splat(x.scale), simd.load(sum)));
            }
        },
    );
}
