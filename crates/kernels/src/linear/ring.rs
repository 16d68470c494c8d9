//! A ring of shared-memory stages between the warps that fill them and the warps that multiply.

use super::Product;
use crate::ptx::*;
use cubecl::prelude::*;

/// Shared memory starts with the barriers; the copy engine's swizzle needs what follows aligned to this.
pub const BARRIER_BYTES: u32 = 1024;
pub const MAX_STAGES: u32 = 16;
/// Where the barriers of a block's second ring start, and where the reduction's barrier is.
pub const SECOND_RING_BARRIERS: u32 = MAX_STAGES * 16;
pub const REDUCTION_BARRIER: u32 = 2 * SECOND_RING_BARRIERS;

/// One thread's place in a ring. Each stage has a barrier that says it is full, then one that says it is empty.
#[derive(CubeType)]
pub struct Ring {
    barriers: u32,
    start: u32,
    stage_bytes: u32,
    stages: u32,
    stage: u32,
    phase: u32,
}

#[cube]
impl Ring {
    pub fn new(barriers: u32, start: u32, stage_bytes: u32, stages: u32) -> Ring {
        Ring { barriers, start, stage_bytes, stages, stage: 0u32, phase: 0u32 }
    }

    /// Sets how many arrivals fill and empty a stage. Every thread calls it, before [`publish_barriers`].
    pub fn initialize(&self, fillers: u32, emptiers: u32) {
        if UNIT_POS < self.stages {
            barrier_init(self.barriers + UNIT_POS * 16, fillers);
            barrier_init(self.barriers + UNIT_POS * 16 + 8, emptiers);
        }
    }

    pub fn end(&self) -> u32 {
        self.start + self.stages * self.stage_bytes
    }

    pub fn data(&self) -> u32 {
        self.start + self.stage * self.stage_bytes
    }

    pub fn full_barrier(&self) -> u32 {
        self.barriers + self.stage * 16
    }

    pub fn empty_barrier(&self) -> u32 {
        self.full_barrier() + 8
    }

    pub fn wait_until_full(&self) {
        barrier_wait(self.full_barrier(), self.phase);
    }

    /// Returns at once on the first lap.
    pub fn wait_until_empty(&self) {
        barrier_wait(self.empty_barrier(), self.phase ^ 1);
    }

    pub fn advance(&mut self) {
        self.stage += 1;
        if self.stage == self.stages {
            self.stage = 0;
            self.phase ^= 1;
        }
    }

    /// Gives up this warp's claim on the stage and moves on.
    pub fn release(&mut self) {
        sync_warp();
        if lane_index() == 0 {
            barrier_arrive(self.empty_barrier());
        }
        self.advance();
    }

    /// Fills the next stage from one thread: up to `slot_tiles` tiles from each of `strips` strips, where they exist.
    ///
    /// Weights never change once packed, so this does not wait for the previous kernel.
    pub fn fetch_weights(
        &mut self,
        product: &Product,
        first_strip: u32,
        strips: u32,
        first_chunk: u32,
        #[comptime] slot_tiles: u32,
        #[comptime] tile_bytes: u32,
    ) {
        let bytes = remaining(first_chunk, product.chunks, slot_tiles) * tile_bytes;
        let strip_bytes = u64::cast_from(product.chunks) * comptime![tile_bytes as u64];
        let mut from = product.weights
            + u64::cast_from(first_strip) * strip_bytes
            + u64::cast_from(first_chunk) * comptime![tile_bytes as u64];
        self.wait_until_empty();
        barrier_expect(self.full_barrier(), strips * bytes);
        for strip in 0..select(bytes == 0, 0u32, strips) {
            copy_bytes(self.data() + strip * comptime![slot_tiles * tile_bytes], from, bytes, self.full_barrier());
            from += strip_bytes;
        }
        self.advance();
    }
}

/// How many of the `most` items from `first` on come before `end`.
#[cube]
pub fn remaining(first: u32, end: u32, most: u32) -> u32 {
    min(end - min(first, end), most)
}

/// Waits until every barrier of the cluster is initialized.
#[cube]
pub fn publish_barriers(#[comptime] cluster: u32) {
    fence_barrier_init();
    sync_cube();
    if comptime![cluster > 1] {
        sync_cluster();
    }
}
