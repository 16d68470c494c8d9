//! The layers that carry a state from token to token, in place of a cache.

use super::{cast, run, written};
use crate::step::Op;
use crate::{Activation, Error, Result, Tensor};
use kukri_ops::layer::{DeltaOp, DeltaViews, LayerOp, Mixture};

/// With more outputs than this for each weight, a copy of the weights costs less than it saves.
const MANY_READS: usize = 8;

/// For each channel, the sum of a token and those before it, each times its weight, and then the activation.
///
/// `x` is `[..., taps - 1 + tokens, channels]`, and starts with the tokens before these. The weights are
/// `[taps, channels]`, with the last for the token itself.
pub fn convolve(x: &Tensor, weights: &Tensor, activation: Option<Activation>) -> Result<Tensor> {
    written(x, &Mixture::convolved_shape(&x.view, &weights.view)?, |y| convolve_into(x, weights, activation, y))
}

/// `y` is `[..., tokens, channels]`.
pub fn convolve_into(x: &Tensor, weights: &Tensor, activation: Option<Activation>, y: &Tensor) -> Result<()> {
    // Each token reads all the weights, and a GPU reads those with gaps several times more slowly.
    let is_reordered =
        weights.strides().last() != Some(&1) && y.view.element_count() > MANY_READS * weights.view.element_count();
    let weights = &if is_reordered { cast(weights, weights.dtype())? } else { weights.clone() };
    let op = LayerOp::convolve(&x.view, &weights.view, activation, &y.view)?;
    run(&op, &[("x", Some(x)), ("the tensor of weights", Some(weights))], y)
}

/// The gated delta rule of Qwen3.5's linear attention. For each head and token in turn, with the state `S`:
///
/// `S ← S · diag(exp(gate))`, then `S ← S + rate · (v − S k) kᵀ`, and the output is `S q / √(key size)`.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule<'a> {
    /// `[sequences, tokens, key heads, key size]`. Head `h` of the values has key head `h % key heads`.
    pub q: &'a Tensor,
    /// As `q`.
    pub k: &'a Tensor,
    /// `[sequences, tokens, heads, value size]`.
    pub v: &'a Tensor,
    /// It repeats to `[sequences, tokens, heads, key size]`.
    pub gate: &'a Tensor,
    /// It repeats to `[sequences, tokens, heads, 1]`.
    pub rate: &'a Tensor,
}

impl DeltaRule<'_> {
    /// Advances `state`, which is `[sequences, heads, value size, key size]`, and returns outputs like `v`.
    pub fn apply(&self, state: &Tensor) -> Result<Tensor> {
        let snapshot = state.as_strided(&[&[1], state.shape()].concat(), &[&[0], state.strides()].concat(), 0)?;
        written(self.v, self.v.shape(), |y| self.apply_into(state, y, &snapshot))
    }

    /// `snapshots` has an axis in front of the state's: the state after the last token, then after the one before, and
    /// so on as far as there are tokens. With those a caller can take tokens back. The first may be `state` itself.
    pub fn apply_into(&self, state: &Tensor, y: &Tensor, snapshots: &Tensor) -> Result<()> {
        let DeltaRule { q, k, v, gate, rate } = *self;
        let inputs = [("q", q), ("k", k), ("v", v), ("the gate", gate), ("the rate", rate), ("the state", state)];
        let views = [q, k, v, gate, rate, state, y, snapshots].map(|tensor| &tensor.view);
        let op = {
            let [q, k, v, gate, rate, state, y, snapshots] = views;
            DeltaOp::new(DeltaViews { q, k, v, gate, rate, state, y, snapshots })?
        };
        let in_place = op.inputs[5].first == op.outputs[1].first;
        for (slot, (operand, tensor)) in inputs.into_iter().chain([("the output", y)]).enumerate() {
            snapshots.device.check_holds(operand, &tensor.device)?;
            if (tensor.overlaps(snapshots) && !(slot == 5 && in_place)) || (slot < inputs.len() && tensor.overlaps(y)) {
                return Err(Error::Aliased(operand));
            }
        }
        if op.rows() == 0 {
            return Ok(());
        }
        q.device.submit_several(
            Op::Delta(op),
            &inputs.map(|(_, tensor)| Some(&tensor.storage)),
            &[&y.storage, &snapshots.storage],
        )
    }
}
