//! What a graph fuses, for any backend that takes it.

use crate::Activation;
use crate::backend::{LinearOperands, Storage};
use crate::step::{Op, Step};
use kukri_kernels::layer::Call;
use kukri_kernels::layer::rotary::{Chain, Scatter};
use kukri_kernels::linear::Prologue;
use kukri_ops::LinearOp;
use kukri_ops::layer::{Kind, LayerOp};

/// Products of the same tokens. The step's inputs are [`Products::OTHER`], [`Products::UP`], and then those of each
/// member's [`LinearOperands`]. Each member has an output.
#[derive(Clone, Default)]
pub(crate) struct Products {
    pub members: Vec<LinearOp>,
    pub prologue: Prologue,
    pub epsilon: f32,
    /// Where a norm's weight starts in its buffer.
    pub other_byte: usize,
    /// The output is `activation(x Wᵀ) · (x Upᵀ)`. There is then one member, and it has no epilogue.
    pub gate: Option<Activation>,
    /// The weights of the next products.
    pub ahead: Vec<Storage>,
    /// See [`kukri_kernels::linear::Fusion::has_ids`].
    pub has_ids: bool,
    /// See [`kukri_kernels::linear::Fusion::first_row`].
    pub first_row: usize,
}

impl Products {
    /// The prologue's second operand.
    pub const OTHER: usize = 0;
    /// The second weight of a gate.
    pub const UP: usize = 1;
    pub const MEMBERS: usize = 2;

    pub fn operands(step: &Step, member: usize) -> LinearOperands<'_> {
        LinearOperands::new(&step.inputs[Products::MEMBERS + member * LinearOperands::INPUTS..], &step.outputs[member])
    }
}

/// See [`crate::backend::Backend::fuses_chain`].
pub(crate) fn chain<'a>(steps: impl IntoIterator<Item = &'a Step>, address: fn(&Storage) -> u64) -> Chain {
    steps.into_iter().fold(Chain::default(), |chain, step| {
        let at = |slot: usize| address(step.inputs.get(slot).and_then(Option::as_ref).unwrap_or(&step.outputs[0]));
        let call = |op| Call { op, addresses: std::array::from_fn(at) };
        match step.op {
            Op::Layer(op @ LayerOp { kind: Kind::Reduce(..), .. }) => Chain { norm: Some(call(op)), ..chain },
            Op::Layer(op @ LayerOp { kind: Kind::Rope(_), .. }) => Chain { rope: Some(call(op)), ..chain },
            Op::Layer(op) => Chain { scatter: Some(Scatter::Rows(call(op))), ..chain },
            Op::Quantize(ref op) => {
                Chain { scatter: Some(Scatter::Blocks(op.clone(), std::array::from_fn(at))), ..chain }
            }
            _ => unreachable!("no other step is in a chain"),
        }
    })
}
