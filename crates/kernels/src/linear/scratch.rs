//! Whether a call's tokens are staged, how, and where in its scratch.

use super::epilogue::Strided;
use super::job::Jobs;
use super::{Call, Plan, Product, Prologue, StageArguments, Staging};
use crate::packed::{CHUNK, Order, QUARTER};
use kukri_formats::DType;
use kukri_ops::{Precision, View2};

/// Staged activations take at most about this much scratch; more tokens go in several rounds.
pub(super) const STAGING_BYTES: usize = 256 << 20;
/// A round is whole tiles of tokens.
const ROUND_TOKENS: usize = 256;

impl Call {
    /// A plan that quantizes the activations reads any aligned rows whose columns are already in order.
    pub(super) fn staging_for(&self, plan: &Plan) -> Option<Staging> {
        let quantizes = matches!(plan, Plan::Multistage(plan) if plan.quantizes());
        let is_readable = self.has_runs() && self.is_in_order() && self.fusion.prologue == Prologue::None;
        self.staging().filter(|_| !(quantizes && is_readable))
    }

    /// How a kernel of its own stages the activations, unless the product reads them where they are.
    fn staging(&self) -> Option<Staging> {
        let (x, k) = (self.op.x, self.op.k() as u32);
        // The copy engine takes whole quarters, in rows that are 16-byte aligned and do not overlap.
        let copyable = k.is_multiple_of(QUARTER) && is_aligned(self.addresses.x, x, 8) && x.row_stride >= x.columns;
        let ready = copyable && self.is_in_order() && self.staged_type() == x.dtype && x.dtype != DType::F32;
        (!ready && !self.problem_of(self.op.m()).stages_inline()).then(|| self.staging_apart())
    }

    pub(super) fn staging_apart(&self) -> Staging {
        let (from, to) = (self.op.x.dtype, self.staged_type());
        let plain = Staging::apart(from, to, self.has_runs(), self.fusion.prologue, self.op.k() as u32);
        Staging { order: self.decoder().layout.order(), gathered: self.addresses.columns.is_some(), ..plain }
    }

    fn staged_type(&self) -> DType {
        if self.op.options.precision == Precision::Exact { DType::F32 } else { self.decoder().half }
    }

    /// Whether the weight's columns meet the activations' as those stand.
    fn is_in_order(&self) -> bool {
        self.decoder().layout.order() == Order::Natural && self.addresses.columns.is_none()
    }

    /// Whether the activations can be read in aligned runs of four.
    fn has_runs(&self) -> bool {
        let is_other_aligned = self.fusion.other.is_multiple_of(16);
        let are_aligned = is_aligned(self.addresses.x, self.op.x, 4) && is_other_aligned;
        are_aligned && self.op.k().is_multiple_of(4) && self.addresses.columns.is_none()
    }

    pub(super) fn staged_pitch(&self) -> usize {
        self.op.k().next_multiple_of(CHUNK as usize) * self.staged_type().size()
    }

    pub(super) fn round_tokens(&self) -> usize {
        if self.staging().is_none() {
            return self.op.m();
        }
        let fitting = STAGING_BYTES / self.staged_pitch();
        self.op.m().min((fitting / ROUND_TOKENS).max(1) * ROUND_TOKENS)
    }

    /// The start of the scratch, where that many tokens are staged.
    pub(super) fn staged_bytes(&self, tokens: usize) -> usize {
        (tokens * (self.staged_pitch() + size_of::<f32>())).next_multiple_of(256)
    }

    /// Points `product` at the scratch, and returns what stages that many tokens there.
    pub(super) fn stage_into(&self, scratch: u64, tokens: u32, product: &mut Product) -> StageArguments {
        let (input, to_pitch) = (product.input, self.staged_pitch() as u64);
        product.input.x =
            Strided { address: scratch, token_stride: to_pitch, value_stride: self.staged_type().size() as u64 };
        product.token_scales = scratch + to_pitch * u64::from(tokens);
        StageArguments { input, to: scratch, to_pitch, token_scales: product.token_scales }
    }

    /// What a kernel of its own did to the tokens of such jobs.
    pub(super) fn staging_of(&self, plan: &Plan, jobs: Jobs) -> Option<Staging> {
        match jobs {
            Jobs::Tiles => self.staging_for(plan),
            Jobs::Listed => Some(self.staging_apart()),
            Jobs::Direct => None,
        }
    }
}

/// Whether every row can be read in aligned runs of `run` neighbours.
pub(super) fn is_aligned(buffer: u64, view: View2, run: usize) -> bool {
    let start = buffer + view.byte(0, 0) as u64;
    view.column_stride == 1
        && view.row_stride.is_multiple_of(run)
        && start.is_multiple_of((run * view.dtype.size()) as u64)
}
