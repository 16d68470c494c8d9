//! A team's ring of stages, which the warps that multiply also fill.
//!
//! Warps that only copied would keep as many registers as the others, since only Hopper can trade them.
//! Whatever lies past the edges of the operands arrives as zeros.
//!
//! A place along K is a turn, in which the team takes one chunk, and a quarter of that chunk.

use super::product::{Corner, ProductKernel};
use super::runs::{Runs, UNIT_BYTES, copy_runs};
use super::tile::{LINE_BYTES, Memory};
use crate::linear::Product;
use crate::linear::epilogue::{PIECE_TOKENS, Strided};
use crate::linear::stage::{self, stage_token};
use crate::linear::streaming::CHUNK_BYTES;
use crate::packed::{CHUNK, QUARTER};
use crate::ptx::*;
use cubecl::prelude::*;

impl Memory {
    fn runs(self, count: u32, bytes: u32) -> Runs {
        Runs::new(count, bytes, self.tile.team_warps() * 32)
    }

    fn code_runs(self) -> Runs {
        self.runs(self.tile.strips(), self.strip_code_bytes())
    }

    fn header_runs(self) -> Runs {
        self.runs(self.tile.strips(), self.strip_header_bytes())
    }

    /// Quantized lines lie side by side already. Copied line by line, they would take far longer.
    fn line_runs(self) -> Runs {
        match self.tile.int8 {
            true => self.runs(self.box_bytes() / UNIT_BYTES, UNIT_BYTES),
            false => self.runs(self.tile.tokens(), self.box_bytes() / self.tile.tokens()).swizzle(true),
        }
    }

    fn sums_runs(self) -> Runs {
        self.runs(self.tile.tokens() * self.token_sums_bytes() / UNIT_BYTES, UNIT_BYTES)
    }

    /// The copies that a warp issues in a turn.
    pub fn copies(self) -> u32 {
        let of_stages =
            self.tile.chunk_stages() * self.code_runs().instructions() + 4 * self.line_runs().instructions();
        of_stages + self.header_runs().instructions() + self.sums_runs().instructions()
    }
}

/// One warp's view of its team's ring.
#[derive(CubeType)]
pub struct Ring {
    pub turns: u32,
    pub codebook: u32,
    /// The first of the block's strips, and of its tokens, that this warp takes.
    pub own_strip: u32,
    pub own_token: u32,
    start: u32,
    thread: u32,
    first_chunk: u32,
    chunk_step: u32,
    /// Where the block staged its one token.
    token: u32,
    #[cube(comptime)]
    memory: Memory,
}

#[cube]
impl Ring {
    pub fn new(shared: u32, product: &Product, corner: &Corner, #[comptime] kernel: ProductKernel) -> Ring {
        let (tile, memory) = comptime![(kernel.tile, kernel.memory())];
        let warp = warp_index();
        let team = if comptime![tile.teams > 1] { warp / comptime![tile.team_warps()] } else { 0u32.runtime() };
        let (first_chunk, chunk_step) = (corner.share * comptime![tile.teams], corner.shares * comptime![tile.teams]);
        Ring {
            turns: (product.chunks - first_chunk).div_ceil(chunk_step),
            codebook: shared,
            own_strip: warp % comptime![tile.row_warps] * comptime![tile.warp_strips],
            own_token: warp / comptime![tile.row_warps] % comptime![tile.token_warps]
                * comptime![tile.pieces * PIECE_TOKENS],
            start: shared + comptime![memory.rings_start()] + team * comptime![memory.ring_bytes()],
            thread: UNIT_POS % comptime![tile.team_warps() * 32],
            first_chunk: first_chunk + team,
            chunk_step,
            token: shared + comptime![memory.staging_start() + stage::SHARED_BYTES],
            memory,
        }
    }

    /// Starts on the weights of all stages but one. They never change, so this need not wait for the previous kernel.
    pub fn start_weights(&self, product: &Product, corner: &Corner) {
        let (tile, codebook_bytes) = comptime![(self.memory.tile, self.memory.layout.codebook_bytes())];
        if comptime![codebook_bytes > 0] {
            let runs = comptime![Runs::new(1, codebook_bytes, tile.warps() * 32)];
            copy_runs(self.codebook, product.codebook, 0u64, 1u32, UNIT_POS, runs);
            commit_copies();
        }
        #[unroll]
        for stage in 0..comptime![tile.stages - 1] {
            self.fetch_weights(
                product,
                corner,
                comptime![stage * tile.quarters / 4],
                comptime![stage * tile.quarters % 4],
            );
        }
    }

    /// Does the same for the activations, once the previous kernel has ended.
    pub fn start_activations(&self, product: &Product, corner: &Corner) {
        let tile = comptime![self.memory.tile];
        #[unroll]
        for stage in 0..comptime![tile.stages - 1] {
            self.fetch_activations(
                product,
                corner,
                comptime![stage * tile.quarters / 4],
                comptime![stage * tile.quarters % 4],
            );
            commit_copies();
        }
        // What all teams share needs a barrier among them all.
        if comptime![self.memory.tile.inline || self.memory.layout.codebook_bytes() > 0] {
            wait_for_copies(comptime![tile.stages - 1]);
            sync_cube();
        }
    }

    /// Stages the only token in shared memory, once the previous kernel has ended, and returns what undoes its scaling.
    pub fn stage_token(&self, product: &Product, #[comptime] kernel: ProductKernel) -> f32 {
        let zeros = self.token + product.chunks * CHUNK_BYTES + UNIT_POS * 16;
        store_if::<u32, U32x4>(UNIT_POS < CHUNK_BYTES / 16, zeros, U32x4::new(0u32), 16u32);
        let words = self.token - stage::SHARED_BYTES;
        stage_token::<u32>(&product.input, 0u32, self.token, words, comptime![kernel.inline.unwrap()])
    }

    /// Where a stage starts at this quarter: waits for it, and refills the stage that the team has just left.
    pub fn enter(&self, product: &Product, corner: &Corner, turn: u32, #[comptime] quarter: u32) {
        let tile = comptime![self.memory.tile];
        if comptime![quarter.is_multiple_of(tile.quarters)] {
            wait_for_copies(comptime![tile.stages - 2]);
            if comptime![tile.team_warps() == 1] {
                sync_warp();
            } else {
                sync_cube();
            }
            let ahead = comptime![quarter + (tile.stages - 1) * tile.quarters];
            self.fetch_weights(product, corner, turn + comptime![ahead / 4], comptime![ahead % 4]);
            self.fetch_activations(product, corner, turn + comptime![ahead / 4], comptime![ahead % 4]);
            commit_copies();
        }
    }

    /// Where one of the warp's tiles would start, to a reader of its header.
    pub fn header_tile(&self, turn: u32, #[comptime] strip: u32) -> u32 {
        let (bytes, codes) = comptime![(self.memory.strip_header_bytes(), 4 * self.memory.layout.quarter_bytes())];
        self.header(turn) + self.own_strip * bytes + comptime![(strip * bytes).wrapping_sub(codes)]
    }

    /// One quarter's codes of one of the warp's strips.
    pub fn codes(&self, turn: u32, #[comptime] quarter: u32, #[comptime] strip: u32) -> u32 {
        let (memory, bytes) = comptime![(self.memory, self.memory.strip_code_bytes())];
        let in_strip = comptime![quarter % memory.tile.quarters * memory.layout.quarter_bytes()];
        self.stage(turn, quarter) + self.own_strip * bytes + in_strip + comptime![memory.codes_start() + strip * bytes]
    }

    /// The line of the warp's first token.
    pub fn lines(&self, product: &Product, turn: u32, #[comptime] quarter: u32) -> u32 {
        let memory = comptime![self.memory];
        if comptime![memory.tile.inline] {
            self.token + min(self.chunk(turn), product.chunks) * CHUNK_BYTES + comptime![quarter * LINE_BYTES]
        } else {
            let in_stage = comptime![quarter % memory.tile.quarters * memory.box_bytes()];
            self.stage(turn, quarter) + self.own_token * comptime![memory.line_bytes()] + in_stage
        }
    }

    /// The sums of the warp's first quantized token.
    pub fn sums(&self, turn: u32) -> u32 {
        let memory = comptime![self.memory];
        self.header(turn) + self.own_token * comptime![memory.token_sums_bytes()] + comptime![memory.sums_start()]
    }

    /// How many of the block's tokens have this column of the turn's chunk: all, or none past K.
    pub fn tokens_at(&self, product: &Product, corner: &Corner, turn: u32, column: u32) -> u32 {
        select(self.chunk(turn) * CHUNK + column < product.input.k, corner.tokens, 0u32)
    }

    fn chunk(&self, turn: u32) -> u32 {
        self.first_chunk + turn * self.chunk_step
    }

    fn stage(&self, turn: u32, #[comptime] quarter: u32) -> u32 {
        let tile = comptime![self.memory.tile];
        let index = turn * comptime![tile.chunk_stages()] + comptime![quarter / tile.quarters];
        self.start + index % comptime![tile.stages] * comptime![self.memory.stage_bytes()]
    }

    fn header(&self, turn: u32) -> u32 {
        let memory = comptime![self.memory];
        let slot = turn % comptime![memory.headers()];
        self.start + slot * comptime![memory.header_bytes()] + comptime![memory.headers_start()]
    }

    fn fetch_weights(&self, product: &Product, corner: &Corner, turn: u32, #[comptime] quarter: u32) {
        let (memory, layout) = comptime![(self.memory, self.memory.layout)];
        let (tile_bytes, quarter_bytes) = comptime![(u64::from(layout.tile_bytes()), layout.quarter_bytes())];
        let chunk = self.chunk(turn);
        let from = corner.weights + u64::cast_from(chunk) * (u64::cast_from(product.all_strips) * tile_bytes);
        let strips = select(chunk < product.chunks, corner.strips, 0u32);
        if comptime![quarter == 0] {
            let header = from + comptime![u64::from(4 * quarter_bytes)];
            copy_runs(self.header(turn), header, tile_bytes, strips, self.thread, comptime![memory.header_runs()]);
        }
        let to = self.stage(turn, quarter) + comptime![memory.codes_start()];
        let codes = from + comptime![u64::from(quarter * quarter_bytes)];
        copy_runs(to, codes, tile_bytes, strips, self.thread, comptime![memory.code_runs()]);
    }

    fn fetch_activations(&self, product: &Product, corner: &Corner, turn: u32, #[comptime] quarter: u32) {
        let memory = comptime![self.memory];
        let (x, chunk) =
            (&product.input.x, u64::cast_from(self.chunk(turn)) * comptime![u64::from(memory.chunk_bytes())]);
        #[unroll]
        for index in 0..comptime![memory.tile.quarters] {
            // A row that is read in place may end with any quarter.
            let tokens = self.tokens_at(product, corner, turn, comptime![(quarter + index) * QUARTER]);
            let to = self.stage(turn, quarter) + comptime![index * memory.box_bytes()];
            let (start, runs) =
                (chunk + comptime![u64::from((quarter + index) * memory.line_bytes())], comptime![memory.line_runs()]);
            if comptime![memory.tile.int8] {
                self.copy_plane(to, x, start, corner.first_token, tokens, comptime![memory.line_bytes()], runs);
            } else {
                copy_runs(to, x.at(corner.first_token, 0u32) + start, x.token_stride, tokens, self.thread, runs);
            }
        }
        if comptime![quarter == 0 && memory.token_sums_bytes() > 0] {
            let (to, tokens) =
                (self.header(turn) + comptime![memory.sums_start()], self.tokens_at(product, corner, turn, 0u32));
            let (start, runs) = (chunk + comptime![u64::from(4 * memory.line_bytes())], comptime![memory.sums_runs()]);
            self.copy_plane(to, x, start, corner.first_token, tokens, comptime![memory.token_sums_bytes()], runs);
        }
    }

    /// Copies `bytes` for each token, from the plane that follows `start` bytes of every token.
    #[allow(clippy::too_many_arguments, reason = "a kernel's run-time and compile-time values cannot share a struct")]
    fn copy_plane(
        &self,
        to: u32,
        x: &Strided,
        start: u64,
        first: u32,
        tokens: u32,
        #[comptime] bytes: u32,
        #[comptime] runs: Runs,
    ) {
        let from = x.address + start * x.value_stride + u64::cast_from(first) * comptime![u64::from(bytes)];
        let (pitch, present) = (comptime![u64::from(UNIT_BYTES)].runtime(), tokens * comptime![bytes / UNIT_BYTES]);
        copy_runs(to, from, pitch, present, self.thread, runs);
    }
}
