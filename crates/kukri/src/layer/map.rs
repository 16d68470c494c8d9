//! The elementwise operations, which are all one.

use super::{Expression, run, written};
use crate::{DType, Result, Tensor};
use kukri_ops::layer::{LayerOp, broadcast_shape};

/// An expression of up to four tensors, in one kernel, and in the type of the first.
///
/// With their last axes aligned, the inputs repeat along the axes that they lack or that have length one.
pub fn map(expression: Expression, inputs: &[&Tensor]) -> Result<Tensor> {
    let needs_one = || kukri_ops::Error::Setting("map has no input to take a shape from: use map_into".into());
    let shape = broadcast_shape(inputs.iter().map(|input| input.shape()));
    written(inputs.first().ok_or_else(needs_one)?, &shape, |y| map_into(expression, inputs, y))
}

/// The inputs repeat to the shape of `y`, which may be any of them.
pub fn map_into(expression: Expression, inputs: &[&Tensor], y: &Tensor) -> Result<()> {
    let views: Vec<_> = inputs.iter().map(|input| &input.view).collect();
    let named: Vec<_> = inputs.iter().map(|&input| ("an input", Some(input))).collect();
    run(&LayerOp::map(expression, &views, &y.view)?, &named, y)
}

/// Writes `x`, repeated and rounded as need be, to `y`.
pub fn copy(x: &Tensor, y: &Tensor) -> Result<()> {
    map_into(Expression::input(0), &[x], y)
}

/// A contiguous copy in any type.
pub fn cast(x: &Tensor, dtype: DType) -> Result<Tensor> {
    let y = Tensor::unwritten(&x.device, x.shape(), dtype)?;
    copy(x, &y).map(|()| y)
}
