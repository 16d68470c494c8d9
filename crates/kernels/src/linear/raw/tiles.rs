//! Raw rows to tiles on CUDA, and the reach of their weights. A lane stores its words as a product will load them.

use super::convert::{Arguments, Conversion, Place, WARPS};
use crate::Target;
use crate::linear::gain::reach_of;
use crate::packed::decode::holder;
use crate::packed::gather::Share;
use crate::packed::{Layout, Stream};
use crate::ptx::layer::address_of;
use crate::ptx::*;
use cubecl::prelude::*;

/// Of a warp: its tile's reach.
pub const SHARED_BYTES: u32 = 4;
const SHARES: [Share; 5] = [Share::Header, Share::Codes(0), Share::Codes(1), Share::Codes(2), Share::Codes(3)];

/// Blocks past a matrix's edge are zero bytes, and so finite weights. Rows past it repeat the last.
#[cube]
pub fn to_tiles(
    file: &[u32],
    tiles: &mut [u32],
    reach: &mut [Atomic<u32>],
    arguments: &Arguments,
    #[comptime] kernel: Conversion,
) {
    let (rows, shared, layout) = (&arguments.rows, declare_shared(), comptime![kernel.layout]);
    if CUBE_POS_X < arguments.blocks {
        let place = Place::new(arguments);
        let tile_rows = place.fetch(file, rows, shared, kernel);
        let tile = address_of::<u32>(&*tiles) + place.tile(rows) as u64 * comptime![layout.tile_bytes() as u64];
        let mut own_reach = 0u32;
        if place.chunk < rows.chunks() {
            #[unroll]
            for index in 0..comptime![SHARES.len() as u32] {
                let share = comptime![SHARES[index as usize]];
                let words = tile_rows.gather(share);
                store_share(tile, &words, layout, share);
                if comptime![layout.sets_reach(share)] {
                    own_reach = max(own_reach, reach_of(&words, layout, Target::Cuda));
                }
            }
        }
        if arguments.surveys != 0 {
            raise(reach, warp_max(own_reach), shared + comptime![kernel.stage_bytes()]);
        }
    }
}

/// The lanes of one holder write the same bytes.
#[cube]
fn store_share(tile: u64, words: &Sequence<u32>, #[comptime] layout: Layout, #[comptime] share: Share) {
    #[unroll]
    for index in 0..comptime![stores(layout, share).len()] {
        let (stream, offset, bytes, first) = comptime![stores(layout, share)[index]];
        let address = tile + u64::cast_from(holder(lane_index(), stream) * bytes) + comptime![offset as u64];
        if comptime![bytes <= 4] {
            store::<u64, u32>(address, words[first], bytes);
        } else if comptime![bytes == 8] {
            store::<u64, U32x2>(address, vector::<Const<2>>(words, first, 2usize), bytes);
        } else {
            store::<u64, U32x4>(address, vector::<Const<4>>(words, first, 4usize), bytes);
        }
    }
}

/// Each of the share's loads, with its stream and the first of a lane's words that it holds.
fn stores(layout: Layout, share: Share) -> Vec<(Stream, u32, u32, usize)> {
    let loads =
        layout.streams(share).into_iter().flat_map(|stream| stream.loads().into_iter().map(move |load| (stream, load)));
    let numbered = loads.scan(0, |next: &mut usize, (stream, (offset, bytes))| {
        Some((stream, offset, bytes, std::mem::replace(next, *next + bytes.div_ceil(4) as usize)))
    });
    numbered.collect()
}

#[cube]
fn vector<N: Size>(words: &Sequence<u32>, #[comptime] first: usize, #[comptime] len: usize) -> Vector<u32, N> {
    let mut vector = Vector::<u32, N>::empty();
    #[unroll]
    for index in 0..len {
        vector.insert(index, words[comptime![first + index]]);
    }
    vector
}

/// Atomics on one word take turns, so a block sends only its news.
#[cube]
fn raise(reach: &mut [Atomic<u32>], of_tile: u32, words: u32) {
    store_if::<u32, u32>(lane_index() == 0, words + UNIT_POS / 32 * SHARED_BYTES, of_tile, 4u32);
    sync_cube();
    if UNIT_POS < 2 {
        let mut news = 0u32;
        #[unroll]
        for warp in 0..WARPS {
            let word = load::<u32, u32>(words + warp * SHARED_BYTES, 4u32);
            news = max(news, select(UNIT_POS == 1 && word > 0, !word, word));
        }
        if news > reach[UNIT_POS as usize].load() {
            reach[UNIT_POS as usize].fetch_max(news);
        }
    }
}
