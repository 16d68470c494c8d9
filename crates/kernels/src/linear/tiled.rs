//! The product for many tokens, where arithmetic is the cost: TMA, warp roles and wgmma.
//!
//! It computes Yᵀ, so that the weights are wgmma's register operand and never return to shared memory once
//! decoded. Weights and activations have a ring and a producer each, since only the latter must wait for
//! the previous kernel. In a gated product, every second warp takes the second matrix.

use super::Product;
use super::epilogue::Epilogue;
use super::exchange::Exchange;
use super::fetcher::Fetcher;
use super::fragment::{Decoder, Factors, Quarter, decode, load_factors, load_quarter};
use super::job::Job;
use super::reduction::{self, block_in_split};
use super::rescale::Rescale;
use super::ring::{BARRIER_BYTES, Ring, SECOND_RING_BARRIERS, part_start, publish_barriers};
use super::tile::{LINE_BYTES, NAME, PRODUCER_REGISTERS, Tile};
use crate::ptx::*;
use cubecl::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TiledKernel {
    pub tile: Tile,
    pub decoder: Decoder,
    pub epilogue: Epilogue,
    /// Whether the tokens were staged from f32.
    pub staged: bool,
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
    /// A step is one chunk for each of the block's slices.
    first_step: u32,
    steps: u32,
}

#[derive(CubeType)]
struct Corner {
    strip: u32,
    strips: u32,
    job: Job,
}

#[cube]
impl Schedule {
    fn new(product: &Product, #[comptime] kernel: TiledKernel) -> Schedule {
        let tile = comptime![kernel.tile];
        let (cluster, split) = comptime![(tile.cluster(), tile.split)];
        let row_turns = product.row_parts / comptime![tile.sharers];
        let token_tiles = product.job_count(comptime![tile.tokens], comptime![kernel.epilogue.listed]);
        let slice = block_in_split(comptime![tile.reduction()]);
        let steps = product.chunks.div_ceil(comptime![tile.slice_groups]);
        Schedule {
            first_turn: (CUBE_POS_X - product.first_block) / cluster,
            turn_step: product.blocks / cluster,
            turns: row_turns * token_tiles,
            token_tiles,
            band_turns: row_turns * product.band_tiles,
            first_step: part_start(slice, split, steps),
            steps: part_start(slice + 1, split, steps) - part_start(slice, split, steps),
        }
    }

    fn corner(&self, turn: u32, product: &Product, #[comptime] kernel: TiledKernel) -> Corner {
        let tile = comptime![kernel.tile];
        let band_start = turn / self.band_turns * product.band_tiles;
        let width = min(product.band_tiles, self.token_tiles - band_start);
        let in_band = turn % self.band_turns;
        let sharers = comptime![tile.sharers];
        let part = in_band / width * sharers + CUBE_POS_X % sharers;
        let strip = first_strip(part, product, tile);
        Corner {
            strip,
            strips: first_strip(part + 1, product, tile) - strip,
            job: product.job(band_start + in_band % width, comptime![tile.tokens], comptime![kernel.epilogue.listed]),
        }
    }
}

/// Which of a tile's strips a warp takes in one of its slabs.
#[cube]
fn own_strip(warp: u32, slab: u32, #[comptime] tile: Tile) -> u32 {
    warp % comptime![tile.row_groups * 4] / comptime![tile.matrices] * comptime![tile.slabs] + slab
}

/// Where a warp's weights for one slab lie in a stage, if it takes the chunk in that `slot`.
#[cube]
fn own_weights(warp: u32, slab: u32, slot: u32, #[comptime] kernel: TiledKernel) -> u32 {
    let (tile, stage) = comptime![(kernel.tile, kernel.tile.weight_stage(kernel.decoder.layout))];
    let chunk = warp % comptime![tile.matrices] * comptime![stage.chunks] + slot;
    (chunk * comptime![stage.strips] + own_strip(warp, slab, tile)) * comptime![stage.part_bytes()]
}

/// The first parts are whole tiles, and the others share what is left.
#[cube]
fn first_strip(part: u32, product: &Product, #[comptime] tile: Tile) -> u32 {
    let (full, strips) = (product.full_parts, comptime![tile.strips()]);
    let whole = min(part, full);
    whole * strips + part_start(part - whole, product.row_parts - full, product.strips - full * strips)
}

#[cube]
pub fn tiled(product: &Product, shared: u32, #[comptime] kernel: TiledKernel) {
    let (tile, layout) = comptime![(kernel.tile, kernel.decoder.layout)];
    let warps = comptime![tile.warps()];
    let codebook = shared + BARRIER_BYTES;
    let (x_bytes, weight_bytes) = comptime![(tile.activation_stage_bytes(), tile.weight_stage(layout).bytes())];
    let mut activations =
        Ring::new(shared, codebook + comptime![layout.codebook_bytes()], x_bytes, product.activation_stages);
    let mut weights = Ring::new(shared + SECOND_RING_BARRIERS, activations.end(), weight_bytes, product.weight_stages);
    activations.initialize(1u32, comptime![warps * tile.sharers]);
    weights.initialize(1u32, warps);
    reduction::initialize(shared, comptime![tile.reduction()]);
    let schedule = Schedule::new(product, kernel);
    publish_barriers();
    if comptime![tile.sharers > 1] {
        cluster_arrive(false);
        cluster_wait();
    }

    let warp = warp_index();
    if warp >= warps {
        release_registers(comptime![PRODUCER_REGISTERS]);
        if elect() {
            if warp == warps {
                fetch_weights(&weights, codebook, product, &schedule, kernel);
            } else if warp == warps + 1 {
                fetch_activations(&mut activations, product, &schedule, kernel);
            }
        }
    } else {
        claim_registers(comptime![tile.consumer_registers()]);
        for turn in range_stepped(schedule.first_turn, schedule.turns, schedule.turn_step) {
            let mut corner = schedule.corner(turn, product, kernel);
            if comptime![tile.matrices > 1] && warp % 2 == 1 {
                corner.job.product.take_up();
            }
            let rescale = Rescale::load(
                &corner.job.product,
                corner.job.first_token,
                comptime![tile.tokens],
                comptime![kernel.staged],
            );
            // A warpgroup past a narrow part's last strip leaves the tensor cores to the others, unless it has a slice to send.
            if comptime![tile.slices() > 1] || own_strip(warp / 4 * 4, 0u32, tile) < corner.strips {
                multiply(&mut weights, &mut activations, codebook, &corner.job.product, &schedule, warp, kernel);
                finish(shared, &mut weights, &corner, &rescale, warp, kernel);
            } else {
                stand_by(&mut weights, &mut activations, &schedule, kernel);
            }
        }
        if comptime![tile.sharers > 1] {
            // A block's barriers must outlive its partners' arrivals on them.
            cluster_arrive(true);
            cluster_wait();
        }
    }
}

#[cube]
fn fetch_weights(ring: &Ring, codebook: u32, product: &Product, schedule: &Schedule, #[comptime] kernel: TiledKernel) {
    let stage = comptime![kernel.tile.weight_stage(kernel.decoder.layout)];
    let mut fetcher = Fetcher::new(ring, codebook, schedule.token_tiles == 1);
    for turn in range_stepped(schedule.first_turn, schedule.turns, schedule.turn_step) {
        let corner = schedule.corner(turn, product, kernel);
        for step in schedule.first_step..schedule.first_step + schedule.steps {
            fetcher.fetch(&corner.job.product, corner.strip, corner.strips, step * comptime![stage.chunks], stage);
        }
    }
    fetcher.look_ahead(product);
}

/// Each sharer loads its part of the tokens for all. The copy engine writes zeros past M and K.
#[cube]
fn fetch_activations(ring: &mut Ring, product: &Product, schedule: &Schedule, #[comptime] kernel: TiledKernel) {
    let tile = comptime![kernel.tile];
    let (sharers, boxes) = comptime![(tile.sharers, tile.stage_boxes)];
    let (slices, stages) = comptime![(tile.slice_groups, tile.step_stages())];
    let map = tensor_map_parameter(NAME, 0u32);
    let own_token = CUBE_POS_X % sharers * comptime![tile.tokens / sharers];
    let mask = comptime![(1u32 << sharers) - 1];
    wait_for_previous_kernel();
    for turn in range_stepped(schedule.first_turn, schedule.turns, schedule.turn_step) {
        let token = schedule.corner(turn, product, kernel).job.first_token + own_token;
        for stage in 0..schedule.steps * stages {
            let first = (schedule.first_step + stage / stages) * comptime![slices * 4] + stage % stages * boxes;
            ring.wait_until_empty();
            barrier_expect(ring.full_barrier(), comptime![tile.activation_stage_bytes()]);
            #[unroll]
            for index in 0..comptime![slices * boxes] {
                let to = ring.data() + own_token * LINE_BYTES + comptime![index * tile.box_bytes()];
                let quarter = first + comptime![index / boxes * 4 + index % boxes];
                copy_box(to, map, token, quarter, ring.full_barrier(), mask, comptime![sharers > 1]);
            }
            ring.advance();
        }
    }
}

/// Tells every sharer that this warp's wgmmas have read a stage of activations, if there was one.
#[cube]
fn release_activations(empty_barrier: u32, exists: bool, #[comptime] tile: Tile) {
    if exists && lane_index() < comptime![tile.sharers] {
        if comptime![tile.sharers > 1] {
            barrier_arrive_remote(in_block(empty_barrier, lane_index()));
        } else {
            barrier_arrive(empty_barrier);
        }
    }
}

/// Lets one tile's stages pass.
#[cube]
fn stand_by(weights: &mut Ring, activations: &mut Ring, schedule: &Schedule, #[comptime] kernel: TiledKernel) {
    let tile = comptime![kernel.tile];
    for _step in 0..schedule.steps {
        for stage in 0..comptime![tile.step_stages()] {
            if stage < comptime![Tile::weight_parts(kernel.decoder.layout)] {
                weights.wait_until_full();
                weights.release();
            }
            activations.wait_until_full();
            sync_warp();
            release_activations(activations.empty_barrier(), true, tile);
            activations.advance();
        }
    }
}

/// Sums one tile into the accumulators, decoding each batch of fragments while the one before multiplies.
#[cube]
fn multiply(
    weights: &mut Ring,
    activations: &mut Ring,
    codebook: u32,
    product: &Product,
    schedule: &Schedule,
    warp: u32,
    #[comptime] kernel: TiledKernel,
) {
    let (tile, decoder) = comptime![(kernel.tile, kernel.decoder)];
    let (slabs, boxes, tokens) = comptime![(tile.slabs as usize, tile.stage_boxes, tile.tokens)];
    let (slices, row_warps) = comptime![(tile.slice_groups, tile.row_groups * 4)];
    let (slice, stage) = (warp / row_warps % slices, comptime![tile.weight_stage(decoder.layout)]);
    clear_accumulators(comptime![tile.accumulators()]);
    let mut previous_barrier = 0u32;
    for done in 0..schedule.steps {
        // Past K the activations are zeros, but a slot that nothing filled could hold NaN.
        let slot = min(slice, product.chunks - 1 - (schedule.first_step + done) * slices);
        weights.wait_until_full();
        let mut offsets = Sequence::<u32>::new();
        let mut factors = Sequence::<Factors>::new();
        #[unroll]
        for slab in 0..slabs {
            offsets.push(own_weights(warp, comptime![slab as u32], slot, kernel));
            factors.push(load_factors(weights.data() + offsets[slab], codebook, product.gain, decoder));
        }
        let mut loaded = Sequence::<Quarter>::new();
        #[unroll]
        for quarter in 0..4u32 {
            #[unroll]
            for slab in 0..slabs {
                let starts_stage = comptime![quarter.is_multiple_of(boxes) && slab == 0];
                let batch = comptime![quarter as usize * slabs + slab];
                if comptime![stage.parts > 1 && quarter > 0 && slab == 0] {
                    weights.release();
                    weights.wait_until_full();
                }
                if comptime![batch == 0 || decoder.is_dense()] {
                    // Where the tile would start, had its earlier quarters come with this one.
                    let start = weights.data() + offsets[slab] - comptime![quarter % stage.parts * stage.part_bytes()];
                    loaded.push(load_quarter(start, &factors[slab], quarter, decoder));
                }
                let fragments = decode(&loaded[batch], decoder);
                // Dense weights would load straight into a later wgmma's operands, which serializes them all.
                if comptime![batch + 1 < 4 * slabs && !decoder.is_dense()] {
                    let (next_quarter, next_slab) = comptime![(((batch + 1) / slabs) as u32, (batch + 1) % slabs)];
                    loaded.push(load_quarter(
                        weights.data() + offsets[next_slab],
                        &factors[next_slab],
                        next_quarter,
                        decoder,
                    ));
                }
                if comptime![starts_stage] {
                    activations.wait_until_full();
                }
                let operand = activations.data() + (slice * boxes + quarter % boxes) * comptime![tile.box_bytes()];
                wgmma_batch(&fragments, operand, comptime![slab as u32 * tokens / 2], tokens, comptime![decoder.half]);
                wgmma_wait(1u32);
                if comptime![starts_stage] {
                    release_activations(previous_barrier, (done | quarter) != 0, tile);
                }
            }
            if comptime![(quarter + 1).is_multiple_of(boxes)] {
                previous_barrier = activations.empty_barrier();
                activations.advance();
            }
        }
        if comptime![!tile.exchanges()] || done + 1 < schedule.steps {
            weights.release();
        }
    }
    wgmma_wait(0u32);
    release_activations(previous_barrier, true, tile);
}

#[cube]
fn finish(
    shared: u32,
    weights: &mut Ring,
    corner: &Corner,
    rescale: &Rescale,
    warp: u32,
    #[comptime] kernel: TiledKernel,
) {
    let (tile, epilogue, reduction) = comptime![(kernel.tile, kernel.epilogue, kernel.tile.reduction())];
    let (slices, row_warps) = comptime![(tile.slice_groups, tile.row_groups * 4)];
    let (output, token) = (&corner.job.product.output, corner.job.first_token);
    // No warp may still be reading the rings that the pieces overwrite, and their barriers must exist.
    if comptime![tile.split > 1] {
        cluster_arrive(false);
        cluster_wait();
    } else if comptime![slices > 1] {
        sync_first_warps(comptime![tile.warps()]);
    }
    #[unroll]
    for slab in 0..comptime![tile.slabs] {
        let mut sums = Sequence::<F32x4>::new();
        #[unroll]
        for piece in 0..comptime![reduction.pieces] {
            sums.push(rescale.apply(accumulators(comptime![(slab * reduction.pieces + piece) * 4]), piece));
        }
        let strip = own_strip(warp, slab, tile);
        if comptime![tile.slices() > 1] {
            let slice = block_in_split(reduction) * slices + warp / row_warps;
            let slot = warp % comptime![tile.matrices] * comptime![tile.slices()] + slice;
            reduction::send(shared, &sums, strip, slot, reduction);
        } else if strip < corner.strips {
            if comptime![tile.exchanges()] {
                let exchange = Exchange {
                    warp,
                    own_slot: weights.data() + own_weights(warp, slab, 0u32, kernel),
                    other_slot: weights.data() + own_weights(warp ^ 1, slab, 0u32, kernel),
                };
                let slot_bytes = comptime![kernel.decoder.layout.tile_bytes()];
                exchange.finish(&sums, output, corner.strip + strip, token, slot_bytes, epilogue);
            } else {
                output.store(&sums, corner.strip + strip, token, epilogue);
            }
        }
    }
    if comptime![tile.exchanges()] {
        fence_async();
        weights.release();
    }
    if comptime![tile.slices() > 1] {
        reduction::finish(shared, output, corner.strip, corner.strips, token, reduction, epilogue);
    }
}
