//! A walk through the tiles of keys that an item's rows can see.
//!
//! Tiles are dealt to walks by their absolute position, and one that a row cannot see changes none of its bits. So a
//! row's result does not depend on the queries beside it, nor on the keys that they add.

use super::Arguments;
use super::item::{Item, Span};
use super::survey::{BIASED, HOLED, SEEN};
use crate::ptx::*;
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Walk {
    tile: u32,
    end_tile: u32,
    step: u32,
    reach: Span,
    summaries: u64,
    /// With a mask, the tile's flags.
    flags: u32,
    #[cube(comptime)]
    keys: u32,
    #[cube(comptime)]
    masked: bool,
}

#[cube]
impl Walk {
    /// The walk of one of the teams that share an item. A whole warp takes it together.
    pub fn new(item: &Item, team: u32, arguments: &Arguments, #[comptime] keys: u32, #[comptime] masked: bool) -> Walk {
        let (reach, step) = (item.reach(arguments), arguments.walks.value);
        // A short context goes to different blocks before it goes to a block's other teams.
        let (own, first) = (team * arguments.splits.value + item.split, reach.start / keys);
        let passed = arguments.walks.wide_remainder(first);
        if comptime![masked] {
            wait_for_previous_kernel();
        }
        let mut walk = Walk {
            tile: first + select(own < passed, own + step, own) - passed,
            end_tile: select(reach.start < reach.end, reach.end.div_ceil(keys), 0u32),
            step,
            reach,
            summaries: arguments.summaries.at(item.entry, item.kv_head, item.row_tile),
            flags: 0u32,
            keys,
            masked,
        };
        walk.skip_hidden();
        walk
    }

    pub fn goes_on(&self) -> bool {
        self.tile < self.end_tile
    }

    pub fn advance(&mut self) {
        self.tile += self.step;
        self.skip_hidden();
    }

    pub fn first_key(&self) -> u32 {
        self.tile * comptime![self.keys]
    }

    /// Whether the tile's scores need a look at the mask, or at the ends of each row's reach.
    pub fn is_biased(&self, common_reach: &Span) -> bool {
        if comptime![self.masked] {
            self.flags & BIASED != 0
        } else {
            !common_reach.holds_all(self.first_key(), comptime![self.keys])
        }
    }

    /// Whether the tile may hold slots that no query of any item sees, and so NaN.
    pub fn has_unused_slots(&self, item: &Item, arguments: &Arguments) -> bool {
        if comptime![self.masked] {
            self.flags & HOLED != 0
        } else {
            let used = Span { start: item.visible(0u32, arguments).start, end: item.keys };
            !used.holds_all(self.first_key(), comptime![self.keys])
        }
    }

    /// Whether any row sees the tile's key number `index`. The others must become zeros.
    pub fn sees(&self, index: u32) -> bool {
        if comptime![self.masked] {
            let address = self.summary(self.tile) + u64::cast_from(4 + index / 32 * 4);
            let word = load_or(self.flags & HOLED != 0, address, u32::MAX, 4u32);
            (word >> (index % 32)) & 1 == 1
        } else {
            self.reach.holds(self.first_key() + index)
        }
    }

    fn summary(&self, tile: u32) -> u64 {
        self.summaries + u64::cast_from(tile) * comptime![u64::from(super::survey::summary_bytes(self.keys))]
    }

    fn skip_hidden(&mut self) {
        if comptime![self.masked] {
            while self.goes_on() {
                self.flags = load::<u64, u32>(self.summary(self.tile), 4u32);
                if self.flags & SEEN != 0 {
                    break;
                }
                // Hidden tiles come in long runs, so each lane looks at one.
                let ahead = min(self.tile + (lane_index() + 1) * self.step, self.end_tile - 1);
                let is_seen = load::<u64, u32>(self.summary(ahead), 4u32) & SEEN != 0;
                self.tile += (first_lane(is_seen) + 1) * self.step;
            }
        }
    }
}
