//! How the kernel on raw blocks deals its work. No choice here changes a result's bits.

use super::product::Arguments;
use super::rows::alignment;
use super::{Kernel, ProductKernel, Tile};
use crate::Launch;
use crate::linear::epilogue::{Epilogue, PIECE_TOKENS};
use crate::linear::job::Jobs;
use crate::linear::planner::REPRODUCIBLE_TOKENS;
use crate::linear::{Call, Gpu, Problem, Product, Staging};
use crate::packed::rows::Rows;
use crate::packed::{CHUNK, STRIP};
use kukri_ops::WeightView;

// Rough figures for one multiprocessor of an H100, from counts of instructions; none is fitted.
/// Its share of DRAM's and of L2's bandwidth.
const WEIGHT_BYTES_PER_CYCLE: f64 = 13.0;
const TOKEN_BYTES_PER_CYCLE: f64 = 40.0;
/// What each piece of a row costs beyond its bytes.
const ROW_OVERHEAD_BYTES: f64 = 64.0;
/// A tile among many, and a tile alone in its warp.
const TILE_CYCLES: f64 = 170.0;
const LONE_TILE_CYCLES: f64 = 1500.0;
const MEMORY_CYCLES: f64 = 2500.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub tile: Tile,
    /// The most in a job.
    pub tokens: u32,
    /// Whether each block stages its job's single token.
    pub inline: bool,
    /// The blocks that share a job's strips.
    pub row_parts: u32,
    blocks: WeightView,
    address: u64,
}

impl Plan {
    /// `call` counts its matrices from address zero; they are the `blocks` in the buffer at `address`.
    pub(super) fn new(call: &Call, blocks: &WeightView, address: u64, gpu: &Gpu) -> Plan {
        let (problem, inline, tokens, jobs) = match call.groups() {
            Some(groups) if groups.has_lone_rows() => (groups.problem, true, 1, groups.problem.m),
            Some(groups) => {
                let tokens = groups.streamed_tokens();
                (groups.problem, false, tokens, groups.expected_jobs(tokens))
            }
            None => {
                let (problem, m) = (call.problem(), call.problem().m);
                (problem, problem.stages_inline(), m.min(REPRODUCIBLE_TOKENS), m.div_ceil(REPRODUCIBLE_TOKENS))
            }
        };
        let mut plans = Vec::new();
        for tile in Tile::all(tokens.div_ceil(PIECE_TOKENS), problem.layout) {
            let plan = Plan { tile, tokens, inline, row_parts: 1, blocks: *blocks, address };
            let (slots, passes) =
                (plan.resident(&problem, gpu) * gpu.multiprocessors, problem.strips().div_ceil(tile.row_warps));
            for waves in [1, 2, 4].into_iter().filter(|_| slots > 0) {
                let plan = Plan { row_parts: (waves * slots / jobs).clamp(1, passes), ..plan };
                plans.push((plan.cycles(&problem, jobs, gpu), plan));
            }
        }
        plans.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("one warp fits every format").1
    }

    fn shared_bytes(&self, problem: &Problem) -> u32 {
        let (tile, layout) = (self.tile, problem.layout);
        let (token, streamed) = if self.inline { (problem.chunks() * CHUNK * 2, 0) } else { (0, self.tokens) };
        tile.fixed_bytes(layout) + token + tile.stages * (tile.weights(layout).bytes() + streamed * tile.token_pitch())
    }

    /// The blocks that fit on a multiprocessor.
    fn resident(&self, problem: &Problem, gpu: &Gpu) -> u32 {
        (gpu.shared_bytes / (self.shared_bytes(problem) + Gpu::RESERVED_BYTES)).min(self.tile.resident(problem.layout))
    }

    /// An estimate, from the busiest multiprocessor's work and from the latency of one block after another.
    fn cycles(&self, problem: &Problem, jobs: u32, gpu: &Gpu) -> f64 {
        let (tile, strips) = (self.tile, problem.strips().div_ceil(self.row_parts));
        let blocks = jobs.saturating_mul(self.row_parts).div_ceil(gpu.multiprocessors);
        let [waves, passes, steps, chunks] = [
            blocks.div_ceil(self.resident(problem, gpu)),
            strips.div_ceil(tile.row_warps),
            problem.chunks().div_ceil(tile.slices),
            problem.chunks(),
        ]
        .map(f64::from);
        let row_bytes = self.blocks.row_bytes() as f64 + steps * ROW_OVERHEAD_BYTES;
        let weights =
            f64::from(strips) * (f64::from(STRIP) * row_bytes / WEIGHT_BYTES_PER_CYCLE).max(chunks * TILE_CYCLES);
        let token_reads = if self.inline { problem.x.size() as f64 } else { 2.0 * passes * f64::from(self.tokens) };
        let work = f64::from(blocks) * (weights + token_reads * f64::from(problem.k) / TOKEN_BYTES_PER_CYCLE);
        let step = LONE_TILE_CYCLES.hypot(MEMORY_CYCLES / f64::from(tile.stages - 1));
        work.hypot(waves * (MEMORY_CYCLES + passes * steps * step))
    }

    /// `staging` is what the activations go through, in this kernel if the plan is inline.
    pub(in crate::linear) fn launch(
        &self,
        problem: &Problem,
        product: Product,
        epilogue: Epilogue,
        staging: Option<Staging>,
        jobs: Jobs,
    ) -> Launch {
        let (tile, decoder) = (self.tile, problem.decoder());
        let inline = staging
            .filter(|_| self.inline)
            .map(|staging| staging.inline(problem.k, tile.warps(), tile.shape(problem.layout).registers));
        let (staged, direct) = (staging.is_some_and(Staging::scales_tokens), jobs == Jobs::Direct);
        let alignment = alignment(&self.blocks, self.address);
        let kernel = Kernel::Product(ProductKernel { tile, decoder, epilogue, alignment, staged, inline, direct });
        let job_count = if jobs == Jobs::Tiles { product.output.m.div_ceil(self.tokens) } else { product.most_jobs };
        // With matrices of one byte, a job's `weights` are the number of its matrix.
        let weights = product.weights / product.matrix_bytes;
        let arguments = Arguments {
            product: Product { weights, matrix_bytes: 1, sum_scale: 1.0, row_parts: self.row_parts, ..product },
            buffer: self.address,
            rows: Rows::new(&self.blocks),
            tokens: self.tokens,
        };
        Launch::new(crate::Kernel::Raw(kernel), job_count * self.row_parts, self.shared_bytes(problem), &arguments)
    }
}
