//! The product on int8 activations.
//!
//! A chunk's codes are decoded into registers once and meet every token of the tile there. A lane is a row, so nothing
//! is summed across lanes, and a token's arithmetic is the same in any company.
//!
//! With `pivot` a code near the middle of the range, a group's weights are `scale * (code - pivot) + middle`. Only the
//! first term meets rounded activations; `middle` multiplies their true sum. So weights that lean to one side, as an
//! offset lets them, do not turn the activations' rounding into an error that all outputs share.

use super::codes::{Codes, each_byte};
use super::decode::{Chunk, Panel, ZeroPoints, for_each_chunk};
use super::layout::QUADS;
use super::quantize::{Quantized, Rounding};
use super::simd::Simd;
use std::array::from_ref;

/// The tokens whose dot products take turns, where each step waits for the one before.
const TOGETHER: usize = 4;

/// Whether codes of 8 bits may be taken as unsigned, which is faster, at the price of [`Rounding::largest_pair`].
pub const fn may_limit_pairs<S: Simd, C: Codes>() -> bool {
    S::SATURATES_PAIRS && C::BITS == 8 && C::IS_COARSE
}

/// What is added to codes so that [`Simd::dot`] can take them.
const fn bias<S: Simd, C: Codes>(limits_pairs: bool) -> i32 {
    if C::BITS == 8 && (!S::SIGNED_BYTES || limits_pairs) { 128 } else { 0 }
}

/// That of the activations which [`multiply`] takes.
pub fn rounding<S: Simd, C: Codes>(family: &C, groups: usize, pivot: i32, limits_pairs: bool) -> Rounding {
    let bias = bias::<S, C>(limits_pairs);
    let largest_pair = limits_pairs.then(|| i32::from(i16::MAX) / (family.largest() + bias));
    Rounding { groups, pivot: pivot + bias, largest_pair }
}

/// Adds the panel's product with each token to `sums`. `x` holds every token's first chunk, then their second...
#[inline(always)]
pub fn multiply<S: Simd, C: Codes, const GROUPS: usize, const LEANS: bool, const LIMITED: bool, const BRIEF: bool>(
    simd: S,
    family: &C,
    pivot: i32,
    panel: Panel,
    x: &[Quantized],
    sums: &mut [S::Floats],
) {
    let pivot_value = simd.splat((pivot - family.zero()) as f32);
    let mut x = x.chunks_exact(sums.len());
    for_each_chunk::<S, C, GROUPS, BRIEF>(
        simd,
        family,
        panel,
        if LEANS { ZeroPoints::Folded } else { ZeroPoints::Absent },
        #[inline(always)]
        |mut chunk| {
            for group in 0..GROUPS {
                chunk.offsets[group] = simd.mul_add(pivot_value, chunk.scales[group], chunk.offsets[group]);
            }
            for codes in &mut chunk.codes {
                *codes = simd.xor(*codes, simd.splat_int(each_byte(bias::<S, C>(LIMITED) as u32)));
            }
            let (x, mut done) = (x.next().expect("x has K columns"), 0);
            // Limited pairs leave the room that codes of 7 bits would.
            let bits = if LIMITED { 7 } else { C::BITS };
            if const { S::CHAINS_PRODUCTS && !BRIEF } {
                done = add_chunk::<S, GROUPS, LEANS, TOGETHER>(simd, bits, &chunk, x, sums);
            } else if const { S::IS_NATIVE && !BRIEF && GROUPS == 1 && C::BITS <= 5 } {
                done = add_chunk_late::<S, GROUPS, LEANS, 2>(simd, bits, &chunk, x, sums);
            } else if const { S::IS_NATIVE && !BRIEF } {
                // Wider codes and second groups leave no registers for a longer lag.
                add_chunk_late::<S, GROUPS, LEANS, 1>(simd, bits, &chunk, x, sums);
                return;
            }
            add_chunk::<S, GROUPS, LEANS, 1>(simd, bits, &chunk, &x[done..], &mut sums[done..]);
        },
    );
}

/// Takes `TOKENS` at a time, and returns how many that came to.
#[inline(always)]
fn add_chunk<S: Simd, const GROUPS: usize, const LEANS: bool, const TOKENS: usize>(
    simd: S,
    bits: usize,
    chunk: &Chunk<S, GROUPS>,
    x: &[Quantized],
    sums: &mut [S::Floats],
) -> usize {
    for (x, sums) in x.as_chunks::<TOKENS>().0.iter().zip(sums.as_chunks_mut::<TOKENS>().0) {
        let dots = dots(simd, bits, chunk, x);
        for token in 0..TOKENS {
            add_scaled::<S, GROUPS, LEANS>(simd, chunk, dots[token], &x[token], &mut sums[token]);
        }
    }
    x.len() / TOKENS * TOKENS
}

/// The same, but a token is scaled after the dot products of the one `LAG` further on. Right behind its own, the scaling
/// would wait in the processor's scheduler and crowd those out, for up to a fifth of the time on Zen 3.
#[inline(always)]
fn add_chunk_late<S: Simd, const GROUPS: usize, const LEANS: bool, const LAG: usize>(
    simd: S,
    bits: usize,
    chunk: &Chunk<S, GROUPS>,
    x: &[Quantized],
    sums: &mut [S::Floats],
) -> usize {
    let (x, sums) = (x.as_chunks::<LAG>().0, sums.as_chunks_mut::<LAG>().0);
    let Some(last) = x.len().checked_sub(1) else { return 0 };
    let mut waiting = dots(simd, bits, chunk, &x[0]);
    for (x, sums) in x.windows(2).zip(&mut *sums) {
        for token in 0..LAG {
            let [next] = dots(simd, bits, chunk, from_ref(&x[1][token]));
            add_scaled::<S, GROUPS, LEANS>(simd, chunk, waiting[token], &x[0][token], &mut sums[token]);
            waiting[token] = next;
        }
    }
    for token in 0..LAG {
        add_scaled::<S, GROUPS, LEANS>(simd, chunk, waiting[token], &x[last][token], &mut sums[last][token]);
    }
    x.len() * LAG
}

/// Of each token with each group.
#[inline(always)]
fn dots<S: Simd, const GROUPS: usize, const TOKENS: usize>(
    simd: S,
    bits: usize,
    chunk: &Chunk<S, GROUPS>,
    x: &[Quantized; TOKENS],
) -> [[S::Ints; GROUPS]; TOKENS] {
    let mut all = [[simd.splat_int(0); GROUPS]; TOKENS];
    for group in 0..GROUPS {
        let quads = group * QUADS / GROUPS..(group + 1) * QUADS / GROUPS;
        let (mut dots, mut codes) = ([simd.splat_int(0); TOKENS], [&x[0].codes[..]; TOKENS]);
        for token in 0..TOKENS {
            dots[token] = simd.splat_int(x[token].starts[group] as u32);
            codes[token] = &x[token].codes[quads.clone()];
        }
        simd.dot(bits, &chunk.codes[quads], codes, &mut dots);
        for (groups, dot) in all.iter_mut().zip(dots) {
            groups[group] = dot;
        }
    }
    all
}

/// The chunk's offsets are its groups' middles.
#[inline(always)]
fn add_scaled<S: Simd, const GROUPS: usize, const LEANS: bool>(
    simd: S,
    chunk: &Chunk<S, GROUPS>,
    dots: [S::Ints; GROUPS],
    x: &Quantized,
    sum: &mut S::Floats,
) {
    let mut product = simd.splat(-0.0);
    // The middles come first, since they wait for nothing.
    for group in 0..if LEANS { GROUPS } else { 0 } {
        product = simd.mul_add(chunk.offsets[group], simd.splat(x.sums[group]), product);
    }
    for (scale, dot) in chunk.scales.into_iter().zip(dots) {
        product = simd.mul_add(scale, simd.to_floats(dot), product);
    }
    *sum = simd.mul_add(product, simd.splat(x.scale), *sum);
}
