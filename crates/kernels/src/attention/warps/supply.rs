//! A warp's part in bringing its team the keys and the values.

use super::tile::Area;
use crate::attention::blocks::Raw;
use crate::attention::convert::convert;
use crate::attention::halves::{self, Share};
use crate::attention::item::Item;
use crate::attention::variant::Route;
use crate::attention::walk::{Keys, Walk};
use crate::attention::{Arguments, Rows, blocks};
use crate::ptx::unaligned::GRANULE_BYTES;
use crate::ptx::*;
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Supply {
    memory: u32,
    cache: u64,
    stride: u64,
    share: Share,
    #[cube(comptime)]
    area: Area,
}

#[cube]
impl Supply {
    pub fn new(
        memory: u32,
        share: Share,
        rows: &Rows,
        item: &Item,
        arguments: &Arguments,
        #[comptime] area: Area,
    ) -> Supply {
        Supply { memory, cache: item.cache(rows, arguments), stride: rows.row_stride, share, area }
    }

    fn stage(&self, stage: u32) -> u32 {
        self.memory + comptime![self.area.ring] + stage * comptime![self.area.stage_bytes]
    }

    pub fn factors(&self) -> u32 {
        self.stage(0u32)
    }

    fn prefetch(&self, key: u32) {
        let start = self.cache + u64::cast_from(key) * self.stride;
        let skipped = u32::cast_from(start) % GRANULE_BYTES;
        let bytes = (skipped + comptime![self.area.operand.row_bytes()]).div_ceil(GRANULE_BYTES) * GRANULE_BYTES;
        prefetch_bytes(start - u64::cast_from(skipped), bytes);
    }

    fn fetch(&self, keys: &Keys, stage: u32) {
        let operand = comptime![self.area.operand];
        if comptime![operand.route() == Route::Copied] {
            halves::copy(self.stage(stage), self.cache, self.stride, keys, &self.share, operand);
        } else if comptime![operand.route() == Route::Decoded] {
            blocks::fetch(self.stage(stage), self.cache, self.stride, keys, &self.share, operand);
        }
    }

    pub fn raw(&self, stage: u32) -> Raw {
        Raw::new(self.stage(stage), self.cache, self.stride, comptime![self.area.operand])
    }

    /// Finishes the warp's share of a tile whose copies have arrived, and returns where its halves are, if it has any.
    pub fn finish(&self, walk: &Walk, stage: u32, item: &Item, arguments: &Arguments) -> u32 {
        let (operand, tile) = (comptime![self.area.operand], self.memory + comptime![self.area.halves]);
        if comptime![operand.route() == Route::Converted] {
            let keys = walk.keys(&self.share, item, arguments);
            convert(tile, self.factors(), self.cache, self.stride, &keys, &self.share, operand);
        } else if comptime![!self.area.is_ready] {
            self.raw(stage).decode(tile, &self.share);
        }
        if comptime![self.area.is_ready] { self.stage(stage) } else { tile }
    }
}

/// It makes one group of copies in any case.
#[cube]
pub fn fetch_next(walk: &mut Walk, keys: &Supply, values: &Supply, stage: u32, item: &Item, arguments: &Arguments) {
    if walk.goes_on() {
        let own = walk.keys(&keys.share, item, arguments);
        keys.fetch(&own, stage);
        values.fetch(&own, stage);
        walk.advance();
    }
    commit_copies();
}

/// Asks L2 for the first tiles of a walk. That is safe while a kernel writes them.
#[cube]
pub fn prefetch(walk: &mut Walk, keys: &Supply, values: &Supply, item: &Item, arguments: &Arguments) {
    let mut left = arguments.prefetched_tiles;
    while left > 0 && walk.goes_on() {
        let key = walk.first_key() + keys.share.first_row + lane_index();
        if lane_index() < comptime![keys.share.rows] && key < item.keys {
            keys.prefetch(key);
            values.prefetch(key);
        }
        walk.advance();
        left -= 1;
    }
}
