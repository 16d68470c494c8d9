//! Attention for prompts on Hopper: TMA, warp roles and wgmma.
//!
//! One warpgroup supplies keys and values, and two take 64 rows each. Each of those starts a tile's scores together
//! with the tile before's sums, and runs its softmax while the tensor cores work on these and then for the other.
//! Blocks persist, so that the supply runs ahead into the next item.

#![allow(clippy::clone_on_copy, reason = "a kernel cannot dereference a struct")]

use super::halves::{self, LINE_BYTES, STRIP, Share};
use super::item::Item;
use super::softmax::{PIECE, Softmax, changes_sums, own_row};
use super::variant::{Operand, Route, Variant};
use super::walk::Walk;
use super::{Arguments, Rows, blocks, output};
use crate::Shape;
use crate::linear::ring::{BARRIER_BYTES, Ring, SECOND_RING_BARRIERS, publish_barriers};
use crate::ptx::unaligned::{prefetch, settled};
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
        8 * variant.v.steps() + self.keys / 2 + self.keys / 4 + 56 <= HopperTile::registers(variant)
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

    let (warp, items) =
        (warp_index(), arguments.batch * arguments.kv_heads.value * arguments.splits.value * arguments.row_tiles);
    if warp >= WARPS {
        release_registers(comptime![HopperTile::supplier_registers(variant)]);
        for first in range_stepped(0u32, items, CUBE_COUNT_X) {
            if own_item(first) < items {
                supply(&mut keys, &mut values, &Item::numbered(own_item(first), arguments), arguments, tile, variant);
            }
        }
    } else {
        claim_registers(comptime![HopperTile::registers(variant)]);
        if warp >= comptime![WARPS - GROUP_WARPS] {
            pass_turn();
        }
        for first in range_stepped(0u32, items, CUBE_COUNT_X) {
            if own_item(first) < items {
                consume(
                    shared,
                    &mut keys,
                    &mut values,
                    &Item::numbered(own_item(first), arguments),
                    arguments,
                    tile,
                    variant,
                );
            }
        }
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

/// A warp's part in bringing the keys or the values of one item.
#[derive(CubeType)]
struct Supply {
    walk: Walk,
    share: Share,
    cache: u64,
    rows: Rows,
    raw: u32,
    #[cube(comptime)]
    operand: Operand,
    #[cube(comptime)]
    is_values: bool,
}

#[cube]
impl Supply {
    fn new(
        raw: u32,
        rows: &Rows,
        item: &Item,
        arguments: &Arguments,
        #[comptime] tile: HopperTile,
        #[comptime] variant: Variant,
        #[comptime] is_values: bool,
    ) -> Supply {
        let walk = Walk::new(item, 0u32, arguments, comptime![tile.keys], comptime![variant.mask.is_some()]);
        let share = Share::new(UNIT_POS / 32 % GROUP_WARPS, GROUP_WARPS, comptime![tile.keys]);
        let operand = comptime![if is_values { variant.v } else { variant.k }];
        Supply { walk, share, cache: item.cache(rows, arguments), rows: rows.clone(), raw, operand, is_values }
    }

    /// It makes one group of copies in any case, so that the groups of keys and of values alternate.
    fn fetch(&self) {
        if comptime![self.operand.route() == Route::Decoded] {
            let exists = self.walk.goes_on();
            if exists {
                blocks::fetch(
                    self.raw,
                    self.cache,
                    self.rows.row_stride,
                    &self.walk,
                    &self.share,
                    comptime![self.operand],
                );
            }
        }
        commit_copies();
    }

    /// Fills the ring's next stage, if there is a tile left. `pending` groups of copies have come since its own.
    fn deliver(&mut self, ring: &mut Ring, item: &Item, arguments: &Arguments, #[comptime] pending: u32) {
        let operand = comptime![self.operand];
        if self.walk.goes_on() {
            ring.wait_until_empty();
            if comptime![operand.route() == Route::Decoded] {
                wait_for_copies(pending);
                blocks::decode(
                    ring.data(),
                    self.raw,
                    self.cache,
                    self.rows.row_stride,
                    &self.walk,
                    &self.share,
                    operand,
                );
                publish(&*ring);
            } else if comptime![self.is_values] && self.walk.has_unused_slots(item, arguments) {
                // A weight of zero does not hide NaN, and the copy engine cannot leave rows out.
                halves::copy(ring.data(), self.cache, self.rows.row_stride, &self.walk, &self.share, operand);
                commit_copies();
                wait_for_copies(0u32);
                publish(&*ring);
            } else {
                self.copy_panels(&*ring, item, arguments);
            }
            ring.advance();
            self.walk.advance();
        }
        self.fetch();
    }

    /// Each warp asks for one panel, where there are that many.
    fn copy_panels(&self, ring: &Ring, item: &Item, arguments: &Arguments) {
        let (panel, bytes) = (UNIT_POS / 32 % GROUP_WARPS, comptime![self.share.tile_rows * LINE_BYTES]);
        if elect() {
            if panel < comptime![self.operand.panels()] {
                let map = tensor_map_parameter(NAME, comptime![u32::from(self.is_values)]);
                // A map has only one place along an axis that the cache is broadcast along.
                let head = select(self.rows.head_stride == 0, 0u32, item.kv_head);
                let entry = select(self.rows.entry_stride == 0, 0u32, arguments.sharers.wide_quotient(item.entry));
                let (to, barrier) = (ring.data() + panel * bytes, ring.full_barrier());
                barrier_expect(barrier, bytes);
                copy_rows(to, map, panel * LINE_BYTES, self.walk.first_key(), head, entry, barrier);
            } else {
                barrier_arrive(ring.full_barrier());
            }
        }
    }
}

/// Hands what this warp has written to the tensor cores.
#[cube]
fn publish(ring: &Ring) {
    fence_async();
    sync_warp();
    if elect() {
        barrier_arrive(ring.full_barrier());
    }
}

#[cube]
fn supply(
    key_ring: &mut Ring,
    value_ring: &mut Ring,
    item: &Item,
    arguments: &Arguments,
    #[comptime] tile: HopperTile,
    #[comptime] variant: Variant,
) {
    // The other warps are still at the item before, and will then wait for these rows.
    let row = item.row(UNIT_POS % HopperTile::ROWS, arguments);
    if comptime![variant.q.aligned] && row.query < item.queries {
        #[unroll]
        for line in 0..comptime![variant.q.row_bytes().div_ceil(LINE_BYTES)] {
            prefetch(row.within(&arguments.q) + comptime![u64::from(line * LINE_BYTES)]);
        }
    }
    let (raw_keys, raw_values) = (value_ring.end(), value_ring.end() + comptime![tile.raw_bytes(variant.k)]);
    let mut keys = Supply::new(raw_keys, &arguments.k, item, arguments, tile, variant, false);
    let mut values = Supply::new(raw_values, &arguments.v, item, arguments, tile, variant, true);
    // Keys are needed a tile ahead of their values.
    keys.fetch();
    keys.deliver(key_ring, item, arguments, 0u32);
    values.fetch();
    while values.walk.goes_on() {
        keys.deliver(key_ring, item, arguments, 1u32);
        values.deliver(value_ring, item, arguments, 1u32);
    }
}

#[cube]
fn consume(
    shared: u32,
    keys: &mut Ring,
    values: &mut Ring,
    item: &Item,
    arguments: &Arguments,
    #[comptime] tile: HopperTile,
    #[comptime] variant: Variant,
) {
    let (share, factors) = (Share::new(UNIT_POS / 32, WARPS, HopperTile::ROWS), shared + QUERY_FACTORS);
    halves::convert_queries(
        shared + BARRIER_BYTES,
        factors,
        item,
        &share,
        arguments,
        comptime![variant.q],
        comptime![variant.k.half()],
    );
    fence_async();
    sync_named(QUERY_BARRIERS + own_group(), GROUP_WARPS);
    let queries = shared + BARRIER_BYTES + warp_index() / GROUP_WARPS * comptime![GROUP_WARPS * STRIP * LINE_BYTES];

    let mut softmax = Softmax::new(item, share.first_row, factors, arguments, 1u32, comptime![tile.keys], variant);
    let mut walk = Walk::new(item, 0u32, arguments, comptime![tile.keys], comptime![variant.mask.is_some()]);
    let mut weights = Array::<U32x4>::new(comptime![(tile.keys / STRIP) as usize]);
    clear_accumulators(comptime![8 * variant.v.steps()]);
    if walk.goes_on() {
        keys.wait_until_full();
        start_scores(queries, keys.data(), tile, variant);
        wgmma_wait(0u32);
        keys.release();
        let mut scores = read_scores(tile, variant);
        softmax.absorb(&mut scores, 0u32, &walk, item, arguments);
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
            let corrections = softmax.absorb(&mut scores, 0u32, &walk, item, arguments);
            walk.advance();
            // Its branch also keeps the assembler from moving the wait for the sums ahead of the softmax.
            wait_for_keys(&*keys, &walk);
            wgmma_wait(0u32);
            values.release();
            if changes_sums(&corrections) {
                #[unroll]
                for index in 0..comptime![8 * variant.v.steps()] {
                    scale_accumulator(index, corrections[comptime![index as usize / 2 % 2]]);
                }
            }
            narrow(&mut weights, &scores, &softmax, tile);
        }
        values.wait_until_full();
        start_sums(&weights, values.data(), tile, variant);
        wgmma_wait(0u32);
        values.release();
    }

    let mut sums = Sequence::<F32x4>::new();
    #[unroll]
    for piece in 0..comptime![variant.v.size / PIECE] {
        sums.push(accumulators(comptime![4 * piece]));
    }
    #[unroll]
    for row in 0..2usize {
        let (own, leads) = (item.row(share.first_row + own_row(row), arguments), lane_index().is_multiple_of(4));
        let (size, y) = comptime![(variant.v.size, variant.y)];
        let to = output::destination(
            &own,
            item.split,
            item.queries,
            leads,
            softmax.bases[row],
            softmax.total(row),
            arguments,
            size,
            y,
        );
        output::store_row::<u64>(&to, &sums, 0u32, row);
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
