//! From a validated product and its plan to launches.

use super::epilogue::{Epilogue, Output, PIECE_TOKENS, Strided};
use super::fragment::Decoder;
use super::ring::BARRIER_BYTES;
use super::stage::Input;
use super::{
    ExactKernel, Gain, Pipeline, Plan, Problem, Product, StageArguments, Staging, StreamingKernel, TiledKernel, exact,
    multistage, stage,
};
use crate::packed::{CHUNK, Layout, Order, QUARTER};
use crate::{Kernel, Launch, TensorMap};
use kukri_formats::DType;
use kukri_ops::{LinearOp, LinearOptions, Precision, View2, WeightView};

/// Staged activations take at most about this much scratch; more tokens go in several rounds.
const STAGING_BYTES: usize = 256 << 20;
/// A round is whole tiles of tokens.
const ROUND_TOKENS: usize = 256;

/// Where the buffers behind a product's views start on the device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Addresses {
    pub weights: u64,
    pub codebook: u64,
    /// The weight's order of columns, if it has one.
    pub columns: Option<u64>,
    pub x: u64,
    pub bias: u64,
    pub residual: u64,
    pub y: u64,
}

/// One product on a GPU.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub op: LinearOp,
    pub gain: Gain,
    pub addresses: Addresses,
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
        Call { op, gain: Gain::UNIT, addresses: Addresses::default() }
    }

    /// What the planner is asked: one round of tokens.
    pub fn problem(&self) -> Problem {
        self.problem_of(self.round_tokens())
    }

    fn problem_of(&self, tokens: usize) -> Problem {
        let op = &self.op;
        let [m, n, k] = [tokens, op.n(), op.k()].map(|extent| extent as u32);
        Problem { layout: Layout::new(op.weight.format()), x: op.x.dtype, m, n, k, precision: op.options.precision }
    }

    /// The scratch that [`Call::launches`] needs. What it holds beforehand does not matter.
    pub fn scratch_bytes(&self, plan: &Plan) -> usize {
        let own = if let Plan::Multistage(plan) = plan { plan.scratch_bytes(&self.problem()) } else { 0 };
        self.staged_bytes(plan) + own
    }

    /// The start of the scratch, which the stage kernel fills. The rest is the plan's own.
    fn staged_bytes(&self, plan: &Plan) -> usize {
        let bytes = |staging: Staging| self.round_tokens() * (self.staged_pitch(staging.to) + size_of::<f32>());
        self.staging_for(plan).map_or(0, bytes).next_multiple_of(256)
    }

    /// The kernels that [`Call::launches`] uses.
    pub fn kernels(&self, plan: &Plan) -> impl Iterator<Item = Kernel> {
        let multiplying = match plan {
            Plan::Multistage(multistage) => multistage.kernels(&self.operands(plan)),
            _ => vec![self.kernel(plan)],
        };
        self.staging_for(plan).map(Kernel::Stage).into_iter().chain(multiplying)
    }

    /// The launches, in order. A kernel that takes buffers takes the weights and the codebook.
    pub fn launches(&self, plan: &Plan, scratch: u64) -> Vec<Launch> {
        let mut launches = Vec::with_capacity(2);
        for first in (0..self.op.m()).step_by(self.round_tokens()) {
            let tokens = self.round_tokens().min(self.op.m() - first) as u32;
            let mut product = self.product(first, tokens);
            if let Some(staging) = self.staging_for(plan) {
                let to_pitch = self.staged_pitch(staging.to) as u64;
                let token_scales = scratch + to_pitch * u64::from(tokens);
                let arguments = StageArguments { input: product.input, to: scratch, to_pitch, token_scales };
                launches.push(Launch::new(Kernel::Stage(staging), tokens, stage::SHARED_BYTES, &arguments));
                product.input.x =
                    Strided { address: scratch, token_stride: to_pitch, value_stride: staging.to.size() as u64 };
                product.token_scales = token_scales;
            }
            if let Plan::Multistage(multistage) = plan {
                let scratch = scratch + self.staged_bytes(plan) as u64;
                launches.extend(multistage.launches(&self.operands(plan), product, scratch));
            } else {
                launches.push(self.multiply(plan, product));
            }
        }
        launches
    }

    fn operands(&self, plan: &Plan) -> multistage::Operands {
        let (staging, aligned) = (self.staging_for(plan), self.has_runs() && self.is_in_order());
        multistage::Operands {
            problem: self.problem(),
            decoder: self.decoder(),
            epilogue: self.epilogue(),
            staging,
            aligned,
        }
    }

    fn kernel(&self, plan: &Plan) -> Kernel {
        let (decoder, epilogue) = (self.decoder(), self.epilogue());
        let staged = self.staging().is_some_and(Staging::scales_tokens);
        match *plan {
            Plan::Streaming(tile, _) => {
                let inline = self.problem().inline_staging(tile, self.has_runs()).map(|staging| self.ordered(staging));
                Kernel::Streaming(StreamingKernel { tile, decoder, epilogue, staged, inline })
            }
            Plan::Tiled(tile, _) => Kernel::Tiled(TiledKernel { tile, decoder, epilogue, staged }),
            Plan::Exact => Kernel::Exact(ExactKernel { layout: decoder.layout, epilogue }),
            Plan::Multistage(_) => unreachable!("such a plan names its own kernels"),
        }
    }

    fn multiply(&self, plan: &Plan, product: Product) -> Launch {
        let kernel = self.kernel(plan);
        let piped = |pipeline: Pipeline, box_rows, box_quarters| {
            let map = TensorMap {
                address: product.input.x.address,
                rows: product.output.m.into(),
                quarters: self.op.k().div_ceil(QUARTER as usize) as u64,
                row_pitch_bytes: product.input.x.token_stride,
                box_rows,
                box_quarters,
            };
            let product = Product {
                row_parts: pipeline.row_parts,
                full_parts: pipeline.full_parts,
                band_tiles: pipeline.band_tiles,
                weight_stages: pipeline.weight_stages,
                activation_stages: pipeline.activation_stages,
                flying_stages: pipeline.flying_stages,
                ..product
            };
            let tensor_map = (!self.problem().stages_inline()).then_some(map);
            Launch { tensor_map, ..Launch::new(kernel, pipeline.blocks, pipeline.shared_bytes, &product) }
        };
        match *plan {
            Plan::Streaming(tile, pipeline) => piped(pipeline, product.output.m, 4 * tile.slice_warps),
            Plan::Tiled(tile, pipeline) => piped(pipeline, tile.tokens / tile.sharers, 1),
            Plan::Exact => {
                let blocks = product.strips * product.output.m.div_ceil(PIECE_TOKENS);
                Launch::new(kernel, blocks, BARRIER_BYTES + exact::REDUCTION.shared_bytes(), &product)
            }
            Plan::Multistage(_) => unreachable!("such a plan makes its own launches"),
        }
    }

    fn product(&self, first_token: usize, tokens: u32) -> Product {
        let (op, addresses, problem) = (&self.op, &self.addresses, self.problem());
        let (gain, sum_scale) = self.gain.factors(self.decoder());
        let output = Output {
            m: tokens,
            n: problem.n,
            y: strided(addresses.y, op.y, first_token),
            bias: op.bias.map(|view| strided(addresses.bias, view, 0)).unwrap_or_default(),
            residual: op.residual.map(|view| strided(addresses.residual, view, first_token)).unwrap_or_default(),
        };
        Product {
            weights: addresses.weights,
            codebook: addresses.codebook,
            strips: problem.strips(),
            chunks: problem.chunks(),
            gain,
            sum_scale,
            input: Input {
                x: strided(addresses.x, op.x, first_token),
                k: problem.k,
                columns: addresses.columns.unwrap_or(0),
            },
            output,
            ..Product::default()
        }
    }

    fn decoder(&self) -> Decoder {
        Decoder::new(Layout::new(self.op.weight.format()), self.op.x.dtype)
    }

    fn epilogue(&self) -> Epilogue {
        let op = &self.op;
        Epilogue {
            y: op.y.dtype,
            bias: op.bias.map(|view| view.dtype),
            residual: op.residual.map(|view| view.dtype),
            activation: op.options.activation,
            paired: op.n().is_multiple_of(2)
                && is_aligned(self.addresses.y, op.y, 2)
                && op.residual.is_none_or(|view| is_aligned(self.addresses.residual, view, 2)),
        }
    }

    /// A plan that quantizes the activations reads any aligned rows whose columns are already in order.
    fn staging_for(&self, plan: &Plan) -> Option<Staging> {
        let quantizes = matches!(plan, Plan::Multistage(plan) if plan.quantizes());
        self.staging().filter(|_| !(quantizes && self.has_runs() && self.is_in_order()))
    }

    /// How a kernel of its own stages the activations, unless the product reads them where they are.
    fn staging(&self) -> Option<Staging> {
        let (x, k) = (self.op.x, self.op.k() as u32);
        let to = if self.op.options.precision == Precision::Exact { DType::F32 } else { self.decoder().half };
        // The copy engine takes whole quarters, in rows that are 16-byte aligned and do not overlap.
        let copyable = k.is_multiple_of(QUARTER) && is_aligned(self.addresses.x, x, 8) && x.row_stride >= x.columns;
        let readable = (copyable && self.is_in_order() && to == x.dtype && to != DType::F32)
            || self.problem_of(self.op.m()).stages_inline();
        (!readable).then(|| self.ordered(Staging::apart(x.dtype, to, self.has_runs(), k)))
    }

    fn ordered(&self, staging: Staging) -> Staging {
        Staging { order: self.decoder().layout.order(), gathered: self.addresses.columns.is_some(), ..staging }
    }

    /// Whether the weight's columns meet the activations' as those stand.
    fn is_in_order(&self) -> bool {
        self.decoder().layout.order() == Order::Natural && self.addresses.columns.is_none()
    }

    /// Whether the activations can be read in aligned runs of four.
    fn has_runs(&self) -> bool {
        is_aligned(self.addresses.x, self.op.x, 4) && self.op.k().is_multiple_of(4) && self.addresses.columns.is_none()
    }

    fn staged_pitch(&self, to: DType) -> usize {
        self.op.k().next_multiple_of(CHUNK as usize) * to.size()
    }

    fn round_tokens(&self) -> usize {
        let Some(staging) = self.staging() else { return self.op.m() };
        let fitting = STAGING_BYTES / self.staged_pitch(staging.to);
        self.op.m().min((fitting / ROUND_TOKENS).max(1) * ROUND_TOKENS)
    }
}

fn strided(buffer: u64, view: View2, first_token: usize) -> Strided {
    let bytes = |elements: usize| (elements * view.dtype.size()) as u64;
    let address = buffer + view.byte(first_token, 0) as u64;
    Strided { address, token_stride: bytes(view.row_stride), value_stride: bytes(view.column_stride) }
}

/// Whether every row can be read in aligned runs of `run` neighbours.
fn is_aligned(buffer: u64, view: View2, run: usize) -> bool {
    let start = buffer + view.byte(0, 0) as u64;
    view.column_stride == 1
        && view.row_stride.is_multiple_of(run)
        && start.is_multiple_of((run * view.dtype.size()) as u64)
}
