//! The quantized product and its fused epilogue.

use crate::backend::LinearOperands;
use crate::{Activation, DType, Error, Precision, Result, Tensor, Weight};
use kukri_ops::{LinearOp, LinearOptions};

/// `x · weightᵀ` for `x` of `[..., K]`, giving `[..., N]` in the type of `x`.
pub fn linear(x: &Tensor, weight: &Weight) -> Result<Tensor> {
    Linear::new(weight).apply(x)
}

/// `activation(x · weightᵀ + bias) + residual`, in one kernel.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Linear<'a> {
    weight: &'a Weight,
    bias: Option<&'a Tensor>,
    residual: Option<&'a Tensor>,
    output_dtype: Option<DType>,
    options: LinearOptions,
}

impl<'a> Linear<'a> {
    pub fn new(weight: &'a Weight) -> Self {
        Linear { weight, bias: None, residual: None, output_dtype: None, options: LinearOptions::default() }
    }

    /// Adds `[N]` values, of any type, to every token's product.
    pub fn bias(self, bias: &'a Tensor) -> Self {
        Linear { bias: Some(bias), ..self }
    }

    pub fn activation(self, activation: Activation) -> Self {
        Linear { options: LinearOptions { activation: Some(activation), ..self.options }, ..self }
    }

    /// Adds a tensor of the output's shape, and of any type, last.
    pub fn residual(self, residual: &'a Tensor) -> Self {
        Linear { residual: Some(residual), ..self }
    }

    pub fn precision(self, precision: Precision) -> Self {
        Linear { options: LinearOptions { precision, ..self.options }, ..self }
    }

    /// The type of the tensor that [`Linear::apply`] returns, in place of the type of `x`.
    pub fn output_dtype(self, dtype: DType) -> Self {
        Linear { output_dtype: Some(dtype), ..self }
    }

    /// Queues the product on the device of `x` and returns its output.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let shape = LinearOp::output_shape(self.weight.shape(), &x.view)?;
        let y = Tensor::unwritten(&x.device, &shape, self.output_dtype.unwrap_or(x.dtype()))?;
        self.apply_into(x, &y)?;
        Ok(y)
    }

    /// Queues the product into `y`, in its type. `y` may be the residual, but overlaps no other operand.
    pub fn apply_into(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        let (op, operands) = self.validate(x, y)?;
        if op.m() == 0 || op.n() == 0 {
            return Ok(());
        }
        x.device.0.linear(&op, &operands)
    }

    pub(crate) fn validate(&self, x: &'a Tensor, y: &'a Tensor) -> Result<(LinearOp, LinearOperands<'a>)> {
        let Linear { weight, bias, residual, options, .. } = *self;
        let inputs = [("x", Some(x)), ("the bias", bias), ("the residual", residual)];
        for (operand, tensor) in inputs.into_iter().chain([("the output", Some(y))]) {
            let expected = weight.device.id();
            if let Some(actual) = tensor.map(|tensor| tensor.device.id()).filter(|&id| id != expected) {
                return Err(Error::WrongDevice { operand, actual, expected });
            }
        }
        let [bias_view, residual_view] = [bias, residual].map(|tensor| tensor.map(|tensor| &tensor.view));
        let op = LinearOp::new(weight.format(), weight.shape(), &x.view, bias_view, residual_view, &y.view, options)?;

        // Each residual is read just before its own output is written, so those two may coincide.
        let in_place = op.residual == Some(op.y);
        for &(operand, tensor) in &inputs[..if in_place { 2 } else { 3 }] {
            if tensor.is_some_and(|tensor| tensor.overlaps(y)) {
                return Err(Error::Aliased(operand));
            }
        }
        let [bias, residual] = [bias, residual].map(|tensor| tensor.map(|tensor| &tensor.storage));
        Ok((op, LinearOperands { weight: &weight.storage, x: &x.storage, bias, residual, y: &y.storage }))
    }
}
