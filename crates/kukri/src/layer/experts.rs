//! Choosing a token's experts, and joining their outputs.

use super::{run, view, written};
use crate::{DType, Indices, Result, Tensor};
use kukri_ops::layer::{LayerOp, Mixture, Router};

/// Each token's `used` likeliest experts in order, and their shares of the softmax of `logits`, in f32.
///
/// With `normalize` a token's shares are scaled to a sum of one. Both results are `[..., used]`, and views of one array.
pub fn route(logits: &Tensor, used: usize, normalize: bool) -> Result<(Indices, Tensor)> {
    let router = Router { used, normalize };
    let both = Tensor::unwritten(&logits.device, &router.output_shape(&logits.view)?, DType::F32)?;
    run(&LayerOp::route(router, &logits.view, &both.view)?, &[("the tensor of logits", Some(logits))], &both)?;
    let last = both.shape().len() - 1;
    Ok((Indices(both.narrow(last, 0..used)?), both.narrow(last, used..2 * used)?))
}

/// The sum of each token's `outputs`, which are `[..., used, N]`, times their `weights`, plus the residual.
pub fn mix(outputs: &Tensor, weights: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
    written(outputs, &Mixture::output_shape(&outputs.view)?, |y| mix_into(outputs, weights, residual, y))
}

/// `y` is `[..., N]`, and may be the residual.
pub fn mix_into(outputs: &Tensor, weights: &Tensor, residual: Option<&Tensor>, y: &Tensor) -> Result<()> {
    let inputs = [
        ("the tensor of outputs", Some(outputs)),
        ("the tensor of weights", Some(weights)),
        ("the residual", residual),
    ];
    run(&LayerOp::mix(&outputs.view, &weights.view, view(residual), &y.view)?, &inputs, y)
}
