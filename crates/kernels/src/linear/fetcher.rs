//! The thread that streams a block's weights.
//!
//! Weights never change once packed, so it does not wait for the previous kernel.

use super::Product;
use super::ring::{Ring, remaining};
use crate::packed::Layout;
use crate::ptx::*;
use cubecl::prelude::*;

/// A stage of weights: room for `strips` tiles from each of `chunks` chunks.
#[derive(Clone, Copy, Debug)]
pub struct WeightStage {
    pub chunks: u32,
    pub strips: u32,
    pub layout: Layout,
}

impl WeightStage {
    pub fn bytes(self) -> u32 {
        self.chunks * self.strips * self.layout.tile_bytes()
    }
}

#[derive(CubeType)]
pub struct Fetcher {
    next: Ring,
    /// The oldest stage that may still be on its way.
    oldest: Ring,
    fetched: u32,
    codebook: u32,
}

#[cube]
impl Fetcher {
    /// The format's codebook arrives at `codebook` with the first stage.
    pub fn new(ring: &Ring, codebook: u32) -> Fetcher {
        Fetcher { codebook, next: ring.rewound(), oldest: ring.rewound(), fetched: 0u32 }
    }

    /// Fills the next stage with `strips` tiles from each of its chunks that exists.
    pub fn fetch(
        &mut self,
        product: &Product,
        first_strip: u32,
        strips: u32,
        first_chunk: u32,
        #[comptime] stage: WeightStage,
    ) {
        let (slots, slot_strips, tile_bytes) = comptime![(stage.chunks, stage.strips, stage.layout.tile_bytes())];
        let (chunks, bytes) = (remaining(first_chunk, product.chunks, slots), strips * tile_bytes);
        if self.fetched >= product.flying_stages {
            self.oldest.wait_until_full();
            self.oldest.advance();
        }
        self.next.wait_until_empty();
        let codebook_bytes = comptime![stage.layout.codebook_bytes()];
        barrier_expect(self.next.full_barrier(), chunks * bytes + select(self.fetched == 0, codebook_bytes, 0u32));
        if comptime![codebook_bytes > 0] {
            if self.fetched == 0 {
                copy_bytes(self.codebook, product.codebook, codebook_bytes, self.next.full_barrier());
            }
        }
        #[unroll]
        for slot in 0..slots {
            if slot < chunks && strips > 0 {
                let tile =
                    u64::cast_from(first_chunk + slot) * u64::cast_from(product.strips) + u64::cast_from(first_strip);
                let to = self.next.data() + comptime![slot * slot_strips * tile_bytes];
                copy_bytes(to, product.weights + tile * comptime![tile_bytes as u64], bytes, self.next.full_barrier());
            }
        }
        self.next.advance();
        self.fetched += 1;
    }
}
