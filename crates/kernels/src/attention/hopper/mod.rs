//! Attention for prompts on Hopper: TMA, warp roles and wgmma.
//!
//! One warpgroup supplies keys and values, and two take 64 rows each. Each of those starts a tile's scores together
//! with the tile before's sums, and runs its softmax while the tensor cores work for the other.
//! Blocks persist, so that the supply runs ahead into the next item.

mod supply;

use super::convert::convert_queries;
use super::halves::{self, LINE_BYTES, STRIP, Share};
use super::item::{Item, Place};
use super::softmax::{PIECE, Softmax, changes_sums, own_row};
use super::variant::{Operand, Route, Variant};
use super::walk::Walk;
use super::{Arguments, output};
use crate::Shape;
use crate::linear::ring::{BARRIER_BYTES, Ring, SECOND_RING_BARRIERS, publish_barriers};
use crate::ptx::unaligned::settled;
use crate::ptx::*;
use cubecl::prelude::*;

const NAME: &str = "kukri_attention_hopper";
const GROUPS: u32 = 2;
const GROUP_WARPS: u32 = 4;
const WARPS: u32 = GROUPS * GROUP_WARPS;
/// The queries' factors fill the second half of the barriers' room.
const QUERY_FACTORS: u32 = 2 * SECOND_RING_BARRIERS;
/// For each group, the named barriers at which it waits for the tensor cores, and for its own queries.
const TURN_BARRIERS: u32 = 1;
const QUERY_BARRIERS: u32 = TURN_BARRIERS + GROUPS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HopperTile {
    pub keys: u32,
    /// In each of the two rings.
    pub stages: u32,
}

impl HopperTile {
    pub const ROWS: u32 = WARPS * STRIP;

    pub(super) fn shape() -> Shape {
        Shape { trades_registers: true, ..Shape::new(NAME, 32 * (WARPS + GROUP_WARPS), 1) }
    }

    fn supplier_registers(variant: Variant) -> u32 {
        if variant.takes(Route::Decoded) { 56 + 16 * u32::from(variant.v.size > 128) } else { 40 }
    }

    fn registers(variant: Variant) -> u32 {
        (HopperTile::shape().registers * (GROUPS + 1) - HopperTile::supplier_registers(variant)) / GROUPS / 8 * 8
    }

    /// Whether the sums, the scores and the weights before them fit beside what the assembler was seen to need.
    pub(super) fn has_registers(self, variant: Variant) -> bool {
        let is_plain =
            variant.mask.is_none() && !variant.sloped_distance && !variant.capped && !variant.takes(Route::Decoded);
        let rest = if is_plain && self.keys <= 80 { 44 } else { 56 };
        8 * variant.v.steps() + self.keys / 2 + self.keys / 4 + rest <= HopperTile::registers(variant)
    }

    fn copies_queries(variant: Variant) -> bool {
        variant.q.route() == Route::Copied && variant.q.half() == variant.k.half()
    }

    fn raw_bytes(self, cache: Operand) -> u32 {
        if cache.route() == Route::Decoded { self.keys * cache.raw_pitch() } else { 0 }
    }

    /// The barriers, the queries, the rings of keys and of values, and their raw rows.
    pub(super) fn shared_bytes(self, variant: Variant) -> u32 {
        let of_cache = |cache: Operand| self.stages * cache.tile_bytes(self.keys) + self.raw_bytes(cache);
        BARRIER_BYTES + variant.q.tile_bytes(HopperTile::ROWS) + of_cache(variant.k) + of_cache(variant.v)
    }
}

#[cube]
pub fn attend(arguments: &Arguments, #[comptime] tile: HopperTile, #[comptime] variant: Variant) {
    let (k, v, stages) = comptime![(variant.k, variant.v, tile.stages)];
    declare_accumulators(comptime![8 * v.steps() + tile.keys / 2]);
    launch_dependents();
    let shared = declare_shared();
    let first_ring = shared + comptime![BARRIER_BYTES + variant.q.tile_bytes(HopperTile::ROWS)];
    let mut keys = Ring::new(shared, first_ring, comptime![k.tile_bytes(tile.keys)], stages);
    let mut values = Ring::new(shared + SECOND_RING_BARRIERS, keys.end(), comptime![v.tile_bytes(tile.keys)], stages);
    keys.initialize(GROUP_WARPS, WARPS);
    values.initialize(GROUP_WARPS, WARPS);
    publish_barriers();
    wait_for_previous_kernel();

    let (warp, items) = (warp_index(), arguments.items);
    if warp >= WARPS {
        release_registers(comptime![HopperTile::supplier_registers(variant)]);
        for first in range_stepped(0u32, items, CUBE_COUNT_X) {
            if own_item(first) < items {
                supply::supply(
                    &mut keys,
                    &mut values,
                    &Place::numbered(own_item(first), arguments).item(arguments),
                    arguments,
                    tile,
                    variant,
                );
            }
        }
    } else {
        claim_registers(comptime![HopperTile::registers(variant)]);
        if warp >= comptime![WARPS - GROUP_WARPS] {
            pass_turn();
        }
        copy_queries(shared, own_item(0u32), arguments, variant);
        for first in range_stepped(0u32, items, CUBE_COUNT_X) {
            if own_item(first) < items {
                let item = Place::numbered(own_item(first), arguments).item(arguments);
                consume(
                    shared,
                    &mut keys,
                    &mut values,
                    &item,
                    own_item(first + CUBE_COUNT_X),
                    arguments,
                    tile,
                    variant,
                );
            }
        }
    }
}

/// Queries that need no conversion set out during the item before.
#[cube]
fn copy_queries(shared: u32, index: u32, arguments: &Arguments, #[comptime] variant: Variant) {
    if comptime![HopperTile::copies_queries(variant)] {
        if index < arguments.items {
            let (item, share) = (
                Place::numbered(index, arguments).item(arguments),
                Share::new(UNIT_POS / 32, WARPS, HopperTile::ROWS, true),
            );
            halves::copy_queries(shared + BARRIER_BYTES, &item, &share, arguments, comptime![variant.q]);
        }
        commit_copies();
    }
}

/// Neighbouring items take about as long, so dealing the waves forwards and backwards evens the blocks out.
#[cube]
fn own_item(first: u32) -> u32 {
    select((first / CUBE_COUNT_X).is_multiple_of(2), first + CUBE_POS_X, first + CUBE_COUNT_X - 1 - CUBE_POS_X)
}

#[cube]
fn own_group() -> u32 {
    UNIT_POS / comptime![32 * GROUP_WARPS]
}

#[cube]
fn pass_turn() {
    arrive_named(TURN_BARRIERS + (own_group() + 1) % GROUPS, comptime![2 * GROUP_WARPS]);
}

#[cube]
fn consume(
    shared: u32,
    keys: &mut Ring,
    values: &mut Ring,
    item: &Item,
    next: u32,
    arguments: &Arguments,
    #[comptime] tile: HopperTile,
    #[comptime] variant: Variant,
) {
    let (share, factors) = (Share::new(UNIT_POS / 32, WARPS, HopperTile::ROWS, true), shared + QUERY_FACTORS);
    if comptime![HopperTile::copies_queries(variant)] {
        wait_for_copies(0u32);
    } else {
        let (q, half) = comptime![(variant.q, variant.k.half())];
        convert_queries(shared + BARRIER_BYTES, factors, item, &share, arguments, q, half, false);
    }
    fence_async();
    sync_named(QUERY_BARRIERS + own_group(), GROUP_WARPS);
    let queries = shared + BARRIER_BYTES + warp_index() / GROUP_WARPS * comptime![GROUP_WARPS * STRIP * LINE_BYTES];

    let mut softmax = Softmax::new(item, share.first_row, factors, arguments, 1u32, comptime![tile.keys], variant);
    let mut walk = Walk::new(item, 0u32, arguments, comptime![tile.keys], comptime![variant.mask]);
    let mut weights = Array::<U32x4>::new(comptime![(tile.keys / STRIP) as usize]);
    clear_accumulators(comptime![8 * variant.v.steps()]);
    if walk.goes_on() {
        keys.wait_until_full();
        start_scores(queries, keys.data(), tile, variant);
        wgmma_wait(0u32);
        keys.release();
        let mut scores = read_scores(tile, variant);
        softmax.adjust(&mut scores, &walk, item, arguments);
        softmax.absorb(&mut scores, 0u32, arguments);
        narrow(&mut weights, &scores, &softmax, tile);
        walk.advance();
        wait_for_keys(&*keys, &walk);
        while walk.goes_on() {
            sync_named(TURN_BARRIERS + own_group(), comptime![2 * GROUP_WARPS]);
            start_scores(queries, keys.data(), tile, variant);
            values.wait_until_full();
            start_sums(&weights, values.data(), tile, variant);
            pass_turn();
            wgmma_wait(1u32);
            keys.release();
            let mut scores = read_scores(tile, variant);
            softmax.adjust(&mut scores, &walk, item, arguments);
            walk.advance();
            wait_for_keys(&*keys, &walk);
            wgmma_wait(0u32);
            values.release();
            // With ALiBi the scores rise from tile to tile.
            let mut fits = false;
            if comptime![!variant.sloped_distance && !variant.sloped_mask] {
                fits = softmax.try_old_bases(&scores, &mut weights, arguments);
            }
            if !fits {
                correct(&softmax.absorb(&mut scores, 0u32, arguments), variant);
                narrow(&mut weights, &scores, &softmax, tile);
            }
        }
        values.wait_until_full();
        start_sums(&weights, values.data(), tile, variant);
        copy_queries(shared, next, arguments, variant);
        wgmma_wait(0u32);
        values.release();
    } else {
        copy_queries(shared, next, arguments, variant);
    }

    let mut sums = Sequence::<F32x4>::new();
    #[unroll]
    for piece in 0..comptime![variant.v.size / PIECE] {
        sums.push(accumulators(comptime![4 * piece]));
    }
    #[unroll]
    for row in 0..2usize {
        let own = item.row(share.first_row + own_row(row), arguments);
        let (size, y) = comptime![(variant.v.size, variant.y)];
        let to = output::destination(
            &own,
            item.split,
            item.queries,
            true,
            softmax.bases[row],
            softmax.total(row),
            arguments,
            size,
            y,
        );
        output::store_row::<u64>(&to, &sums, 0u32, row, false);
    }
}

#[cube]
fn correct(corrections: &Sequence<f32>, #[comptime] variant: Variant) {
    if changes_sums(corrections) {
        #[unroll]
        for index in 0..comptime![8 * variant.v.steps()] {
            scale_accumulator(index, corrections[comptime![index as usize / 2 % 2]]);
        }
    }
}

#[cube]
fn wait_for_keys(keys: &Ring, walk: &Walk) {
    if walk.goes_on() {
        keys.wait_until_full();
    }
}

/// The scores' accumulators follow the sums'.
#[cube]
fn start_scores(queries: u32, keys: u32, #[comptime] tile: HopperTile, #[comptime] variant: Variant) {
    // Otherwise the queries' descriptors would all be kept, in registers that large heads do not have.
    let (a, b) = (matrix_descriptor(settled::<u32>(queries), 16u32), matrix_descriptor(keys, 16u32));
    wgmma_fence();
    #[unroll]
    for step in 0..comptime![variant.k.steps()] {
        let [a_offset, b_offset] = comptime![
            [HopperTile::ROWS, tile.keys].map(|rows| u64::from(step / 4 * rows * LINE_BYTES + step % 4 * 32) / 16)
        ];
        let (first, half) = comptime![(8 * variant.v.steps(), variant.k.half())];
        wgmma_shared(a + a_offset, b + b_offset, first, comptime![tile.keys], comptime![step > 0], half);
    }
    wgmma_commit();
}

#[cube]
fn read_scores(#[comptime] tile: HopperTile, #[comptime] variant: Variant) -> Array<f32> {
    let mut scores = Array::<f32>::new(comptime![tile.keys as usize / 2]);
    #[unroll]
    for piece in 0..comptime![tile.keys / PIECE] {
        let own = accumulators(comptime![8 * variant.v.steps() + 4 * piece]);
        #[unroll]
        for i in 0..4usize {
            scores[comptime![4 * piece as usize + i]] = own.extract(i);
        }
    }
    scores
}

#[cube]
fn narrow(weights: &mut Array<U32x4>, scores: &Array<f32>, softmax: &Softmax, #[comptime] tile: HopperTile) {
    #[unroll]
    for step in 0..comptime![(tile.keys / STRIP) as usize] {
        weights[step] = softmax.fragment(scores, 0usize, step);
    }
}

#[cube]
fn start_sums(weights: &Array<U32x4>, values: u32, #[comptime] tile: HopperTile, #[comptime] variant: Variant) {
    let b = matrix_descriptor(values, comptime![tile.keys * LINE_BYTES]);
    wgmma_fence();
    #[unroll]
    for step in 0..comptime![(tile.keys / STRIP) as usize] {
        let rows = b + comptime![step as u64 * u64::from(STRIP * LINE_BYTES) / 16];
        wgmma_transposed(weights[step], rows, comptime![16 * variant.v.steps()], comptime![variant.v.half()]);
    }
    wgmma_commit();
}
