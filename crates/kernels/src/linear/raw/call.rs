//! From a product on raw blocks to ordinary calls.

use super::{Plan, pack};
use crate::Launch;
use crate::linear::planner::REPRODUCIBLE_TOKENS;
use crate::linear::{self, Addresses, Call, Gain, Gpu};
use crate::packed::{Layout, STRIP};
use kukri_formats::DType;
use kukri_formats::description::FloatKind;
use kukri_ops::{LinearOp, Precision, View2, WeightView};

/// Packed rows take at most about this much scratch.
const PACKED_BYTES: usize = 128 << 20;
/// The tiles follow the word for their reach, and the product's own scratch follows them, at this alignment.
const ALIGNMENT: usize = 1024;

/// One product on raw blocks, or one batch of them.
#[derive(Clone, Copy, Debug)]
pub struct RawCall {
    /// The same product as if its weight were packed, at address zero.
    pub call: Call,
    blocks: WeightView,
    address: u64,
}

/// The product with a run of each matrix's rows.
#[derive(Clone, Debug)]
pub struct Run {
    /// The address of the reach, if it is needed. It is zeroed first.
    pub reach: Option<u64>,
    pub pack: Launch,
    pub buffers: [u64; 3],
    /// It loads weights at once, so it must not start before the packing ends.
    pub call: Call,
}

impl RawCall {
    /// The buffer of blocks starts on a word.
    pub fn new(op: &LinearOp, addresses: Addresses) -> RawCall {
        let (blocks, mut op) = (op.weight, *op);
        op.weight = packed_run(&blocks, blocks.rows());
        if op.ids_offset.is_none() {
            [op.batch[0].weight, op.batch[1].weight, _] = op.weight.strides();
        }
        let (gain, fusion) = (Gain::unit(false), Default::default());
        let call = Call { op, gain, addresses: Addresses { weights: 0, ..addresses }, fusion };
        RawCall { call, blocks, address: addresses.weights }
    }

    /// Whether [`RawCall::plan`] serves, rather than [`RawCall::runs`].
    pub fn reads_in_place(&self) -> bool {
        let op = &self.call.op;
        let few = op.products() * op.m() <= self.blocks.matrices() * REPRODUCIBLE_TOKENS as usize;
        op.options.precision == Precision::Fast && (few || self.packed_bytes(1) > PACKED_BYTES)
    }

    /// For one of the call's [`Call::pieces`].
    pub fn plan(&self, piece: &Call, gpu: &Gpu) -> linear::Plan {
        linear::Plan::Raw(Plan::new(piece, &self.blocks, self.address, gpu))
    }

    /// The start of the scratch, which the runs' weights take.
    pub fn weight_scratch_bytes(&self) -> usize {
        ALIGNMENT + self.packed_bytes(self.run_rows()).next_multiple_of(ALIGNMENT)
    }

    pub fn runs(&self, scratch: u64) -> impl Iterator<Item = Run> {
        let (blocks, Call { op, addresses, .. }, run_rows) = (self.blocks, self.call, self.run_rows());
        let (reach, tiles) = (self.needs_survey().then_some(scratch), scratch + ALIGNMENT as u64);
        let (buffers, gain) = ([self.address, tiles, scratch], reach.map_or(self.call.gain, Gain::Surveyed));
        (0..blocks.rows()).step_by(run_rows).map(move |first| {
            let weight = packed_run(&blocks, run_rows.min(blocks.rows() - first));
            let strides = &blocks.strides()[2 - blocks.stack().len()..];
            let rows = WeightView::raw(blocks.format(), &weight.shape(), strides, blocks.row_span(first).start);
            let narrow = |view: View2| View2 {
                columns: weight.rows(),
                offset: view.offset + first * view.column_stride,
                ..view
            };
            let op = LinearOp {
                weight,
                bias: op.bias.map(narrow),
                residual: op.residual.map(narrow),
                y: narrow(op.y),
                ..op
            };
            let rows = rows.expect("the run lies within the blocks");
            let call = Call { op, gain, addresses: Addresses { weights: tiles, ..addresses }, ..self.call };
            Run { reach, pack: pack(&rows, self.address, weight.rows(), reach.is_some()), buffers, call }
        })
    }

    /// Whether the weights' size must be found. bf16 has room for whatever a scale of f16 or less can hold.
    ///
    /// Without a survey, a single product needs no table of jobs, and reads its tokens where they lie.
    fn needs_survey(&self) -> bool {
        let is_short = |kind| matches!(kind, FloatKind::Ieee(DType::F16) | FloatKind::UnsignedE4m3);
        let are_short = self.blocks.format().description().factors().all(|factor| is_short(factor.float.kind));
        !(are_short && self.call.op.x.dtype == DType::Bf16)
    }

    /// The runs are whole strips, and about equal.
    fn run_rows(&self) -> usize {
        let strips = self.blocks.rows().div_ceil(STRIP as usize);
        let runs = strips.div_ceil((PACKED_BYTES / self.packed_bytes(1)).max(1));
        strips.div_ceil(runs) * STRIP as usize
    }

    /// Of that many rows of every matrix.
    fn packed_bytes(&self, rows: usize) -> usize {
        let layout = Layout::new(self.blocks.format());
        layout.packed_bytes(rows, self.blocks.columns()).saturating_mul(self.blocks.matrices().max(1))
    }
}

/// That many rows of each matrix, once packed.
fn packed_run(blocks: &WeightView, rows: usize) -> WeightView {
    let shape = [blocks.stack(), &[rows, blocks.columns()]].concat();
    WeightView::packed(blocks.format(), &shape).expect("it is no larger than the blocks")
}
