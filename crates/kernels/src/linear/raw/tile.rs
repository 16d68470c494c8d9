//! One tile of raw rows in shared memory, times the tokens.
//!
//! Nobody has surveyed the weights, so each tile finds its own gain, and its sums are brought back to scale at once.

use super::Kernel;
use super::fetcher::{Fetcher, Source, row_place};
use crate::Target;
use crate::linear::epilogue::PIECE_TOKENS;
use crate::linear::fragment::{Factors, decode, factors_of, quarter_of};
use crate::linear::gain::{gain_exponent, power_of_two, reach_of};
use crate::packed::gather::{Share, assemble, of_lane};
use crate::packed::{QUARTER, STRIP};
use crate::ptx::unaligned::{GRANULE_BYTES, load_settled, settled};
use crate::ptx::*;
use cubecl::prelude::*;
use kukri_formats::description::Home;

/// Sums that take the steps in turn, to hide the tensor core's latency.
const CHAINS: usize = 2;

/// A quad's two rows of a tile.
#[derive(CubeType)]
pub struct TileRows {
    /// In shared memory.
    blocks: Sequence<u32>,
    /// In global memory.
    headers: Sequence<u64>,
}

#[cube]
impl TileRows {
    pub fn new(
        source: &Source,
        stage: u32,
        step: &Fetcher,
        strip: u32,
        slice: u32,
        #[comptime] kernel: Kernel,
    ) -> TileRows {
        let (tile, layout) = comptime![(kernel.tile, kernel.decoder.layout)];
        let (mut blocks, mut headers) = (Sequence::<u32>::new(), Sequence::<u64>::new());
        #[unroll]
        for second in 0..2u32 {
            let own = strip * STRIP + lane_index() / 4 * 2 + second;
            let row = step.first_strip * STRIP + own;
            let skipped = source.blocks(row, step.first_chunk, tile, layout).start as u32 % GRANULE_BYTES;
            blocks.push(stage + row_place(own, tile, layout) + skipped + slice * comptime![layout.chunk_file_bytes()]);
            if comptime![layout.description().row_header_bytes > 0] {
                headers.push(settled::<u64>(source.row(row) as u64));
            }
        }
        TileRows { blocks, headers }
    }

    /// The lane's words of the tile, as packing would leave them.
    fn gather(&self, #[comptime] share: Share, #[comptime] kernel: Kernel) -> Sequence<u32> {
        let gather =
            comptime![kernel.decoder.layout.gather(share, &[4, 2, 1][2 - kernel.alignment.ilog2() as usize..])];
        let (place, mut loaded) = (lane_index() % 4, Sequence::<u32>::new());
        #[unroll]
        for index in 0..comptime![gather.windows.len()] {
            let window = comptime![gather.windows[index]];
            let (row, start, bytes) = comptime![(window.row as usize, window.start, window.bytes)];
            if comptime![window.home == Home::Block] {
                let own = self.blocks[row] + of_lane(place, comptime![window.offsets]);
                loaded.push(load_settled::<u32>(own, start, bytes));
            } else {
                loaded.push(load_settled::<u64>(self.headers[row], start, bytes));
            }
        }
        assemble(&loaded, place, comptime![&gather], Target::Cuda)
    }
}

/// The tile's true sums, apart from the tokens' own scales. `count` tokens lie in shared memory from `tokens` on.
#[cube]
pub fn multiply(rows: &TileRows, codebook: u32, tokens: u32, count: u32, #[comptime] kernel: Kernel) -> Array<F32x4> {
    let (decoder, pieces) = comptime![(kernel.decoder, kernel.tile.pieces as usize)];
    // Tokens past the last read the last one again: a tensor core keeps its columns apart.
    let mut lines = Sequence::<u32>::new();
    #[unroll]
    for piece in 0..pieces {
        let token = min(lane_index() % 8 + comptime![piece as u32 * PIECE_TOKENS], count - 1);
        lines.push(tokens + token * comptime![kernel.tile.token_pitch()] + lane_index() / 8 * 16);
    }
    let header = rows.gather(comptime![Share::Header], kernel);
    let mut totals = Array::<F32x4>::new(pieces);
    // Dense weights are their own reach, and registers hold only a quarter of them.
    let quarters = comptime![if decoder.is_dense() && decoder.takes_gain() { 1u32 } else { 4 }];
    #[unroll]
    for run in 0..comptime![4 / quarters] {
        let mut exponent = 0i32;
        if comptime![decoder.takes_gain()] {
            let floats =
                rows.gather(comptime![if decoder.is_dense() { Share::Codes(run) } else { Share::Header }], kernel);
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
    #[comptime] kernel: Kernel,
) {
    let decoder = comptime![kernel.decoder];
    let codes = rows.gather(comptime![Share::Codes(quarter)], kernel);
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
