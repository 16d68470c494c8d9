//! Prompts on a matrix unit. Weights of any format are expanded to bf16 a block at a time, and meet bf16 tokens.
//!
//! The unit has integer products too, but each chunk's would have to leave it to be scaled. These stay for a whole block.

use super::decode::Panel;
use super::epilogue::MAX_OUTPUTS;
use super::kernels::Kernels;
use super::layout::{CHUNK, PAIR};
use super::scratch::Vectors;
use super::simd::{MAX_LANES, Strip};
use std::cell::Cell;

/// The tokens that the unit takes at once.
pub const TOKENS: usize = 32;
/// What it prefetches for each chunk of those, so that a task's panels together ask for the tokens' next block.
pub const AHEAD_BYTES: usize = TOKENS * size_of::<Pairs>() / (MAX_OUTPUTS / MAX_LANES);

/// A token's chunk.
pub type Pairs = [u32; CHUNK / 2];
/// Of those tokens with a panel.
pub type Sums = [Strip; TOKENS];

thread_local! {
    /// A block of one panel's weights, which fits the first-level cache, and the sums of all the panels.
    static MEMORY: Cell<(Vectors<Strip>, Vectors<Sums>)> = Cell::default();
}

/// It serves panels of [`MAX_LANES`] rows.
pub trait Unit: Send + Sync {
    fn name(&self) -> &'static str;
    fn round_tokens(&self, chunks: &[&[f32; CHUNK]], out: &mut [Pairs]);
    /// From a vector for each column to one for each two.
    fn round_weights(&self, columns: &[f32], out: &mut [Strip]);
    /// Adds to the sums of each group of tokens, which starts at its [`first_token`]. `x` holds every token's first
    /// chunk, then their second... It prefetches from `ahead` on.
    fn multiply(&self, weights: &[Strip], x: &[Pairs], sums: &mut [Sums], ahead: *const u8);
}

/// The last group goes back over some of the one before, so that it is full.
pub fn first_token(group: usize, tokens: usize) -> usize {
    (group * TOKENS).min(tokens - TOKENS)
}

/// Writes each panel's product with each token to `out`. There are at least [`TOKENS`].
pub fn multiply(unit: &dyn Unit, kernels: &Kernels, panels: &[Panel], x: &[Pairs], out: &mut [Strip]) {
    let (tokens, (mut weights, mut sums)) = (out.len() / panels.len(), MEMORY.take());
    let groups = tokens.div_ceil(TOKENS);
    weights.reset(PAIR / 2);
    sums.reset(panels.len() * groups);
    // A block of the tokens is read from afar once, and is then near for the other panels.
    for (block, x) in x.chunks(PAIR / CHUNK * tokens).enumerate() {
        let mut ahead = x.as_ptr_range().end.cast::<u8>();
        for (panel, sums) in panels.iter().zip(sums.chunks_exact_mut(groups)) {
            let mut len = 0;
            kernels.expand(panel.pair(block, kernels.lanes), |columns| {
                unit.round_weights(columns, &mut weights[len..]);
                len += columns.len() / (2 * MAX_LANES);
            });
            unit.multiply(&weights[..len], x, sums, ahead);
            ahead = ahead.wrapping_add(groups * PAIR / CHUNK * AHEAD_BYTES);
        }
    }
    for (out, sums) in out.chunks_exact_mut(tokens).zip(sums.chunks_exact(groups)) {
        for (group, sums) in sums.iter().enumerate() {
            out[first_token(group, tokens)..][..TOKENS].copy_from_slice(sums);
        }
    }
    MEMORY.set((weights, sums));
}
