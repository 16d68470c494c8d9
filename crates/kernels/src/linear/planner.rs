//! Which kernel multiplies a shape, and how: a pure function of the problem and the GPU.

use super::epilogue::PIECE_TOKENS;
use super::ring::{BARRIER_BYTES, MAX_STAGES};
use super::{StreamingTile, Tile};
use crate::packed::{CHUNK, Layout, STRIP};
use kukri_ops::Precision;

/// Up to this many tokens, a token's result has the same bits in any batch.
const REPRODUCIBLE_TOKENS: u32 = 16;
/// Shared memory that the driver keeps for each block.
const RESERVED_BYTES: u32 = 1024;

/// What the planner knows of a Hopper GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gpu {
    pub multiprocessors: u32,
    /// Of one multiprocessor.
    pub shared_bytes: u32,
    pub l2_bytes: u32,
    /// At `[c - 1]`, how many clusters of `c` blocks run at once with one block on each multiprocessor.
    pub clusters: [u32; Gpu::MAX_CLUSTER],
}

impl Gpu {
    pub const MAX_CLUSTER: usize = 8;

    /// An H100 80GB HBM3, for planning with no GPU at hand.
    pub const H100: Gpu = Gpu {
        multiprocessors: 132,
        shared_bytes: 228 << 10,
        l2_bytes: 50 << 20,
        clusters: [132, 66, 39, 30, 22, 17, 15, 15],
    };

    fn concurrent_clusters(&self, size: u32) -> u32 {
        self.clusters[size as usize - 1]
    }

    /// The shared memory of a block, if `resident` share a multiprocessor. Two leave room for a staging block.
    fn block_bytes(&self, resident: u32) -> u32 {
        (self.shared_bytes - (resident - 1) * 2 * RESERVED_BYTES) / resident - RESERVED_BYTES
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub layout: Layout,
    pub m: u32,
    pub n: u32,
    pub k: u32,
    pub precision: Precision,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    Streaming(StreamingPlan),
    Tiled(TiledPlan),
    Exact,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamingPlan {
    pub tile: StreamingTile,
    pub blocks: u32,
    pub rings: Rings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TiledPlan {
    pub tile: Tile,
    pub blocks: u32,
    pub row_parts: u32,
    pub band_tiles: u32,
    pub rings: Rings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rings {
    pub weight_stages: u32,
    pub activation_stages: u32,
    pub flying_stages: u32,
    pub lead_stages: u32,
    pub shared_bytes: u32,
}

impl Rings {
    /// A stage of weights lasts as long as `ratio` stages of activations.
    fn fit(shared_bytes: u32, fixed_bytes: u32, weight_bytes: u32, activation_bytes: u32, ratio: u32) -> Option<Rings> {
        let room = shared_bytes.checked_sub(fixed_bytes)?;
        // Both rings reach about equally far along K, and the weights take what is left.
        let weight_stages = (room / (weight_bytes + activation_bytes * ratio)).clamp(2, MAX_STAGES);
        let activation_stages = (room.checked_sub(weight_stages * weight_bytes)? / activation_bytes).min(MAX_STAGES);
        let weight_stages = ((room - activation_stages * activation_bytes) / weight_bytes).min(MAX_STAGES);
        let flying_stages = (48u32 << 10).div_ceil(weight_bytes).clamp(2, weight_stages);
        let lead_stages = (80u32 << 10).div_ceil(weight_bytes);
        (activation_stages > ratio.min(2)).then_some(Rings {
            weight_stages,
            activation_stages,
            flying_stages,
            lead_stages,
            shared_bytes,
        })
    }
}

impl Problem {
    pub fn strips(&self) -> u32 {
        self.n.div_ceil(STRIP)
    }

    pub fn chunks(&self) -> u32 {
        self.k.div_ceil(CHUNK)
    }

    /// The candidate with the lowest estimated time.
    pub fn plan(&self, gpu: &Gpu) -> Plan {
        if self.precision == Precision::Exact {
            return Plan::Exact;
        }
        if self.m < REPRODUCIBLE_TOKENS {
            let Plan::Streaming(plan) = (Problem { m: REPRODUCIBLE_TOKENS, ..*self }).plan(gpu) else { unreachable!() };
            let tile = StreamingTile { pieces: self.m.div_ceil(PIECE_TOKENS), ..plan.tile };
            return Plan::Streaming(self.streaming(tile, gpu).unwrap());
        }
        let candidates = self
            .candidates(gpu)
            .into_iter()
            .filter(|plan| self.m > REPRODUCIBLE_TOKENS || matches!(plan, Plan::Streaming(_)))
            .map(|plan| (self.estimate(&plan, gpu), plan));
        candidates.min_by(|a, b| a.0.total_cmp(&b.0)).expect("some tile fits every format").1
    }

    pub fn estimate(&self, plan: &Plan, gpu: &Gpu) -> f64 {
        match plan {
            Plan::Streaming(plan) => {
                let t = plan.tile;
                let passes = self.strips().div_ceil(plan.blocks / t.split).div_ceil(t.strips());
                let steps = passes * self.chunks().div_ceil(t.slices());
                (f64::from(steps * t.warp_strips * t.warps().div_ceil(4).max(2) * (t.pieces + 2) * 70) / 1750.0)
                    .max(f64::from(self.strips() * self.chunks()) * f64::from(self.layout.tile_bytes()) / 3.1e6)
                    + 2.0
                    + 0.1 * f64::from(t.split)
            }
            Plan::Tiled(plan) => {
                let t = plan.tile;
                let turns = self.strips().div_ceil(t.strips() * t.sharers) * self.m.div_ceil(t.tokens);
                let waves = turns.div_ceil(gpu.concurrent_clusters(t.cluster()));
                let chunk = t.strips() / 4 * 16 * (t.tokens / 2 + 4).max(24) + t.tokens * 2 / t.sharers;
                f64::from(waves)
                    * f64::from(self.chunks().div_ceil(t.split) * chunk + t.strips() * t.tokens * t.split.min(2))
                    / 1750.0
                    + 2.5
            }
            Plan::Exact => 0.0,
        }
    }

    /// Every tensor-core plan that is valid for this problem.
    pub fn candidates(&self, gpu: &Gpu) -> Vec<Plan> {
        let mut plans = Vec::new();
        if self.m <= REPRODUCIBLE_TOKENS {
            plans.extend(self.streaming_tiles(gpu).filter_map(|tile| self.streaming(tile, gpu)).map(Plan::Streaming));
        }
        if self.m > 0 {
            plans.extend(
                self.tiles()
                    .flat_map(|tile| {
                        [(false, true), (true, true), (false, false)]
                            .into_iter()
                            .filter_map(move |(both, fill)| self.tiled(tile, both, fill, gpu))
                    })
                    .map(Plan::Tiled),
            );
        }
        plans
    }

    fn streaming_tiles(&self, gpu: &Gpu) -> impl Iterator<Item = StreamingTile> {
        let pieces = self.m.div_ceil(PIECE_TOKENS);
        let mut tiles = Vec::new();
        for split in [1, 2, 4] {
            let strips = self.strips().div_ceil(gpu.concurrent_clusters(split));
            for warp_strips in [1, 2].into_iter().filter(|&each| each <= strips) {
                let one_pass = strips.div_ceil(warp_strips);
                let tile =
                    |row_warps, slice_warps| StreamingTile { pieces, row_warps, warp_strips, slice_warps, split };
                tiles.extend([1, 2, 3, 4, 6, 8].map(|slice_warps| tile(one_pass, slice_warps)));
                if split == 1 {
                    let fewest = one_pass.div_ceil(14).max(2);
                    tiles.extend((fewest..fewest + 3).map(|passes| tile(one_pass.div_ceil(passes), 1)));
                    tiles.push(tile(one_pass.min(4), 1));
                    tiles.push(tile(one_pass.min(8), 1));
                }
            }
        }
        let mut seen = std::collections::HashSet::new();
        tiles.into_iter().filter(move |tile| seen.insert(*tile))
    }

    pub fn streaming(&self, tile: StreamingTile, gpu: &Gpu) -> Option<StreamingPlan> {
        if tile.warps() > 14 || tile.slices() > self.chunks() {
            return None;
        }
        let (weight_bytes, activation_bytes) =
            (tile.weight_stage_bytes(self.layout), tile.activation_stage_bytes(self.m));
        let rings = Rings::fit(gpu.block_bytes(2), tile.fixed_bytes(), weight_bytes, activation_bytes, 1)?;
        Some(StreamingPlan { tile, blocks: gpu.concurrent_clusters(tile.split) * tile.split, rings })
    }

    fn tiles(&self) -> impl Iterator<Item = Tile> {
        let mut tiles = Vec::new();
        let sizes = [16, 32, 48, 64, 96, 128, 160, 192, 224, 256];
        let mut chosen: Vec<u32> = Vec::new();
        for limit in [256, 192, 128, 64, 32] {
            let tokens = self.m.div_ceil(self.m.div_ceil(limit));
            chosen.extend(sizes.into_iter().find(|&size| size >= tokens && size * 4 >= self.m.min(512)));
        }
        chosen.dedup();
        for tokens in chosen {
            for (groups, slabs) in [(1, 1), (2, 1), (3, 1), (4, 1), (2, 2)] {
                for (sharers, split) in [(1, 1), (2, 1), (1, 2), (1, 3), (1, 4), (1, 6), (1, 8)] {
                    for resident in [1, 2] {
                        let stage_boxes = (256 / resident / tokens).clamp(1, 4);
                        let stage_boxes = 1 << stage_boxes.ilog2();
                        tiles.push(Tile { tokens, groups, slabs, stage_boxes, sharers, split, resident });
                    }
                }
            }
        }
        tiles.into_iter()
    }

    pub fn tiled(&self, tile: Tile, both: bool, fill: bool, gpu: &Gpu) -> Option<TiledPlan> {
        let token_tiles = self.m.div_ceil(tile.tokens);
        let turns = self.strips().div_ceil(tile.strips() * tile.sharers).checked_mul(token_tiles)?;
        let concurrent = gpu.concurrent_clusters(tile.cluster());
        let needed_registers = tile.accumulators() + 64;
        let initial = tile.shape().traded_registers?;
        if tile.consumer_registers() < needed_registers || initial > 168 || initial < tile.tokens / 2 + 26 {
            return None;
        }
        if tile.split > self.chunks() || (tile.split > 1 && turns > concurrent * tile.resident) {
            return None;
        }
        let (weight_bytes, activation_bytes) = (tile.weight_stage_bytes(self.layout), tile.activation_stage_bytes());
        let rings = Rings::fit(
            gpu.block_bytes(tile.resident),
            BARRIER_BYTES,
            weight_bytes,
            activation_bytes,
            4 / tile.stage_boxes,
        )?;
        if BARRIER_BYTES + tile.reduction().shared_bytes() > rings.shared_bytes {
            return None;
        }
        let tile_activation_bytes = u64::from(tile.tokens) * u64::from(self.k) * 2;
        let widest_band = (u64::from(gpu.l2_bytes / 3) / tile_activation_bytes).max(2) as u32;
        let band_tiles = token_tiles.div_ceil(token_tiles.div_ceil(widest_band));
        let slots = if both { concurrent * 2 } else { concurrent };
        if (tile.split > 1 && turns > slots) || (both && (tile.resident == 1 || turns <= concurrent)) {
            return None;
        }
        // Narrower parts that fill the last wave cost no time, and spread the loads over every multiprocessor.
        let row_turns = if fill {
            (turns.next_multiple_of(slots) / token_tiles).min(self.strips().div_ceil(tile.sharers))
        } else {
            turns / token_tiles
        };
        if !fill && turns.next_multiple_of(slots) / token_tiles == row_turns {
            return None;
        }
        let blocks = (row_turns * token_tiles).min(slots) * tile.cluster();
        Some(TiledPlan { tile, blocks, row_parts: row_turns * tile.sharers, band_tiles, rings })
    }
}
