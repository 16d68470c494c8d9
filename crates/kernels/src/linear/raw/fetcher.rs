//! From raw rows and tokens to the stages in shared memory.
//!
//! A copy moves an aligned granule, so a row keeps its misalignment in the stage, and its readers allow for that.
//! What lies past the end of a row arrives as zeros.

use super::product::{Arguments, CHUNK_BYTES};
use super::{Kernel, Tile};
use crate::linear::epilogue::Strided;
use crate::linear::job::Job;
use crate::packed::rows::{Rows, Span};
use crate::packed::{CHUNK, Layout, STRIP};
use crate::ptx::unaligned::{GRANULE_BYTES, copy_granule, prefetch};
use crate::ptx::*;
use cubecl::prelude::*;

const LINE_BYTES: u32 = 128;

/// A block's strips.
#[derive(CubeType)]
pub struct Part {
    pub first_strip: u32,
    pub end_strip: u32,
}

/// Where a job's operands are, and the stages that they go to.
#[derive(CubeType)]
pub struct Source {
    rows: Rows,
    /// The address of the matrix.
    matrix: usize,
    /// From the job's first token on.
    x: Strided,
    pub tokens: u32,
    first_stage: u32,
    stage_bytes: u32,
}

#[cube]
impl Source {
    /// An inline token, and then the stages, take shared memory from `free` on.
    pub fn new(arguments: &Arguments, job: &Job, free: u32, #[comptime] kernel: Kernel) -> Source {
        let (product, tile, inline) = (&job.product, comptime![kernel.tile], comptime![kernel.inline.is_some()]);
        let (token_bytes, pitch) = comptime![if inline { (CHUNK_BYTES, 0) } else { (0, tile.token_pitch()) }];
        let x = &product.input.x;
        Source {
            rows: arguments.rows,
            matrix: arguments.buffer as usize + arguments.rows.start(product.weights as u32, 0u32),
            x: Strided {
                address: x.at(job.first_token, 0u32),
                token_stride: x.token_stride,
                value_stride: x.value_stride,
            },
            tokens: min(product.output.m - job.first_token, arguments.tokens),
            first_stage: free + product.chunks * token_bytes,
            stage_bytes: comptime![tile.weight_bytes(kernel.decoder.layout)] + arguments.tokens * pitch,
        }
    }

    pub fn stage(&self, index: u32) -> u32 {
        self.first_stage + index * self.stage_bytes
    }

    /// The address of a row; past the matrix's edge, of its last.
    pub fn row(&self, row: u32) -> usize {
        self.matrix + min(row, self.rows.rows - 1) as usize * self.rows.row_stride.get()
    }

    /// A row's blocks in the step that begins with `chunk`.
    pub fn blocks(&self, row: u32, chunk: u32, #[comptime] tile: Tile, #[comptime] layout: Layout) -> Span {
        self.rows.blocks(self.row(row), chunk, comptime![tile.slices], layout)
    }
}

/// Where the block's row number `row` lies in a stage. The quads' first rows lie together, and so do their second.
#[cube]
pub fn row_place(row: u32, #[comptime] tile: Tile, #[comptime] layout: Layout) -> u32 {
    (row / STRIP * STRIP + row % 2 * 8 + row % STRIP / 2) * comptime![tile.row_granules(layout) * GRANULE_BYTES]
}

/// A place among a block's steps.
#[derive(CubeType)]
pub struct Fetcher {
    pub first_strip: u32,
    pub first_chunk: u32,
    pub stage: u32,
}

#[cube]
impl Fetcher {
    pub fn new(part: &Part) -> Fetcher {
        Fetcher { first_strip: part.first_strip, first_chunk: 0u32, stage: 0u32 }
    }

    pub fn advance(&mut self, chunks: u32, #[comptime] tile: Tile) {
        self.stage = select(self.stage == comptime![tile.stages - 1], 0u32, self.stage + 1);
        self.first_chunk += comptime![tile.slices];
        if self.first_chunk >= chunks {
            self.first_chunk = 0;
            self.first_strip += comptime![tile.row_warps];
        }
    }

    /// Starts this step's copies as one group, which is empty after the last step, and moves on.
    pub fn fetch(&mut self, source: &Source, part: &Part, #[comptime] kernel: Kernel) {
        if self.first_strip < part.end_strip {
            let stage = source.stage(self.stage);
            self.copy_weights(source, part, stage, comptime![kernel.tile], comptime![kernel.decoder.layout]);
            if comptime![kernel.inline.is_none()] {
                let tokens = stage + comptime![kernel.tile.weight_bytes(kernel.decoder.layout)];
                self.copy_tokens(source, tokens, comptime![kernel.tile]);
            }
            self.advance(source.rows.chunks(), comptime![kernel.tile]);
        }
        commit_copies();
    }

    /// Brings the early stages' weights as far as L2, where a later write still reaches them.
    pub fn warm(&mut self, source: &Source, part: &Part, #[comptime] kernel: Kernel) {
        let (tile, threads) = comptime![(kernel.tile, 2 * kernel.tile.slices)];
        for _step in 0..comptime![kernel.early_stages()] {
            let row = self.first_strip * STRIP + UNIT_POS / threads;
            if row < part.end_strip * STRIP {
                let span = source.blocks(row, self.first_chunk, tile, comptime![kernel.decoder.layout]);
                for byte in range_stepped(UNIT_POS % threads * LINE_BYTES, span.bytes, comptime![threads * LINE_BYTES])
                {
                    prefetch((span.start + byte as usize) as u64);
                }
            }
            self.advance(source.rows.chunks(), tile);
        }
    }

    /// Each row has its own threads.
    fn copy_weights(
        &self,
        source: &Source,
        part: &Part,
        stage: u32,
        #[comptime] tile: Tile,
        #[comptime] layout: Layout,
    ) {
        let (threads, granules) = comptime![(2 * tile.slices, tile.row_granules(layout))];
        let (row, own) = (UNIT_POS / threads, UNIT_POS % threads * GRANULE_BYTES);
        if self.first_strip + row / STRIP < part.end_strip {
            let span = source.blocks(self.first_strip * STRIP + row, self.first_chunk, tile, layout);
            let skipped = span.start as u32 % GRANULE_BYTES;
            let (from, to) = (
                (span.start - skipped as usize) as u64 + u64::cast_from(own),
                stage + row_place(row, tile, layout) + own,
            );
            let left = (skipped + span.bytes) as i32 - own as i32;
            #[unroll]
            for turn in 0..comptime![granules.div_ceil(threads)] {
                let offset = comptime![turn * threads * GRANULE_BYTES];
                let bytes = clamp(left - comptime![offset as i32], 0i32, comptime![GRANULE_BYTES as i32]) as u32;
                if comptime![(turn + 1) * threads <= granules] || UNIT_POS % threads < comptime![granules % threads] {
                    copy_granule(to + offset, from + comptime![offset as u64], bytes);
                }
            }
        }
    }

    /// A warp copies its own chunk of some of the tokens.
    fn copy_tokens(&self, source: &Source, first: u32, #[comptime] tile: Tile) {
        let (warp, values) = (warp_index(), comptime![GRANULE_BYTES / 2]);
        let place = warp / comptime![tile.row_warps] * CHUNK + lane_index() * values;
        let column = self.first_chunk * CHUNK + place;
        let bytes = 2 * min(source.rows.columns - min(column, source.rows.columns), values);
        let from = source.x.address + u64::cast_from(column) * 2;
        for token in range_stepped(warp % comptime![tile.row_warps], source.tokens, comptime![tile.row_warps]) {
            let to = first + token * comptime![tile.token_pitch()] + place * 2;
            copy_granule(to, from + u64::cast_from(token) * source.x.token_stride, bytes);
        }
    }
}
