//! The product for many tokens, where arithmetic is the cost: TMA, warp roles and wgmma.
//!
//! It computes Yᵀ, so that the weights are wgmma's register operand and never return to shared memory once
//! decoded. Weights and activations have a ring and a producer each, since only the latter must wait for
//! the previous kernel.

use super::Product;
use super::epilogue::{Epilogue, PIECE_TOKENS};
use super::fetcher::Fetcher;
use super::fragment::{Decoder, Factors, Quarter, decode, load_factors, load_quarter};
use super::reduction::{self, Reduction, block_in_split};
use super::ring::{BARRIER_BYTES, Ring, SECOND_RING_BARRIERS, part_start, publish_barriers};
use crate::Shape;
use crate::packed::{CHUNK, Layout, QUARTER};
use crate::ptx::*;
use cubecl::prelude::*;

const NAME: &str = "kukri_tiled";
const MULTIPROCESSOR_REGISTERS: u32 = 1 << 16;

/// A block's part of the output, and how a cluster's blocks relate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// wgmma's N: a multiple of 8 for each of `sharers`, up to 256.
    pub tokens: u32,
    /// Consumer warpgroups.
    pub groups: u32,
    /// Slabs of 64 rows for each of them.
    pub slabs: u32,
    /// Boxes of 64 columns in a stage of activations: 1, 2 or 4.
    pub stage_boxes: u32,
    /// Blocks with different rows that load the same activations once, by multicast.
    pub sharers: u32,
    /// Blocks that take different slices of K. Above 1, a cluster computes one tile only.
    pub split: u32,
    /// Blocks on a multiprocessor: with 2, the next product's block loads its weights beside this one.
    pub resident: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TiledKernel {
    pub tile: Tile,
    pub decoder: Decoder,
    pub epilogue: Epilogue,
}

impl Tile {
    /// The consumers, then the producers' warpgroup, which gives them most of its registers.
    pub(crate) fn shape(self) -> Shape {
        Shape {
            cluster: self.cluster(),
            resident_blocks: self.resident,
            traded_registers: Some(self.initial_registers()),
            ..Shape::new(NAME, (self.groups + 1) * 128)
        }
    }

    pub fn cluster(self) -> u32 {
        self.sharers * self.split
    }

    pub fn strips(self) -> u32 {
        self.warps() * self.slabs
    }

    fn warps(self) -> u32 {
        self.groups * 4
    }

    fn initial_registers(self) -> u32 {
        MULTIPROCESSOR_REGISTERS / ((self.groups + 1) * 128 * self.resident) / 8 * 8
    }

    const PRODUCER_REGISTERS: u32 = 32;

    pub(super) fn consumer_registers(self) -> u32 {
        (self.initial_registers() * (self.groups + 1) - Tile::PRODUCER_REGISTERS) / self.groups / 8 * 8
    }

    pub(super) fn accumulators(self) -> u32 {
        self.slabs * self.tokens / 2
    }

    pub(super) fn weight_stage_bytes(self, layout: Layout) -> u32 {
        self.strips() * layout.tile_bytes()
    }

    pub(super) fn activation_stage_bytes(self) -> u32 {
        self.stage_boxes * self.box_bytes()
    }

    fn box_bytes(self) -> u32 {
        self.tokens * QUARTER * 2
    }

    /// Its pieces reuse the rings' memory.
    pub(super) fn reduction(self) -> Reduction {
        let (strips, pieces, warps) = (self.strips(), self.tokens / PIECE_TOKENS, self.warps());
        Reduction { strips, pieces, slices: self.split, blocks: self.split, rank_step: self.sharers, warps }
    }
}

/// The order in which clusters take tiles, and this block's slice of K.
///
/// Tokens go in bands whose activations stay in L2 while all the weights stream past.
#[derive(CubeType)]
struct Schedule {
    first_turn: u32,
    turn_step: u32,
    turns: u32,
    token_tiles: u32,
    band_turns: u32,
    first_chunk: u32,
    end_chunk: u32,
}

#[derive(CubeType)]
struct Corner {
    strip: u32,
    strips: u32,
    token: u32,
}

#[cube]
impl Schedule {
    fn new(product: &Product, #[comptime] tile: Tile) -> Schedule {
        let (cluster, split) = comptime![(tile.cluster(), tile.split)];
        let row_turns = product.row_parts / comptime![tile.sharers];
        let token_tiles = product.output.m.div_ceil(comptime![tile.tokens]);
        let slice = block_in_split(comptime![tile.reduction()]);
        Schedule {
            first_turn: CUBE_POS_X / cluster,
            turn_step: CUBE_COUNT_X / cluster,
            turns: row_turns * token_tiles,
            token_tiles,
            band_turns: row_turns * product.band_tiles,
            first_chunk: slice * product.chunks / split,
            end_chunk: (slice + 1) * product.chunks / split,
        }
    }

    fn corner(&self, turn: u32, product: &Product, #[comptime] tile: Tile) -> Corner {
        let band_start = turn / self.band_turns * product.band_tiles;
        let width = min(product.band_tiles, self.token_tiles - band_start);
        let in_band = turn % self.band_turns;
        let sharers = comptime![tile.sharers];
        let part = in_band / width * sharers + CUBE_POS_X % sharers;
        let strip = part_start(part, product.row_parts, product.strips);
        Corner {
            strip,
            strips: part_start(part + 1, product.row_parts, product.strips) - strip,
            token: (band_start + in_band % width) * comptime![tile.tokens],
        }
    }
}

#[cube]
pub fn tiled(product: &Product, #[comptime] kernel: TiledKernel) {
    let (tile, layout) = comptime![(kernel.tile, kernel.decoder.layout)];
    let warps = comptime![tile.warps()];
    declare_accumulators(comptime![tile.accumulators()]);
    let shared = declare_shared();
    let (x_bytes, weight_bytes) = comptime![(tile.activation_stage_bytes(), tile.weight_stage_bytes(layout))];
    let mut activations = Ring::new(shared, shared + BARRIER_BYTES, x_bytes, product.activation_stages);
    let mut weights = Ring::new(shared + SECOND_RING_BARRIERS, activations.end(), weight_bytes, product.weight_stages);
    activations.initialize(1u32, comptime![warps * tile.sharers]);
    weights.initialize(1u32, warps);
    reduction::initialize(shared, comptime![tile.reduction()]);
    publish_barriers(comptime![tile.cluster()]);

    let schedule = Schedule::new(product, tile);
    let warp = warp_index();
    if warp >= warps {
        release_registers(comptime![Tile::PRODUCER_REGISTERS]);
        if elect() {
            if warp == warps {
                fetch_weights(&weights, product, &schedule, kernel);
            } else if warp == warps + 1 {
                fetch_activations(&mut activations, product, &schedule, tile);
            }
        }
    } else {
        claim_registers(comptime![tile.consumer_registers()]);
        for turn in range_stepped(schedule.first_turn, schedule.turns, schedule.turn_step) {
            let corner = schedule.corner(turn, product, tile);
            multiply(&mut weights, &mut activations, product, &schedule, warp, kernel);
            wait_for_previous_kernel();
            finish(shared, product, &corner, warp, kernel);
        }
        if comptime![tile.sharers > 1 && tile.split == 1] {
            // A block's barriers must outlive its partners' arrivals on them.
            sync_cluster_ordered();
        }
    }
}

#[cube]
fn fetch_weights(ring: &Ring, product: &Product, schedule: &Schedule, #[comptime] kernel: TiledKernel) {
    let (tile, tile_bytes) = comptime![(kernel.tile, kernel.decoder.layout.tile_bytes())];
    let turns = (schedule.turns - schedule.first_turn).div_ceil(schedule.turn_step);
    let mut fetcher = Fetcher::new(ring, turns * (schedule.end_chunk - schedule.first_chunk), product);
    for turn in range_stepped(schedule.first_turn, schedule.turns, schedule.turn_step) {
        let corner = schedule.corner(turn, product, tile);
        for chunk in schedule.first_chunk..schedule.end_chunk {
            fetcher.fetch(product, corner.strip, corner.strips, chunk, 1u32, tile_bytes);
        }
    }
}

/// The rank of the first block that shares this one's activations.
#[cube]
fn first_sharer(#[comptime] tile: Tile) -> u32 {
    block_in_split(comptime![tile.reduction()]) * comptime![tile.sharers]
}

/// Each sharer loads its part of the tokens for all. The copy engine writes zeros past M and K.
#[cube]
fn fetch_activations(ring: &mut Ring, product: &Product, schedule: &Schedule, #[comptime] tile: Tile) {
    let (sharers, boxes) = comptime![(tile.sharers, tile.stage_boxes)];
    let map = tensor_map_parameter(NAME);
    let own_token = CUBE_POS_X % sharers * comptime![tile.tokens / sharers];
    let mask = comptime![(1u32 << sharers) - 1].runtime() << first_sharer(tile);
    wait_for_previous_kernel();
    for turn in range_stepped(schedule.first_turn, schedule.turns, schedule.turn_step) {
        let token = schedule.corner(turn, product, tile).token + own_token;
        for column in
            range_stepped(schedule.first_chunk * CHUNK, schedule.end_chunk * CHUNK, comptime![boxes * QUARTER])
        {
            ring.wait_until_empty();
            barrier_expect(ring.full_barrier(), comptime![tile.activation_stage_bytes()]);
            #[unroll]
            for index in 0..boxes {
                let to = ring.data() + own_token * comptime![QUARTER * 2] + comptime![index * tile.box_bytes()];
                copy_box(
                    to,
                    map,
                    column + comptime![index * QUARTER],
                    token,
                    ring.full_barrier(),
                    mask,
                    comptime![sharers > 1],
                );
            }
            ring.advance();
        }
    }
}

/// Tells every sharer that this warp's wgmmas have read a stage of activations.
#[cube]
fn release_activations(empty_barrier: u32, #[comptime] tile: Tile) {
    if lane_index() < comptime![tile.sharers] {
        if comptime![tile.sharers > 1] {
            barrier_arrive_remote(in_block(empty_barrier, first_sharer(tile) + lane_index()));
        } else {
            barrier_arrive(empty_barrier);
        }
    }
}

/// Sums one tile into the accumulators, decoding each batch of fragments while the one before multiplies.
#[cube]
fn multiply(
    weights: &mut Ring,
    activations: &mut Ring,
    product: &Product,
    schedule: &Schedule,
    warp: u32,
    #[comptime] kernel: TiledKernel,
) {
    let (tile, decoder) = comptime![(kernel.tile, kernel.decoder)];
    let (slabs, boxes, tokens) = comptime![(tile.slabs as usize, tile.stage_boxes, tile.tokens)];
    let mut previous_barrier = 0u32;
    for done in 0..schedule.end_chunk - schedule.first_chunk {
        weights.wait_until_full();
        let mut tiles = Sequence::<u32>::new();
        let mut factors = Sequence::<Factors>::new();
        #[unroll]
        for slab in 0..slabs {
            tiles.push(
                weights.data()
                    + (warp + comptime![slab as u32 * tile.warps()]) * comptime![decoder.layout.tile_bytes()],
            );
            factors.push(load_factors(tiles[slab], product.gain, decoder));
        }
        let mut loaded = Sequence::<Quarter>::new();
        loaded.push(load_quarter(tiles[0usize], &factors[0usize], 0u32, decoder));
        #[unroll]
        for quarter in 0..4u32 {
            #[unroll]
            for slab in 0..slabs {
                let starts_stage = comptime![quarter.is_multiple_of(boxes) && slab == 0];
                let batch = comptime![quarter as usize * slabs + slab];
                let fragments = decode(&loaded[batch], decoder);
                if comptime![batch + 1 < 4 * slabs] {
                    let (next_quarter, next_slab) = comptime![(((batch + 1) / slabs) as u32, (batch + 1) % slabs)];
                    loaded.push(load_quarter(tiles[next_slab], &factors[next_slab], next_quarter, decoder));
                }
                if comptime![starts_stage] {
                    activations.wait_until_full();
                }
                let operand = activations.data() + comptime![quarter % boxes * tile.box_bytes()];
                wgmma_batch(
                    &fragments,
                    operand,
                    done | quarter,
                    comptime![slab as u32 * tokens / 2],
                    tokens,
                    comptime![decoder.half],
                );
                wgmma_wait(1u32);
                if comptime![starts_stage] {
                    if (done | quarter) != 0 {
                        release_activations(previous_barrier, tile);
                    }
                }
            }
            if comptime![(quarter + 1).is_multiple_of(boxes)] {
                previous_barrier = activations.empty_barrier();
                activations.advance();
            }
        }
        weights.release();
    }
    wgmma_wait(0u32);
    release_activations(previous_barrier, tile);
}

#[cube]
fn finish(shared: u32, product: &Product, corner: &Corner, warp: u32, #[comptime] kernel: TiledKernel) {
    let (tile, epilogue, reduction) = comptime![(kernel.tile, kernel.epilogue, kernel.tile.reduction())];
    if comptime![tile.split > 1] {
        // No block may still be reading the rings that the pieces overwrite.
        sync_cluster();
    }
    #[unroll]
    for slab in 0..comptime![tile.slabs] {
        let mut sums = Sequence::<F32x4>::new();
        #[unroll]
        for piece in 0..comptime![reduction.pieces] {
            sums.push(accumulators(comptime![(slab * reduction.pieces + piece) * 4]));
        }
        let strip = warp + comptime![slab * tile.warps()];
        if comptime![tile.split > 1] {
            reduction::send(shared, &sums, strip, block_in_split(reduction), reduction);
        } else if strip < corner.strips {
            product.output.store(&sums, corner.strip + strip, corner.token, epilogue);
        }
    }
    if comptime![tile.split > 1] {
        reduction::finish(shared, &product.output, corner.strip, corner.strips, corner.token, reduction, epilogue);
    }
}
