//! How long a plan takes, between products like itself.
//!
//! A turn lasts as long as the busiest of a multiprocessor's units needs, and the weights' trip from DRAM overlaps
//! all turns. The constants are fitted to the output of the `sweep_plans` example on an H100, to rank plans rather
//! than to predict times. Other cards differ only in their [`Rates`].

use super::Plan;
use super::work::Work;
use crate::linear::Gpu;

// Times are in cycles.

const CYCLES_PER_MICROSECOND: f64 = 1750.0;
const LAUNCH: f64 = 2200.0;
/// Where a block loads its weights while the product before it ends.
const LAUNCH_AHEAD: f64 = 1000.0;
/// From a block's start to its first product, and from its last to its end.
const BLOCK: f64 = 1150.0;
const STORED_PIECE: f64 = 2.0;
const COMBINE: f64 = 2350.0;
/// A stage's trip from L2 or DRAM.
const LATENCY: f64 = 970.0;
/// The share of its own time on the bus that a stage adds to that.
const TRANSFER: f64 = 0.5;
const BARRIER: f64 = 70.0;
// A scheduler's instructions take turns at its register file, those of the tensor core too.
const PRODUCT: f64 = 5.95;
const SCALING: f64 = 1.5;
/// The addresses of a stage.
const STAGE: f64 = 20.0;
const COPY: f64 = 1.7;
const INSTRUCTION: f64 = 1.1;
/// What a warp's waits for its own results add, if no other warp fills them.
const STALLS: f64 = 0.15;
const L2_BYTES_PER_CYCLE: f64 = 41.0;
const SCRATCH_BYTES_PER_CYCLE: f64 = 18.0;

/// What differs between cards. The H100's are measured, and the others' are from their data sheets.
struct Rates {
    /// The tensor core's time for one product of halves, or of 32 bytes in a row.
    half_cycles: f64,
    int8_cycles: f64,
    /// For each multiprocessor.
    dram_bytes_per_cycle: f64,
}

impl Rates {
    fn of(gpu: &Gpu) -> Rates {
        let (half_cycles, int8_cycles, dram_bytes_per_cycle) = match gpu.architecture.major {
            _ if gpu.architecture.prefers_int8() => (32.0, 16.0, 5.0),
            8 => (8.0, 8.0, 12.0),
            9 => (4.0, 4.0, 13.5),
            _ => (8.0, 8.0, 25.0),
        };
        Rates { half_cycles, int8_cycles, dram_bytes_per_cycle }
    }
}

fn smooth_max<const N: usize>(times: [f64; N]) -> f64 {
    times.iter().map(|time| time.powi(4)).sum::<f64>().sqrt().sqrt()
}

impl Work {
    /// In microseconds.
    pub fn estimate(&self, plan: &Plan, gpu: &Gpu) -> f64 {
        let (problem, tile, rates, real) = (&self.problem, plan.tile, Rates::of(gpu), f64::from);
        let (jobs, multiprocessors) = (self.jobs(tile.tokens()), real(gpu.multiprocessors));
        let blocks = (plan.blocks(jobs) as f64 / multiprocessors).ceil();
        let together = blocks.min(real(plan.resident));
        let turns = real(problem.chunks().div_ceil(tile.teams * plan.split));
        // Blocks that share a multiprocessor hide each other's ends.
        let ends = BLOCK + real(tile.warps() * tile.warp_strips * tile.pieces) * STORED_PIECE;
        let multiplying = blocks / together * (turns * self.turn(plan, together, &rates) + ends);

        let matrices = self.groups.map_or(1, |groups| groups.matrices.min(jobs));
        let tiles = real(matrices) * real(problem.strips()) * real(problem.chunks());
        let memory = tiles * real(problem.layout.tile_bytes()) / multiprocessors / rates.dram_bytes_per_cycle;
        let partial_bytes = real(problem.m) * plan.partial_pitch(problem) as f64 / multiprocessors;
        let combining = if plan.split > 1 { COMBINE + 2.0 * partial_bytes / SCRATCH_BYTES_PER_CYCLE } else { 0.0 };
        let loads_ahead = together < real(plan.resident);
        let launch = if loads_ahead { LAUNCH_AHEAD } else { LAUNCH };
        (launch + smooth_max([multiplying, memory]) + combining) / CYCLES_PER_MICROSECOND
    }

    /// One chunk for every team of the blocks that run `together`.
    fn turn(&self, plan: &Plan, together: f64, rates: &Rates) -> f64 {
        let (problem, tile, layout, real) = (&self.problem, plan.tile, self.problem.layout, f64::from);
        let (strips, pieces) = (real(tile.warp_strips), real(tile.pieces));
        let (products, tensor, scalings, loads) = if tile.int8 {
            let (products, scalings) = (4 * layout.quarter_products(), 16 * (layout.groups_per_quarter() + 1));
            (real(products), 8.0 * rates.int8_cycles, real(scalings), 12.0)
        } else {
            (16.0, 16.0 * rates.half_cycles, 0.0, 8.0)
        };
        let issuing = strips * pieces * (products * PRODUCT + scalings * SCALING)
            + (strips * real(problem.decoder().instructions()) + pieces * loads) * INSTRUCTION
            + real(tile.memory(layout).copies()) * COPY
            + real(tile.chunk_stages()) * STAGE;
        let warps = (real(tile.warps()) * together / 4.0).ceil();

        let weight_bytes = real(problem.strips()) / real(plan.row_parts) * real(layout.tile_bytes());
        let token_bytes = real(tile.tokens()).min(self.load()) * real(tile.memory(layout).chunk_bytes());
        let readers = if self.groups.is_some() { 1 } else { self.jobs(tile.tokens()) };
        let from_dram = real(tile.teams) * together * weight_bytes / real(readers) / rates.dram_bytes_per_cycle;
        let busiest = smooth_max([
            warps * strips * pieces * tensor,
            (warps + STALLS / warps) * issuing,
            real(tile.teams) * together * (weight_bytes + token_bytes) / L2_BYTES_PER_CYCLE,
            (LATENCY * real(tile.chunk_stages()) + TRANSFER * from_dram) / real(tile.stages - 1),
        ]);
        busiest + BARRIER * real(tile.chunk_stages()) / together
    }
}
