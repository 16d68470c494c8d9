//! A block's rows and keys, which keys each row sees, and their scores.

use super::output::{Name, Output};
use super::{Inputs, Place};
use crate::functions::unary;
use crate::target::block_index;
use cubecl::prelude::*;
use kukri_ops::layer::Unary;

// A driver need not keep infinities, so these three are finite. Each is so far below the next that it weighs nothing.
/// The score of a key that a row does not see.
pub(super) const HIDDEN: f32 = f32::MIN;
/// What a row's scores are taken from, until it has seen a key.
pub(super) const NO_BASE: f32 = -3.2e38;
const LOWEST_BIAS: f32 = -3e38;

#[derive(CubeType)]
pub(super) struct Item {
    entry: u32,
    kv_head: u32,
    first_row: u32,
    pub split: u32,
    /// The entry's lengths.
    queries: u32,
    keys: u32,
    /// The keys within reach of some row. The end is zero if there are none.
    pub first: u32,
    pub end: u32,
    /// Where its KV head starts.
    key_byte: u32,
    value_byte: u32,
}

#[derive(CubeType)]
pub(super) struct Row {
    pub name: Name,
    pub query_byte: u32,
    pub mask_byte: u32,
    /// The keys within its reach.
    first: u32,
    count: u32,
    /// It wraps where there are more queries than keys.
    place: u32,
    distance_slope: f32,
    mask_slope: f32,
}

#[cube]
impl Item {
    /// The last rows come first, since causal ones have the most keys.
    pub fn new(inputs: &Inputs, output: &Output) -> Item {
        let (arguments, block) = (&inputs.arguments, block_index(comptime![inputs.target]));
        let unsplit = output.shape.splits.quotient(block);
        let tile = arguments.kv_heads.quotient(unsplit);
        let (entry, kv_head) = (arguments.row_tiles.quotient(tile), unsplit - tile * arguments.kv_heads.value);
        let first_row = ((entry + 1) * arguments.row_tiles.value - 1 - tile) * arguments.tile_rows;
        let queries = length(&inputs.query_lengths, &arguments.query_lengths, entry, output.shape.queries.value);
        let keys = length(&inputs.key_lengths, &arguments.key_lengths, entry, arguments.keys);

        let first_query = arguments.group.quotient(first_row);
        let last_query = min(arguments.group.quotient(first_row + arguments.tile_rows - 1), queries - 1);
        let (first, end) = (reach(inputs, first_query, queries, keys).0, reach(inputs, last_query, queries, keys).1);
        let cache = arguments.sharers.quotient(entry);
        Item {
            entry,
            kv_head,
            first_row,
            split: block - unsplit * output.shape.splits.value,
            queries,
            keys,
            first,
            end: select(first_query < queries && first < end, end, 0u32),
            key_byte: inputs.k.place.at(cache, kv_head, 0u32),
            value_byte: inputs.v.place.at(cache, kv_head, 0u32),
        }
    }

    /// Those past the last have its operands, and see nothing.
    pub fn row(&self, index: u32, inputs: &Inputs, output: &Output) -> Row {
        let (arguments, row, all) = (&inputs.arguments, self.first_row + index, output.shape.queries.value);
        let query = arguments.group.quotient(row);
        let head = self.kv_head * arguments.group.value + row - query * arguments.group.value;
        let (first, end) = reach(inputs, query, self.queries, self.keys);
        let whole = arguments.whole_heads;
        let steps = select(head < whole, f32::cast_from(head + 1), f32::cast_from(head - whole) + 0.5f32);
        let slope = f32::exp(steps * arguments.slope_step);
        Row {
            name: Name { entry: self.entry, head, query, exists: query < all },
            query_byte: inputs.q.place.at(self.entry, head, min(query, all - 1)),
            mask_byte: inputs.mask.place.at(self.entry, head, min(query, all - 1)),
            first,
            count: select(query < self.queries, end - min(first, end), 0u32),
            place: self.keys + query - self.queries,
            distance_slope: select(arguments.slopes_distance != 0, slope, 0f32),
            mask_slope: select(arguments.slopes_mask != 0, slope, 1f32),
        }
    }

    /// Where a key and its value start. Those out of reach may hold NaN, so the nearest within reach stands in.
    pub fn slot(&self, key: u32, inputs: &Inputs) -> (u32, u32) {
        let key = self.nearest(key);
        (self.key_byte + key * inputs.k.place.row_stride, self.value_byte + key * inputs.v.place.row_stride)
    }

    pub fn nearest(&self, key: u32) -> u32 {
        min(max(key, self.first), self.end - 1)
    }
}

#[cube]
fn length(lengths: &[u32], place: &Place, entry: u32, most: u32) -> u32 {
    let length = max(i32::reinterpret(lengths[(place.at(entry, 0u32, 0u32) / 4) as usize]), 0i32);
    select(place.columns != 0, min(length as u32, most), most)
}

/// As [`kukri_ops::AttentionOp::visible`].
#[cube]
fn reach(inputs: &Inputs, query: u32, queries: u32, keys: u32) -> (u32, u32) {
    let (place, behind) = (keys + query, queries + inputs.arguments.before);
    let ahead = place + inputs.arguments.after + 1;
    (place - min(place, behind), min(ahead - min(ahead, queries), keys))
}

#[cube]
impl Row {
    /// `mask` is the mask's value, or zero.
    pub fn sees(&self, key: u32, mask: f32) -> bool {
        key - self.first < self.count && u32::reinterpret(mask) != comptime![f32::NEG_INFINITY.to_bits()]
    }

    /// The `product` has been multiplied by [`super::Arguments::factor`].
    pub fn score(&self, product: f32, key: u32, mask: f32, inputs: &Inputs) -> f32 {
        let variant = comptime![inputs.variant];
        let score = if comptime![variant.is_bent] {
            let cap = inputs.arguments.cap;
            let capped = select(cap != 0f32, cap * unary(product, Unary::Tanh, comptime![inputs.target]), product);
            let distance = f32::abs(f32::cast_from(i32::reinterpret(self.place - key)));
            capped + max(mask * self.mask_slope - distance * self.distance_slope, LOWEST_BIAS)
        } else if comptime![variant.mask.is_some()] {
            product + max(mask, LOWEST_BIAS)
        } else {
            product
        };
        select(self.sees(key, mask), score, HIDDEN)
    }
}
