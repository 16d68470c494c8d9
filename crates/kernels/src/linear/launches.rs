//! From a validated product and its plan to launches.

use super::epilogue::{Epilogue, Output, PIECE_TOKENS, Strided};
use super::fragment::Decoder;
use super::job::Jobs;
use super::pipelined::Part;
use super::ring::BARRIER_BYTES;
use super::scratch::is_aligned;
use super::stage::Input;
use super::{
    ExactKernel, Fusion, Gain, Gate, Member, Pipeline, Plan, Problem, Product, Staging, StreamingKernel, TiledKernel,
    exact, multistage, stage,
};
use crate::packed::{Layout, QUARTER, STRIP};
use crate::{Kernel, Launch, TensorMap};
use kukri_formats::DType;
use kukri_ops::{Activation, LinearOp, LinearOptions, View2, WeightView};

/// Where the buffers behind a product's views start on the device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Addresses {
    pub weights: u64,
    pub codebook: u64,
    /// The weight's order of columns, if it has one.
    pub columns: Option<u64>,
    pub x: u64,
    pub ids: u64,
    pub bias: u64,
    pub residual: u64,
    pub y: u64,
}

/// One product, or one batch of them, on a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub op: LinearOp,
    pub gain: Gain,
    pub addresses: Addresses,
    pub fusion: Fusion,
}

impl Call {
    /// A product on contiguous, aligned operands with no epilogue, for compiling kernels ahead of their use.
    pub fn plain(problem: &Problem, y: DType) -> Call {
        let rows = |dtype, columns: u32| {
            let (rows, columns) = (problem.m as usize, columns as usize);
            View2 { dtype, rows, columns, row_stride: columns, column_stride: 1, offset: 0 }
        };
        let options = LinearOptions { activation: None, precision: problem.precision };
        let (x, y) = (rows(problem.x, problem.k), rows(y, problem.n));
        let weight = WeightView::packed(problem.layout.format, &[y.columns, x.columns]);
        let op = LinearOp::plain(weight.expect("the shape suits the format"), x, y, options);
        let gain = Gain::unit(problem.even_scales);
        let gate = problem.gated.then_some(Gate { activation: Activation::Silu, up: 0, gain });
        let fusion = Fusion { gate, among_others: problem.among_others, ..Fusion::default() };
        Call { op, gain, addresses: Addresses::default(), fusion }
    }

    /// What the planner is asked: one round of tokens.
    pub fn problem(&self) -> Problem {
        self.problem_of(self.round_tokens())
    }

    pub(super) fn problem_of(&self, tokens: usize) -> Problem {
        let op = &self.op;
        let [m, n, k] = [tokens, op.n(), op.k()].map(|extent| extent as u32);
        let (layout, precision) = (Layout::new(op.weight.format()), op.options.precision);
        let gate = self.fusion.gate;
        let even_scales =
            self.gain.has_even_scales(layout) && gate.is_none_or(|gate| gate.gain.has_even_scales(layout));
        Problem {
            layout,
            even_scales,
            x: op.x.dtype,
            m,
            n,
            k,
            precision,
            gated: gate.is_some(),
            among_others: self.fusion.among_others,
        }
    }

    /// The scratch that [`Call::launches`] needs. What it holds beforehand does not matter.
    pub fn scratch_bytes(&self, plan: &Plan) -> usize {
        let (first, problem) = match self.flat() {
            Some(flat) => (flat.scratch_bytes(plan), flat.groups.problem),
            None => (self.staging_for(plan).map_or(0, |_| self.staged_bytes(self.round_tokens())), self.problem()),
        };
        first + if let Plan::Multistage(plan) = plan { plan.scratch_bytes(&problem) } else { 0 }
    }

    /// The kernels that [`Call::launches`] uses.
    pub fn kernels(&self, plan: &Plan) -> impl Iterator<Item = Kernel> {
        self.launches(plan, 0).into_iter().map(|launch| launch.kernel)
    }

    /// The launches of one of [`Call::pieces`], in order. A kernel that takes buffers takes the weights and the codebook.
    pub fn launches(&self, plan: &Plan, scratch: u64) -> Vec<Launch> {
        if let Some(flat) = self.flat() {
            return flat.launches(plan, scratch);
        }
        let (round, mut launches) = (self.round_tokens(), Vec::with_capacity(2));
        let rest = scratch + self.staging_for(plan).map_or(0, |_| self.staged_bytes(round)) as u64;
        for first in (0..self.op.m()).step_by(round) {
            let (stage, product) = self.round(plan, first, scratch);
            launches.extend(stage);
            launches.extend(self.multiply(plan, product, Jobs::Tiles, rest));
        }
        launches
    }

    /// What stages the round of tokens from `first` on, if anything does, and their product.
    pub(super) fn round(&self, plan: &Plan, first: usize, scratch: u64) -> (Option<Launch>, Product) {
        let tokens = self.round_tokens().min(self.op.m() - first) as u32;
        let mut product = self.product(first, tokens);
        let stage = self.staging_for(plan).map(|staging| {
            let arguments = self.stage_into(scratch, tokens, &mut product);
            Launch::new(Kernel::Stage(staging), tokens, stage::SHARED_BYTES, &arguments)
        });
        (stage, product)
    }

    /// The product's part in a launch of Hopper's kernels, if the plan is for those.
    pub(super) fn part(&self, plan: &Plan, product: Product, jobs: Jobs) -> Option<Part> {
        let (decoder, epilogue, m) = (self.decoder(), self.epilogue(jobs), product.output.m);
        let staged = self.staging_of(plan, jobs).is_some_and(Staging::scales_tokens);
        let map = |box_rows, box_quarters| {
            let (x, line) = (product.input.x, TensorMap::LINE_BYTES.into());
            let rows = if jobs == Jobs::Listed { self.op.m() as u64 } else { m.into() };
            let quarters = self.op.k().div_ceil(QUARTER as usize) as u64;
            TensorMap::new(x.address, line, &[(rows, x.token_stride, box_rows), (quarters, line, box_quarters)])
        };
        let (member, pipeline, blocks, map) = match *plan {
            Plan::Streaming(tile, pipeline) => {
                let inline = (jobs == Jobs::Direct || (jobs == Jobs::Tiles && self.problem().stages_inline()))
                    .then(|| self.staging_apart().inline(product.input.k, tile.warps(), tile.shape().registers));
                let kernel = StreamingKernel { tile, decoder, epilogue, staged, inline, direct: jobs == Jobs::Direct };
                let map = inline.is_none().then(|| map(m, 4 * tile.slice_warps));
                (Member::Streaming(kernel), pipeline, pipeline.blocks * jobs.count(&product, m), map)
            }
            Plan::Tiled(tile, pipeline) => {
                let member = Member::Tiled(TiledKernel { tile, decoder, epilogue, staged });
                (member, pipeline, pipeline.blocks, Some(map(tile.tokens / tile.sharers, 1)))
            }
            _ => return None,
        };
        let Pipeline { row_parts, full_parts, band_tiles, weight_stages, activation_stages, flying_stages, .. } =
            pipeline;
        let product = Product {
            blocks,
            row_parts,
            full_parts,
            band_tiles,
            weight_stages,
            activation_stages,
            flying_stages,
            ..product
        };
        Some(Part { member, product, shared_bytes: pipeline.shared_bytes, map })
    }

    /// The launches that follow the staging. With a table or with direct jobs, `product.output.m` is a job's most tokens.
    pub(super) fn multiply(&self, plan: &Plan, product: Product, jobs: Jobs, scratch: u64) -> Vec<Launch> {
        let (decoder, epilogue, staging) = (self.decoder(), self.epilogue(jobs), self.staging_of(plan, jobs));
        match *plan {
            Plan::Streaming(..) | Plan::Tiled(..) => vec![Part::launch(self.part(plan, product, jobs).as_slice())],
            Plan::Multistage(plan) => {
                let problem = if jobs == Jobs::Tiles { self.problem() } else { self.problem_of(self.op.m()) };
                let own_staging = self.staging_apart();
                plan.launches(
                    &multistage::Operands { problem, decoder, epilogue, staging, own_staging },
                    product,
                    scratch,
                )
            }
            Plan::Raw(plan) => {
                let staging = if plan.inline { Some(self.staging_apart()) } else { staging };
                vec![plan.launch(&self.problem(), product, epilogue, staging, jobs)]
            }
            Plan::Exact => {
                let kernel = Kernel::Exact(ExactKernel { layout: decoder.layout, epilogue });
                let blocks = product.strips * jobs.count(&product, PIECE_TOKENS);
                vec![Launch::new(kernel, blocks, BARRIER_BYTES + exact::REDUCTION.shared_bytes(), &product)]
            }
        }
    }

    pub(super) fn matrix_bytes(&self) -> u64 {
        self.decoder().layout.packed_bytes(self.op.n(), self.op.k()) as u64
    }

    pub(super) fn product(&self, first_token: usize, tokens: u32) -> Product {
        let (op, addresses, problem) = (&self.op, &self.addresses, self.problem());
        let (gain, sum_scale) = self.gain.factors(self.decoder());
        let Fusion { prologue, other, epsilon, gate, ahead, has_ids, first_row, .. } = self.fusion;
        let (up_gain, up_sum_scale) = gate.map_or((0.0, 0.0), |gate| gate.gain.factors(self.decoder()));
        let output = Output {
            m: tokens,
            n: problem.n,
            y: strided(addresses.y, op.y, first_token),
            bias: op.bias.map(|view| strided(addresses.bias, view, 0)).unwrap_or_default(),
            residual: op.residual.map(|view| strided(addresses.residual, view, first_token)).unwrap_or_default(),
            rows: 0,
        };
        Product {
            weights: addresses.weights + u64::from(first_row / STRIP) * u64::from(problem.layout.tile_bytes()),
            codebook: addresses.codebook,
            matrix_bytes: self.matrix_bytes(),
            strips: problem.strips(),
            all_strips: (op.weight.rows() as u32).div_ceil(STRIP),
            chunks: problem.chunks(),
            gain,
            sum_scale,
            up_weights: gate.map_or(0, |gate| gate.up),
            up_gain,
            up_sum_scale,
            ahead,
            has_ids: has_ids.into(),
            input: Input {
                x: strided(addresses.x, op.x, first_token),
                k: problem.k,
                columns: addresses.columns.unwrap_or(0),
                other: if prologue.is_norm() { other } else { other.wrapping_sub(addresses.x) },
                epsilon,
                inverse_k: 1.0 / problem.k as f32,
            },
            output,
            ..Product::default()
        }
    }

    pub(super) fn decoder(&self) -> Decoder {
        self.problem_of(0).decoder()
    }

    fn epilogue(&self, jobs: Jobs) -> Epilogue {
        let op = &self.op;
        Epilogue {
            y: op.y.dtype,
            bias: op.bias.map(|view| view.dtype),
            residual: op.residual.map(|view| view.dtype),
            activation: op.options.activation,
            gate: self.fusion.gate.map(|gate| gate.activation),
            listed: jobs == Jobs::Listed,
            paired: op.n().is_multiple_of(2)
                && is_aligned(self.addresses.y, op.y, 2)
                && op.residual.is_none_or(|view| is_aligned(self.addresses.residual, view, 2)),
        }
    }
}

fn strided(buffer: u64, view: View2, first_token: usize) -> Strided {
    let bytes = |elements: usize| (elements * view.dtype.size()) as u64;
    let address = buffer + view.byte(first_token, 0) as u64;
    Strided { address, token_stride: bytes(view.row_stride), value_stride: bytes(view.column_stride) }
}
