//! The main loop on cooperative matrices. A crew keeps a side's worth of queries and their sums in matrices, and the
//! block brings each tile of keys, and then of values, to shared memory as f16.
//!
//! No thread knows which part of a matrix it holds, so the scores pass through shared memory to the few lanes that own
//! a row. Correcting the sums takes the same detour, so a row's base moves only when a weight would near f16's limit.

mod cache;
mod products;
mod queries;
mod room;
mod scores;

use super::Inputs;
use super::item::{Item, NO_BASE};
use super::output::Output;
use super::plan::MatrixTile;
use super::source::{CHUNK, Chunk};
use crate::layer::combine::{Combine, floats_across};
use crate::portable::values::zero_matrix;
use crate::ptx::F32x4;
use cache::{fetch, put};
use cubecl::cmma::Matrix;
use cubecl::prelude::*;
use products::{correct, multiply_keys, multiply_values, spill};
use queries::stage_queries;
use room::{Room, own_float, own_lane, own_row};
use scores::{score, survey, weigh};

/// How far a score may lie above its row's base. The weight is then 22,026.
const HEADROOM: f32 = 10.0;

#[cube]
pub(super) fn attend<C: Scalar, N: Size>(inputs: &Inputs, output: &mut Output, #[comptime] tile: MatrixTile) {
    let (variant, side, keys) = comptime![(inputs.variant, tile.side, tile.keys)];
    let (is_masked, any_seen, any_moved) = comptime![(variant.mask.is_some(), keys as usize, keys as usize + 1)];
    let mut room = Room::<C, N> {
        rows: Shared::<[Vector<C, N>]>::new_aligned_slice(comptime![tile.row_cells(variant) as usize], 16usize),
        weights: Shared::<[Vector<C, N>]>::new_aligned_slice(comptime![tile.weight_cells() as usize], 16usize),
        floats: Shared::<[F32x4]>::new_aligned_slice(comptime![tile.float_cells() as usize], 16usize),
        factors: Shared::<[f32]>::new_slice(comptime![tile.rows() as usize]),
        marks: Shared::<[u32]>::new_slice(comptime![tile.marks() as usize]),
    };
    for mark in range_stepped(UNIT_POS, comptime![tile.marks()].runtime(), comptime![tile.threads()]) {
        room.marks[mark as usize] = 0;
    }
    let item = Item::new(inputs, &*output);
    let queries = stage_queries::<C, N>(&mut room, &item, inputs, &*output, tile);
    let (row, factor) = (item.row(own_row(tile), inputs, &*output), room.factors[own_row(tile) as usize]);
    let mut sums = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for _ in 0..comptime![variant.v.size / side] {
        sums.push(zero_matrix(side));
    }
    let mut base = NO_BASE.runtime();
    let mut total = 0f32;

    let start = item.first / CHUNK * CHUNK + item.split * keys;
    for first in range_stepped(start, item.end, output.shape.splits.value * keys) {
        let (mark, mut masks) = (first + keys, Sequence::<Chunk>::new());
        if comptime![is_masked] {
            sync_cube();
            survey(&mut room.marks, &mut masks, &row, first, inputs, tile);
            sync_cube();
        }
        if comptime![!is_masked] || room.marks[any_seen] == mark {
            let chunks = fetch(&inputs.k, &item, first, inputs, tile, false);
            sync_cube();
            put::<C, N>(&mut room, &chunks, mark, comptime![variant.k.size], tile, false);
            let chunks = fetch(&inputs.v, &item, first, inputs, tile, true);
            sync_cube();
            multiply_keys::<C, N>(&mut room, &queries, comptime![variant.k.size], tile);
            sync_cube();
            put::<C, N>(&mut room, &chunks, mark, comptime![variant.v.size], tile, is_masked);

            let (scores, highest) = score(&room.floats, &masks, &row, factor, first, inputs, tile);
            let mut correction = 1f32;
            if highest - base > HEADROOM {
                if base != NO_BASE {
                    room.marks[any_moved] = mark;
                }
                correction = f32::exp(base - highest);
                base = highest;
            }
            total = total * correction + weigh::<C, N>(&mut room.weights, &scores, base, tile);
            sync_cube();
            if room.marks[any_moved] == mark {
                correct(&mut sums, &mut room.floats, correction, tile);
            }
            multiply_values::<C, N>(&sums, &room, comptime![variant.v.size], tile);
        }
    }

    let total = floats_across(total, Combine::FloatSum, comptime![tile.lanes()], comptime![inputs.target]);
    let ending = output.end(&row.name, item.split, base, total, own_lane(tile) == 0);
    let gain = F32x4::new(comptime![variant.v.gain().recip()]);
    #[unroll]
    for run in 0..comptime![variant.v.size.div_ceil(keys)] {
        spill(&sums, &mut room.floats, run, tile);
        for cell in range_stepped(own_lane(tile), comptime![keys / 4].runtime(), comptime![tile.lanes()]) {
            output.write(&ending, comptime![run * keys / 4] + cell, room.floats[own_float(cell, tile)] * gain);
        }
    }
}
