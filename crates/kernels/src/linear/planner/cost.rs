//! How long a plan takes, in microseconds, between products like itself.
//!
//! The weights' trip from DRAM and the busiest multiprocessor's work overlap, so the estimate is a smooth maximum
//! of the two. The constants are fitted to the output of the `sweep_plans` example on an H100, to rank plans
//! rather than to predict times, and leave out the staging kernel.

use super::{Gpu, Occupancy, Plan, Problem};
use crate::linear::Tile;
use crate::linear::epilogue::PIECE_TOKENS;
use crate::packed::CHUNK;

/// Times are in nanoseconds. A triple is for [`Occupancy::Whole`], `Halves` and `Half`.
struct Costs {
    /// From DRAM.
    bytes_per_nanosecond: f64,
    /// What a byte that L2 serves takes from that rate, beside a byte from DRAM.
    l2_share: f64,
    /// The slowdown for each 64 KiB on their way to a multiprocessor beyond the first.
    queueing: f64,
    /// How long DRAM idles between two products.
    gap: [f64; 3],
    /// From the previous product's end to this one's first multiplication, and from its last to its end.
    overhead: [f64; 3],
    /// One instruction of the decoder, the rest of a tile's decoding, and multiplying it by one piece of tokens.
    instruction: f64,
    tile: f64,
    piece: f64,
    /// How much slower a warp runs alone than its instructions could issue.
    alone: f64,
    /// Waiting for a stage, were it the only one on its way.
    weight_latency: f64,
    activation_latency: f64,
    /// Each piece that a block stores, or reduces.
    store: f64,
    reduce: f64,
    /// Each doubling of a cluster.
    cluster: f64,
    /// Each byte of a first stage that could not be loaded ahead.
    first_byte: f64,
    /// Going to DRAM at all, in a block that loaded ahead.
    late_weights: f64,
    /// The slowdown when some multiprocessors have no block and so take two of the next product's.
    doubling: f64,
    /// Each byte that L2 serves, through the power that it draws.
    l2_byte: f64,
    /// Each step by which two products' blocks leave the staging kernel too few registers.
    crowding: f64,
}

const STREAMING: Costs = Costs {
    bytes_per_nanosecond: 3370.0,
    l2_share: 0.0801,
    queueing: 0.0514,
    gap: [1280.0, 571.0, 821.0],
    overhead: [2130.0, 1880.0, 1450.0],
    instruction: 0.719,
    tile: 31.7,
    piece: 48.0,
    alone: 1.3,
    weight_latency: 332.0,
    activation_latency: 0.0,
    store: 16.7,
    reduce: 0.0,
    cluster: 90.5,
    first_byte: 0.0347,
    late_weights: 334.0,
    doubling: 0.599,
    l2_byte: 0.0,
    crowding: 900.0,
};

const TILED: Costs = Costs {
    bytes_per_nanosecond: 3090.0,
    l2_share: 0.0643,
    queueing: 0.0751,
    gap: [2130.0, 2080.0, 1050.0],
    overhead: [1650.0, 1620.0, 956.0],
    instruction: 0.559,
    tile: 158.0,
    piece: 34.5,
    alone: 1.51,
    weight_latency: 510.0,
    activation_latency: 492.0,
    store: 13.9,
    reduce: 17.3,
    cluster: 448.0,
    first_byte: 0.0,
    late_weights: 0.0,
    doubling: 0.444,
    l2_byte: 1.7e-06,
    crowding: 54.0,
};

/// How long one instruction of the decoder delays a running wgmma.
const DECODE_INTERFERENCE: f64 = 0.24;

/// The share of an idle warpgroup's time that is saved; the others overlap less.
const NARROW_SAVING: f64 = 0.8;
/// The bytes of weights that one multiprocessor can take in a nanosecond.
const MULTIPROCESSOR_RATE: f64 = 38.0;
/// What it adds to the weights' time that blocks with different tokens each ask for them.
const REREAD_SHARE: f64 = 0.2;
/// One trip to L2 and back.
const L2_TRIP: f64 = 300.0;
/// Each value of a token that a block stages.
const INLINE_VALUE: f64 = 0.048;

/// What the busiest block does.
struct Work {
    /// Tiles of the output, and stages of weights over all of them.
    turns: u32,
    steps: u32,
    /// The share of the last turn's time that its narrower parts save.
    last_turn_saving: f64,
    /// Weight tiles in a stage, those of them that exist, and those that one warp takes.
    stage_tiles: u32,
    filled_tiles: u32,
    warp_tiles: u32,
    tokens: u32,
    slices: u32,
    split: u32,
    sharers: u32,
    /// Stages of activations in a step.
    ratio: u32,
}

/// Near the larger of the two unless they are close, as overlap is never perfect.
fn smooth_max(a: f64, b: f64) -> f64 {
    (a.powi(4) + b.powi(4)).sqrt().sqrt()
}

impl Problem {
    pub fn estimate(&self, plan: &Plan, gpu: &Gpu) -> f64 {
        let (costs, pipeline) = match plan {
            Plan::Streaming(_, pipeline) => (&STREAMING, pipeline),
            Plan::Tiled(_, pipeline) => (&TILED, pipeline),
            Plan::Multistage(plan) => return plan.estimate(self, gpu),
            Plan::Raw(_) | Plan::Exact => return f64::INFINITY,
        };
        let (work, real) = (self.work(plan), f64::from);
        let (blocks, working) = (real(pipeline.blocks), real(pipeline.occupancy.working()));
        let busy_tiles = if let Plan::Streaming(..) = plan {
            work.filled_tiles.next_multiple_of(work.warp_tiles * work.slices / work.split)
        } else {
            work.stage_tiles
        };
        let (warps, pieces) = (real(busy_tiles / work.warp_tiles), real(work.tokens.div_ceil(PIECE_TOKENS)));
        let (tile_bytes, in_block) = (real(self.layout.tile_bytes()), real(work.slices / work.split));
        // Where half of the multiprocessors are idle, the next product loads ahead there. That pays only if it gets far.
        let parts = if let Plan::Tiled(..) = plan { Tile::weight_parts(self.layout) } else { 1 };
        let leaves_room =
            pipeline.blocks * 2 <= gpu.multiprocessors && work.steps * parts <= 2 * pipeline.weight_stages;
        let ahead = (pipeline.occupancy == Occupancy::Half || leaves_room) && !self.among_others;
        let mode = match pipeline.occupancy {
            _ if ahead => Occupancy::Half,
            // Blocks take each other's places smoothly only where they are alike.
            _ if self.among_others => Occupancy::Whole,
            occupancy => occupancy,
        } as usize;

        let weight_bytes = real(self.matrices() * self.strips()) * real(self.chunks()) * tile_bytes;
        let activation_bytes =
            real(work.steps) * in_block * real(work.tokens * CHUNK * 2) * blocks / real(work.sharers);
        let l2_bytes = activation_bytes + weight_bytes * real(self.m.div_ceil(work.tokens) - 1);
        let stage_bytes = real(work.filled_tiles) * tile_bytes * working / real(parts);
        let queueing = 1.0 + costs.queueing * (2.0 * stage_bytes / 65536.0 - 1.0).max(0.0);
        let reread = if self.m > work.tokens { REREAD_SHARE } else { 0.0 };
        let all = (weight_bytes * (1.0 + reread) + costs.l2_share * l2_bytes) / costs.bytes_per_nanosecond * queueing;
        let late_stages = real(work.steps) * real(parts) - if ahead { real(pipeline.weight_stages) } else { 0.0 };
        let memory = all.max(late_stages * stage_bytes / MULTIPROCESSOR_RATE) + costs.gap[mode];

        let instructions = real(self.decoder().instructions());
        let (decode, multiply) = (costs.instruction * instructions + costs.tile, costs.piece * pieces);
        let per_scheduler = warps * working / 4.0;
        let tile = match plan {
            // `mma.sync` takes its turn among the decoder's instructions, while wgmma runs beside them.
            Plan::Streaming(..) => {
                (decode + multiply) * smooth_max(per_scheduler.midpoint(per_scheduler.ceil()), costs.alone)
            }
            _ => smooth_max(
                smooth_max(multiply + DECODE_INTERFERENCE * instructions, decode) * per_scheduler,
                decode * costs.alone,
            ),
        };
        let weights = costs.weight_latency * real(parts) / real(pipeline.flying_stages);
        let activations = costs.activation_latency * real(work.ratio) / real(pipeline.activation_stages);
        let mut steps = real(work.steps) * smooth_max(tile * real(work.warp_tiles), smooth_max(weights, activations));
        steps *= 1.0 - work.last_turn_saving / real(work.turns);
        if pipeline.occupancy == Occupancy::Half && pipeline.blocks < gpu.multiprocessors {
            steps *= 1.0 + costs.doubling;
        }
        let per_piece = if work.slices > 1 { costs.reduce } else { costs.store };
        let epilogue = real(work.turns) * real(work.stage_tiles) * pieces * working * per_piece;
        let start = match ahead {
            true if work.steps > pipeline.weight_stages / parts => costs.late_weights,
            true => 0.0,
            false => costs.first_byte * stage_bytes,
        };
        let cluster = costs.cluster * real(work.split * work.sharers).log2();
        let inline = if let Plan::Streaming(tile, _) = *plan { self.inline_staging(tile) } else { None };
        let staging = inline
            .map_or(0.0, |staging| real(staging.later_trips(self.k)) * L2_TRIP + real(self.k) * working * INLINE_VALUE);
        let compute = costs.overhead[mode] + staging + start + steps + epilogue + cluster + costs.l2_byte * l2_bytes;

        let staged_beside = self.stages_apart() && pipeline.occupancy == Occupancy::Half;
        let crowding = if staged_beside { costs.crowding * plan.crowding() } else { 0.0 };
        (smooth_max(memory, compute) + crowding) / 1e3
    }

    fn work(&self, plan: &Plan) -> Work {
        let (pipeline, strips, warp_tiles, tokens, split, sharers, ratio) = match *plan {
            Plan::Streaming(tile, pipeline) => (pipeline, tile.strips(), tile.warp_strips, self.m, tile.split, 1, 1),
            Plan::Tiled(tile, pipeline) => {
                (pipeline, tile.strips(), tile.slabs, tile.tokens, tile.split, tile.sharers, tile.step_stages())
            }
            Plan::Multistage(_) | Plan::Raw(_) | Plan::Exact => unreachable!("none is a plan for Hopper's kernels"),
        };
        let (slices, part) = (plan.slices(), self.strips().div_ceil(pipeline.row_parts));
        let tiles = pipeline.row_parts.saturating_mul(self.m.div_ceil(tokens));
        let turns = part.div_ceil(strips) * tiles.div_ceil(pipeline.blocks / split);
        let steps = turns.saturating_mul(self.chunks().div_ceil(slices));
        let [stage_tiles, filled_tiles] =
            [strips, part.min(strips)].map(|strips| self.matrices() * strips * slices / split);
        let last = (self.strips() - pipeline.full_parts * strips).div_ceil(pipeline.row_parts - pipeline.full_parts);
        let group_strips = 4 * warp_tiles / self.matrices();
        let unused = if pipeline.full_parts > 0 { strips - last.next_multiple_of(group_strips) } else { 0 };
        let last_turn_saving = NARROW_SAVING * f64::from(unused) / f64::from(strips);
        Work {
            turns,
            steps,
            last_turn_saving,
            stage_tiles,
            filled_tiles,
            warp_tiles,
            tokens,
            slices,
            split,
            sharers,
            ratio,
        }
    }
}

impl Plan {
    /// Roughly how far a block's registers go beyond what leaves room for a staging block.
    fn crowding(&self) -> f64 {
        match self {
            Plan::Streaming(tile, _) => {
                (f64::from((tile.warps() + 2).div_ceil(4)) * f64::from(tile.warp_strips).sqrt() - 2.0).max(0.0)
            }
            _ => 1.0,
        }
    }
}
