//! Sends the next product's weights to L2, so that DRAM stays busy while one kernel ends and another starts.
//!
//! Of a larger product it sends every few chunks, so that DRAM stays busy while those are multiplied too.
//! They go in rounds, each once the one before has arrived. A burst would lengthen the queues that activations wait in.

use super::{Gpu, MAX_MEMBERS};
use crate::arguments::arguments;
use crate::ptx::*;
use cubecl::prelude::*;

/// For each multiprocessor. On an H100, 8 and 48 KiB were slower.
const ROUND_BYTES: u32 = 18 << 10;
/// Chunks that lie further apart would wait in L2 for too long.
const MAX_SPACING: u64 = 4;

arguments! {
    /// Some chunks of one packed weight.
    pub struct Stretch {
        pub address: u64,
        /// Of the whole weight, or as many of them as a word counts.
        pub bytes: u32,
        pub chunk_bytes: u32,
        /// What lies between two chunks that are sent.
        pub skipped_bytes: u32,
        /// What all blocks send in a round, and in all rounds.
        pub round_bytes: u32,
        pub sent_bytes: u32,
    }
}

arguments! {
    pub struct Ahead {
        pub first: Stretch,
        pub second: Stretch,
        pub third: Stretch,
    }
}

impl Ahead {
    /// The same share of each of `weights`, which are addresses and sizes, and have that many chunks.
    pub fn new(weights: &[(u64, u64)], chunks: u64, gpu: &Gpu) -> Ahead {
        let all = weights.iter().map(|weight| weight.1).sum::<u64>().max(1);
        let budget = gpu.staying_bytes();
        let spacing = ((all + u64::from(budget) / 4) / u64::from(budget.max(1))).clamp(1, MAX_SPACING);
        let stretch = |index: usize| {
            let &(address, size) = weights.get(index)?;
            let share = |bytes: u32| (u128::from(all.min(bytes.into())) * u128::from(size) / u128::from(all)) as u32;
            let [bytes, chunk_bytes] = [size, size / chunks.max(1)].map(|bytes| bytes.min(1 << 28) as u32);
            let (skipped_bytes, sent_bytes) = (chunk_bytes * (spacing as u32 - 1), share(budget));
            let round_bytes = share(ROUND_BYTES * gpu.multiprocessors);
            Some(Stretch { address, bytes, chunk_bytes, skipped_bytes, round_bytes, sent_bytes })
        };
        let [first, second, third]: [_; MAX_MEMBERS] = std::array::from_fn(|index| stretch(index).unwrap_or_default());
        Ahead { first, second, third }
    }
}

#[cube]
impl Ahead {
    /// Starts this block's piece, and returns an address at its end, or zero if there is none.
    pub fn request(&self, round: u32) -> u64 {
        self.third.request(round);
        self.second.request(round);
        self.first.request(round)
    }
}

#[cube]
impl Stretch {
    fn request(&self, round: u32) -> u64 {
        let piece = (self.round_bytes / CUBE_COUNT_X / 128 + 1) * 128;
        let sent = (round * CUBE_COUNT_X + CUBE_POS_X) * piece;
        let start = sent + sent / max(self.chunk_bytes, 1u32) * self.skipped_bytes;
        let mut last = 0u64;
        if sent < self.sent_bytes && start < self.bytes {
            let (address, bytes) = (self.address + u64::cast_from(start), min(self.bytes - start, piece));
            prefetch_bytes(address, bytes);
            last = address + u64::cast_from(bytes - 4);
        }
        last
    }
}
