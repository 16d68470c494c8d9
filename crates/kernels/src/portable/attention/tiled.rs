//! The main loop on cooperative matrices. A crew keeps a side's worth of queries and their sums in matrices, and the
//! block brings each tile of keys, and then of values, to shared memory as f16.
//!
//! No thread knows which part of a matrix it holds, so the scores pass through shared memory to the few lanes that own
//! a row. Correcting the sums takes the same detour, so a row's base moves only when a weight would near f16's limit.

use super::Inputs;
use super::item::{HIDDEN, Item, NO_BASE, Row};
use super::output::Output;
use super::plan::MatrixTile;
use super::source::{CHUNK, Chunk, Source};
use crate::layer::combine::{Combine, floats_across};
use crate::portable::values::{cell, four, halves_of, load_matrix, matrix_stride, zero_matrix};
use crate::ptx::F32x4;
use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

/// How far a score may lie above its row's base. The weight is then 22,026.
const HEADROOM: f32 = 10.0;
/// The lanes that share a query while it is staged, which every plane has.
const QUERY_LANES: u32 = 8;
/// The biased exponent of a query's largest value, once scaled: the top of f16's range, less a bit for rounding.
const SCALED_EXPONENT: u32 = 127 + 14;
/// Smaller queries are scaled no further, so that what undoes it stays within f32.
const LOWEST_EXPONENT: u32 = 127 - 64;

/// A block's shared memory.
#[derive(CubeType)]
struct Room<C: Scalar, N: Size> {
    /// The queries, and then keys and values by turns.
    rows: Shared<[Vector<C, N>]>,
    weights: Shared<[Vector<C, N>]>,
    /// Scores, or some of the sums.
    floats: Shared<[F32x4]>,
    /// What turns a row's products into scores.
    factors: Shared<[f32]>,
    /// The last tile, by its end, in which a row saw this key. Then the same for any key, and for a base that moved.
    marks: Shared<[u32]>,
}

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

#[cube]
fn crew_row(#[comptime] tile: MatrixTile) -> u32 {
    UNIT_POS / comptime![tile.width] * comptime![tile.side]
}

#[cube]
fn own_row(#[comptime] tile: MatrixTile) -> u32 {
    UNIT_POS / comptime![tile.lanes()]
}

#[cube]
fn own_lane(#[comptime] tile: MatrixTile) -> u32 {
    UNIT_POS % comptime![tile.lanes()]
}

/// One of the lane's chunks of its row's scores.
#[cube]
fn own_chunk(#[comptime] turn: u32, #[comptime] tile: MatrixTile) -> u32 {
    own_lane(tile) + comptime![turn * tile.lanes()]
}

#[cube]
fn own_float(cell: u32, #[comptime] tile: MatrixTile) -> usize {
    (own_row(tile) * comptime![tile.float_pitch()] + cell) as usize
}

/// Each query becomes f16 with a power of two of its own. Gives the crew's.
#[cube]
fn stage_queries<C: Scalar, N: Size>(
    room: &mut Room<C, N>,
    item: &Item,
    inputs: &Inputs,
    output: &Output,
    #[comptime] tile: MatrixTile,
) -> Sequence<Matrix<f16>> {
    let (size, at_once) = comptime![(inputs.variant.k.size, tile.threads() / QUERY_LANES)];
    let (pitch, turns) = comptime![(MatrixTile::pitch(size), size.div_ceil(CHUNK * QUERY_LANES))];
    let mut chunks = Sequence::<Chunk>::new();
    #[unroll]
    for pass in 0..comptime![tile.rows() / at_once] {
        let byte = item.row(UNIT_POS / QUERY_LANES + comptime![pass * at_once], inputs, output).query_byte;
        #[unroll]
        for turn in 0..turns {
            chunks.push(inputs.q.chunk(byte, UNIT_POS % QUERY_LANES + comptime![turn * QUERY_LANES]));
        }
    }
    #[unroll]
    for pass in 0..comptime![tile.rows() / at_once] {
        let (row, mut largest) = (UNIT_POS / QUERY_LANES + comptime![pass * at_once], Sequence::<F32x4>::new());
        largest.push(F32x4::new(0f32));
        #[unroll]
        for turn in 0..comptime![turns as usize] {
            let chunk = chunks.index(comptime![(pass * turns) as usize + turn]);
            let both = max(F32x4::abs(chunk.floats(0usize)), F32x4::abs(chunk.floats(1usize)));
            largest.push(max(largest[turn], both));
        }
        let own = highest_of(largest[comptime![turns as usize]]);
        let bits = u32::reinterpret(floats_across(own, Combine::FloatMax, QUERY_LANES, comptime![inputs.target]));
        let exponent = clamp(bits >> 23, LOWEST_EXPONENT, 254u32);
        let scale = f32::reinterpret((comptime![SCALED_EXPONENT + 127].runtime() - exponent) << 23);
        let undoing = f32::reinterpret((exponent - comptime![SCALED_EXPONENT - 127]) << 23);
        room.factors[row as usize] = undoing * inputs.arguments.factor * comptime![inputs.variant.k.gain().recip()];
        #[unroll]
        for turn in 0..turns {
            let index = UNIT_POS % QUERY_LANES + comptime![turn * QUERY_LANES];
            let kept = select(index * CHUNK < inputs.q.place.columns, scale, 0f32);
            let halves = chunks.index(comptime![(pass * turns + turn) as usize]).scaled_halves(kept);
            // The pitch has one cell to spare.
            room.rows[(row * pitch + min(index, comptime![pitch - 1])) as usize] = cell::<C, N>(halves);
        }
    }
    sync_cube();
    let mut queries = Sequence::<Matrix<f16>>::new();
    #[unroll]
    for step in 0..comptime![size / tile.side] {
        let first = crew_row(tile) * pitch + comptime![step * tile.side / CHUNK];
        queries.push(load_matrix::<C, N>(&room.rows, first, pitch, MatrixIdent::A, true, comptime![tile.side]));
    }
    queries
}

#[cube]
fn highest_of(values: F32x4) -> f32 {
    max(max(values.extract(0usize), values.extract(1usize)), max(values.extract(2usize), values.extract(3usize)))
}

/// Loads the lane's chunks of the mask, and marks the keys that its row sees.
#[cube]
fn survey(
    marks: &mut Shared<[u32]>,
    masks: &mut Sequence<Chunk>,
    row: &Row,
    first: u32,
    inputs: &Inputs,
    #[comptime] tile: MatrixTile,
) {
    #[unroll]
    for turn in 0..comptime![tile.turns()] {
        masks.push(inputs.mask.chunk(row.mask_byte, first / CHUNK + own_chunk(turn, tile)));
    }
    let (keys, spare) = comptime![(tile.keys, tile.marks() - 1)];
    let mut sees_any = false;
    #[unroll]
    for index in 0..comptime![2 * tile.turns()] {
        let mask = masks.index(comptime![index as usize / 2]).floats(comptime![index as usize % 2]);
        #[unroll]
        for value in 0..4u32 {
            let key = own_chunk(comptime![index / 2], tile) * CHUNK + comptime![index % 2 * 4 + value];
            let sees = row.sees(first + key, mask.extract(comptime![value as usize]));
            marks[select(sees, key, spare) as usize] = first + keys;
            sees_any |= sees;
        }
    }
    marks[select(sees_any, keys, spare) as usize] = first + keys;
}

/// The key and the chunk that a thread moves in one turn. Where there are more threads than chunks, some move the same.
#[cube]
fn moved(#[comptime] turn: u32, #[comptime] size: u32, #[comptime] tile: MatrixTile) -> (u32, u32) {
    let (chunks, all) = comptime![(size / CHUNK, tile.keys * size / CHUNK)];
    let index = UNIT_POS + comptime![turn * tile.threads()];
    if comptime![(turn + 1) * tile.threads() > all] {
        (index % all / chunks, index % chunks)
    } else if comptime![tile.threads().is_multiple_of(chunks)] {
        (UNIT_POS / chunks + comptime![turn * tile.threads() / chunks], UNIT_POS % chunks)
    } else {
        (index / chunks, index % chunks)
    }
}

#[cube]
fn fetch(
    source: &Source,
    item: &Item,
    first: u32,
    inputs: &Inputs,
    #[comptime] tile: MatrixTile,
    #[comptime] of_values: bool,
) -> Sequence<Chunk> {
    let size = comptime![if of_values { inputs.variant.v.size } else { inputs.variant.k.size }];
    let mut chunks = Sequence::<Chunk>::new();
    #[unroll]
    for turn in 0..comptime![(tile.keys * size / CHUNK).div_ceil(tile.threads())] {
        let (key, chunk) = moved(turn, size, tile);
        let (key_byte, value_byte) = item.slot(first + key, inputs);
        chunks.push(source.chunk(if comptime![of_values] { value_byte } else { key_byte }, chunk));
    }
    chunks
}

/// If it `hides` them, the rows that have no `mark` become zeros.
#[cube]
fn put<C: Scalar, N: Size>(
    room: &mut Room<C, N>,
    chunks: &Sequence<Chunk>,
    mark: u32,
    #[comptime] size: u32,
    #[comptime] tile: MatrixTile,
    #[comptime] hides: bool,
) {
    #[unroll]
    for turn in 0..chunks.len() {
        let ((key, index), chunk) = (moved(comptime![turn as u32], size, tile), chunks.index(turn));
        let halves =
            if comptime![hides] { chunk.kept(room.marks[key as usize] == mark).halves() } else { chunk.halves() };
        room.rows[(key * comptime![MatrixTile::pitch(size)] + index) as usize] = cell::<C, N>(halves);
    }
}

#[cube]
fn multiply_keys<C: Scalar, N: Size>(
    room: &mut Room<C, N>,
    queries: &Sequence<Matrix<f16>>,
    #[comptime] size: u32,
    #[comptime] tile: MatrixTile,
) {
    let (side, pitch) = comptime![(tile.side, MatrixTile::pitch(size))];
    // Small matrices would make too long a program.
    #[unroll(comptime![side == 16])]
    for piece in 0..comptime![tile.keys / side] {
        let products = zero_matrix(side);
        #[unroll]
        for step in 0..queries.len() {
            let first = piece * comptime![side * pitch] + comptime![step as u32 * side / CHUNK];
            let keys = load_matrix::<C, N>(&room.rows, first, pitch, MatrixIdent::B, false, side);
            cmma::execute(queries.index(step), &keys, &products, &products);
        }
        store(&mut room.floats, &products, piece, tile);
    }
}

#[cube]
fn multiply_values<C: Scalar, N: Size>(
    sums: &Sequence<Matrix<f32>>,
    room: &Room<C, N>,
    #[comptime] size: u32,
    #[comptime] tile: MatrixTile,
) {
    let (side, pitch, weight_pitch) = comptime![(tile.side, MatrixTile::pitch(size), MatrixTile::pitch(tile.keys))];
    #[unroll(comptime![side == 16])]
    for piece in 0..comptime![tile.keys / side] {
        let first = crew_row(tile) * weight_pitch + piece * comptime![side / CHUNK];
        let weights = load_matrix::<C, N>(&room.weights, first, weight_pitch, MatrixIdent::A, true, side);
        #[unroll]
        for step in 0..sums.len() {
            let first = piece * comptime![side * pitch] + comptime![step as u32 * side / CHUNK];
            let values = load_matrix::<C, N>(&room.rows, first, pitch, MatrixIdent::B, true, side);
            cmma::execute(&weights, &values, sums.index(step), sums.index(step));
        }
    }
}

/// The lane's scores, and the highest of its row's.
#[cube]
fn score(
    floats: &Shared<[F32x4]>,
    masks: &Sequence<Chunk>,
    row: &Row,
    factor: f32,
    first: u32,
    inputs: &Inputs,
    #[comptime] tile: MatrixTile,
) -> (Sequence<F32x4>, f32) {
    let (mut scores, mut highest) = (Sequence::<F32x4>::new(), Sequence::<F32x4>::new());
    highest.push(F32x4::new(HIDDEN));
    #[unroll]
    for index in 0..comptime![2 * tile.turns() as usize] {
        let cell = 2 * own_chunk(comptime![index as u32 / 2], tile) + comptime![index as u32 % 2];
        let (products, key) = (floats[own_float(cell, tile)] * F32x4::new(factor), first + 4 * cell);
        let mask = if comptime![inputs.variant.mask.is_some()] {
            masks.index(comptime![index / 2]).floats(comptime![index % 2])
        } else {
            F32x4::new(0f32)
        };
        let own = four::<f32>(
            row.score(products.extract(0usize), key, mask.extract(0usize), inputs),
            row.score(products.extract(1usize), key + 1, mask.extract(1usize), inputs),
            row.score(products.extract(2usize), key + 2, mask.extract(2usize), inputs),
            row.score(products.extract(3usize), key + 3, mask.extract(3usize), inputs),
        );
        highest.push(max(highest[index], own));
        scores.push(own);
    }
    let own = highest_of(highest[comptime![2 * tile.turns() as usize]]);
    (scores, floats_across(own, Combine::FloatMax, comptime![tile.lanes()], comptime![inputs.target]))
}

/// Stores the lane's weights, and gives their sum.
#[cube]
fn weigh<C: Scalar, N: Size>(
    weights: &mut Shared<[Vector<C, N>]>,
    scores: &Sequence<F32x4>,
    base: f32,
    #[comptime] tile: MatrixTile,
) -> f32 {
    let mut sum = F32x4::new(0f32);
    #[unroll]
    for turn in 0..comptime![tile.turns()] {
        let low = F32x4::exp(scores[comptime![2 * turn as usize]] - F32x4::new(base));
        let high = F32x4::exp(scores[comptime![2 * turn as usize + 1]] - F32x4::new(base));
        let place = own_row(tile) * comptime![MatrixTile::pitch(tile.keys)] + own_chunk(turn, tile);
        weights[place as usize] = cell::<C, N>(halves_of(low, high));
        sum += low + high;
    }
    (sum.extract(0usize) + sum.extract(1usize)) + (sum.extract(2usize) + sum.extract(3usize))
}

/// Multiplies the sums of each thread's row.
#[cube]
fn correct(sums: &mut Sequence<Matrix<f32>>, floats: &mut Shared<[F32x4]>, factor: f32, #[comptime] tile: MatrixTile) {
    let (count, pieces) = (sums.len(), comptime![(tile.keys / tile.side) as usize]);
    #[unroll]
    for run in 0..comptime![count.div_ceil(pieces)] {
        spill(&*sums, floats, comptime![run as u32], tile);
        for cell in range_stepped(own_lane(tile), comptime![tile.keys / 4].runtime(), comptime![tile.lanes()]) {
            floats[own_float(cell, tile)] *= F32x4::new(factor);
        }
        sync_cube();
        #[unroll]
        for piece in 0..comptime![pieces.min(count - run * pieces)] {
            let (first, stride) = matrix_place(comptime![piece as u32].runtime(), tile);
            let cells = floats.slice(first, comptime![tile.float_cells() as usize].runtime());
            cmma::load_with_layout(
                sums.index_mut(comptime![run * pieces + piece]),
                cells,
                stride,
                MatrixLayout::RowMajor,
            );
        }
    }
}

/// Puts one `run` of the sums, which is as wide as a tile of scores, in their place.
#[cube]
fn spill(
    sums: &Sequence<Matrix<f32>>,
    floats: &mut Shared<[F32x4]>,
    #[comptime] run: u32,
    #[comptime] tile: MatrixTile,
) {
    let (count, pieces) = (sums.len(), comptime![tile.keys / tile.side]);
    sync_cube();
    #[unroll]
    for piece in 0..comptime![pieces.min(count as u32 - run * pieces)] {
        store(floats, sums.index(comptime![(run * pieces + piece) as usize]), piece, tile);
    }
    sync_cube();
}

/// The first cell of one of the crew's matrices of floats, and its stride.
#[cube]
fn matrix_place(piece: u32, #[comptime] tile: MatrixTile) -> (usize, u32) {
    let pitch = comptime![tile.float_pitch()];
    ((crew_row(tile) * pitch + piece * comptime![tile.side / 4]) as usize, matrix_stride::<Const<4>>(pitch))
}

#[cube]
fn store(floats: &mut Shared<[F32x4]>, matrix: &Matrix<f32>, piece: u32, #[comptime] tile: MatrixTile) {
    let (first, stride) = matrix_place(piece, tile);
    let cells = floats.slice_mut(first, comptime![tile.float_cells() as usize].runtime());
    cmma::store(cells, matrix, stride, MatrixLayout::RowMajor);
}
