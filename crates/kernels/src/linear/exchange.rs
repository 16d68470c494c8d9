//! Where a gate's two matrices meet if K is not sliced: between two neighbouring warps, which have one each.
//!
//! Each hands the other half of its pieces, and finishes the rest. They take turns with two slots of shared memory,
//! each writing where it last read, so that a trade needs one barrier.

use super::epilogue::{Epilogue, Output, PIECE_BYTES, PIECE_TOKENS, gated};
use crate::ptx::*;
use cubecl::prelude::*;

/// The lower ones are the block's and the consumers'.
const FIRST_BARRIER: u32 = 2;
const MOST_TRADED_PIECES: u32 = 4;

#[derive(CubeType)]
pub struct Exchange {
    pub warp: u32,
    pub own_slot: u32,
    pub other_slot: u32,
}

#[cube]
impl Exchange {
    /// Stores a strip's outputs, from an even count of pieces.
    pub fn finish(
        &self,
        sums: &Sequence<F32x4>,
        output: &Output,
        strip: u32,
        first_token: u32,
        #[comptime] slot_bytes: u32,
        #[comptime] epilogue: Epilogue,
    ) {
        let (pieces, is_up) = (sums.len(), self.warp % 2 == 1);
        let (half, most) = comptime![(pieces as u32 / 2, traded_pieces(slot_bytes))];
        #[unroll]
        for trade in 0..comptime![half.div_ceil(most)] {
            let (first, count) = comptime![(2 * trade * most, most.min(half - trade * most))];
            let swapped = comptime![trade % 2 == 1];
            let to = (if comptime![swapped] { self.other_slot } else { self.own_slot }) + lane_index() * 16;
            let from = (if comptime![swapped] { self.own_slot } else { self.other_slot }) + lane_index() * 16;
            #[unroll]
            for piece in 0..count {
                let (early, late) = comptime![((first + piece) as usize, (first + count + piece) as usize)];
                store::<u32, F32x4>(to + comptime![piece * PIECE_BYTES], select(is_up, sums[early], sums[late]), 16u32);
            }
            sync_named(FIRST_BARRIER + self.warp / 2, 2u32);
            let mut units = Sequence::<F32x4>::new();
            #[unroll]
            for piece in 0..count {
                let (early, late) = comptime![((first + piece) as usize, (first + count + piece) as usize)];
                let other = load::<u32, F32x4>(from + comptime![piece * PIECE_BYTES], 16u32);
                units.push(gated(select(is_up, other, sums[early]), select(is_up, sums[late], other), epilogue));
            }
            let piece = comptime![first].runtime() + u32::cast_from(is_up) * count;
            output.store(&units, strip, first_token + piece * PIECE_TOKENS, epilogue);
        }
    }
}

fn traded_pieces(slot_bytes: u32) -> u32 {
    (slot_bytes / PIECE_BYTES).min(MOST_TRADED_PIECES)
}
