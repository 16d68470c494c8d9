//! Rotary position embeddings.

use super::{RopeOptions, run, view, written};
use crate::{Indices, Result, Tensor};
use kukri_ops::layer::LayerOp;

/// Turns each head of `x`, which is `[..., tokens, heads, size]`, by its token's position.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rope<'a> {
    positions: &'a Tensor,
    factors: Option<&'a Tensor>,
    options: RopeOptions,
}

impl<'a> Rope<'a> {
    /// The positions repeat to `[..., tokens]`. With sections they have one more axis in front, of 4 coordinates.
    pub fn new(positions: &'a Indices, options: RopeOptions) -> Self {
        Rope { positions: &positions.0, factors: None, options }
    }

    /// One for each pair, which divides its frequency, as in Llama 3.
    pub fn factors(self, factors: &'a Tensor) -> Self {
        Rope { factors: Some(factors), ..self }
    }

    /// A new tensor, with the shape and type of `x`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        written(x, x.shape(), |y| self.apply_into(x, y))
    }

    /// The same into `y`, which may be `x`.
    pub fn apply_into(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        let Rope { positions, factors, options } = *self;
        let op = LayerOp::rope(options, &x.view, &positions.view, view(factors), &y.view)?;
        run(&op, &[("x", Some(x)), ("the tensor of positions", Some(positions)), ("the tensor of factors", factors)], y)
    }
}
