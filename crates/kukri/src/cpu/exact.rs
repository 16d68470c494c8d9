//! The product in true f32, and dequantization.

use super::decode::for_each_chunk;
use super::layout::CHUNK;
use super::packed::Panel;
use super::simd::{LANES, Lanes, Simd};

/// Takes the first column of a chunk, and its values row by row.
pub type ChunkWriter<'a> = dyn FnMut(usize, &[[f32; CHUNK]; LANES]) + 'a;

/// Independent sums within a chunk, to cover the latency of a multiply-add.
const CHAINS: usize = 4;

/// Adds the panel's product with each token to `sums`. `x` holds every token's first chunk, then their second...
#[inline(always)]
pub fn multiply<S: Simd, const BITS: usize, const GROUPS: usize>(
    simd: S,
    panel: Panel,
    x: &[[f32; CHUNK]],
    sums: &mut [Lanes],
) {
    // Kahan's summation across chunks keeps the error from growing with K.
    let mut compensations = vec![Lanes::default(); sums.len()];
    let mut x = x.chunks_exact(sums.len());
    for_each_chunk::<S, BITS, GROUPS>(
        simd,
        panel,
        #[inline(always)]
        |chunk| {
            let weights = chunk.dequantize(simd, panel.layout.code_zero);
            let totals = sums.iter_mut().zip(&mut compensations);
            for (x, (sum, compensation)) in x.next().expect("x has K columns").iter().zip(totals) {
                let mut chains = [simd.load(compensation), simd.splat(0.0), simd.splat(0.0), simd.splat(0.0)];
                for (weights, x) in weights.as_chunks::<CHAINS>().0.iter().zip(x.as_chunks::<CHAINS>().0) {
                    for chain in 0..CHAINS {
                        chains[chain] = simd.mul_add(weights[chain], simd.splat(x[chain]), chains[chain]);
                    }
                }
                let term = simd.add(simd.add(chains[0], chains[1]), simd.add(chains[2], chains[3]));
                let total = simd.add(simd.load(sum), term);
                *compensation = simd.store(simd.sub(term, simd.sub(total, simd.load(sum))));
                *sum = simd.store(total);
            }
        },
    );
}

#[inline(always)]
pub fn dequantize<S: Simd, const BITS: usize, const GROUPS: usize>(simd: S, panel: Panel, write: &mut ChunkWriter) {
    let (mut first_column, mut rows) = (0, [[0.0; CHUNK]; LANES]);
    for_each_chunk::<S, BITS, GROUPS>(
        simd,
        panel,
        #[inline(always)]
        |chunk| {
            for (column, &weights) in chunk.dequantize(simd, panel.layout.code_zero).iter().enumerate() {
                rows.iter_mut().zip(simd.store(weights).0).for_each(|(row, weight)| row[column] = weight);
            }
            write(first_column, &rows);
            first_column += CHUNK;
        },
    );
}
