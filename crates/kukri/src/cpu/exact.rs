//! Exact weights, a few chunks at a time, and the product with them in true f32.

use super::codes::Codes;
use super::decode::{Panel, ZeroPoints, for_each_chunk};
use super::layout::{CHUNK, QUADS};
use super::simd::{Lanes, Simd};
use std::array::{from_mut, from_ref};

/// The weights of each column of a chunk.
pub type Expanded = [Lanes; CHUNK];

/// Takes the next few chunks of a panel: enough that the call costs little, and few enough to stay in the first cache.
pub type Visitor<'a> = dyn FnMut(&[Expanded]) + 'a;
pub const CHUNKS_PER_VISIT: usize = 4;

/// Independent sums within a chunk, to cover the latency of a multiply-add.
const CHAINS: usize = 4;

/// Calls `visit` on the chunks from left to right.
#[inline(always)]
pub fn expand<S: Simd, C: Codes, const GROUPS: usize>(simd: S, codes: &C, panel: Panel, visit: &mut Visitor) {
    // Flipping a signed byte's top bit adds 128 to it.
    let sign = if C::BITS == 8 { 0x80 } else { 0 };
    let (mut chunks, mut count) = ([[Lanes::default(); CHUNK]; CHUNKS_PER_VISIT], 0);
    for_each_chunk::<S, C, GROUPS, false>(
        simd,
        codes,
        panel,
        ZeroPoints::Kept,
        #[inline(always)]
        |chunk| {
            for (quad, weights) in chunks[count].as_chunks_mut::<4>().0.iter_mut().enumerate() {
                let group = quad * GROUPS / QUADS;
                let bytes = simd.xor(chunk.codes[quad], simd.splat_int(sign * 0x0101_0101));
                let zero = simd.add(chunk.zeros[group], simd.splat(sign as f32));
                for (byte, weight) in weights.iter_mut().enumerate() {
                    let code = simd.to_floats(simd.and(simd.shift_right(bytes, 8 * byte as u32), simd.splat_int(0xff)));
                    // Rounded twice, as the formats' own libraries do.
                    *weight =
                        simd.store(simd.add(simd.mul(simd.sub(code, zero), chunk.scales[group]), chunk.offsets[group]));
                }
            }
            count = (count + 1) % CHUNKS_PER_VISIT;
            if count == 0 {
                visit(&chunks);
            }
        },
    );
    visit(&chunks[..count]);
}

/// Adds the chunks' product with each token to `sums`. Kahan's `compensations` keep the error from growing with K.
///
/// `x` holds every token's first chunk, then their second...
#[inline(always)]
pub fn accumulate<S: Simd>(
    simd: S,
    chunks: &[Expanded],
    x: &[[f32; CHUNK]],
    sums: &mut [Lanes],
    compensations: &mut [Lanes],
) {
    for (weights, x) in chunks.iter().zip(x.chunks_exact(sums.len())) {
        // Two tokens share each load of a weight.
        let ((x, last_x), (sums, last_sum)) = (x.as_chunks(), sums.as_chunks_mut());
        let (compensations, last_compensation) = compensations.as_chunks_mut();
        for (x, (sums, compensations)) in x.iter().zip(sums.iter_mut().zip(compensations)) {
            add_chunk::<S, 2>(simd, weights, x, sums, compensations);
        }
        if let ([x], [sum], [compensation]) = (last_x, last_sum, last_compensation) {
            add_chunk(simd, weights, from_ref(x), from_mut(sum), from_mut(compensation));
        }
    }
}

#[inline(always)]
fn add_chunk<S: Simd, const TOKENS: usize>(
    simd: S,
    weights: &Expanded,
    x: &[[f32; CHUNK]; TOKENS],
    sums: &mut [Lanes; TOKENS],
    compensations: &mut [Lanes; TOKENS],
) {
    let mut chains = [[simd.splat(0.0); CHAINS]; TOKENS];
    for token in 0..TOKENS {
        chains[token][0] = simd.load(&compensations[token]);
    }
    for step in 0..CHUNK / CHAINS {
        for chain in 0..CHAINS {
            let column = step * CHAINS + chain;
            let weight = simd.load(&weights[column]);
            for (chains, x) in chains.iter_mut().zip(x) {
                chains[chain] = simd.mul_add(weight, simd.splat(x[column]), chains[chain]);
            }
        }
    }
    for ([a, b, c, d], (sum, compensation)) in chains.into_iter().zip(sums.iter_mut().zip(compensations)) {
        let term = simd.add(simd.add(a, b), simd.add(c, d));
        let total = simd.add(simd.load(sum), term);
        *compensation = simd.store(simd.sub(term, simd.sub(total, simd.load(sum))));
        *sum = simd.store(total);
    }
}
