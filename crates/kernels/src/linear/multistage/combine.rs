//! Adds the sums of the blocks that shared K, in a fixed order, and finishes the outputs.

use crate::Shape;
use crate::arguments::arguments;
use crate::linear::epilogue::{Epilogue, Output, PIECE_TOKENS, Strided, load_values};
use crate::packed::STRIP;
use crate::ptx::*;
use cubecl::prelude::*;
use kukri_formats::DType;

/// Each takes one piece.
pub(super) const WARPS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Combining {
    pub shares: u32,
    pub epilogue: Epilogue,
}

impl Combining {
    /// Few registers, so that the block fits beside those of the products before and after it.
    pub(super) fn shape() -> Shape {
        Shape::new("kukri_combine", WARPS * 32, 4)
    }
}

arguments! {
    pub struct Arguments {
        /// For each token, all the strips of one share after another, in f32.
        pub partials: Strided,
        pub strips: u32,
        pub output: Output,
    }
}

#[cube]
pub fn combine(arguments: &Arguments, #[comptime] kernel: Combining) {
    launch_dependents();
    let (index, strips) = (CUBE_POS_X * WARPS + warp_index(), arguments.strips);
    let (strip, first_token) = (index % strips, index / strips * PIECE_TOKENS);
    wait_for_previous_kernel();
    let mut total = F32x4::new(0f32);
    #[unroll]
    for share in 0..comptime![kernel.shares] {
        #[unroll]
        for i in 0..2usize {
            let token = min(first_token + lane_index() % 4 * 2 + comptime![i as u32], arguments.output.m - 1);
            let row = (share * strips + strip) * STRIP + lane_index() / 4 * 2;
            let mut rows = Sequence::<f32>::new();
            load_values(&mut rows, arguments.partials.at(token, row), 2u32, DType::F32);
            total.insert(i, total.extract(i) + rows[0usize]);
            total.insert(comptime![i + 2], total.extract(comptime![i + 2]) + rows[1usize]);
        }
    }
    let mut pieces = Sequence::<F32x4>::new();
    pieces.push(total);
    arguments.output.store(&pieces, strip, first_token, comptime![kernel.epilogue]);
}
