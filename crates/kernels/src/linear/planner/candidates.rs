//! The plans that are valid for a problem: those whose tiles fit the registers and whose rings fit shared memory.

use super::{Gpu, Occupancy, Pipeline, Plan, Problem, REPRODUCIBLE_TOKENS};
use crate::linear::epilogue::PIECE_TOKENS;
use crate::linear::ring::{BARRIER_BYTES, MAX_STAGES};
use crate::linear::streaming::CHUNK_BYTES;
use crate::linear::{StreamingTile, Tile, multistage};

// The next four were measured on an H100.

/// The ring of activations that hides L2's latency.
const ACTIVATION_BYTES: u32 = 32 << 10;
/// The weights on their way to half a multiprocessor. More only lengthens DRAM's queues, and the activations' wait.
const FLYING_BYTES: u32 = 20 << 10;
/// With more weights than this a block outlasts what its neighbour can load ahead, and half a multiprocessor is wasted.
const HALF_OCCUPANCY_BYTES: u64 = 160 << 10;
/// Loading ahead in larger stages than this delays the neighbour's activations.
const HALF_OCCUPANCY_STAGE_BYTES: u32 = 26 << 10;

/// The most warps that multiply in a streaming block: with its two producers, 64 registers each in half a multiprocessor.
const MAX_WARPS: u32 = 14;
/// Two blocks of one warpgroup and its producers leave a staging block enough, if each thread has at most this many.
const SPARING_REGISTERS: u32 = 96;
/// With more tokens, their staging blocks no longer find room beside two products' blocks.
const SPARING_TOKENS: u32 = 96;
/// What a listed job keeps in registers, where a single product has constants.
const JOB_REGISTERS: u32 = 8;
/// Multicast costs time and saves power, which is what limits a product with this many tokens.
const MULTICAST_TOKENS: u32 = 256;
/// The token counts that the tiled kernel is compiled for.
const TILE_TOKENS: [u32; 12] = [24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256];

impl Occupancy {
    const ALL: [Occupancy; 3] = [Occupancy::Whole, Occupancy::Halves, Occupancy::Half];

    /// Blocks that must fit on a multiprocessor.
    fn resident(self) -> u32 {
        if self == Occupancy::Whole { 1 } else { 2 }
    }

    /// Blocks of one product on a multiprocessor.
    pub(super) fn working(self) -> u32 {
        if self == Occupancy::Halves { 2 } else { 1 }
    }

    /// Clusters of one product that run at once.
    fn clusters(self, size: u32, gpu: &Gpu) -> u32 {
        gpu.clusters[size as usize - 1] * self.working()
    }
}

/// What a kernel keeps in shared memory.
struct Stages {
    fixed_bytes: u32,
    weight_bytes: u32,
    activation_bytes: u32,
    /// Stages of activations that one stage of weights lasts.
    ratio: u32,
    most_activation_stages: u32,
    fewest_activation_stages: u32,
    fewest_flying_stages: u32,
    /// Stages of weights that a block goes through.
    steps: u64,
}

impl Stages {
    /// The stages of weights that `room` must hold; the activations take what they can use of the rest.
    fn wanted_weight_stages(&self, room: u32, loads_ahead: bool) -> u32 {
        let fits = |stages: u64, activations: u32| {
            stages * u64::from(self.weight_bytes) + u64::from(activations) <= room.into()
        };
        // Both rings reach about equally far along K.
        let mut stages = (room / (self.weight_bytes + self.activation_bytes * self.ratio)).clamp(2, MAX_STAGES);
        // A third stage of weights is worth more than a sixth of activations, where those are wide.
        if self.ratio <= 2 && fits(3, 5 * self.activation_bytes) {
            stages = stages.max(3);
        }
        // A block that loads ahead need not wait for DRAM at all, if its weights fit.
        let least =
            ACTIVATION_BYTES.clamp(self.fewest_activation_stages * self.activation_bytes, 4 * self.activation_bytes);
        if loads_ahead && fits(self.steps, least) { stages.max(self.steps as u32) } else { stages }
    }

    /// A pipeline of one part and no blocks. It leaves room for the small kernels that run between two products.
    fn fit(&self, occupancy: Occupancy, problem: &Problem, gpu: &Gpu) -> Option<Pipeline> {
        let Stages { weight_bytes, activation_bytes, .. } = *self;
        let spared = if problem.among_others { 6 } else { 2 * u32::from(problem.stages_apart()) } * Gpu::RESERVED_BYTES;
        let shared_bytes = (gpu.shared_bytes - spared) / occupancy.resident() - Gpu::RESERVED_BYTES;
        let (room, loads_ahead) = (shared_bytes.checked_sub(self.fixed_bytes)?, occupancy == Occupancy::Half);
        let left = room.checked_sub(self.wanted_weight_stages(room, loads_ahead) * weight_bytes)?;
        let activation_stages =
            left.checked_div(activation_bytes).map_or(1, |stages| stages.min(self.most_activation_stages));
        let weight_stages = ((room - activation_stages * activation_bytes) / weight_bytes).min(MAX_STAGES);
        let too_large =
            self.steps * u64::from(weight_bytes) > HALF_OCCUPANCY_BYTES || weight_bytes > HALF_OCCUPANCY_STAGE_BYTES;
        if activation_stages < self.fewest_activation_stages || (loads_ahead && too_large) {
            return None;
        }
        let flying_bytes = FLYING_BYTES * 2 / occupancy.resident();
        Some(Pipeline {
            occupancy,
            blocks: 0,
            shared_bytes,
            row_parts: 1,
            full_parts: 0,
            band_tiles: 1,
            weight_stages,
            activation_stages,
            flying_stages: (flying_bytes / weight_bytes).clamp(self.fewest_flying_stages, weight_stages),
        })
    }
}

impl Problem {
    /// Every tensor-core plan that is valid for this problem.
    pub fn candidates(&self, gpu: &Gpu) -> Vec<Plan> {
        if !gpu.runs_hopper_kernels() {
            return multistage::candidates(self, gpu).into_iter().map(Plan::Multistage).collect();
        }
        let mut plans = Vec::new();
        // After an unlike kernel, two blocks that each want a multiprocessor land together on those that it left first.
        for occupancy in Occupancy::ALL.into_iter().filter(|&it| it != Occupancy::Half || !self.among_others) {
            for split in (1..=Gpu::MAX_CLUSTER as u32).filter(|&split| split <= 4 || split == 8) {
                if self.m <= REPRODUCIBLE_TOKENS {
                    self.add_streaming(&mut plans, occupancy, split, gpu);
                } else {
                    for tile in self.tiles(&self.tile_sizes(), occupancy, split, 0) {
                        self.add_tiled(&mut plans, tile, occupancy, gpu);
                    }
                }
            }
        }
        plans
    }

    fn add_streaming(&self, plans: &mut Vec<Plan>, occupancy: Occupancy, split: u32, gpu: &Gpu) {
        let row_parts = occupancy.clusters(split, gpu);
        // An idle block keeps two of the next product's from landing on its multiprocessor.
        let row_parts = if occupancy == Occupancy::Half { row_parts } else { row_parts.min(self.strips()) };
        if row_parts == 0 || !split.is_power_of_two() {
            return;
        }
        let (strips, matrices) = (self.strips().div_ceil(row_parts), self.matrices());
        for warp_strips in 1..=strips.min(2) {
            let one_pass = strips.div_ceil(warp_strips);
            let mut shapes: Vec<(u32, u32)> = [1, 2, 3, 4, 6, 8].map(|slice_warps| (one_pass, slice_warps)).into();
            if split == 1 {
                // Fewer warps in several passes, where no fewer would do as well in as many.
                let evens = |warps: &u32| one_pass.div_ceil(one_pass.div_ceil(*warps)) == *warps;
                shapes
                    .extend((4 / matrices..one_pass.min(MAX_WARPS + 1)).filter(evens).map(|row_warps| (row_warps, 1)));
            }
            for (row_warps, slice_warps) in shapes {
                let (pieces, resident) = (self.m.div_ceil(PIECE_TOKENS), occupancy.resident());
                let tile = StreamingTile { pieces, row_warps, warp_strips, slice_warps, matrices, split, resident };
                if tile.warps() > MAX_WARPS || tile.slices() > self.chunks() || !tile.has_registers(self.decoder()) {
                    continue;
                }
                let pipeline =
                    self.streaming_pipeline(tile, occupancy, strips.div_ceil(tile.strips()), self.stages_inline(), gpu);
                let dealt = |pipeline| Pipeline { blocks: row_parts * split, row_parts, ..pipeline };
                plans.extend(pipeline.map(|pipeline| Plan::Streaming(tile, dealt(pipeline))));
            }
        }
    }

    /// The rings of a block that makes that many `passes`, if they fit.
    pub(in crate::linear) fn streaming_pipeline(
        &self,
        tile: StreamingTile,
        occupancy: Occupancy,
        passes: u32,
        inline: bool,
        gpu: &Gpu,
    ) -> Option<Pipeline> {
        // A token that the block stages is one stage, which stays.
        let stages = Stages {
            fixed_bytes: tile.fixed_bytes(self.layout) + if inline { self.chunks() * CHUNK_BYTES } else { 0 },
            weight_bytes: tile.weight_stage(self.layout).bytes(),
            activation_bytes: if inline { 0 } else { tile.activation_stage_bytes(self.m) },
            ratio: 1,
            most_activation_stages: 4,
            fewest_activation_stages: if inline { 1 } else { 2 },
            // With two pieces there is time to load ahead slowly, which delays the neighbour's activations less.
            fewest_flying_stages: if occupancy == Occupancy::Half && tile.pieces > 1 { 1 } else { 2 },
            steps: u64::from(passes) * u64::from(self.chunks().div_ceil(tile.slices())),
        };
        stages.fit(occupancy, self, gpu)
    }

    /// The tiles that can take listed jobs of up to `tokens` rows, each with a block for all of the GPU's room.
    pub(in crate::linear) fn job_tiles(&self, tokens: u32, gpu: &Gpu) -> Vec<(Tile, Pipeline)> {
        let sizes = &TILE_TOKENS[..(TILE_TOKENS.partition_point(|&size| size < tokens) + 1).min(TILE_TOKENS.len())];
        let fitted = |occupancy: Occupancy| {
            let whole = self
                .tiles(sizes, occupancy, 1, JOB_REGISTERS)
                .into_iter()
                .filter(|tile| tile.slices() * tile.sharers == 1);
            // Narrow blocks would read wide activations from L2 too often.
            whole.filter(move |tile| occupancy == Occupancy::Whole || tile.tokens <= 64).filter_map(move |tile| {
                let pipeline = self.tiled_pipeline(tile, occupancy, 1, gpu)?;
                Some((tile, Pipeline { blocks: occupancy.clusters(1, gpu), ..pipeline }))
            })
        };
        [Occupancy::Whole, Occupancy::Halves].into_iter().flat_map(fitted).collect()
    }

    /// The smallest tiles that cover M with each count of them, from the fewest to about four times that.
    fn tile_sizes(&self) -> Vec<u32> {
        let fewest = self.m.div_ceil(TILE_TOKENS[TILE_TOKENS.len() - 1]);
        let fits = |count: u32| TILE_TOKENS.into_iter().find(|&tokens| tokens >= self.m.div_ceil(count));
        let sizes = TILE_TOKENS.into_iter().filter(|&tokens| {
            let count = self.m.div_ceil(tokens);
            count <= 4 * fewest && fits(count) == Some(tokens)
        });
        sizes.collect()
    }

    fn tiles(&self, sizes: &[u32], occupancy: Occupancy, split: u32, spare_registers: u32) -> Vec<Tile> {
        // As (row groups, slabs, slice groups). Half a multiprocessor has the registers for one warpgroup.
        let warpgroups: &[(u32, u32, u32)] = match occupancy {
            Occupancy::Whole => &[(2, 1, 1), (2, 2, 1), (3, 1, 1), (4, 1, 1), (1, 1, 2)],
            _ => &[(1, 1, 1)],
        };
        let resident = occupancy.resident();
        let mut tiles = Vec::new();
        let matrices = self.matrices();
        for tokens in sizes.iter().map(|size| size.next_multiple_of(matrices * PIECE_TOKENS)) {
            for &(row_groups, slabs, slice_groups) in warpgroups {
                // A stage of activations is up to 32 KiB for a whole multiprocessor.
                let stage_boxes =
                    1 << (256 / resident / slice_groups / tokens).clamp(1, 4 / Tile::weight_parts(self.layout)).ilog2();
                let tile = Tile {
                    tokens,
                    row_groups,
                    slabs,
                    matrices,
                    slice_groups,
                    stage_boxes,
                    sharers: 1,
                    split,
                    registers: 0,
                };
                tiles.push(tile);
                if tile.slices() == 1 && self.m >= MULTICAST_TOKENS && tokens >= 128 && occupancy == Occupancy::Whole {
                    tiles.push(Tile { sharers: 2, ..tile });
                }
            }
        }
        tiles.retain(|tile| tile.slices() <= self.chunks());
        let staged = self.stages_apart();
        let tiles =
            tiles.iter().filter_map(|tile| tile.with_registers(self.decoder(), spare_registers, resident, staged));
        // A staging block that takes the place of one of the next product's makes two of those share a multiprocessor.
        let spares = |tile: &Tile| tile.registers <= SPARING_REGISTERS && self.m <= SPARING_TOKENS;
        tiles.filter(|tile| !staged || occupancy != Occupancy::Half || spares(tile)).collect()
    }

    /// The rings of a block that takes that many `turns`, if they fit.
    fn tiled_pipeline(&self, tile: Tile, occupancy: Occupancy, turns: u64, gpu: &Gpu) -> Option<Pipeline> {
        let parts = Tile::weight_parts(self.layout);
        let stages = Stages {
            fixed_bytes: BARRIER_BYTES + self.layout.codebook_bytes(),
            weight_bytes: tile.weight_stage(self.layout).bytes(),
            activation_bytes: tile.activation_stage_bytes(),
            ratio: tile.step_stages() / parts,
            most_activation_stages: (4 * tile.step_stages()).min(8),
            // A stage is released only once the next one is in use.
            fewest_activation_stages: 3,
            fewest_flying_stages: 2,
            steps: turns * u64::from(self.chunks().div_ceil(tile.slices()) * parts),
        };
        let pipeline = stages.fit(occupancy, self, gpu);
        pipeline.filter(|pipeline| BARRIER_BYTES + tile.reduction().shared_bytes() <= pipeline.shared_bytes)
    }

    /// The tiles of tokens that a wave of `slots` clusters should span, to read the least from DRAM.
    fn widest_band(&self, tile: Tile, slots: u32, gpu: &Gpu) -> u32 {
        let (activations, weights) =
            (tile.tokens * CHUNK_BYTES, tile.matrices * tile.strips() * tile.sharers * self.layout.tile_bytes());
        let staying = (gpu.staying_bytes() / activations / self.chunks()).max(2);
        // A wider band's activations come from DRAM again in each wave, as many bytes as its weights at best.
        let balanced = (slots * weights / activations).isqrt();
        if balanced > 2 * staying { balanced } else { staying }
    }

    fn add_tiled(&self, plans: &mut Vec<Plan>, tile: Tile, occupancy: Occupancy, gpu: &Gpu) {
        let (token_tiles, slots) = (self.m.div_ceil(tile.tokens), occupancy.clusters(tile.cluster(), gpu));
        let fewest_row_turns = self.strips().div_ceil(tile.strips() * tile.sharers);
        let turns = u64::from(fewest_row_turns) * u64::from(token_tiles);
        let in_one_wave = turns <= u64::from(slots);
        let crowds = turns > u64::from(slots / 2);
        if slots == 0 || (tile.slices() > 1 && !in_one_wave) || (occupancy == Occupancy::Halves && !crowds) {
            return;
        }
        let Some(pipeline) = self.tiled_pipeline(tile, occupancy, turns.div_ceil(slots.into()), gpu) else { return };
        let band_tiles = token_tiles.div_ceil(token_tiles.div_ceil(self.widest_band(tile, slots, gpu)));
        let mut add = |full_turns: u32, row_turns: u32| {
            let blocks = row_turns.saturating_mul(token_tiles).min(slots) * tile.cluster();
            let (row_parts, full_parts) = (row_turns * tile.sharers, full_turns * tile.sharers);
            plans.push(Plan::Tiled(tile, Pipeline { blocks, row_parts, full_parts, band_tiles, ..pipeline }));
        };
        if in_one_wave && occupancy != Occupancy::Whole {
            // A block on every multiprocessor, or the next kernel's double up on those that have none.
            return add(0, (slots / token_tiles).min(self.strips()));
        }
        add(0, fewest_row_turns);

        // Narrower parts can spread the last wave over every multiprocessor, and so shorten it.
        if !in_one_wave && band_tiles == token_tiles && token_tiles <= slots {
            let waves = turns.div_ceil(slots.into());
            let row_turns_in = |waves: u64| (waves * u64::from(slots) / u64::from(token_tiles)) as u32;
            let (full_turns, spare_turns) = (row_turns_in(waves - 1), row_turns_in(waves) - row_turns_in(waves - 1));
            let groups_left = (self.strips() - full_turns * tile.strips() * tile.sharers)
                .div_ceil(tile.group_strips() * tile.sharers);
            let groups = groups_left.div_ceil(spare_turns);
            if groups < tile.row_groups {
                add(full_turns, full_turns + groups_left.div_ceil(groups));
            }
        }
    }
}
