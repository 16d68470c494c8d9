//! From a tile in global memory to its exact weights in f32, on every backend.

use super::decode::{code_pair, dense_weight, factor, holder, to_float, trit_pair, zero_point};
use super::grid::{entry_word, grid_pair, nudge, sign_pair};
use super::{Layout, Order, Stream};
use crate::Target;
use crate::target::as_computed;
use cubecl::prelude::*;

#[cube]
fn read_stream(words: &mut Sequence<u32>, tiles: &[u32], start: usize, lane: u32, #[comptime] stream: Stream) {
    #[unroll]
    for load in 0..comptime![stream.loads().len()] {
        let (offset, bytes) = comptime![stream.loads()[load]];
        let byte = holder(lane, stream) * bytes + offset;
        #[unroll]
        for word in 0..comptime![bytes.div_ceil(4) as usize] {
            words.push(tiles[start + (byte / 4) as usize + word] >> (byte % 4 * 8));
        }
    }
}

/// The words of the header that `lane` holds, in the tile that begins at word `start`.
#[cube]
pub fn read_header(tiles: &[u32], start: usize, lane: u32, #[comptime] layout: Layout) -> Sequence<u32> {
    let mut header = Sequence::<u32>::new();
    #[unroll]
    for stream in 0..comptime![layout.header_streams().len()] {
        read_stream(&mut header, tiles, start, lane, comptime![layout.header_streams()[stream]]);
    }
    header
}

/// A lane's 32 exact weights in one quarter of a tile, pair after pair.
#[cube]
pub fn exact_weights(
    tiles: &[u32],
    codebook: &[u32],
    tile: usize,
    quarter: u32,
    lane: u32,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) -> Array<f32> {
    let start = tile * comptime![layout.tile_bytes() as usize / 4];
    let mut weights = Array::<f32>::new(32usize);
    if comptime![layout.order() == Order::Natural] {
        let mut codes = Sequence::<u32>::new();
        let codes_start = start + (quarter * comptime![layout.quarter_bytes() / 4]) as usize;
        read_stream(&mut codes, tiles, codes_start, lane, comptime![layout.code_stream()]);
        let header = read_header(tiles, start, lane / 4 * 4 + quarter, layout);
        scale_values(&mut weights, &codes, &header, 0u32, layout, target);
    } else {
        // Each quarter has its own places in the header.
        let header = read_header(tiles, start, lane, layout);
        #[unroll]
        for known in 0..4u32 {
            if quarter == known {
                weigh(&mut weights, &Sequence::<u32>::new(), &header, codebook, known, layout, target);
            }
        }
    }
    weights
}

/// The same from the lane's `codes` of the quarter, and from the `header` that has the quarter's numbers.
#[cube]
pub fn weigh(
    weights: &mut Array<f32>,
    codes: &Sequence<u32>,
    header: &Sequence<u32>,
    codebook: &[u32],
    #[comptime] quarter: u32,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) {
    if comptime![layout.grid().is_some()] {
        let entries = grid_entries(header, codebook, quarter, layout);
        scale_values(weights, &entries, header, quarter, layout, target);
    } else {
        scale_values(weights, codes, header, quarter, layout, target);
    }
}

/// The words of the entries that a quarter's codes name.
#[cube]
pub fn grid_entries(
    header: &Sequence<u32>,
    codebook: &[u32],
    #[comptime] quarter: u32,
    #[comptime] layout: Layout,
) -> Sequence<u32> {
    let mut entries = Sequence::<u32>::new();
    #[unroll]
    for entry in 0..comptime![layout.quarter_entries()] {
        let first = entry_word(header, quarter, entry, layout) as usize;
        #[unroll]
        for word in 0..comptime![layout.entry_words() as usize] {
            entries.push(codebook[first + word]);
        }
    }
    entries
}

#[cube]
fn scale_values(
    weights: &mut Array<f32>,
    codes: &Sequence<u32>,
    header: &Sequence<u32>,
    #[comptime] quarter: u32,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) {
    let description = comptime![layout.description()];
    #[unroll]
    for pair in 0..16u32 {
        let (row, group) = comptime![(pair % 2, layout.group(quarter, pair))];
        let scale = factor(header, 1f32, false, row, group, layout, target);
        #[unroll]
        for half in 0..2u32 {
            let mut weight = value(codes, header, quarter, pair, half, layout, target);
            if comptime![description.zero.is_some()] {
                weight -= zero_point(header, row, group, layout);
            }
            if comptime![description.scale.is_some()] {
                weight *= scale;
            }
            if comptime![description.offset.is_some()] {
                weight = as_computed(weight, target) + factor(header, 1f32, true, row, group, layout, target);
            }
            weights[comptime![(2 * pair + half) as usize]] = weight;
        }
    }
}

#[cube]
fn value(
    codes: &Sequence<u32>,
    header: &Sequence<u32>,
    #[comptime] quarter: u32,
    #[comptime] pair: u32,
    #[comptime] half: u32,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) -> f32 {
    let shift = comptime![16 * half];
    if comptime![layout.description().dense().is_some()] {
        dense_weight(codes, pair, half, layout, target)
    } else if comptime![layout.is_nudged()] {
        let number = (grid_pair(codes, pair, layout, target) >> comptime![shift + layout.grid_lift(pair)]) & 3;
        to_float(8 * number + 2 - 2 * nudge(header, quarter, pair, layout), 1, 9)
    } else if comptime![layout.grid().is_some()] {
        let magnitude = to_float((grid_pair(codes, pair, layout, target) >> shift) & 0xffff, 1, 0);
        f32::reinterpret(u32::reinterpret(magnitude) | ((sign_pair(header, quarter, pair, layout) >> shift) << 16))
    } else {
        let both = if comptime![layout.order() == Order::Natural] {
            code_pair(codes, pair, 0u32, layout, target)
        } else {
            trit_pair(header, quarter, pair, layout)
        };
        to_float((both >> shift) & 0xffff, comptime![layout.description().code.step()], comptime![layout.value_bias()])
    }
}
