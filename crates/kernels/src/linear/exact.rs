//! The product in true f32, without tensor cores.
//!
//! A block takes one strip and one piece of tokens, and its warps take quarters of a tile in turn.

use super::Product;
use super::epilogue::{Epilogue, PIECE_TOKENS, load_values};
use super::job::Job;
use super::reduction::{self, Reduction};
use crate::packed::exact::exact_weights;
use crate::packed::{Layout, QUARTER};
use crate::ptx::*;
use crate::{Shape, Target};
use cubecl::prelude::*;
use kukri_formats::DType;

const WARPS: u32 = 8;
const TOKENS: usize = PIECE_TOKENS as usize;
pub(super) const REDUCTION: Reduction = Reduction { strips: 1, pieces: 1, slices: WARPS, blocks: 1, warps: WARPS };

/// Reads activations that were staged as f32, padded to whole chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExactKernel {
    pub layout: Layout,
    pub epilogue: Epilogue,
}

impl ExactKernel {
    pub(crate) fn shape() -> Shape {
        Shape { buffers: 2, ..Shape::new("kukri_exact", WARPS * 32, 2) }
    }
}

#[cube]
pub fn exact(tiles: &[u32], codebook: &[u32], product: &Product, #[comptime] kernel: ExactKernel) {
    launch_dependents();
    wait_for_previous_kernel();
    let job = product.job(CUBE_POS_X / product.strips, PIECE_TOKENS, comptime![kernel.epilogue.listed]);
    if job.has_tokens() {
        let first_tile =
            ((job.product.weights - product.weights) / comptime![kernel.layout.tile_bytes() as u64]) as usize;
        multiply(tiles, codebook, first_tile, &job, kernel);
    }
}

#[cube]
fn multiply(tiles: &[u32], codebook: &[u32], first_tile: usize, job: &Job, #[comptime] kernel: ExactKernel) {
    let (product, first_token) = (&job.product, job.first_token);
    let (strip, warp, lane) = (CUBE_POS_X % product.strips, warp_index(), lane_index());
    // Row-major: the quad's two rows by the piece's tokens.
    let mut sums = Array::<f32>::new(comptime![2 * TOKENS]);
    #[unroll]
    for i in 0..comptime![2 * TOKENS] {
        sums[i] = 0f32;
    }
    for quarter in range_stepped(warp, product.chunks * 4, WARPS) {
        let tile = first_tile + (quarter / 4) as usize * product.all_strips as usize + strip as usize;
        let weights = exact_weights(tiles, codebook, tile, quarter % 4, lane, comptime![kernel.layout], Target::Cuda);
        let column = quarter * QUARTER + lane % 4 * 2;
        #[unroll]
        for index in 0..TOKENS {
            let token = first_token + comptime![index as u32];
            if token < product.output.m {
                add_quarter(&mut sums, &weights, product.input.x.at(token, column), index);
            }
        }
    }

    let mut piece = F32x4::new(0f32);
    #[unroll]
    for i in 0..comptime![2 * TOKENS] {
        let pair_total = sums[i] + f32::reinterpret(shuffle(u32::reinterpret(sums[i]), lane ^ 1, 4u32));
        let total = pair_total + f32::reinterpret(shuffle(u32::reinterpret(pair_total), lane ^ 2, 4u32));
        if lane % 4 == comptime![(i % TOKENS / 2) as u32] {
            piece.insert(comptime![i / TOKENS * 2 + i % 2], total);
        }
    }
    let mut pieces = Sequence::<F32x4>::new();
    pieces.push(piece);
    let shared = declare_shared();
    reduction::send(shared, &pieces, 0u32, warp, REDUCTION);
    reduction::finish(shared, &product.output, strip, 1u32, first_token, REDUCTION, comptime![kernel.epilogue]);
}

/// Sums the quarter apart first, which keeps the rounding error low on long rows.
#[cube]
fn add_quarter(sums: &mut Array<f32>, weights: &Array<f32>, x: u64, #[comptime] token: usize) {
    let mut inputs = Sequence::<f32>::new();
    #[unroll]
    for load in 0..8u32 {
        load_values(&mut inputs, x + comptime![u64::from(8 * load) * 4], 2u32, DType::F32);
    }
    #[unroll]
    for row in 0..2usize {
        let mut sum = 0f32;
        #[unroll]
        for i in 0..16usize {
            sum = fma(weights[comptime![i / 2 * 4 + row * 2 + i % 2]], inputs[i], sum);
        }
        sums[comptime![row * TOKENS + token]] += sum;
    }
}
