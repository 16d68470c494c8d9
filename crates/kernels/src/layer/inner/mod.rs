//! Inner products and lengths: `dot`, `nrm2`, and `gemv` on a matrix whose rows are contiguous.
//!
//! A group of lanes goes along its rows in *rounds*. Where rows are too few to fill a GPU, several groups take turns
//! with the rounds of one, and a second launch joins their results: as a sum, or as the length of their lengths.

mod kernel;

pub use kernel::inner;

use super::operands::{Access, EARLY_BYTES, Form};
use super::share::{Deal, FEW_VALUES, PLANE, Pattern, TURNS, Walk};
use super::{Call, Plan, combine};
use crate::Launch;
use crate::arguments::arguments;
use cubecl::prelude::*;
use kukri_formats::DType;
use kukri_ops::Activation;
use kukri_ops::layer::{INPUTS, Inner, LayerOp, Operand, Terms};

const LANES: u32 = 256;
/// The rows that a group multiplies by one vector. With fewer, reading it again and again would saturate L2.
const SHARING_ROWS: u32 = 4;
/// This many groups fill the largest GPU, so their rows are not cut.
const ENOUGH_GROUPS: usize = 512;
/// One block joins this many results in four rounds.
const MOST_GROUPS: usize = 1 << 14;

// The inputs after `x`.
const OTHER: usize = 1;
const OLD: usize = 2;
const BIAS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// Products with no other input are the values themselves.
    terms: Terms,
    inputs: [Option<Form>; INPUTS],
    y: DType,
    activation: Option<Activation>,
    /// A group's.
    rows: u32,
    pub(super) pattern: Pattern,
}

arguments! {
    pub struct Arguments {
        /// Along the first axis.
        pub rows: u32,
        pub columns: u32,
        /// The blocks that prefetch their first round.
        pub early_blocks: u32,
        pub alpha: f32,
        pub beta: f32,
    }
}

impl Kernel {
    pub(super) fn registers(self) -> u32 {
        let is_wide = self.inputs[..OLD].iter().flatten().all(|form| form.access == Access::Wide);
        if is_wide { 96 } else { 255 }
    }

    fn has(self, slot: usize) -> bool {
        self.inputs[slot].is_some()
    }

    fn form(self, slot: usize) -> Form {
        self.inputs[slot].expect("the kernel has this input")
    }

    /// The values that exist, or do not, together.
    fn run(self) -> usize {
        if self.pattern.has_pieces() { self.pattern.len as usize } else { 1 }
    }
}

pub fn plan(call: &Call, inner: Inner) -> Plan {
    let op = &call.op;
    let shares_vector = op.lens[0] > 1 && op.inputs[OTHER].is_some_and(|other| other.strides[0] == 0);
    let (rows, turns) = if shares_vector { (SHARING_ROWS, TURNS / 2) } else { (1, TURNS) };
    // Halves that take one round have a vector that stays in L1, and are better off with more blocks.
    let is_short = call.piece_len(&[0]) == 8 && op.columns <= (LANES * turns * 8) as usize;
    let rows = if is_short { rows.min(2) } else { rows };
    // Fewer results are quicker to join. For halves the larger blocks lose more than that.
    let is_long = !shares_vector && op.columns >= FEW_VALUES && call.piece_len(&[0]) == 4;
    let pieces =
        pattern(op.columns, Walk::Pieces, call.piece_len(&[0]), turns, if is_long { 2 * LANES } else { LANES });
    let is_wide = op.columns.is_multiple_of(pieces.len as usize) && call.own_form(0, pieces).access == Access::Wide;
    let first = if is_wide { pieces } else { pattern(op.columns, Walk::Values, 4, turns, LANES) };

    let (groups, rounds) = (op.rows().div_ceil(rows as usize), op.columns.div_ceil(first.span() as usize));
    // A second launch takes as long as two rounds.
    if groups >= ENOUGH_GROUPS || rounds <= 2 {
        return Plan::single(launch(call, inner, first, rows, 1, EARLY_BYTES));
    }
    let segments = rounds.min(MOST_GROUPS / groups);
    let strides = std::array::from_fn(|axis| segments * op.lens[..axis].iter().product::<usize>());
    let results = Operand { dtype: DType::F32, offset: 0, strides, column_stride: 1 };
    let [x, other, old, bias] = op.inputs;
    let measure = Call { op: LayerOp { inputs: [x, other, None, None], y: results, ..*op }, ..*call };
    let join = Call { op: LayerOp { inputs: [Some(results), None, old, bias], columns: segments, ..*op }, ..*call };
    let launches = vec![
        launch(&measure, Inner::plain(inner.terms), first, rows, segments, EARLY_BYTES),
        launch(&join, inner, pattern(segments, Walk::Values, 4, TURNS, LANES), 1, 1, 0),
    ];
    Plan { launches, area_bytes: op.rows() * segments * size_of::<f32>() }
}

/// A plane takes a row that it can finish in two rounds.
fn pattern(columns: usize, walk: Walk, len: u32, turns: u32, lanes: u32) -> Pattern {
    let lanes = if columns <= (2 * PLANE * len * turns) as usize { PLANE } else { lanes };
    Pattern { walk, len, turns, lanes }
}

/// Each of a row's `segments` writes one column of the output.
fn launch(call: &Call, inner: Inner, pattern: Pattern, rows: u32, segments: usize, early_bytes: usize) -> Launch {
    let (op, Inner { terms, alpha, beta, activation }) = (&call.op, inner);
    let inputs = std::array::from_fn(|slot| call.form(slot, pattern));
    let kernel = Kernel { terms, inputs, y: op.y.dtype, activation, rows, pattern };
    let mut lens = op.lens;
    lens[0] = lens[0].div_ceil(rows as usize);
    let deal = Deal::new(lens, segments * pattern.span() as usize, pattern);

    let streams = if rows > 1 { rows } else { 1 + u32::from(kernel.has(OTHER)) };
    let block_bytes = streams * pattern.threads() * (pattern.values() * kernel.form(0).dtype.size()) as u32;
    let early_blocks = early_bytes as u32 / block_bytes;
    let arguments = Arguments { rows: op.lens[0] as u32, columns: op.columns as u32, early_blocks, alpha, beta };
    let blocks = deal.blocks(pattern, pattern.threads());
    call.launch(super::Kernel::Inner(kernel), deal, blocks, SHARING_ROWS * combine::SHARED_BYTES, arguments)
}
