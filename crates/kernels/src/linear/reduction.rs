//! Adding up the slices of K that different warps or blocks summed, in a fixed order and with no atomics.
//!
//! Each strip has an owner among the blocks that share it. Warps push their pieces into the owner's shared
//! memory, where a barrier counts the bytes, so the exchange costs one trip across the cluster.

use super::epilogue::{Epilogue, Output, PIECE_BYTES, PIECE_TOKENS, gated};
use super::ring::{BARRIER_BYTES, REDUCTION_BARRIER};
use crate::ptx::*;
use cubecl::prelude::*;

#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    /// Strips that the blocks share.
    pub strips: u32,
    /// Pieces in a strip.
    pub pieces: u32,
    /// Of a gated product, the gate's and then as many of the other matrix.
    pub slices: u32,
    /// Blocks that share the strips: the cluster, if more than one.
    pub blocks: u32,
    /// Warps of a block that take part; they come first.
    pub warps: u32,
}

impl Reduction {
    /// The room that the pieces need in each block, right after its barriers.
    pub fn shared_bytes(self) -> u32 {
        if self.slices == 1 { 0 } else { self.strips.div_ceil(self.blocks) * self.strip_bytes() }
    }

    fn strip_bytes(self) -> u32 {
        self.pieces * self.slices * PIECE_BYTES
    }
}

/// This block's place among those that share its strips.
#[cube]
pub fn block_in_split(#[comptime] reduction: Reduction) -> u32 {
    CUBE_POS_X % comptime![reduction.blocks]
}

#[cube]
fn owned_strips(#[comptime] reduction: Reduction) -> u32 {
    (comptime![reduction.strips + reduction.blocks - 1] - block_in_split(reduction)) / comptime![reduction.blocks]
}

/// Every thread calls it, before the barriers are published.
#[cube]
pub fn initialize(shared: u32, #[comptime] reduction: Reduction) {
    if UNIT_POS < comptime![u32::from(reduction.blocks > 1)] {
        let remote_bytes = comptime![reduction.strip_bytes() / reduction.blocks * (reduction.blocks - 1)];
        barrier_init(shared + REDUCTION_BARRIER, 1u32);
        barrier_expect(shared + REDUCTION_BARRIER, owned_strips(reduction) * remote_bytes);
    }
}

/// Sends one slice of a strip. Every slice of every strip must be sent, even past the matrix's edge.
#[cube]
pub fn send(shared: u32, sums: &Sequence<F32x4>, strip: u32, slice: u32, #[comptime] reduction: Reduction) {
    let blocks = comptime![reduction.blocks];
    let slot = shared
        + BARRIER_BYTES
        + strip / blocks * comptime![reduction.strip_bytes()]
        + slice * PIECE_BYTES
        + lane_index() * 16;
    let owner = strip % blocks;
    let (pieces, stride) = comptime![(reduction.pieces as usize, reduction.slices * PIECE_BYTES)];
    let mut is_own = true;
    if comptime![blocks > 1] {
        is_own = owner == block_in_split(reduction);
        if !is_own {
            let (slot, barrier) = (in_block(slot, owner), in_block(shared + REDUCTION_BARRIER, owner));
            #[unroll]
            for piece in 0..pieces {
                store_remote(slot + comptime![piece as u32 * stride], sums[piece], barrier);
            }
        }
    }
    if is_own {
        #[unroll]
        for piece in 0..pieces {
            store::<u32, F32x4>(slot + comptime![piece as u32 * stride], sums[piece], 16u32);
        }
    }
}

/// Waits for this block's strips, then adds and stores those of them that are among the first `strips`.
#[cube]
pub fn finish(
    shared: u32,
    output: &Output,
    first_strip: u32,
    strips: u32,
    first_token: u32,
    #[comptime] reduction: Reduction,
    #[comptime] epilogue: Epilogue,
) {
    let (pieces, slices, warps) = comptime![(reduction.pieces, reduction.slices, reduction.warps)];
    sync_first_warps(warps);
    if comptime![reduction.blocks > 1] {
        barrier_wait(shared + REDUCTION_BARRIER, 0u32);
    }
    // A warp takes as many pieces at once as keeps every warp busy, so that their latencies overlap.
    let each = comptime![(reduction.strips.div_ceil(reduction.blocks) * pieces / warps).clamp(1, 4)];
    let run = comptime![(1..=each).rev().find(|run| pieces.is_multiple_of(*run)).unwrap()];
    #[unroll]
    for round in 0..comptime![(reduction.strips.div_ceil(reduction.blocks) * pieces).div_ceil(warps * run)] {
        let first = (warp_index() + comptime![round * warps]) * run;
        let strip = first / pieces * comptime![reduction.blocks] + block_in_split(reduction);
        if strip < strips {
            let mut totals = Sequence::<F32x4>::new();
            #[unroll]
            for piece in 0..run {
                let slots =
                    shared + BARRIER_BYTES + (first + piece) * comptime![slices * PIECE_BYTES] + lane_index() * 16;
                let each = comptime![if epilogue.gate.is_some() { slices / 2 } else { slices }];
                let mut total = add_slices(slots, each);
                if comptime![epilogue.gate.is_some()] {
                    total = gated(total, add_slices(slots + comptime![each * PIECE_BYTES], each), epilogue);
                }
                totals.push(total);
            }
            output.store(&totals, first_strip + strip, first_token + first % pieces * PIECE_TOKENS, epilogue);
        }
    }
}

#[cube]
fn add_slices(slots: u32, #[comptime] slices: u32) -> F32x4 {
    let mut total = load::<u32, F32x4>(slots, 16u32);
    #[unroll]
    for slice in 1..slices {
        total += load::<u32, F32x4>(slots + comptime![slice * PIECE_BYTES], 16u32);
    }
    total
}
