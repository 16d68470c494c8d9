//! Norms, softmax and sums. A group holds its row in registers, so each byte moves once.
//!
//! All take the same three steps: find a *pivot*, sum the *terms* that the values make about it, and scale those
//! terms. The pivot is the greatest value for softmax, and a first estimate of the mean for a layer norm.
//! A row that is too long for one block is measured in segments, and a second launch joins their measures.

mod kernel;
mod steps;

pub use kernel::reduce;
pub use steps::{or_zeros, rms_scale, sum_of_squares};

use super::operands::{Access, Ahead, Form};
use super::share::{Deal, Pattern};
use super::{Call, Plan, combine};
use crate::arguments::arguments;
use cubecl::prelude::*;
use kukri_ops::layer::{INPUTS, NormKind, Reduction};

const MOST_LANES: u32 = 1024;
/// Several such blocks fit a multiprocessor, so that one loads while another sums.
const SEGMENT_LANES: u32 = 256;
/// A segment's pivot, its sum of terms and of their squares, and its length.
const RECORD_BYTES: u32 = 16;
/// A block has no loads under way while it sums, so it first asks for the row that lies this far on.
const AHEAD_BYTES: usize = 2 << 20;
const LAYER: Reduction = Reduction::Norm(NormKind::Layer);

// The inputs after `x`.
const WEIGHT: usize = 1;
const BIAS: usize = 2;
const MASK: usize = 1;
const SINK: usize = 2;
const SLOPE: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Pass {
    Whole,
    Measure,
    Finish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    reduction: Reduction,
    pass: Pass,
    inputs: [Option<Form>; INPUTS],
    y: Form,
    pub(super) pattern: Pattern,
}

arguments! {
    pub struct Arguments {
        /// Softmax's scale, a norm's epsilon, or for the L2 norm its inverse.
        pub number: f32,
        pub per_column: f32,
        /// The segments that a row was measured in.
        pub records: u32,
        pub ahead: Ahead,
    }
}

impl Kernel {
    pub(super) fn registers(self) -> u32 {
        if self.is_narrow() { 255 } else { 64 }
    }

    fn is_narrow(self) -> bool {
        self.inputs.into_iter().flatten().any(|form| form.access == Access::Narrow) || !self.pattern.has_pieces()
    }

    fn has(self, slot: usize) -> bool {
        self.inputs[slot].is_some()
    }

    fn form(self, slot: usize) -> Form {
        self.inputs[slot].expect("the kernel has this input")
    }

    fn is_norm(self) -> bool {
        matches!(self.reduction, Reduction::Norm(_))
    }

    /// Whether it needs a norm's weight or bias.
    fn applies(self, slot: usize) -> bool {
        self.is_norm() && self.pass != Pass::Measure && self.has(slot)
    }

    fn needs_sum(self) -> bool {
        !self.is_norm() || self.reduction == LAYER
    }
}

/// That of a group that holds a whole row.
pub fn whole_pattern(call: &Call, reduction: Reduction) -> Pattern {
    let op = &call.op;
    let len = call.piece_len(match reduction {
        Reduction::Norm(_) => &[0, WEIGHT, BIAS, INPUTS],
        Reduction::Softmax => &[0, MASK, INPUTS],
        Reduction::Sum => &[0],
    });
    // A bias, or a layer norm's terms, leave registers for only as many halves as f32s.
    let is_heavy = reduction == LAYER || reduction != Reduction::Softmax && op.inputs[BIAS].is_some();
    let len = if is_heavy { len.min(4) } else { len };
    Pattern::for_row(op.columns, len, 1)
}

pub fn plan(call: &Call, reduction: Reduction, number: f32) -> Plan {
    let op = &call.op;
    let whole = whole_pattern(call, reduction);
    // Narrow accesses need more registers than the largest block has.
    let fits = whole.lanes <= if whole.has_pieces() { MOST_LANES } else { MOST_LANES / 2 };
    let pattern = if fits { whole } else { whole.with_at_most(SEGMENT_LANES) };
    let deal = Deal::new(op.lens, op.columns, pattern);
    let number = if reduction == Reduction::Norm(NormKind::L2) { number.recip() } else { number };
    let arguments = Arguments {
        number,
        per_column: (op.columns as f32).recip(),
        records: deal.segments.value,
        ahead: call.ahead(if reduction == Reduction::Sum { 0 } else { AHEAD_BYTES }),
    };
    let launch = |pass, deal: Deal| {
        let inputs = std::array::from_fn(|slot| call.form(slot, pattern));
        let kernel =
            super::Kernel::Reduce(Kernel { reduction, pass, inputs, y: call.own_form(INPUTS, pattern), pattern });
        call.launch(kernel, deal, deal.blocks(pattern, pattern.threads()), 3 * combine::SHARED_BYTES, arguments)
    };
    if fits {
        return Plan::single(launch(Pass::Whole, deal));
    }
    let finish = launch(Pass::Finish, Deal::new(op.lens, op.output_columns(), pattern));
    Plan {
        launches: vec![launch(Pass::Measure, deal), finish],
        area_bytes: deal.groups as usize * RECORD_BYTES as usize,
    }
}
