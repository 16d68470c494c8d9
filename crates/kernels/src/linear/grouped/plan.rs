//! Which kernel takes a batch's jobs, and how many tokens a job has.
//!
//! The host never sees the experts' ids, so it plans for tokens that choose at random.

use crate::linear::epilogue::PIECE_TOKENS;
use crate::linear::planner::REPRODUCIBLE_TOKENS;
use crate::linear::{Gpu, Occupancy, Pipeline, Plan, Problem, StreamingTile, multistage};
use crate::packed::STRIP;
use kukri_ops::Precision;

/// A block stages a token of at most this many values for itself.
const DIRECT_COLUMNS: u32 = 16384;
/// With about this many tokens for each expert, few need a second job of the streaming kernel.
const STREAMING_LOAD: f64 = 10.0;
/// The warps on a multiprocessor that decode as fast as DRAM delivers.
const SATURATING_WARPS: u32 = 20;
const BLOCK_WARPS: u32 = 14;
const SLICE_WARPS: [u32; 3] = [1, 2, 4];
/// Where there is work for many waves, small blocks even it out.
const SMALL_BLOCK_STRIPS: u32 = 8;
/// A block's start costs as much time as streaming this many bytes.
const START_BYTES: u64 = 30 << 10;
/// The most weights of one strip in a stage that leaves room for 16 tokens in half a multiprocessor.
const SLICED_BYTES: u32 = 18 << 10;
/// How much wider experts' loads spread than chance alone would make them.
const SKEW: f64 = 1.5;

/// What the planner is asked about a product of several matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Groups {
    /// Its M counts the rows of all the matrices.
    pub problem: Problem,
    pub matrices: u32,
    /// The experts that each token chooses. Without experts, every matrix has as many rows.
    pub used: Option<u32>,
    /// Whether the weights' gain is known only on the device.
    pub surveyed: bool,
}

impl Groups {
    /// The most rows that a matrix has, unless a token chooses it twice.
    pub fn tokens(&self) -> u32 {
        self.problem.m / self.used.unwrap_or(self.matrices)
    }

    /// The most jobs that there can be, in tiles of `tokens`.
    pub fn most_jobs(&self, tokens: u32) -> u32 {
        let (rows, matrices) = (self.problem.m, self.matrices);
        match self.used {
            Some(_) => rows.min(matrices) + rows.saturating_sub(matrices) / tokens,
            None => matrices * self.tokens().div_ceil(tokens),
        }
    }

    pub fn expected_jobs(&self, tokens: u32) -> u32 {
        if self.used.is_none() {
            return self.most_jobs(tokens);
        }
        let (load, matrices) = (self.load(), f64::from(self.matrices));
        let chosen = 1.0 - (1.0 - (load / f64::from(self.tokens())).min(1.0)).powi(self.tokens() as i32);
        // A logistic curve stands in for the chance that an expert's rows outnumber so many tiles.
        let exceeds =
            |tiles: u32| 1.0 / (1.0 + (1.7 * (f64::from(tiles * tokens) + 0.5 - load) / (SKEW * load.sqrt())).exp());
        let further: f64 = (1..2 + 2 * load as u32 / tokens).map(exceeds).sum();
        ((matrices * (chosen + further)).round() as u32).clamp(1, self.most_jobs(tokens))
    }

    /// The mean rows of a matrix.
    pub fn load(&self) -> f64 {
        f64::from(self.problem.m) / f64::from(self.matrices)
    }

    /// Whether each row is a job of its own, with no routing. That pays where few rows share a matrix.
    pub(super) fn is_direct(&self, plan: &Plan) -> bool {
        match plan {
            Plan::Streaming(..) | Plan::Raw(_) => self.has_lone_rows(),
            Plan::Multistage(plan) => plan.tile.inline,
            _ => false,
        }
    }

    pub(in crate::linear) fn has_lone_rows(&self) -> bool {
        let lone =
            self.tokens() == 1 || (self.used.is_some() && self.load() <= 0.5 && self.tokens() <= REPRODUCIBLE_TOKENS);
        lone && !self.surveyed && self.problem.k <= DIRECT_COLUMNS
    }

    /// The most rows in one of the plan's jobs.
    pub(super) fn job_tokens(&self, plan: &Plan) -> u32 {
        match plan {
            Plan::Streaming(..) if self.has_lone_rows() => 1,
            Plan::Streaming(tile, _) => self.tokens().min(tile.pieces * PIECE_TOKENS),
            Plan::Tiled(tile, _) => tile.tokens,
            Plan::Multistage(plan) => plan.tile.tokens(),
            Plan::Raw(plan) => plan.tokens,
            Plan::Exact => PIECE_TOKENS,
        }
    }

    pub fn plan(&self, gpu: &Gpu) -> Plan {
        if self.problem.precision == Precision::Exact {
            Plan::Exact
        } else if !gpu.runs_hopper_kernels() {
            Plan::Multistage(multistage::plan_jobs(self, self.has_lone_rows(), gpu))
        } else if let Some(problem) = self.as_single() {
            problem.plan(gpu)
        } else {
            let slices = if self.streams() { self.slices(gpu) } else { 1 };
            let timed = self.timed(gpu).into_iter().filter(|(_, plan)| plan.slicing()[0] == slices);
            timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("the smallest tiles fit every format").1
        }
    }

    /// A few tokens of one matrix get the bits that they have in a single product.
    pub(in crate::linear) fn as_single(&self) -> Option<Problem> {
        let is_few = (2..=REPRODUCIBLE_TOKENS).contains(&self.problem.m);
        (is_few && self.matrices == 1 && self.used.is_none()).then_some(self.problem)
    }

    /// The plans for Hopper's kernels, each with a figure that ranks it.
    pub(in crate::linear) fn timed(&self, gpu: &Gpu) -> Vec<(f64, Plan)> {
        match self.streams() {
            _ if !gpu.runs_hopper_kernels() => Vec::new(),
            true => SLICE_WARPS.into_iter().flat_map(|slice_warps| self.streaming(slice_warps, gpu)).collect(),
            false => self.tiled(gpu),
        }
    }

    fn streams(&self) -> bool {
        self.tokens() <= REPRODUCIBLE_TOKENS || (self.used.is_some() && self.load() <= STREAMING_LOAD)
    }

    /// Whether it is one launch of Hopper's kernel, whose blocks read their own ids.
    pub fn has_direct_jobs(&self, gpu: &Gpu) -> bool {
        self.used.is_some() && self.has_lone_rows() && self.streams() && gpu.runs_hopper_kernels()
    }

    /// As [`Problem::can_gate`], for experts.
    pub fn can_gate(&self, gpu: &Gpu) -> bool {
        self.used.is_some() && self.problem.can_gate(gpu)
    }

    /// The most rows in a listed job of a kernel for few tokens: one piece, unless many experts would need a second job.
    pub(in crate::linear) fn streamed_tokens(&self) -> u32 {
        let crowded = self.used.is_none() || self.load() + 2.0 * SKEW * self.load().sqrt() > PIECE_TOKENS.into();
        self.tokens().min(if crowded { 2 } else { 1 } * PIECE_TOKENS)
    }

    /// Each job has its own blocks, two to a multiprocessor.
    fn streaming(&self, slice_warps: u32, gpu: &Gpu) -> Vec<(f64, Plan)> {
        let (strips, direct) = (self.problem.strips(), self.has_lone_rows());
        let m = if direct { 1 } else { self.streamed_tokens() };
        // A few more jobs than expected must not start another wave.
        let jobs = if direct { self.problem.m } else { (self.expected_jobs(m) * 9 / 8).min(self.most_jobs(m)) };
        let matrices = self.problem.matrices();
        let strip_bytes = u64::from(matrices * self.problem.chunks()) * u64::from(self.problem.layout.tile_bytes());
        let slots = 2 * gpu.multiprocessors;
        let time = |parts: &u32| {
            let waves = (u64::from(jobs) * u64::from(*parts)).div_ceil(slots.into());
            waves * (START_BYTES + u64::from(strips.div_ceil(*parts)) * strip_bytes)
        };
        let fewest =
            if self.tokens() > REPRODUCIBLE_TOKENS { strips.div_ceil(SMALL_BLOCK_STRIPS / matrices) } else { 1 };
        // The fewest parts of each size.
        let counts = (1..=strips.min(slots)).filter(|parts| strips.div_ceil(strips.div_ceil(*parts)) == *parts);
        let plan =
            |parts: u32| Some((time(&parts) as f64, self.streaming_plan(m, parts.max(fewest), slice_warps, gpu)?));
        counts.filter_map(plan).collect()
    }

    /// With the widest blocks that fit, for jobs of `m` rows.
    fn streaming_plan(&self, m: u32, row_parts: u32, slice_warps: u32, gpu: &Gpu) -> Option<Plan> {
        let (problem, direct) = (Problem { m, ..self.problem }, self.has_lone_rows());
        let (part, matrices) = (problem.strips().div_ceil(row_parts), problem.matrices());
        let mut plans = (1..=BLOCK_WARPS / slice_warps / matrices).rev().filter_map(|widest| {
            let (pieces, passes) = (m.div_ceil(PIECE_TOKENS), part.div_ceil(widest));
            let tile = StreamingTile {
                pieces,
                row_warps: part.div_ceil(passes),
                warp_strips: 1,
                slice_warps,
                matrices,
                split: 1,
                resident: 2,
            };
            // A job takes registers as a second piece of tokens would.
            let roomy = StreamingTile { pieces: pieces + 1, ..tile }.has_registers(problem.decoder()) || widest == 1;
            let pipeline =
                problem.streaming_pipeline(tile, Occupancy::Halves, passes, direct, gpu).filter(|_| roomy)?;
            Some(Plan::Streaming(tile, Pipeline { blocks: row_parts, row_parts, ..pipeline }))
        });
        plans.next().filter(|_| slice_warps <= problem.chunks())
    }

    /// The slices of K fix the order of a sum, so up to 16 tokens have those that a single one needs.
    fn slices(&self, gpu: &Gpu) -> u32 {
        if self.tokens() > REPRODUCIBLE_TOKENS {
            return 1;
        }
        let lone_warps =
            self.used.unwrap_or(self.matrices).saturating_mul(self.problem.matrices() * self.problem.strips());
        let wanted = (SATURATING_WARPS * gpu.multiprocessors).div_ceil(lone_warps);
        let fitting = SLICED_BYTES / self.problem.matrices() / self.problem.layout.tile_bytes();
        1 << wanted.min(self.problem.chunks() / 3).min(fitting).clamp(1, 4).ilog2()
    }

    /// Persistent blocks take whole tiles in turn. A tile is timed as if the jobs were one tall matrix.
    fn tiled(&self, gpu: &Gpu) -> Vec<(f64, Plan)> {
        let strips = self.problem.strips();
        let timed = self.problem.job_tiles(self.tokens(), gpu).into_iter().map(|(tile, pipeline)| {
            let (jobs, row_parts) = (self.expected_jobs(tile.tokens), strips.div_ceil(tile.strips()));
            let tall = Problem { m: tile.tokens, n: jobs.saturating_mul(strips * STRIP), ..self.problem };
            let dealt = |jobs: u32| Pipeline {
                blocks: pipeline.blocks.min(jobs.saturating_mul(row_parts)),
                row_parts,
                ..pipeline
            };
            let time = tall.estimate(
                &Plan::Tiled(tile, Pipeline { row_parts: jobs.saturating_mul(row_parts), ..dealt(jobs) }),
                gpu,
            );
            (time, Plan::Tiled(tile, dealt(self.most_jobs(tile.tokens))))
        });
        timed.collect()
    }
}
