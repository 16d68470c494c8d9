//! From raw rows and tokens to the stages in shared memory.

use super::product::{Arguments, CHUNK_BYTES};
use super::rows::{Corner, RawMatrix};
use super::{ProductKernel, Tile};
use crate::linear::epilogue::Strided;
use crate::linear::job::Job;
use crate::packed::{CHUNK, STRIP};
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
    pub matrix: RawMatrix,
    /// From the job's first token on.
    x: Strided,
    pub tokens: u32,
    first_stage: u32,
    stage_bytes: u32,
}

#[cube]
impl Source {
    /// An inline token, and then the stages, take shared memory from `free` on.
    pub fn new(arguments: &Arguments, job: &Job, free: u32, #[comptime] kernel: ProductKernel) -> Source {
        let (product, tile, inline) = (&job.product, comptime![kernel.tile], comptime![kernel.inline.is_some()]);
        let (token_bytes, pitch) = comptime![if inline { (CHUNK_BYTES, 0) } else { (0, tile.token_pitch()) }];
        let x = &product.input.x;
        let address = arguments.buffer as usize + arguments.rows.start(product.weights as u32, 0u32);
        Source {
            matrix: RawMatrix { rows: arguments.rows, address },
            x: Strided {
                address: x.at(job.first_token, 0u32),
                token_stride: x.token_stride,
                value_stride: x.value_stride,
            },
            tokens: min(product.output.m - job.first_token, arguments.tokens),
            first_stage: free + product.chunks * token_bytes,
            stage_bytes: comptime![kernel.weights().bytes()] + arguments.tokens * pitch,
        }
    }

    pub fn stage(&self, index: u32) -> u32 {
        self.first_stage + index * self.stage_bytes
    }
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

    pub fn corner(&self) -> Corner {
        Corner { strip: self.first_strip, chunk: self.first_chunk }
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
    pub fn fetch(&mut self, source: &Source, part: &Part, #[comptime] kernel: ProductKernel) {
        if self.first_strip < part.end_strip {
            let stage = source.stage(self.stage);
            source.matrix.copy(&self.corner(), part.end_strip, stage, comptime![kernel.weights()]);
            if comptime![kernel.inline.is_none()] {
                let tokens = stage + comptime![kernel.weights().bytes()];
                self.copy_tokens(source, tokens, comptime![kernel.tile]);
            }
            self.advance(source.matrix.rows.chunks(), comptime![kernel.tile]);
        }
        commit_copies();
    }

    /// Brings the early stages' weights as far as L2, where a later write still reaches them.
    pub fn warm(&mut self, source: &Source, part: &Part, #[comptime] kernel: ProductKernel) {
        let (tile, threads) = comptime![(kernel.tile, kernel.weights().copiers())];
        for _step in 0..comptime![kernel.early_stages()] {
            let row = self.first_strip * STRIP + UNIT_POS / threads;
            if row < part.end_strip * STRIP {
                let span = source.matrix.blocks(row, self.first_chunk, comptime![kernel.weights()]);
                for byte in range_stepped(UNIT_POS % threads * LINE_BYTES, span.bytes, comptime![threads * LINE_BYTES])
                {
                    prefetch((span.start + byte as usize) as u64);
                }
            }
            self.advance(source.matrix.rows.chunks(), tile);
        }
    }

    /// A warp copies its own chunk of some of the tokens.
    fn copy_tokens(&self, source: &Source, first: u32, #[comptime] tile: Tile) {
        let (warp, values) = (warp_index(), comptime![GRANULE_BYTES / 2]);
        let place = warp / comptime![tile.row_warps] * CHUNK + lane_index() * values;
        let column = self.first_chunk * CHUNK + place;
        let bytes = 2 * min(source.matrix.rows.columns - min(column, source.matrix.rows.columns), values);
        let from = source.x.address + u64::cast_from(column) * 2;
        for token in range_stepped(warp % comptime![tile.row_warps], source.tokens, comptime![tile.row_warps]) {
            let to = first + token * comptime![tile.token_pitch()] + place * 2;
            copy_granule(to, from + u64::cast_from(token) * source.x.token_stride, bytes);
        }
    }
}
