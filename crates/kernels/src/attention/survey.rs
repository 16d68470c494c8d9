//! Sums up a dense mask, so that a main loop can skip its hidden tiles and need not read its plain ones.
//!
//! The summary of a tile of rows and a tile of keys is a word of flags, then a bit for each key that some row sees.
//! Where those would overflow the plan's room, one summary stands for a span of tiles, and only its flags count.

use super::Arguments;
use super::item::{Item, Place, Row, Span};
use crate::Target;
use crate::ptx::*;
use crate::target::widen;
use cubecl::prelude::*;
use kukri_formats::{DType, description::FloatKind};

pub const THREADS: u32 = 128;

/// Some row sees some key.
pub const SEEN: u32 = 1;
/// Some score is hidden, or has a bias.
pub const BIASED: u32 = 2;
/// Some key is hidden from every row.
pub const HOLED: u32 = 4;

/// Loads that a lane has on their way together.
const LOADS: u32 = 16;

pub fn summary_bytes(keys: u32) -> u32 {
    4 * (1 + keys.div_ceil(32))
}

/// The mask's value `offset` keys after the one at `address`, or negative infinity if that key is out of reach.
#[cube]
pub fn mask_value(address: u64, is_visible: bool, #[comptime] offset: u32, #[comptime] dtype: DType) -> f32 {
    let (bytes, hidden) = comptime![(dtype.size() as u32, FloatKind::Ieee(dtype).encode(f32::NEG_INFINITY))];
    widen(load_or(is_visible, address + comptime![u64::from(offset * bytes)], hidden, bytes), dtype, Target::Cuda)
}

#[cube]
pub fn mask_address(row: &Row, key: u32, arguments: &Arguments) -> u64 {
    row.within(&arguments.mask) + u64::cast_from(key) * arguments.mask.step
}

#[cube]
pub fn hides(bias: f32) -> bool {
    u32::reinterpret(bias) == comptime![f32::NEG_INFINITY.to_bits()]
}

/// The heads of an item whose rows of the mask differ.
#[cube]
fn heads(item: &Item, arguments: &Arguments) -> Span {
    let count = select(arguments.mask.head_stride == 0, 1u32, arguments.group.value);
    Span { start: item.kv_head * count, end: (item.kv_head + 1) * count }
}

/// Whether some row of the item sees `key`, from the mask itself.
#[cube]
pub fn is_seen(key: u32, item: &Item, arguments: &Arguments, #[comptime] dtype: DType) -> bool {
    let heads = heads(item, arguments);
    let mut seen = false;
    for head in heads.start..heads.end {
        for query in item.first_query..item.end_query {
            let address = mask_address(&Row { entry: item.entry, head, query }, key, arguments);
            seen = !hides(mask_value(address, item.visible(query, arguments).holds(key), 0u32, dtype)) || seen;
        }
    }
    seen
}

/// A warp for each summary. A mask that all heads share has one for them all.
#[cube]
pub fn survey(arguments: &Arguments, #[comptime] dtype: DType, #[comptime] keys: u32) {
    launch_dependents();
    let kv_heads = select(arguments.mask.head_stride == 0, 1u32, arguments.kv_heads.value);
    let (tiles, shift) = (arguments.keys.div_ceil(keys), arguments.span_shift);
    let blocks = ((tiles - 1) >> shift) / comptime![THREADS / 32] + 1;
    let (span, rows) = (CUBE_POS_X % blocks * comptime![THREADS / 32] + warp_index(), CUBE_POS_X / blocks);
    let (row_tile, outer) = (rows % arguments.row_tiles, rows / arguments.row_tiles);
    let place = Place { entry: outer / kv_heads, kv_head: outer % kv_heads, row_tile, split: 0u32 };
    let summary =
        arguments.summaries.at(place.entry, place.kv_head, row_tile) + u64::cast_from(span) * arguments.summaries.step;
    wait_for_previous_kernel();
    let item = place.item(arguments);
    let mut flags = 0u32;
    for tile in span << shift..min((span + 1) << shift, tiles) {
        flags |= summarize(summary, &item, tile * keys, arguments, dtype, keys);
        store_if::<u64, u32>(lane_index() == 0, summary, flags, 4u32);
    }
}

/// Writes a tile's bits, and returns its flags.
#[cube]
fn summarize(
    summary: u64,
    item: &Item,
    first_key: u32,
    arguments: &Arguments,
    #[comptime] dtype: DType,
    #[comptime] keys: u32,
) -> u32 {
    let heads = heads(item, arguments);
    let (words, batch) = comptime![(keys.div_ceil(32), LOADS / keys.div_ceil(32))];
    // A bit for each of the lane's keys.
    let mut seen = 0u32;
    let mut biased = 0u32;
    for head in heads.start..heads.end {
        for first in range_stepped(item.first_query, item.end_query, batch) {
            #[unroll]
            for index in 0..batch {
                let query = min(first + index, item.end_query - 1);
                let (key, visible) = (first_key + lane_index(), item.visible(query, arguments));
                let address = mask_address(&Row { entry: item.entry, head, query }, key, arguments);
                #[unroll]
                for word in 0..words {
                    let bias =
                        mask_value(address, visible.holds(key + comptime![32 * word]), comptime![32 * word], dtype);
                    let is_in_tile = comptime![keys.is_multiple_of(32)] || lane_index() + comptime![32 * word] < keys;
                    seen |= u32::cast_from(is_in_tile && !hides(bias)) << word;
                    biased |= u32::cast_from(is_in_tile && bias != 0.0);
                }
            }
        }
    }
    #[unroll]
    for word in 0..words {
        let address = summary + comptime![4 + 4 * u64::from(word)];
        store_if::<u64, u32>(lane_index() == 0, address, ballot((seen >> word) & 1 == 1), 4u32);
    }
    let has_hole = seen != (1u32 << (keys - min(lane_index(), keys)).div_ceil(32)) - 1;
    flag(seen != 0, SEEN) | flag(biased != 0, BIASED) | flag(has_hole, HOLED)
}

#[cube]
fn flag(in_this_lane: bool, #[comptime] flag: u32) -> u32 {
    select(ballot(in_this_lane) != 0, flag, 0u32)
}
