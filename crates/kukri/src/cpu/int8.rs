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
use super::quantize::Quantized;
use super::simd::Simd;

/// The tokens whose dot products take turns, where each step waits for the one before.
const TOGETHER: usize = 4;

/// What is added to codes so that [`Simd::dot`] can take them.
pub const fn bias<S: Simd, C: Codes>() -> i32 {
    if C::BITS == 8 && !S::SIGNED_BYTES { 128 } else { 0 }
}

/// Adds the panel's product with each token to `sums`. `x` holds every token's first chunk, then their second...
#[inline(always)]
pub fn multiply<S: Simd, C: Codes, const GROUPS: usize, const LEANS: bool, const BRIEF: bool>(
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
                *codes = simd.xor(*codes, simd.splat_int(each_byte(bias::<S, C>() as u32)));
            }
            let (x, mut done) = (x.next().expect("x has K columns"), 0);
            if const { S::CHAINS_PRODUCTS && !BRIEF } {
                done = add_chunk::<S, GROUPS, LEANS, TOGETHER>(simd, C::BITS, &chunk, x, sums);
            }
            add_chunk::<S, GROUPS, LEANS, 1>(simd, C::BITS, &chunk, &x[done..], &mut sums[done..]);
        },
    );
}

/// Takes `TOKENS` at a time, and returns how many that came to. The chunk's offsets are its groups' middles.
#[inline(always)]
fn add_chunk<S: Simd, const GROUPS: usize, const LEANS: bool, const TOKENS: usize>(
    simd: S,
    bits: usize,
    chunk: &Chunk<S, GROUPS>,
    x: &[Quantized],
    sums: &mut [S::Floats],
) -> usize {
    for (x, sums) in x.as_chunks::<TOKENS>().0.iter().zip(sums.as_chunks_mut::<TOKENS>().0) {
        let mut products = [simd.splat(-0.0); TOKENS];
        for group in 0..GROUPS {
            let quads = group * QUADS / GROUPS..(group + 1) * QUADS / GROUPS;
            let (mut dots, mut codes) = ([simd.splat_int(0); TOKENS], [&x[0].codes[..]; TOKENS]);
            for token in 0..TOKENS {
                dots[token] = simd.splat_int(x[token].starts[group] as u32);
                codes[token] = &x[token].codes[quads.clone()];
            }
            simd.dot(bits, &chunk.codes[quads], codes, &mut dots);
            for (token, product) in products.iter_mut().enumerate() {
                *product = simd.mul_add(chunk.scales[group], simd.to_floats(dots[token]), *product);
                if LEANS {
                    *product = simd.mul_add(chunk.offsets[group], simd.splat(x[token].sums[group]), *product);
                }
            }
        }
        for token in 0..TOKENS {
            sums[token] = simd.mul_add(products[token], simd.splat(x[token].scale), sums[token]);
        }
    }
    x.len() / TOKENS * TOKENS
}
