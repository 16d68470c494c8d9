//! The quantized product and its fused epilogue.

use crate::backend::LinearOperands;
use crate::step::Op;
use crate::{Activation, DType, Error, Indices, Precision, Result, Tensor, Weight};
use kukri_ops::{LinearOp, LinearOptions, LinearViews};

/// `x · weightᵀ` for `x` of `[..., K]`, giving `[..., N]` in the type of `x`.
///
/// A stack of `[B, N, K]` takes `x` of `[C, M, K]`, where each matrix serves C / B consecutive entries.
pub fn linear(x: &Tensor, weight: &Weight) -> Result<Tensor> {
    Linear::new(weight).apply(x)
}

/// Each token of `x` times each of its experts in a `weight` of `[experts, N, K]`, giving `[tokens, used, N]`.
///
/// See [`Linear::experts`].
pub fn moe_linear(x: &Tensor, weight: &Weight, ids: &Indices) -> Result<Tensor> {
    Linear::new(weight).experts(ids).apply(x)
}

/// `activation(x · weightᵀ + bias) + residual`, in one kernel.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Linear<'a> {
    pub(crate) weight: &'a Weight,
    ids: Option<&'a Tensor>,
    pub(crate) bias: Option<&'a Tensor>,
    residual: Option<&'a Tensor>,
    output_dtype: Option<DType>,
    options: LinearOptions,
}

impl<'a> Linear<'a> {
    /// A plain product with that weight.
    pub fn new(weight: &'a Weight) -> Self {
        Linear { weight, ids: None, bias: None, residual: None, output_dtype: None, options: LinearOptions::default() }
    }

    /// Sends each token to the experts that its row of `ids`, `[tokens, used]`, names. The host never reads them.
    ///
    /// `x` is `[tokens, K]`, or `[tokens, used, K]` with an input for each choice. An id out of range gives zeros.
    pub fn experts(self, ids: &'a Indices) -> Self {
        Linear { ids: Some(&ids.0), ..self }
    }

    /// Adds `[N]` values, of any type, to every token's product; with experts, `[experts, N]`.
    pub fn bias(self, bias: &'a Tensor) -> Self {
        Linear { bias: Some(bias), ..self }
    }

    /// Applied after the bias, and before the residual.
    pub fn activation(self, activation: Activation) -> Self {
        Linear { options: LinearOptions { activation: Some(activation), ..self.options }, ..self }
    }

    /// Adds a tensor of the output's shape, and of any type, last.
    pub fn residual(self, residual: &'a Tensor) -> Self {
        Linear { residual: Some(residual), ..self }
    }

    /// [`Precision::Fast`] unless given.
    pub fn precision(self, precision: Precision) -> Self {
        Linear { options: LinearOptions { precision, ..self.options }, ..self }
    }

    /// The type of the tensor that [`Linear::apply`] returns, in place of the type of `x`.
    pub fn output_dtype(self, dtype: DType) -> Self {
        Linear { output_dtype: Some(dtype), ..self }
    }

    /// Queues the product on the device of `x` and returns its output.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let shape = LinearOp::output_shape(&self.weight.view, &x.view, self.ids.map(|ids| &ids.view))?;
        let y = Tensor::unwritten(&x.device, &shape, self.output_dtype.unwrap_or(x.dtype()))?;
        self.apply_into(x, &y)?;
        Ok(y)
    }

    /// Queues the product into `y`, in its type. `y` may be the residual, but overlaps no other operand.
    pub fn apply_into(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        let (op, operands) = self.validate(x, y)?;
        if op.m() == 0 {
            return Ok(());
        }
        x.device.submit(Op::Linear(op), &operands.inputs(), operands.y)
    }

    /// The most memory that [`Linear::apply_into`] holds at once: the weight, `x`, `y` and a GPU's scratch.
    ///
    /// `None` for raw blocks, and where there is nothing to write.
    pub fn peak_bytes(&self, x: &Tensor, y: &Tensor) -> Result<Option<usize>> {
        let (op, operands) = self.validate(x, y)?;
        operands.inputs().into_iter().flatten().chain([operands.y]).try_for_each(|it| it.settled().map(drop))?;
        let own = (op.m() > 0 && op.weight.raw_offset().is_none()).then(|| x.device.0.product_bytes(&op, &operands));
        Ok(own.transpose()?.map(|own| own + x.view.byte_span().len() + y.view.byte_span().len()))
    }

    pub(crate) fn validate(&self, x: &'a Tensor, y: &'a Tensor) -> Result<(LinearOp, LinearOperands<'a>)> {
        let Linear { weight, ids, bias, residual, options, .. } = *self;
        let inputs = [("x", Some(x)), ("the tensor of ids", ids), ("the bias", bias), ("the residual", residual)];
        for (operand, tensor) in inputs.into_iter().chain([("the output", Some(y))]) {
            tensor.map(|tensor| weight.device.check_holds(operand, &tensor.device)).transpose()?;
        }
        let view = |tensor: Option<&'a Tensor>| tensor.map(|tensor| &tensor.view);
        let views = LinearViews { x: &x.view, ids: view(ids), bias: view(bias), residual: view(residual), y: &y.view };
        let op = LinearOp::new(weight.view, views, options)?;

        // Each residual is read just before its own output is written, so those two may coincide.
        let in_place = op.residual == Some(op.y) && op.batch.iter().all(|axis| axis.residual == axis.y);
        for &(operand, tensor) in &inputs[..if in_place { 3 } else { 4 }] {
            if tensor.is_some_and(|tensor| tensor.overlaps(y)) {
                return Err(Error::Aliased(operand));
            }
        }
        let [ids, bias, residual] = [ids, bias, residual].map(|tensor| tensor.map(|tensor| &tensor.storage));
        Ok((op, LinearOperands { weight: &weight.storage, x: &x.storage, ids, bias, residual, y: &y.storage }))
    }
}
