//! Exact weights, a chunk at a time, and the product with them in true f32.

use super::codes::Codes;
use super::decode::{Panel, ZeroPoints, for_each_chunk};
use super::layout::{CHUNK, QUADS};
use super::simd::{Lanes, Simd};

/// The weights of each column of a chunk.
pub type Expanded = [Lanes; CHUNK];

/// Independent sums within a chunk, to cover the latency of a multiply-add.
const CHAINS: usize = 4;

/// Calls `visit` on each chunk from left to right.
#[inline(always)]
pub fn expand<S: Simd, C: Codes, const GROUPS: usize>(
    simd: S,
    codes: &C,
    panel: Panel,
    visit: &mut dyn FnMut(&Expanded),
) {
    // Flipping a signed byte's top bit adds 128 to it.
    let sign = if C::BITS == 8 { 0x80 } else { 0 };
    let mut weights = [Lanes::default(); CHUNK];
    for_each_chunk::<S, C, GROUPS>(
        simd,
        codes,
        panel,
        ZeroPoints::Kept,
        #[inline(always)]
        |chunk| {
            for (quad, weights) in weights.as_chunks_mut::<4>().0.iter_mut().enumerate() {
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
            visit(&weights);
        },
    );
}

/// Adds a chunk's product with each token to `sums`. Kahan's `compensations` keep the error from growing with K.
#[inline(always)]
pub fn accumulate<S: Simd>(
    simd: S,
    weights: &Expanded,
    x: &[[f32; CHUNK]],
    sums: &mut [Lanes],
    compensations: &mut [Lanes],
) {
    for (x, (sum, compensation)) in x.iter().zip(sums.iter_mut().zip(compensations)) {
        let mut chains = [simd.load(compensation), simd.splat(0.0), simd.splat(0.0), simd.splat(0.0)];
        for (weights, x) in weights.as_chunks::<CHAINS>().0.iter().zip(x.as_chunks::<CHAINS>().0) {
            for chain in 0..CHAINS {
                chains[chain] = simd.mul_add(simd.load(&weights[chain]), simd.splat(x[chain]), chains[chain]);
            }
        }
        let term = simd.add(simd.add(chains[0], chains[1]), simd.add(chains[2], chains[3]));
        let total = simd.add(simd.load(sum), term);
        *compensation = simd.store(simd.sub(term, simd.sub(total, simd.load(sum))));
        *sum = simd.store(total);
    }
}
