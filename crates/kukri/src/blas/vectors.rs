//! The first level, which the layer kernels serve. Operands may differ in type.

use crate::layer::{Expression, map_into, run};
use crate::{DType, Result, Tensor};
use kukri_ops::layer::LayerOp;

/// `y = alpha · x + y`, for tensors of one shape.
pub fn axpy(alpha: f32, x: &Tensor, y: &Tensor) -> Result<()> {
    if x.shape() != y.shape() {
        let needs = format!("the shape of y, {:?}", y.shape());
        return Err(kukri_ops::Error::Mismatch { operand: "x", actual: x.shape().to_vec(), needs }.into());
    }
    let [scaled, old] = Expression::inputs();
    map_into(if alpha == 0.0 { old } else { scaled * alpha + old }, &[x, y], y)
}

/// `x = alpha · x`.
pub fn scal(alpha: f32, x: &Tensor) -> Result<()> {
    map_into(Expression::input(0) * alpha, &[x], x)
}

/// The inner product along the last axis, in f32. Two vectors give a tensor with no axes.
pub fn dot(x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let result = one_for_each_row(x)?;
    dot_into(x, y, &result).map(|()| result)
}

/// [`dot`], into `result`.
pub fn dot_into(x: &Tensor, y: &Tensor, result: &Tensor) -> Result<()> {
    run(&LayerOp::inner(&x.view, Some(&y.view), &result.view)?, &[("x", Some(x)), ("y", Some(y))], result)
}

/// The Euclidean length along the last axis, in f32. No square overflows or underflows on the way.
pub fn nrm2(x: &Tensor) -> Result<Tensor> {
    let result = one_for_each_row(x)?;
    nrm2_into(x, &result).map(|()| result)
}

/// [`nrm2`], into `result`.
pub fn nrm2_into(x: &Tensor, result: &Tensor) -> Result<()> {
    run(&LayerOp::inner(&x.view, None, &result.view)?, &[("x", Some(x))], result)
}

fn one_for_each_row(x: &Tensor) -> Result<Tensor> {
    Tensor::unwritten(&x.device, &x.shape()[..x.shape().len().saturating_sub(1)], DType::F32)
}
