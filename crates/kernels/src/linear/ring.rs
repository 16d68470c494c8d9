//! A ring of shared-memory stages between the warps that fill them and the warps that multiply.

use crate::ptx::*;
use cubecl::prelude::*;

/// Shared memory starts with the barriers; the copy engine's swizzle needs what follows aligned to this.
pub const BARRIER_BYTES: u32 = 1024;
pub const MAX_STAGES: u32 = 16;
/// Where the barriers of a block's second ring start, and where the reduction's barrier is.
pub const SECOND_RING_BARRIERS: u32 = MAX_STAGES * 16;
pub const REDUCTION_BARRIER: u32 = 2 * SECOND_RING_BARRIERS;

/// The words through which warps find a token's largest value.
pub const STAGING_WORDS: u32 = REDUCTION_BARRIER + 128;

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
        // The lanes of a warp would initialize one after another, so the stages are dealt to warps.
        let warp = warp_index();
        if elect() {
            for stage in range_stepped(warp, self.stages, CUBE_DIM / 32) {
                barrier_init(self.barriers + stage * 16, fillers);
                barrier_init(self.barriers + stage * 16 + 8, emptiers);
            }
        }
    }

    /// Another place in the same ring, at its start.
    pub fn rewound(&self) -> Ring {
        Ring::new(self.barriers, self.start, self.stage_bytes, self.stages)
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

    /// Whether the stage that was filled `count` stages ago has been emptied. The ring has at least as many.
    pub fn has_emptied(&self, count: u32) -> bool {
        let wraps = self.stage < count;
        let stage = self.stage - count + select(wraps, self.stages, 0u32);
        barrier_has_passed(self.barriers + stage * 16 + 8, self.phase ^ u32::cast_from(wraps))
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
}

/// How many of the `most` items from `first` on come before `end`.
#[cube]
pub fn remaining(first: u32, end: u32, most: u32) -> u32 {
    min(end - min(first, end), most)
}

/// Where part `index` starts, when `items` are dealt into `parts` runs that differ by one at most.
#[cube]
pub fn part_start(index: u32, parts: u32, items: u32) -> u32 {
    index * (items / parts) + min(index, items % parts)
}

/// Waits until the block's barriers are initialized. Other blocks may use them after a barrier of the cluster.
#[cube]
pub fn publish_barriers() {
    fence_barrier_init();
    sync_cube();
}
