//! One tile of raw rows in shared memory, times the tokens.
//!
//! Nobody has surveyed the weights, so each tile finds its own gain, and its sums are brought back to scale at once.

use super::ProductKernel;
use super::rows::TileRows;
use crate::Target;
use crate::linear::epilogue::PIECE_TOKENS;
use crate::linear::fragment::{Factors, decode, factors_of, quarter_of};
use crate::linear::gain::{gain_exponent, power_of_two, reach_of};
use crate::packed::QUARTER;
use crate::packed::gather::Share;
use crate::ptx::*;
use cubecl::prelude::*;

/// Sums that take the steps in turn, to hide the tensor core's latency.
const CHAINS: usize = 2;

/// The tile's true sums, apart from the tokens' own scales. `count` tokens lie in shared memory from `tokens` on.
#[cube]
pub fn multiply(
    rows: &TileRows,
    codebook: u32,
    tokens: u32,
    count: u32,
    #[comptime] kernel: ProductKernel,
) -> Array<F32x4> {
    let (decoder, pieces) = comptime![(kernel.decoder, kernel.tile.pieces as usize)];
    // Tokens past the last read the last one again: a tensor core keeps its columns apart.
    let mut lines = Sequence::<u32>::new();
    #[unroll]
    for piece in 0..pieces {
        let token = min(lane_index() % 8 + comptime![piece as u32 * PIECE_TOKENS], count - 1);
        lines.push(tokens + token * comptime![kernel.tile.token_pitch()] + lane_index() / 8 * 16);
    }
    let header = rows.gather(comptime![Share::Header]);
    let mut totals = Array::<F32x4>::new(pieces);
    // Dense weights are their own reach, and registers hold only a quarter of them.
    let quarters = comptime![if decoder.is_dense() && decoder.takes_gain() { 1u32 } else { 4 }];
    #[unroll]
    for run in 0..comptime![4 / quarters] {
        let mut exponent = 0i32;
        if comptime![decoder.takes_gain()] {
            let floats = rows.gather(comptime![if decoder.is_dense() { Share::Codes(run) } else { Share::Header }]);
            exponent = gain_exponent(warp_max(reach_of(&floats, comptime![decoder.layout], Target::Cuda)));
        }
        let factors = factors_of(header.clone(), codebook, power_of_two(exponent), decoder);
        let mut sums = Array::<F32x4>::new(comptime![pieces * CHAINS]);
        #[unroll]
        for index in 0..comptime![pieces * CHAINS] {
            sums[index] = F32x4::new(0f32);
        }
        #[unroll]
        for quarter in 0..quarters {
            add_quarter(&mut sums, rows, &factors, &lines, comptime![run * quarters + quarter], kernel);
        }
        let undoing = F32x4::new(power_of_two(comptime![decoder.lost_exponent()] - exponent));
        #[unroll]
        for piece in 0..pieces {
            let sum = (sums[comptime![piece * CHAINS]] + sums[comptime![piece * CHAINS + 1]]) * undoing;
            totals[piece] = if comptime![run == 0] { sum } else { totals[piece] + sum };
        }
    }
    totals
}

#[cube]
fn add_quarter(
    sums: &mut Array<F32x4>,
    rows: &TileRows,
    factors: &Factors,
    lines: &Sequence<u32>,
    #[comptime] quarter: u32,
    #[comptime] kernel: ProductKernel,
) {
    let decoder = comptime![kernel.decoder];
    let codes = rows.gather(comptime![Share::Codes(quarter)]);
    let fragments = decode(&quarter_of(codes, factors, quarter, decoder), decoder);
    #[unroll]
    for half in 0..2usize {
        #[unroll]
        for piece in 0..lines.len() {
            let operand = load_matrices(lines[piece] + comptime![(2 * quarter + half as u32) * QUARTER]);
            #[unroll]
            for step in 0..2usize {
                let (low, high) = (operand.extract(comptime![2 * step]), operand.extract(comptime![2 * step + 1]));
                let sum = comptime![piece * CHAINS + step];
                sums[sum] = mma(fragments[comptime![2 * half + step]], low, high, sums[sum], comptime![decoder.half]);
            }
        }
    }
}
