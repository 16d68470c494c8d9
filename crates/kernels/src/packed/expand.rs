//! Many rows of a weight as halves, at the speed of memory: what a dense product takes in the weight's place.
//!
//! It decodes as the look-up does. But a block has one chunk of neighbouring rows, which lie together in a tile, and
//! both raw bytes and results pass through shared memory, so that each warp reads and writes whole lines.

use super::lookup::{Lookup, RawChunk, Selection, UNITS, decode_row, lane_column, raw_weights, take_row};
use super::rows::Span;
use super::{CHUNK, THREADS};
use crate::Target;
use crate::target::narrow_pair;
use cubecl::prelude::*;
use kukri_formats::description::Home;

/// The words from one row's results to the next one's, which put the quads' rows in different banks.
const PITCH: u32 = CHUNK / 2 + 4;
/// The threads that copy one raw row.
const COPIERS: u32 = THREADS / UNITS;

impl Lookup {
    pub(super) fn expanding_bytes(self) -> u32 {
        4 * UNITS * (PITCH + if self.raw { self.raw_pitch() } else { 0 })
    }

    fn raw_turns(self) -> u32 {
        self.layout.chunk_file_bytes().div_ceil(4 * COPIERS)
    }

    /// As [`PITCH`], for the raw rows that follow the results.
    fn raw_pitch(self) -> u32 {
        self.raw_turns() * COPIERS + 4
    }
}

/// The rows have an even length, raw ones have no header, and each of a lane's pairs is two neighbours.
#[cube]
pub fn expand(
    weights: &[u32],
    codebook: &[u32],
    ids: &[u32],
    y: &mut [u32],
    selection: &Selection,
    #[comptime] kernel: Lookup,
    #[comptime] target: Target,
) {
    let mut shared = Shared::<[u32]>::new_aligned_slice(comptime![kernel.expanding_bytes() as usize / 4], 16usize);
    let (rows, count) = (&selection.weight, selection.count.get());
    let (quad, chunks, row_words) = (UNIT_POS % 32 / 4, rows.chunks() as usize, rows.columns / 2);
    for turn in range_stepped(CUBE_POS_X as usize, count.div_ceil(UNITS as usize) * chunks, CUBE_COUNT_X as usize) {
        let (first_row, chunk) = (turn / chunks * UNITS as usize, (turn % chunks) as u32);
        if comptime![kernel.raw] {
            let source = selection.source(ids, min(first_row + (UNIT_POS / COPIERS) as usize, count - 1));
            stage(&mut shared, weights, selection, min(source, selection.sources() - 1), chunk, kernel);
        }
        sync_cube();

        let source = selection.source(ids, min(first_row + quad as usize, count - 1));
        let mut values = Array::<f32>::new(16usize);
        if comptime![kernel.raw] {
            let bytes = comptime![4 * kernel.raw_pitch()].runtime();
            let staged = Span { start: 4 * staged_word(quad, kernel), bytes };
            let raw = RawChunk { blocks: staged.reader(), header: staged.reader() };
            take_row(&mut values, &raw_weights(&shared, codebook, &raw, comptime![kernel.layout], target), false);
        } else {
            decode_row(
                &mut values,
                weights,
                codebook,
                rows,
                min(source, selection.sources() - 1),
                chunk,
                kernel,
                target,
            );
        }
        #[unroll]
        for pair in 0..8u32 {
            let column = lane_column(UNIT_POS % 4, UNIT_POS / 32 * 16 + 2 * pair, comptime![kernel.layout.order()]);
            let (first, second) = (values[comptime![2 * pair as usize]], values[comptime![2 * pair as usize + 1]]);
            let halves = narrow_pair(first, second, comptime![kernel.y], target);
            shared[(quad * PITCH + column / 2) as usize] = select(source < selection.sources(), halves, 0u32);
        }
        sync_cube();

        let word = chunk * THREADS + UNIT_POS;
        #[unroll]
        for row in 0..UNITS {
            let output_row = first_row + row as usize;
            if output_row < count && word < row_words {
                y[output_row * row_words as usize + word as usize] = shared[(row * PITCH + UNIT_POS) as usize];
            }
        }
    }
}

#[cube]
fn staged_word(row: u32, #[comptime] kernel: Lookup) -> usize {
    (comptime![UNITS * PITCH] + row * comptime![kernel.raw_pitch()]) as usize
}

/// Copies this thread's share of one chunk of a raw row to shared memory, where it is aligned.
#[cube]
fn stage(
    shared: &mut [u32],
    file: &[u32],
    selection: &Selection,
    source: usize,
    chunk: u32,
    #[comptime] kernel: Lookup,
) {
    let rows = &selection.weight;
    let start = rows.start((source / rows.rows as usize) as u32, (source % rows.rows as usize) as u32);
    let reader = rows.span(start, chunk, Home::Block, comptime![kernel.layout]).reader();
    #[unroll]
    for turn in 0..comptime![kernel.raw_turns()] {
        let word = turn * COPIERS + UNIT_POS % COPIERS;
        shared[staged_word(UNIT_POS / COPIERS, kernel) + word as usize] = reader.word(file, word);
    }
}
