//! The warpgroup that fills the rings of keys and of values.

#![allow(clippy::clone_on_copy, reason = "a kernel cannot dereference a struct")]

use super::{GROUP_WARPS, HopperTile, NAME};
use crate::attention::blocks::Raw;
use crate::attention::halves::{self, LINE_BYTES, Share};
use crate::attention::item::Item;
use crate::attention::variant::{Operand, Route, Variant};
use crate::attention::walk::Walk;
use crate::attention::{Arguments, Rows, blocks};
use crate::linear::ring::Ring;
use crate::ptx::unaligned::prefetch;
use crate::ptx::*;
use cubecl::prelude::*;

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
        let walk = Walk::new(item, 0u32, arguments, comptime![tile.keys], comptime![variant.mask]);
        let share = Share::new(UNIT_POS / 32 % GROUP_WARPS, GROUP_WARPS, comptime![tile.keys], true);
        let operand = comptime![if is_values { variant.v } else { variant.k }];
        Supply { walk, share, cache: item.cache(rows, arguments), rows: rows.clone(), raw, operand, is_values }
    }

    /// It makes one group of copies in any case, so that the groups of keys and of values alternate.
    fn fetch(&self, item: &Item, arguments: &Arguments) {
        if comptime![self.operand.route() == Route::Decoded] {
            let exists = self.walk.goes_on();
            if exists {
                blocks::fetch(
                    self.raw,
                    self.cache,
                    self.rows.row_stride,
                    &self.walk.keys(&self.share, item, arguments),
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
                Raw::new(self.raw, self.cache, self.rows.row_stride, operand).decode(ring.data(), &self.share);
                publish(&*ring);
            } else if comptime![self.is_values] && self.walk.has_unused_slots(item, arguments) {
                // A weight of zero does not hide NaN, and the copy engine cannot leave rows out.
                halves::copy(
                    ring.data(),
                    self.cache,
                    self.rows.row_stride,
                    &self.walk.keys(&self.share, item, arguments),
                    &self.share,
                    operand,
                );
                commit_copies();
                wait_for_copies(0u32);
                publish(&*ring);
            } else {
                self.copy_panels(&*ring, item, arguments);
            }
            ring.advance();
            self.walk.advance();
        }
        self.fetch(item, arguments);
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
pub fn supply(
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
    keys.fetch(item, arguments);
    keys.deliver(key_ring, item, arguments, 0u32);
    values.fetch(item, arguments);
    while values.walk.goes_on() {
        keys.deliver(key_ring, item, arguments, 1u32);
        values.deliver(value_ring, item, arguments, 1u32);
    }
}
