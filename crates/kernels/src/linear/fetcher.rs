//! The thread that streams a block's weights, and decides when the next kernel may start to stream its own.
//!
//! Weights never change once packed, so it does not wait for the previous kernel.

use super::Product;
use super::ring::{Ring, remaining};
use crate::ptx::*;
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Fetcher {
    next: Ring,
    /// The oldest stage that may still be on its way.
    oldest: Ring,
    fetched: u32,
    /// The fetch at which the next kernel is let in.
    handover: u32,
}

#[cube]
impl Fetcher {
    /// For a block that will fill `stages` stages in all.
    pub fn new(ring: &Ring, stages: u32, product: &Product) -> Fetcher {
        let handover = stages - min(stages, product.lead_stages);
        Fetcher { next: ring.rewound(), oldest: ring.rewound(), fetched: 0u32, handover }
    }

    /// Fills the next stage: up to `slot_tiles` tiles from each of `strips` strips, where they exist.
    pub fn fetch(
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
        if self.fetched >= product.flying_stages {
            self.oldest.wait_until_full();
            self.oldest.advance();
        }
        self.next.wait_until_empty();
        if self.fetched == self.handover {
            launch_dependents();
        }
        barrier_expect(self.next.full_barrier(), strips * bytes);
        for strip in 0..strips {
            let to = self.next.data() + strip * comptime![slot_tiles * tile_bytes];
            copy_bytes(to, from, bytes, self.next.full_barrier());
            from += strip_bytes;
        }
        self.next.advance();
        self.fetched += 1;
    }
}
