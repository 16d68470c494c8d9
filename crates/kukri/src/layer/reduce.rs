//! The operations that sum over the last axis.

use super::{NormKind, run, view, written};
use crate::{Result, Tensor};
use kukri_ops::layer::LayerOp;

/// `norm(x) · weight + bias` along the last axis, in one kernel.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Norm<'a> {
    kind: NormKind,
    epsilon: f32,
    weight: Option<&'a Tensor>,
    bias: Option<&'a Tensor>,
}

impl<'a> Norm<'a> {
    /// With no weight and no bias.
    pub fn new(kind: NormKind, epsilon: f32) -> Self {
        Norm { kind, epsilon, weight: None, bias: None }
    }

    /// `x / sqrt(mean(x²) + epsilon)`.
    pub fn rms(epsilon: f32) -> Self {
        Norm::new(NormKind::Rms, epsilon)
    }

    /// `(x - mean(x)) / sqrt(variance(x) + epsilon)`.
    pub fn layer(epsilon: f32) -> Self {
        Norm::new(NormKind::Layer, epsilon)
    }

    /// `x / max(‖x‖, epsilon)`.
    pub fn l2(epsilon: f32) -> Self {
        Norm::new(NormKind::L2, epsilon)
    }

    /// Of any type, and of any shape that repeats to that of `x`.
    pub fn weight(self, weight: &'a Tensor) -> Self {
        Norm { weight: Some(weight), ..self }
    }

    /// As the weight.
    pub fn bias(self, bias: &'a Tensor) -> Self {
        Norm { bias: Some(bias), ..self }
    }

    /// A new tensor, with the shape and type of `x`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        written(x, x.shape(), |y| self.apply_into(x, y))
    }

    /// The same into `y`, which may be `x`.
    pub fn apply_into(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        let Norm { kind, epsilon, weight, bias } = *self;
        let op = LayerOp::norm(kind, epsilon, &x.view, [weight, bias].map(view), &y.view)?;
        run(&op, &[("x", Some(x)), ("the weight", weight), ("the bias", bias)], y)
    }
}

/// `softmax(scale · x + slope · mask)` along the last axis. A row that is all masked gives zeros.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Softmax<'a> {
    scale: Option<f32>,
    mask: Option<&'a Tensor>,
    sinks: Option<&'a Tensor>,
    slopes: Option<&'a Tensor>,
}

impl<'a> Softmax<'a> {
    /// With a scale of one, and no mask.
    pub fn new() -> Self {
        Softmax::default()
    }

    /// Multiplies `x` before the mask is added.
    pub fn scale(self, scale: f32) -> Self {
        Softmax { scale: Some(scale), ..self }
    }

    /// It repeats to the shape of `x`. Negative infinity hides a value, even a NaN.
    pub fn mask(self, mask: &'a Tensor) -> Self {
        Softmax { mask: Some(mask), ..self }
    }

    /// For each row, a score that joins the softmax and has no output. They repeat to `[..., 1]`.
    pub fn sinks(self, sinks: &'a Tensor) -> Self {
        Softmax { sinks: Some(sinks), ..self }
    }

    /// For each row, what multiplies its mask, such as [`crate::Alibi::slope`]. They repeat to `[..., 1]`.
    pub fn slopes(self, slopes: &'a Tensor) -> Self {
        Softmax { slopes: Some(slopes), ..self }
    }

    /// A new tensor, with the shape and type of `x`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        written(x, x.shape(), |y| self.apply_into(x, y))
    }

    /// The same into `y`, which may be `x`.
    pub fn apply_into(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        let Softmax { scale, mask, sinks, slopes } = *self;
        let op = LayerOp::softmax(scale.unwrap_or(1.0), &x.view, [mask, sinks, slopes].map(view), &y.view)?;
        let inputs =
            [("x", Some(x)), ("the mask", mask), ("the tensor of sinks", sinks), ("the tensor of slopes", slopes)];
        run(&op, &inputs, y)
    }
}

/// `[..., 1]`, which repeats along the rows that it came from.
pub fn sum_rows(x: &Tensor) -> Result<Tensor> {
    written(x, &LayerOp::shape_with(&x.view, 1)?, |y| sum_rows_into(x, y))
}

/// [`sum_rows`], into `y`.
pub fn sum_rows_into(x: &Tensor, y: &Tensor) -> Result<()> {
    run(&LayerOp::sum(&x.view, &y.view)?, &[("x", Some(x))], y)
}
