//! The product with a weight as it stands, which takes a gradient back through a linear layer.

use crate::blas::Gemm;
use crate::layer::{Order, argsort, copy};
use crate::{DType, DeviceId, Error, Result, Tensor, Weight};

/// `y · weight` for `y` of `[..., N]`, giving `[..., K]` in the type of `y`: the gradient of [`crate::linear`]'s input.
pub fn linear_transposed(y: &Tensor, weight: &Weight) -> Result<Tensor> {
    let leading = &y.shape()[..y.shape().len().saturating_sub(1)];
    let x = Tensor::unwritten(&y.device, &[leading, &weight.shape()[1..]].concat(), y.dtype())?;
    linear_transposed_into(y, weight, &x).map(|()| x)
}

/// [`linear_transposed`] into `x`, in its type. `x` does not overlap `y`.
///
/// Runs of the weight's rows are dequantized into scratch, and multiplied by [`Gemm`].
pub fn linear_transposed_into(y: &Tensor, weight: &Weight, x: &Tensor) -> Result<()> {
    check(y, weight, x)?;
    let (weight, device, [n, k]) = (weight.with_handle(&y.device)?, &y.device, weight.shape());
    let matrix = |tensor: &Tensor| tensor.broadcast(&[&[1], tensor.shape()].concat());
    let (y, x, last) = (matrix(y)?, matrix(x)?, y.shape().len());
    // As in the product itself, f32 meets the tensor cores with 11 bits.
    let (product, run) = (Gemm::new().tf32(true), (scratch_bytes(device.id()) / (k * y.dtype().size())).max(1));
    if n <= run {
        return product.apply_into(&y, &weight.lookup(None, y.dtype())?, &x);
    }

    // Equal values keep their order, so this counts the rows with no copy from the host, which no graph could hold.
    let ids = argsort(&Tensor::zeros(device, &[n], DType::F32)?, Order::Ascending)?;
    let sums = Tensor::unwritten(device, x.shape(), DType::F32)?;
    for first in (0..n).step_by(run) {
        let rows = first..n.min(first + run);
        let values = weight.rows(&ids.narrow(0, rows.clone())?, y.dtype())?;
        product.beta((first > 0).into()).apply_into(&y.narrow(last, rows)?, &values, &sums)?;
    }
    copy(&sums, &x)
}

/// The most that dequantized rows take. On a GPU that is a whole layer of an 8B model, so one product serves.
fn scratch_bytes(device: DeviceId) -> usize {
    if device == DeviceId::Cpu { 8 << 20 } else { 256 << 20 }
}

fn check(y: &Tensor, weight: &Weight, x: &Tensor) -> Result<()> {
    let ([n, k], leading) = (weight.shape(), &y.shape()[..y.shape().len().saturating_sub(1)]);
    if !weight.stack().is_empty() {
        let (actual, needs) = (weight.view.shape(), "to be one matrix, [N, K]".into());
        return Err(kukri_ops::Error::Mismatch { operand: "the weight", actual, needs }.into());
    }
    for (operand, tensor, len) in [("y", y, n), ("the output", x, k)] {
        weight.device.check_holds(operand, &tensor.device)?;
        let (actual, expected) = (tensor.shape().to_vec(), [leading, &[len]].concat());
        if actual != expected {
            return Err(kukri_ops::Error::Shape { operand, actual, expected, rows: n, columns: k }.into());
        }
    }
    if y.overlaps(x) { Err(Error::Aliased("y")) } else { Ok(()) }
}
