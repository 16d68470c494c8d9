//! Exact weights, a few chunks at a time, and the product with them in true f32.

use super::codes::Codes;
use super::decode::{Panel, ZeroPoints, for_each_chunk};
use super::layout::{CHUNK, QUADS};
use super::simd::{MAX_LANES, Simd};
use bytemuck::{bytes_of, cast, cast_slice, cast_slice_mut};

/// Takes the next few chunks of a panel, as a vector for each column: enough that the call costs little, and few enough
/// to stay in the first cache.
pub type Visitor<'a> = dyn FnMut(&[f32]) + 'a;
pub const CHUNKS_PER_VISIT: usize = 4;

/// Independent sums for each token, to cover the latency of a multiply-add.
pub const CHAINS: usize = 2;
/// In a chunk. Each has a column for every chain.
pub const STEPS: usize = CHUNK / CHAINS;
/// The tokens that share each load of a weight.
const TOGETHER: usize = 4;

/// Calls `visit` on the chunks from left to right.
#[inline(always)]
pub fn expand<S: Simd, C: Codes, const GROUPS: usize>(simd: S, codes: &C, panel: Panel, visit: &mut Visitor) {
    // Flipping a signed byte's top bit adds 128 to it.
    let sign = if C::BITS == 8 { 0x80 } else { 0 };
    let (mut chunks, mut count) = ([[simd.splat(0.0); CHUNK]; CHUNKS_PER_VISIT], 0);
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
                    *weight = simd.add(simd.mul(simd.sub(code, zero), chunk.scales[group]), chunk.offsets[group]);
                }
            }
            count = (count + 1) % CHUNKS_PER_VISIT;
            if count == 0 {
                visit(cast_slice(chunks.as_flattened()));
            }
        },
    );
    visit(cast_slice(chunks[..count].as_flattened()));
}

/// Adds the chunks' product with each token to `sums`. Kahan's `compensations` keep the error from growing with K.
///
/// `read` gives the weights of a step's columns: a vector for each, or if they are `PAIRED` both of the first row, then
/// both of the second... `x` holds every token's first chunk, then their second...
#[inline(always)]
pub fn accumulate<S: Simd, Step, const PAIRED: bool>(
    simd: S,
    chunks: &[[Step; STEPS]],
    mut read: impl FnMut(&Step) -> [S::Floats; CHAINS],
    x: &[[f32; CHUNK]],
    sums: &mut [f32],
    compensations: &mut [f32],
) {
    let (sums, compensations) = (cast_slice_mut(sums), cast_slice_mut(compensations));
    let done = add_chunks::<S, _, PAIRED, TOGETHER>(simd, chunks, &mut read, x, 0, sums, compensations);
    let done = add_chunks::<S, _, PAIRED, 2>(simd, chunks, &mut read, x, done, sums, compensations);
    add_chunks::<S, _, PAIRED, 1>(simd, chunks, &mut read, x, done, sums, compensations);
}

/// How often [`accumulate`] reads each step.
pub fn passes(tokens: usize) -> usize {
    tokens / TOGETHER + (tokens % TOGETHER).div_ceil(2)
}

/// Takes `TOKENS` at a time from the `first` on, and returns where that ended.
#[inline(always)]
fn add_chunks<S: Simd, Step, const PAIRED: bool, const TOKENS: usize>(
    simd: S,
    chunks: &[[Step; STEPS]],
    read: &mut impl FnMut(&Step) -> [S::Floats; CHAINS],
    x: &[[f32; CHUNK]],
    mut first: usize,
    sums: &mut [S::Floats],
    compensations: &mut [S::Floats],
) -> usize {
    let width = sums.len();
    let totals =
        sums[first..].as_chunks_mut::<TOKENS>().0.iter_mut().zip(compensations[first..].as_chunks_mut::<TOKENS>().0);
    for (sums, compensations) in totals {
        let mut chains = [[simd.splat(0.0); TOKENS]; CHAINS];
        for (index, weights) in chunks.iter().enumerate() {
            let x = &x[index * width + first..][..TOKENS];
            for (step, weights) in weights.iter().enumerate() {
                let weights = read(weights);
                for chain in 0..CHAINS {
                    for (sum, x) in chains[chain].iter_mut().zip(x) {
                        let x = match PAIRED {
                            true => simd.f32s(bytes_of(
                                &[cast::<[f32; CHAINS], f64>(x.as_chunks().0[step]); MAX_LANES / CHAINS],
                            )),
                            false => simd.splat(x[step * CHAINS + chain]),
                        };
                        *sum = simd.mul_add(weights[chain], x, *sum);
                    }
                }
            }
        }
        first += TOKENS;
        for token in 0..TOKENS {
            let both = [chains[0][token], chains[1][token]];
            let [even, odd] = if PAIRED { unpair(simd, both) } else { both };
            let term = simd.add(simd.add(even, odd), compensations[token]);
            let total = simd.add(sums[token], term);
            compensations[token] = simd.sub(term, simd.sub(total, sums[token]));
            sums[token] = total;
        }
    }
    first
}

#[inline(always)]
fn unpair<S: Simd>(simd: S, paired: [S::Floats; CHAINS]) -> [S::Floats; CHAINS] {
    let mut apart = [simd.splat(0.0); CHAINS];
    let (evens, odds) = cast_slice_mut::<_, f32>(&mut apart).split_at_mut(S::LANES);
    for (lane, &pair) in cast_slice::<_, [f32; CHAINS]>(&paired).iter().enumerate() {
        [evens[lane], odds[lane]] = pair;
    }
    apart
}
