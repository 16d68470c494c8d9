//! Rounds activations to int8. A lane is a chunk, so nothing is compared or summed across lanes.

use super::layout::{CHUNK, MAX_GROUPS_PER_CHUNK, QUADS};
use super::simd::{CACHE_LINE, MAX_LANES, Quad, RUN_WORDS, Simd, Strip, prefetch_far};
use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, cast_slice_mut};

/// Adding 1.5 x 2²³ leaves the nearest integer in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;
/// Chunks of a row are read far apart in time, so the processor does not see them as a stream.
const CHUNKS_AHEAD: usize = 2;
const WORDS: usize = size_of::<Quantized>() / size_of::<u32>();

/// One token's activations for a chunk, each `scale * code`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Quantized {
    pub codes: [Quad; QUADS],
    pub scale: f32,
    /// For each group, what its dot product starts from: minus the sum of its codes times the weights' pivot.
    pub starts: [i32; MAX_GROUPS_PER_CHUNK],
    /// For each group, the sum of its codes before rounding.
    pub sums: [f32; MAX_GROUPS_PER_CHUNK],
}

// SAFETY: all fields are plain numbers, and each one's size is a multiple of the alignment, so there is no padding.
unsafe impl Pod for Quantized {}
// SAFETY: as above.
unsafe impl Zeroable for Quantized {}

/// What activations must know of the weights that they will meet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Rounding {
    /// In a chunk.
    pub groups: usize,
    /// As [`Simd::dot`] reads it.
    pub pivot: i32,
    /// The largest magnitude of the sum of an even column's code and the next, where their products could saturate.
    pub largest_pair: Option<i32>,
}

/// Gives each chunk as many places in `out`: one for itself, and any others for what the one before lost.
#[inline(always)]
pub fn quantize<S: Simd>(simd: S, rounding: Rounding, chunks: &[&[f32; CHUNK]], out: &mut [Quantized]) {
    let limbs = out.len() / chunks.len();
    let mut rows = [Strip::default(); MAX_LANES];
    for (chunks, out) in chunks.chunks(S::LANES).zip(out.chunks_mut(S::LANES * limbs)) {
        // Tokens are often a power of two apart, and would evict each other before they were read again.
        for (row, &chunk) in rows.iter_mut().zip(chunks) {
            let ahead = std::ptr::from_ref(chunk).wrapping_add(CHUNKS_AHEAD).cast::<u8>();
            (0..size_of_val(chunk)).step_by(CACHE_LINE).for_each(|byte| prefetch_far(ahead.wrapping_add(byte)));
            row.0 = *chunk;
        }
        let mut columns = [simd.splat(0.0); CHUNK];
        for (part, columns) in columns.as_chunks_mut::<RUN_WORDS>().0.iter_mut().enumerate() {
            let words = simd.transpose(|lane| &bytes_of(&rows[lane]).as_chunks().0[part]);
            columns.copy_from_slice(cast_slice(&words));
        }
        for limb in 0..limbs {
            let words = round(simd, rounding, &mut columns, limb == 0);
            let words: &[u32] = cast_slice(&words);
            for (lane, out) in out.chunks_exact_mut(limbs).take(S::LANES).enumerate() {
                for (index, word) in cast_slice_mut(&mut out[limb..=limb]).iter_mut().enumerate() {
                    *word = words[index * S::LANES + lane];
                }
            }
        }
    }
}

/// The scale at which each lane's largest magnitude has that code.
#[inline(always)]
pub fn scale_for<S: Simd>(simd: S, columns: &[S::Floats], largest_code: f32) -> S::Floats {
    // Compared as integers NaN is the largest, so it reaches the output. The floor keeps the reciprocal finite.
    let mut largest = simd.to_bits(simd.splat(largest_code * f32::MIN_POSITIVE));
    for &column in columns {
        largest = simd.max_ints(largest, simd.and(simd.to_bits(column), simd.splat_int(u32::MAX >> 1)));
    }
    simd.div(simd.f32_bits(largest), simd.splat(largest_code))
}

/// The words of each lane's [`Quantized`]. What the rounding loses is left in `columns`.
#[inline(always)]
fn round<S: Simd>(simd: S, rounding: Rounding, columns: &mut [S::Floats; CHUNK], is_first: bool) -> [S::Ints; WORDS] {
    let mut scale = scale_for(simd, columns, 127.0);
    if let Some(largest) = rounding.largest_pair {
        // Halved, so that no sum overflows.
        let (mut means, half) = ([simd.splat(0.0); CHUNK / 2], simd.splat(0.5));
        for (mean, &[even, odd]) in means.iter_mut().zip(columns.as_chunks().0) {
            *mean = simd.mul_add(even, half, simd.mul(odd, half));
        }
        // Rounding adds at most one to a sum, which then is still short of the next integer.
        let wider = scale_for(simd, &means, (largest as f32 - 0.1) / 2.0);
        scale = simd.f32_bits(simd.max_ints(simd.to_bits(scale), simd.to_bits(wider)));
    }
    let reciprocal = simd.div(simd.splat(1.0), scale);

    let (mut words, zeros) = ([simd.splat_int(0); WORDS], [simd.splat(0.0); MAX_GROUPS_PER_CHUNK]);
    let (mut code_sums, mut sums) = (zeros, zeros);
    for (half, columns) in columns.as_chunks_mut::<{ CHUNK / MAX_GROUPS_PER_CHUNK }>().0.iter_mut().enumerate() {
        let (mut code_sum, mut sum) = (simd.splat(0.0), simd.splat(0.0));
        for (quad, columns) in (half * QUADS / MAX_GROUPS_PER_CHUNK..).zip(columns.as_chunks_mut::<4>().0) {
            for (byte, column) in (0..).zip(columns) {
                let unrounded = simd.mul(*column, reciprocal);
                let rounded = simd.add(unrounded, simd.splat(ROUNDER));
                let bits = simd.and(simd.to_bits(rounded), simd.splat_int(0xff));
                words[quad] = simd.or(words[quad], simd.shift_left(bits, 8 * byte));
                let code = simd.sub(rounded, simd.splat(ROUNDER));
                (code_sum, sum) = (simd.add(code_sum, code), simd.add(sum, unrounded));
                // Of the value that the sum has, so that a group's middle and its two limbs cancel where they should.
                *column = simd.mul(simd.sub(unrounded, code), scale);
            }
        }
        let group = half * rounding.groups / MAX_GROUPS_PER_CHUNK;
        (code_sums[group], sums[group]) = (simd.add(code_sums[group], code_sum), simd.add(sums[group], sum));
    }

    words[QUADS] = simd.to_bits(scale);
    for group in 0..MAX_GROUPS_PER_CHUNK {
        let start = simd.mul_add(code_sums[group], simd.splat(-rounding.pivot as f32), simd.splat(ROUNDER));
        words[QUADS + 1 + group] = simd.sub_ints(simd.to_bits(start), simd.splat_int(ROUNDER.to_bits()));
        // A group's middle meets the true sum once, so later limbs have none.
        if is_first {
            words[QUADS + 1 + MAX_GROUPS_PER_CHUNK + group] = simd.to_bits(sums[group]);
        }
    }
    words
}
