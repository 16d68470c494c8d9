//! Raw rows to tiles, and the reach of their weights.
//!
//! A warp makes a tile. On CUDA it brings the rows into shared memory first, aligned, and writes the tile through the
//! same memory, so that both sides of global memory are coalesced. In the portable form each lane keeps its rows to itself.

use super::gather::{Share, assemble, of_lane};
use super::rows::Rows;
use super::{Layout, STRIP, Stream};
use crate::linear::gain::reach_of;
use crate::ptx::unaligned::settled;
use crate::ptx::{lane_index, sync_warp, warp_max};
use crate::{Shape, Target};
use cubecl::prelude::*;
use kukri_formats::description::Home;

/// Of a block at most, unless one tile needs more.
const SHARED_BYTES: u32 = 20 << 10;
/// The most words that a lane has on their way at once.
const BATCH_WORDS: u32 = 12;
const SPARE_REGISTERS: u32 = 56;
const SHARES: [Share; 5] = [Share::Header, Share::Codes(0), Share::Codes(1), Share::Codes(2), Share::Codes(3)];

impl Layout {
    /// A block's warps take neighbouring chunks of a strip.
    pub(super) fn packing_warps(self) -> u32 {
        (SHARED_BYTES / (4 * STRIP * self.staged_words())).clamp(1, 4)
    }

    /// Memory stays busy only with many warps, so a lane gets few registers beside those for its words.
    pub(super) fn packing_shape(self) -> Shape {
        let registers = (self.tile_bytes() / 128 + SPARE_REGISTERS).next_multiple_of(8);
        Shape { registers, ..Shape::new("kukri_pack", 32 * self.packing_warps(), 1) }
    }

    pub(super) fn packing_bytes(self) -> u32 {
        4 * self.packing_warps() * STRIP * self.staged_words()
    }

    /// Of one row: its blocks, its header, and what puts the quads' rows in different banks.
    fn staged_words(self) -> u32 {
        (self.home_words(Home::Block) + self.home_words(Home::RowHeader)).next_multiple_of(4) + 2
    }

    fn homes(self) -> Vec<Home> {
        [Home::Block, Home::RowHeader].into_iter().filter(|&home| self.home_words(home) > 0).collect()
    }

    fn home_words(self, home: Home) -> u32 {
        if home == Home::Block { self.chunk_file_bytes() } else { self.description().row_header_bytes }.div_ceil(4)
    }

    fn home_start(self, home: Home) -> u32 {
        if home == Home::Block { 0 } else { self.home_words(Home::Block) }
    }

    /// For each of a lane's words, its stream, the first holder's byte, and the bytes from one holder to the next.
    fn destinations(self, share: Share) -> Vec<(Stream, u32, u32)> {
        let of_load = |stream, (offset, bytes)| (0..bytes).step_by(4).map(move |byte| (stream, offset + byte, bytes));
        let streams = self.streams(share).into_iter();
        streams.flat_map(|stream| stream.loads().into_iter().flat_map(move |load| of_load(stream, load))).collect()
    }
}

/// A warp's tile.
#[derive(CubeType)]
struct Place {
    matrix: u32,
    first_row: u32,
    chunk: u32,
}

/// Blocks past a matrix's edge are zero bytes, and so finite weights. Rows past it repeat the last.
#[cube]
pub fn pack(
    file: &[u32],
    tiles: &mut [u32],
    reach: &mut [Atomic<u32>],
    rows: &Rows,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) {
    let warps = comptime![layout.packing_warps()];
    let (strips, runs) = (rows.rows.div_ceil(STRIP) as usize, rows.chunks().div_ceil(warps) as usize);
    for turn in range_stepped(CUBE_POS_X as usize, rows.matrices as usize * strips * runs, CUBE_COUNT_X as usize) {
        let (matrix, first_row) = ((turn / runs / strips) as u32, (turn / runs % strips) as u32 * STRIP);
        let chunk = (turn % runs) as u32 * warps + UNIT_POS / 32;
        if comptime![target == Target::Cuda] {
            if chunk < rows.chunks() {
                pack_staged(file, tiles, reach, rows, &Place { matrix, first_row, chunk }, layout);
            }
        } else {
            // A warp past the last chunk must still meet the barrier, so it makes that tile again.
            let place = Place { matrix, first_row, chunk: min(chunk, rows.chunks() - 1) };
            pack_directly(file, tiles, reach, rows, &place, layout, target);
        }
    }
}

#[cube]
impl Place {
    fn first_word(&self, rows: &Rows, #[comptime] layout: Layout) -> usize {
        rows.tile(self.matrix, self.first_row, self.chunk) * comptime![layout.tile_bytes() as usize / 4]
    }

    /// The first byte of one of the tile's rows.
    fn row_start(&self, rows: &Rows, row: u32) -> usize {
        let nearest = min(row, rows.rows - 1 - self.first_row);
        rows.start(self.matrix, self.first_row) + nearest as usize * rows.row_stride.get()
    }
}

#[cube]
fn pack_directly(
    file: &[u32],
    tiles: &mut [u32],
    reach: &mut [Atomic<u32>],
    rows: &Rows,
    place: &Place,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) {
    let mut staged = Array::<u32>::new(comptime![2 * layout.staged_words() as usize]);
    #[unroll]
    for index in 0..comptime![layout.homes().len()] {
        let home = comptime![layout.homes()[index]];
        for word in 0..comptime![2 * layout.home_words(home)] {
            let (row, word) = (word % 2, word / 2);
            let span = rows.span(place.row_start(rows, UNIT_POS % 32 / 4 * 2 + row), place.chunk, home, layout);
            staged[staged_place(row, word, home, layout) as usize] = span.padded_word(file, word);
        }
    }
    let shares = gather_staged(staged.as_slice(), 0u32, layout, target);
    reach[0].fetch_max(lane_reach(&shares, layout, target));
    lay_out(tiles, place.first_word(rows, layout), &shares, layout, target);
}

#[cube]
fn pack_staged(
    file: &[u32],
    tiles: &mut [u32],
    reach: &mut [Atomic<u32>],
    rows: &Rows,
    place: &Place,
    #[comptime] layout: Layout,
) {
    let mut shared = Shared::<[u32]>::new_aligned_slice(comptime![layout.packing_bytes() as usize / 4], 16usize);
    let own = UNIT_POS / 32 * comptime![STRIP * layout.staged_words()];
    let (known_reach, known_inverse) = (reach[0].load(), reach[1].load());
    #[unroll]
    for index in 0..comptime![layout.homes().len()] {
        stage(&mut shared, own, file, rows, place, comptime![layout.homes()[index]], layout);
    }
    sync_warp();
    let first_row = own + UNIT_POS % 32 / 4 * comptime![2 * layout.staged_words()];
    let shares = gather_staged(&shared, first_row, layout, Target::Cuda);
    sync_warp();
    lay_out(&mut shared, own as usize, &shares, layout, Target::Cuda);
    let start = place.first_word(rows, layout);
    #[unroll]
    for turn in 0..comptime![layout.tile_bytes().div_ceil(128)] {
        let word = UNIT_POS % 32 + comptime![32 * turn];
        if word < comptime![layout.tile_bytes() / 4] {
            tiles[start + word as usize] = shared[(own + word) as usize];
        }
    }
    sync_warp();
    // Atomics on one word take turns, so only news is sent.
    let tile_reach = warp_max(lane_reach(&shares, layout, Target::Cuda));
    if lane_index() == 0 && tile_reach > known_reach {
        reach[0].fetch_max(tile_reach);
    }
    if lane_index() == 0 && tile_reach > 0 && !tile_reach > known_inverse {
        reach[1].fetch_max(!tile_reach);
    }
}

#[cube]
fn lane_reach(shares: &Sequence<Sequence<u32>>, #[comptime] layout: Layout, #[comptime] target: Target) -> u32 {
    let mut reach = 0u32;
    #[unroll]
    for index in 0..shares.len() {
        if comptime![layout.sets_reach(SHARES[index])] {
            reach = max(reach, reach_of(&shares[index], layout, target));
        }
    }
    reach
}

/// Copies one home of a tile's rows to the warp's `own` words.
#[cube]
fn stage(
    shared: &mut [u32],
    own: u32,
    file: &[u32],
    rows: &Rows,
    place: &Place,
    #[comptime] home: Home,
    #[comptime] layout: Layout,
) {
    let row_words = comptime![layout.home_words(home)];
    let turns = comptime![(STRIP * row_words).div_ceil(32)];
    let batch = comptime![turns.div_ceil(turns.div_ceil(BATCH_WORDS))];
    // Otherwise each word's place is computed once for all the block's tiles, and they fill the registers.
    let lane = settled::<u32>(UNIT_POS % 32);
    for first in range_stepped(0u32, turns, batch) {
        #[unroll]
        for turn in 0..batch {
            let index = min((first + turn) * 32 + lane, comptime![STRIP * row_words - 1]);
            let (row, word) = (index / row_words, index % row_words);
            let span = rows.span(place.row_start(rows, row), place.chunk, home, layout);
            shared[(own + staged_place(row, word, home, layout)) as usize] = span.padded_word(file, word);
        }
    }
}

#[cube]
fn staged_place(row: u32, word: u32, #[comptime] home: Home, #[comptime] layout: Layout) -> u32 {
    row * comptime![layout.staged_words()] + comptime![layout.home_start(home)] + word
}

/// All of a lane's words, from its two rows that are staged from `first_row` on.
#[cube]
fn gather_staged(
    staged: &[u32],
    first_row: u32,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) -> Sequence<Sequence<u32>> {
    let (place, mut shares) = (UNIT_POS % 4, Sequence::<Sequence<u32>>::new());
    #[unroll]
    for share in 0..comptime![SHARES.len() as u32] {
        let gather = comptime![layout.gather(SHARES[share as usize], &[4])];
        let mut loaded = Sequence::<u32>::new();
        #[unroll]
        for index in 0..comptime![gather.windows.len()] {
            let window = comptime![gather.windows[index]];
            let own = first_row + of_lane(place, comptime![window.offsets.map(|bytes| bytes / 4)]);
            let known = comptime![staged_place(window.row, window.start / 4, window.home, layout) as usize];
            loaded.push(staged[own as usize + known]);
        }
        shares.push(assemble(&loaded, place, comptime![&gather], target));
    }
    shares
}

/// Writes the lanes' words as a tile. Where two holders share a word, the odd one adds its half afterwards.
#[cube]
fn lay_out(
    words: &mut [u32],
    start: usize,
    shares: &Sequence<Sequence<u32>>,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) {
    let lane = UNIT_POS % 32;
    #[unroll]
    for odd in 0..2u32 {
        #[unroll]
        for share in 0..shares.len() {
            let (destinations, own) = (comptime![layout.destinations(SHARES[share])], &shares[share]);
            #[unroll]
            for index in 0..own.len() {
                let (stream, offset, bytes) = comptime![destinations[index]];
                let (lanes, word) = (comptime![4 / stream.holders], own[index]);
                let at = start + (lane / lanes * bytes / 4) as usize + comptime![offset as usize / 4];
                if comptime![bytes == 2] {
                    if lane % comptime![2 * lanes] == comptime![odd * lanes] {
                        words[at] = if comptime![odd == 0] { word & 0xffff } else { words[at] | (word << 16) };
                    }
                } else if comptime![odd == 0] {
                    // The lanes of one holder write the same word.
                    words[at] = word;
                }
            }
        }
        if comptime![target == Target::Cuda] {
            sync_warp();
        } else {
            sync_storage();
        }
    }
}
