//! The main loop on cooperative matrices, whose layout is the driver's secret. So a crew decodes each quarter of its
//! strips into shared memory of its own, and loads it from there.
//!
//! On NVIDIA's driver a wait for one load waits for all. So weights are asked for only once the tokens have come.

use super::finish::{Output, finish};
use super::kernel::{Room, Work, sync_crew};
use super::plan::{TEAM, Tile};
use super::tokens::{Ahead, Staged};
use super::weights::{Packed, hold};
use crate::linear::fragment::Factors;
use crate::packed::{QUARTER, STRIP};
use crate::portable::values::{cell, load_matrix, zero_matrix};
use crate::ptx::U32x4;
use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

/// A crew's matrices along its rows, and along its tokens.
fn counts(tile: Tile) -> (usize, usize) {
    ((tile.strips * STRIP / tile.piece()) as usize, (tile.tokens / tile.piece()) as usize)
}

/// The quarters whose tokens a crew loads at once, before it decodes their weights. With none, it loads them as it goes.
fn early_quarters(tile: Tile) -> u32 {
    const MATRICES: u32 = 16;
    if tile.shares_tokens || tile.piece() < 16 { 0 } else { MATRICES / 4 / counts(tile).1 as u32 }
}

#[cube]
pub(super) fn multiply<C: Scalar, N: Size>(
    staged: &Staged<C, N>,
    records: &[U32x4],
    packed: &Packed,
    output: &mut Output,
    room: &mut Room<C, N>,
    work: &Work,
) {
    let (tile, side) = comptime![(work.tile, work.tile.piece() as usize)];
    let (bands, pieces) = comptime![counts(tile)];
    let span = comptime![early_quarters(tile)];
    let mut sums = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for _ in 0..comptime![bands * pieces] {
        sums.push(zero_matrix(comptime![side as u32]));
    }
    let own = UNIT_POS / comptime![tile.width] * comptime![tile.strips * STRIP * tile.pitch()];
    let mut ahead = Ahead::<C, N>::new(staged, work);
    let mut held = hold(packed, work);
    for chunk in range_stepped(work.slice, work.chunks, comptime![tile.slices]) {
        let (mut factors, mut early) = (Sequence::<Factors>::new(), Sequence::<Sequence<Matrix<f16>>>::new());
        #[unroll]
        for quarter in 0..4u32 {
            let buffer = comptime![quarter % tile.token_buffers() * tile.tokens * tile.pitch()];
            #[unroll]
            for step in 0..comptime![if quarter.is_multiple_of(span.max(1)) { 4 * span } else { 0 }] {
                let (at, cell) = (4 * chunk + comptime![quarter + step / 4], comptime![step % 4 * 2].runtime());
                early.push(tokens_of::<C, N>(staged, &*room, at, cell, work, 0u32));
            }
            sync_if(comptime![tile.shares_tokens && tile.token_buffers() == 1], tile);
            if comptime![tile.shares_tokens] {
                ahead.pass(&mut room.tokens, staged, 4 * chunk + quarter, work, buffer);
            }
            #[unroll]
            for strip in 0..held.len() {
                if comptime![quarter == 0] {
                    factors.push(held.index_mut(strip).factors(packed, chunk, work, comptime![span == 0]));
                }
                let pairs = held.index_mut(strip).quarter(packed, &factors[strip], chunk, work, quarter);
                let first = own + (work.strip + comptime![strip as u32]) * comptime![STRIP * tile.pitch()];
                store_strip::<C, N>(&mut room.weights, first, &pairs, tile);
            }
            sync_if(comptime![tile.shares_tokens], tile);
            if comptime![span > 0] {
                #[unroll]
                for step in 0..4u32 {
                    let tokens = &early[comptime![(4 * quarter + step) as usize]];
                    add_step::<C, N>(&sums, tokens, &*room, own + comptime![2 * step], tile);
                }
            } else {
                // Small matrices would make too long a program.
                #[unroll(comptime![side == 16])]
                for step in 0..comptime![QUARTER / side as u32] {
                    let cell = step * comptime![side as u32 / 8];
                    let tokens = tokens_of::<C, N>(staged, &*room, 4 * chunk + quarter, cell, work, buffer);
                    add_step::<C, N>(&sums, &tokens, &*room, own + cell, tile);
                }
            }
            if comptime![quarter + span == 4] {
                #[unroll]
                for strip in 0..held.len() {
                    held.index_mut(strip).advance(packed, chunk, work);
                }
            }
        }
    }

    let exponent = packed.exponent(work);
    for piece in 0..work.slots.div_ceil(comptime![side as u32]) {
        #[unroll]
        for known in 0..pieces {
            if piece == comptime![known as u32] {
                #[unroll]
                for band in 0..bands {
                    let first = work.first_sum(0u32) as usize + comptime![band * side];
                    let target = room.sums.slice_mut(first, comptime![tile.sum_floats() as usize].runtime());
                    let stride = comptime![tile.rows()].runtime();
                    cmma::store(target, &sums[comptime![known * bands + band]], stride, MatrixLayout::RowMajor);
                }
            }
        }
        finish(&room.sums, records, output, exponent, piece * comptime![side as u32], work);
        sync_cube();
    }
}

/// Waits for the whole block, or else for the crew.
#[cube]
fn sync_if(#[comptime] is_of_block: bool, #[comptime] tile: Tile) {
    if comptime![is_of_block] {
        sync_cube();
    } else {
        sync_crew(tile);
    }
}

/// A quad's two rows lie 8 apart, so that neighbouring quads store to different banks.
#[cube]
fn store_strip<C: Scalar, N: Size>(
    shared: &mut Shared<[Vector<C, N>]>,
    first: u32,
    pairs: &Sequence<u32>,
    #[comptime] tile: Tile,
) {
    let own = (first + UNIT_POS % TEAM / 4 * comptime![tile.pitch()] + UNIT_POS % 4 * 2) as usize;
    #[unroll]
    for index in 0..4usize {
        let (row, half) = comptime![(index / 2, index % 2)];
        let mut words = U32x4::empty();
        #[unroll]
        for word in 0..4usize {
            words.insert(word, pairs[comptime![(4 * half + word) * 2 + row]]);
        }
        shared[own + comptime![row * 8 * tile.pitch() as usize + half]] = cell::<C, N>(words);
    }
}

/// One side's worth of K, from a `cell` of the quarter on. Shared tokens start at cell `buffer`.
#[cube]
fn tokens_of<C: Scalar, N: Size>(
    staged: &Staged<C, N>,
    room: &Room<C, N>,
    quarter: u32,
    cell: u32,
    work: &Work,
    #[comptime] buffer: u32,
) -> Sequence<Matrix<f16>> {
    let (tile, side, pitch) = comptime![(work.tile, work.tile.piece(), work.tile.pitch())];
    let mut pieces = Sequence::<Matrix<f16>>::new();
    #[unroll]
    for piece in 0..comptime![counts(tile).1] {
        let token = comptime![piece as u32 * side];
        pieces.push(if comptime![tile.shares_tokens] {
            let first = cell + comptime![buffer + token * pitch];
            load_matrix::<C, N>(&room.tokens, first, pitch, MatrixIdent::A, true, side)
        } else {
            let first = staged.at(quarter, token, cell, work) as u32;
            load_matrix::<C, N>(&staged.runs, first, 2u32, MatrixIdent::A, true, side)
        });
    }
    pieces
}

/// Those tokens meet the crew's weights from their `first` cell on.
#[cube]
fn add_step<C: Scalar, N: Size>(
    sums: &Sequence<Matrix<f32>>,
    tokens: &Sequence<Matrix<f16>>,
    room: &Room<C, N>,
    first: u32,
    #[comptime] tile: Tile,
) {
    let (side, pitch, bands) = comptime![(tile.piece(), tile.pitch(), counts(tile).0)];
    let mut weights = Sequence::<Matrix<f16>>::new();
    #[unroll]
    for band in 0..bands {
        let first = first + comptime![band as u32 * side * pitch];
        weights.push(load_matrix::<C, N>(&room.weights, first, pitch, MatrixIdent::B, false, side));
    }
    #[unroll]
    for piece in 0..tokens.len() {
        #[unroll]
        for band in 0..bands {
            let sum = &sums[comptime![piece * bands + band]];
            cmma::execute(&tokens[piece], &weights[band], sum, sum);
        }
    }
}
