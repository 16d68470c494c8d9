//! The thread that streams a block's weights.
//!
//! Weights never change once packed, so it does not wait for the previous kernel.

use super::Product;
use super::ring::{Ring, remaining};
use crate::packed::Layout;
use crate::ptx::*;
use cubecl::prelude::*;

/// A stage of weights: room for `strips` tiles, or an equal part of each, from each of `chunks` chunks.
#[derive(Clone, Copy, Debug)]
pub struct WeightStage {
    /// Two for a gated product, whose second matrix has the second half.
    pub matrices: u32,
    pub chunks: u32,
    pub strips: u32,
    /// The stages that a tile is spread over: one, or a quarter each.
    pub parts: u32,
    pub layout: Layout,
}

impl WeightStage {
    pub fn bytes(self) -> u32 {
        self.matrices * self.chunks * self.strips * self.part_bytes()
    }

    pub fn part_bytes(self) -> u32 {
        self.layout.tile_bytes() / self.parts
    }
}

#[derive(CubeType)]
pub struct Fetcher {
    next: Ring,
    /// The oldest stage that may still be on its way.
    oldest: Ring,
    fetched: u32,
    codebook: u32,
    policy: u64,
}

#[cube]
impl Fetcher {
    /// The format's codebook arrives at `codebook` with the first stage. Weights that no other block reads make way in
    /// L2, which keeps what was sent ahead there and was 5% faster on an H100.
    pub fn new(ring: &Ring, codebook: u32, read_once: bool) -> Fetcher {
        Fetcher {
            codebook,
            policy: cache_policy(read_once),
            next: ring.rewound(),
            oldest: ring.rewound(),
            fetched: 0u32,
        }
    }

    /// Fills the next stage, or the next four, with `strips` tiles from each of its chunks that exists.
    pub fn fetch(
        &mut self,
        product: &Product,
        first_strip: u32,
        strips: u32,
        first_chunk: u32,
        #[comptime] stage: WeightStage,
    ) {
        let (slots, tile_bytes, part_bytes) = comptime![(stage.chunks, stage.layout.tile_bytes(), stage.part_bytes())];
        let chunks = remaining(first_chunk, product.chunks, slots);
        for part in 0..comptime![stage.parts] {
            self.begin(product, chunks * strips * comptime![stage.matrices * part_bytes], comptime![stage.layout]);
            #[unroll]
            for index in 0..comptime![stage.matrices * slots] {
                let slot = comptime![index % slots];
                if slot < chunks && strips > 0 {
                    let tile = u64::cast_from(first_chunk + slot) * u64::cast_from(product.all_strips)
                        + u64::cast_from(first_strip);
                    let weights = if comptime![index < slots] { product.weights } else { product.up_weights };
                    let from = weights + tile * comptime![tile_bytes as u64];
                    let to = self.next.data() + comptime![index * stage.strips * part_bytes];
                    if comptime![stage.parts == 1] {
                        copy_bytes(to, from, strips * tile_bytes, self.next.full_barrier(), self.policy);
                    } else {
                        for strip in 0..strips {
                            let from = from + u64::cast_from(strip * tile_bytes + part * part_bytes);
                            copy_bytes(
                                to + strip * part_bytes,
                                from,
                                part_bytes,
                                self.next.full_barrier(),
                                self.policy,
                            );
                        }
                    }
                }
            }
            self.next.advance();
            self.fetched += 1;
        }
    }

    /// Once the block's own weights are all on their way, goes on with the next product's until its work is nearly done.
    pub fn look_ahead(&self, product: &Product) {
        if product.ahead.first.sent_bytes > 0 && self.fetched > 0 {
            self.oldest.wait_until_full();
            let mut round = 0u32;
            loop {
                let last = product.ahead.request(round);
                if last == 0 || self.next.has_emptied(min(self.fetched, 2u32)) {
                    break;
                }
                // The count depends on the word, and so waits for it.
                round += 1 + (load::<u64, u32>(last, 4u32) & pinned(0u32));
            }
        }
    }

    /// Waits until the next stage may be filled, and announces its `bytes`.
    fn begin(&mut self, product: &Product, bytes: u32, #[comptime] layout: Layout) {
        if self.fetched >= product.flying_stages {
            self.oldest.wait_until_full();
            self.oldest.advance();
        }
        self.next.wait_until_empty();
        let codebook_bytes = comptime![layout.codebook_bytes()];
        barrier_expect(self.next.full_barrier(), bytes + select(self.fetched == 0, codebook_bytes, 0u32));
        if comptime![codebook_bytes > 0] && self.fetched == 0 {
            copy_bytes(self.codebook, product.codebook, codebook_bytes, self.next.full_barrier(), cache_policy(false));
        }
    }
}
