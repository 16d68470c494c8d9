//! Undoing the powers of two that brought the weights and each token into half precision's range.

use super::Product;
use super::epilogue::PIECE_TOKENS;
use crate::ptx::*;
use cubecl::prelude::*;

/// The scales of a tile's tokens, dealt across a warp's lanes. They load while the tile is summed.
#[derive(CubeType)]
pub struct Rescale {
    of_weights: f32,
    of_tokens: Sequence<u32>,
}

#[cube]
impl Rescale {
    /// For the `tokens` from `first` on, which have scales if they were `staged` from f32. Waits for the previous kernel.
    pub fn load(product: &Product, first: u32, #[comptime] tokens: u32, #[comptime] staged: bool) -> Rescale {
        let mut of_tokens = Sequence::<u32>::new();
        wait_for_previous_kernel();
        #[unroll]
        for word in 0..comptime![if staged { tokens.div_ceil(32) } else { 0 }] {
            let token = min(first + lane_index() + comptime![word * 32], product.output.m - 1);
            of_tokens.push(load::<u64, u32>(product.token_scales + u64::cast_from(token) * 4, 4u32));
        }
        Rescale { of_weights: product.sum_scale, of_tokens }
    }

    /// For a single token.
    pub fn of_one(product: &Product, scale: f32) -> Rescale {
        let mut of_tokens = Sequence::<u32>::new();
        of_tokens.push(u32::reinterpret(scale));
        Rescale { of_weights: product.sum_scale, of_tokens }
    }

    /// The true sums of the tile's `piece`-th piece.
    pub fn apply(&self, sums: F32x4, #[comptime] piece: u32) -> F32x4 {
        let mut scaled = sums * F32x4::new(self.of_weights);
        let (words, first) = (self.of_tokens.len(), comptime![piece * PIECE_TOKENS]);
        if comptime![words > 0] {
            let mut scales = F32x4::empty();
            #[unroll]
            for token in 0..2usize {
                let lane = lane_index() % 4 * 2 + comptime![first % 32 + token as u32];
                let scale = f32::reinterpret(shuffle(self.of_tokens[comptime![first as usize / 32]], lane, 32u32));
                scales.insert(token, scale);
                scales.insert(comptime![token + 2], scale);
            }
            scaled *= scales;
        }
        scaled
    }
}
