//! The main loop in f32. A *team* of lanes holds some rows in its registers, and each lane loads its own chunks of a
//! key, so that no shared memory lies between the cache and the sums. The teams that have the same rows are *walkers*,
//! and take different keys. The others meet the same keys in the first-level cache.

use super::Inputs;
use super::item::{HIDDEN, Item, NO_BASE, Row};
use super::output::Output;
use super::plan::VectorTile;
use super::source::{CHUNK, Chunk};
use crate::layer::combine::{Combine, floats_across};
use crate::ptx::F32x4;
use cubecl::prelude::*;

/// What a team has found for one row.
#[derive(CubeType)]
struct Walk {
    row: Row,
    /// The lane's cells of the query, times the factor.
    query: Sequence<F32x4>,
    sums: Array<F32x4>,
    base: RuntimeCell<f32>,
    total: RuntimeCell<f32>,
}

#[cube]
pub(super) fn attend(inputs: &Inputs, output: &mut Output, #[comptime] tile: VectorTile) {
    let (item, team) = (Item::new(inputs, &*output), UNIT_POS / comptime![tile.lanes]);
    let walkers = 1u32 << inputs.arguments.walker_shift;
    let (first_row, walker) = ((team >> inputs.arguments.walker_shift) * comptime![tile.rows], team & (walkers - 1));
    let mut walks = Sequence::<Walk>::new();
    #[unroll]
    for row in 0..comptime![tile.rows] {
        walks.push(Walk::new(item.row(first_row + row, inputs, &*output), inputs, tile));
    }

    let round = walkers * comptime![tile.keys];
    for first in range_stepped(item.first + item.split * round, item.end, round * output.shape.splits.value) {
        let (mut keys, mut masks, mut seen) = (Sequence::<u32>::new(), Sequence::<f32>::new(), Sequence::<bool>::new());
        let mut sees_any = false;
        #[unroll]
        for turn in 0..comptime![tile.keys] {
            let key = first + turn * walkers + walker;
            let mut is_seen = false;
            #[unroll]
            for index in 0..walks.len() {
                let row = &walks.index(index).row;
                let mask = if comptime![inputs.variant.mask.is_some()] {
                    inputs.mask.value(row.mask_byte, item.nearest(key))
                } else {
                    0f32.runtime()
                };
                is_seen |= row.sees(key, mask);
                masks.push(mask);
            }
            sees_any |= is_seen;
            keys.push(key);
            seen.push(is_seen);
        }
        if plane_any(sees_any) {
            add_keys(&mut walks, &keys, &masks, &seen, &item, inputs, tile);
        }
    }
    finish(&walks, &item, inputs, output, tile);
}

#[cube]
impl Walk {
    fn new(row: Row, inputs: &Inputs, #[comptime] tile: VectorTile) -> Walk {
        let mut query = Sequence::<F32x4>::new();
        #[unroll]
        for turn in 0..comptime![tile.chunks(inputs.variant.k)] {
            let index = own_chunk(turn, tile);
            let chunk = inputs.q.chunk(row.query_byte, index);
            let factor = F32x4::new(select(index * CHUNK < inputs.q.place.columns, inputs.arguments.factor, 0f32));
            query.push(chunk.floats(0usize) * factor);
            query.push(chunk.floats(1usize) * factor);
        }
        let cells = comptime![2 * tile.chunks(inputs.variant.v) as usize];
        let mut sums = Array::<F32x4>::new(cells);
        #[unroll]
        for cell in 0..cells {
            sums[cell] = F32x4::new(0f32);
        }
        Walk { row, query, sums, base: RuntimeCell::<f32>::new(NO_BASE), total: RuntimeCell::<f32>::new(0f32) }
    }
}

#[cube]
fn own_chunk(#[comptime] turn: u32, #[comptime] tile: VectorTile) -> u32 {
    UNIT_POS % comptime![tile.lanes] + comptime![turn * tile.lanes]
}

/// `masks` has each row's value for the first key, and so on.
#[cube]
fn add_keys(
    walks: &mut Sequence<Walk>,
    keys: &Sequence<u32>,
    masks: &Sequence<f32>,
    seen: &Sequence<bool>,
    item: &Item,
    inputs: &Inputs,
    #[comptime] tile: VectorTile,
) {
    let (variant, rows, count) = comptime![(inputs.variant, tile.rows as usize, tile.keys as usize)];
    // Every load starts before the first is used.
    let (mut key_chunks, mut value_chunks) = (Sequence::<Chunk>::new(), Sequence::<Chunk>::new());
    #[unroll]
    for key in 0..count {
        let (key_byte, value_byte) = item.slot(keys[key], inputs);
        #[unroll]
        for turn in 0..comptime![tile.chunks(variant.k)] {
            key_chunks.push(inputs.k.chunk(key_byte, own_chunk(turn, tile)));
        }
        #[unroll]
        for turn in 0..comptime![tile.chunks(variant.v)] {
            let chunk = inputs.v.chunk(value_byte, own_chunk(turn, tile));
            value_chunks.push(if comptime![variant.mask.is_some()] { chunk.kept(seen[key]) } else { chunk });
        }
    }

    let (key_cells, cells) = (floats(&key_chunks), comptime![2 * tile.chunks(variant.k) as usize]);
    let mut weights = Sequence::<F32x4>::new();
    #[unroll]
    for row in 0..rows {
        let (walk, mut scores) = (walks.index_mut(row), Sequence::<f32>::new());
        let mut highest = HIDDEN.runtime();
        #[unroll]
        for key in 0..count {
            let terms = dot(&walk.query, &key_cells, comptime![key * cells], 1usize, comptime![cells - 1]);
            let own = (terms.extract(0usize) + terms.extract(1usize)) + (terms.extract(2usize) + terms.extract(3usize));
            let product = floats_across(own, Combine::FloatSum, comptime![tile.lanes], comptime![inputs.target]);
            let score = walk.row.score(product, keys[key], masks[comptime![key * rows + row]], inputs);
            highest = max(highest, score);
            scores.push(score);
        }
        let base = max(walk.base.read(), highest);
        let correction = f32::exp(walk.base.read() - base);
        let mut total = walk.total.read() * correction;
        #[unroll]
        for key in 0..count {
            let weight = f32::exp(scores[key] - base);
            total += weight;
            weights.push(F32x4::new(weight));
        }
        weights.push(F32x4::new(correction));
        walk.base.store(base);
        walk.total.store(total);
    }

    let (value_cells, cells) = (floats(&value_chunks), comptime![2 * tile.chunks(variant.v) as usize]);
    #[unroll]
    for row in 0..rows {
        let (walk, mut own) = (walks.index_mut(row), Sequence::<F32x4>::new());
        #[unroll]
        for key in 0..comptime![count + 1] {
            own.push(weights[comptime![row * (count + 1) + key]]);
        }
        #[unroll]
        for cell in 0..cells {
            let added = dot(&own, &value_cells, cell, cells, comptime![count - 1]);
            walk.sums[cell] = fma(walk.sums[cell], own[count], added);
        }
    }
}

#[cube]
fn floats(chunks: &Sequence<Chunk>) -> Sequence<F32x4> {
    let mut cells = Sequence::<F32x4>::new();
    #[unroll]
    for index in 0..chunks.len() {
        cells.push(chunks.index(index).floats(0usize));
        cells.push(chunks.index(index).floats(1usize));
    }
    cells
}

/// Of `a` up to its `last`, and `b` in steps from its `first`. It recurses, since a variable would be slow to compile.
#[cube]
fn dot(
    a: &Sequence<F32x4>,
    b: &Sequence<F32x4>,
    #[comptime] first: usize,
    #[comptime] step: usize,
    #[comptime] last: usize,
) -> F32x4 {
    let (left, right) = (a[last], b[comptime![first + last * step]]);
    if comptime![last == 0] { left * right } else { fma(left, right, dot(a, b, first, step, comptime![last - 1])) }
}

/// Adds up the walkers' sums through shared memory, a row at a time.
#[cube]
fn finish(walks: &Sequence<Walk>, item: &Item, inputs: &Inputs, output: &mut Output, #[comptime] tile: VectorTile) {
    let (lanes, teams, target) = comptime![(tile.lanes, tile.teams(), inputs.target)];
    let (own_cells, cells) = comptime![(2 * tile.chunks(inputs.variant.v), 2 * tile.chunks(inputs.variant.v) * lanes)];
    let mut bases = Shared::<[f32]>::new_slice(comptime![(teams * tile.rows) as usize]);
    let mut totals = Shared::<[f32]>::new_slice(comptime![(teams * tile.rows) as usize]);
    let mut sums = Shared::<[F32x4]>::new_aligned_slice(comptime![(teams * cells) as usize], 16usize);
    let (team, lane, walkers) = (UNIT_POS / lanes, UNIT_POS % lanes, 1u32 << inputs.arguments.walker_shift);
    let first_team = team - (team & (walkers - 1));
    if lane == 0 {
        #[unroll]
        for row in 0..walks.len() {
            bases[comptime![row * teams as usize] + team as usize] = walks.index(row).base.read();
            totals[comptime![row * teams as usize] + team as usize] = walks.index(row).total.read();
        }
    }
    #[unroll]
    for row in 0..walks.len() {
        sync_cube();
        let (walk, first) = (walks.index(row), comptime![row as u32 * teams] + first_team);
        let mut highest = NO_BASE.runtime();
        let mut own_total = 0f32;
        for other in range_stepped(first + lane, first + walkers, lanes) {
            let higher = max(highest, bases[other as usize]);
            let added = totals[other as usize] * f32::exp(bases[other as usize] - higher);
            own_total = own_total * f32::exp(highest - higher) + added;
            highest = higher;
        }
        let base = floats_across(highest, Combine::FloatMax, lanes, target);
        let total = floats_across(own_total * f32::exp(highest - base), Combine::FloatSum, lanes, target);
        let share = F32x4::new(f32::exp(walk.base.read() - base));
        #[unroll]
        for cell in 0..own_cells {
            let column = 2 * own_chunk(comptime![cell / 2], tile) + comptime![cell % 2];
            sums[(team * cells + column) as usize] = walk.sums[comptime![cell as usize]] * share;
        }
        sync_cube();
        let place = UNIT_POS - first_team * lanes;
        let ending = output.end(&walk.row.name, item.split, base, total, place == 0);
        for cell in range_stepped(place, cells.runtime(), walkers * lanes) {
            let mut sum = F32x4::new(0f32);
            for other in first_team..first_team + walkers {
                sum += sums[(other * cells + cell) as usize];
            }
            output.write(&ending, cell, sum);
        }
    }
}
