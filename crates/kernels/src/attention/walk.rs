//! A walk through the tiles of keys that an item's rows can see.
//!
//! Tiles are dealt to walks by their absolute position, and one that a row cannot see changes none of its bits. So a
//! row's result does not depend on the queries beside it, nor on the keys that they add.

use super::Arguments;
use super::halves::{Share, own_lane};
use super::item::{Item, Span};
use super::survey::{self, BIASED, HOLED, SEEN};
use super::variant::Mask;
use crate::ptx::*;
use cubecl::prelude::*;

const FLAG_BITS: u32 = 3;
const END: u32 = 1;

/// The keys of a tile, for the warp that brings a share of them.
#[derive(CubeType)]
pub struct Keys {
    pub first: u32,
    /// A bit for each of the share's keys that some row sees. The others must become zeros.
    pub seen: u32,
}

#[cube]
impl Keys {
    pub fn is_seen(&self, row: u32, share: &Share) -> bool {
        (self.seen >> ((row - share.first_row) % 32)) & 1 == 1
    }
}

#[derive(CubeType)]
pub struct Walk {
    tile: u32,
    end_tile: u32,
    step: u32,
    reach: Span,
    summaries: u64,
    span_shift: u32,
    /// With a mask, the flags of the next few tiles from the present one up, and above them [`END`].
    flags: u32,
    #[cube(comptime)]
    keys: u32,
    #[cube(comptime)]
    mask: Option<Mask>,
}

#[cube]
impl Walk {
    /// The walk of one of the teams that share an item. A whole warp takes it together.
    pub fn new(
        item: &Item,
        team: u32,
        arguments: &Arguments,
        #[comptime] keys: u32,
        #[comptime] mask: Option<Mask>,
    ) -> Walk {
        let (reach, step) = (item.reach(arguments), arguments.walks.value);
        // A short context goes to different blocks before it goes to a block's other teams.
        let (own, first) = (team * arguments.splits.value + item.split, reach.start / keys);
        let passed = arguments.walks.wide_remainder(first);
        let mut walk = Walk {
            tile: first + select(own < passed, own + step, own) - passed,
            end_tile: select(reach.start < reach.end, reach.end.div_ceil(keys), 0u32),
            step,
            reach,
            summaries: arguments.summaries.at(item.entry, item.kv_head, item.row_tile),
            span_shift: arguments.span_shift,
            flags: END.runtime(),
            keys,
            mask,
        };
        walk.skip_hidden();
        walk
    }

    /// Another walk, from the same place on.
    pub fn twin(&self) -> Walk {
        Walk {
            tile: self.tile,
            end_tile: self.end_tile,
            step: self.step,
            reach: Span { start: self.reach.start, end: self.reach.end },
            summaries: self.summaries,
            span_shift: self.span_shift,
            flags: self.flags,
            keys: comptime![self.keys],
            mask: comptime![self.mask],
        }
    }

    pub fn goes_on(&self) -> bool {
        self.tile < self.end_tile
    }

    pub fn advance(&mut self) {
        self.pass();
        self.skip_hidden();
    }

    pub fn first_key(&self) -> u32 {
        self.tile * comptime![self.keys]
    }

    /// Whether the tile's scores need a look at the mask, or at the ends of each row's reach.
    pub fn is_biased(&self, common_reach: &Span) -> bool {
        if comptime![self.mask.is_some()] {
            self.flags & BIASED != 0
        } else {
            !common_reach.holds_all(self.first_key(), comptime![self.keys])
        }
    }

    /// Whether the tile may hold slots that no query of any item sees, and so NaN.
    pub fn has_unused_slots(&self, item: &Item, arguments: &Arguments) -> bool {
        if comptime![self.mask.is_some()] {
            self.flags & HOLED != 0
        } else {
            let used = Span { start: item.visible(0u32, arguments).start, end: item.keys };
            !used.holds_all(self.first_key(), comptime![self.keys])
        }
    }

    pub fn keys(&self, share: &Share, item: &Item, arguments: &Arguments) -> Keys {
        let index = share.nearest(share.first_row + share.lane());
        let mut seen = u32::MAX.runtime();
        if comptime![self.mask.is_none()] {
            seen = ballot(self.reach.holds(self.first_key() + index));
        } else if self.flags & HOLED != 0 {
            if comptime![!self.mask.unwrap().is_coarse] {
                let word = load::<u64, u32>(self.summary(self.tile) + u64::cast_from(4 + index / 32 * 4), 4u32);
                seen = ballot((word >> (index % 32)) & 1 == 1);
            } else {
                seen = ballot(survey::is_seen(
                    self.first_key() + index,
                    item,
                    arguments,
                    comptime![self.mask.unwrap().dtype],
                ));
            }
        }
        Keys { first: self.first_key(), seen }
    }

    fn summary(&self, tile: u32) -> u64 {
        let span = if comptime![self.mask.is_some_and(|mask| mask.is_coarse)] { tile >> self.span_shift } else { tile };
        self.summaries + u64::cast_from(span) * comptime![u64::from(survey::summary_bytes(self.keys))]
    }

    fn pass(&mut self) {
        self.tile += self.step;
        self.flags >>= FLAG_BITS;
    }

    fn skip_hidden(&mut self) {
        if comptime![self.mask.is_some()] {
            while (self.flags & SEEN == 0 || self.flags == END) && self.goes_on() {
                if self.flags == END {
                    self.look_ahead();
                } else {
                    self.pass();
                }
            }
        }
    }

    /// Each lane looks at one tile. The walk goes on to the first that is seen, and keeps as many flags as fit.
    fn look_ahead(&mut self) {
        let lane = own_lane(true);
        let own = load::<u64, u32>(self.summary(min(self.tile + lane * self.step, self.end_tile - 1)), 4u32);
        let hidden = first_lane(own & SEEN != 0);
        let bits = min(32 - hidden, comptime![31 / FLAG_BITS]) * FLAG_BITS;
        let flag = (shuffle(own, hidden + lane / FLAG_BITS, 32u32) >> (lane % FLAG_BITS)) & 1;
        self.tile += hidden * self.step;
        self.flags = ballot(lane == bits || (lane < bits && flag == 1));
    }
}
