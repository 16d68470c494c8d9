//! The operations of a layer besides its products and attention.
//!
//! Each is queued on the device of its first operand, takes f16, bf16 and f32 at any strides, and computes in f32.
//! Each has a form that ends in `_into`, which writes to a given output in that output's type. Where the output has
//! the shape of `x`, it may be `x` itself.
//!
//! ```
//! use kukri::layer::{Expression, Norm, map};
//! use kukri::{DType, Device, Tensor};
//!
//! let x = Tensor::from_f32(&Device::best()?, &[0.5; 3 * 256], &[3, 256], DType::Bf16)?;
//! Norm::rms(1e-6).apply_into(&x, &x)?;
//! let [gate, up] = Expression::inputs();
//! let y = map(gate.silu() * up, &[&x.narrow(1, 0..128)?, &x.narrow(1, 128..256)?])?;
//! assert_eq!(y.shape(), [3, 128]);
//! # Ok::<(), kukri::Error>(())
//! ```

mod experts;
mod map;
mod recurrent;
mod reduce;
mod rope;
mod rows;
mod sort;

pub use experts::{mix, mix_into, route};
pub use kukri_ops::layer::{Expression, NormKind, Order, Pairing, RopeOptions, Sections, Yarn};
pub use map::{cast, copy, map, map_into};
pub use recurrent::{DeltaRule, convolve, convolve_into};
pub use reduce::{Norm, Softmax, sum_rows, sum_rows_into};
pub use rope::Rope;
pub use rows::{gather, gather_into, scatter, scatter_blocks};
pub use sort::{argmax, argmax_into, argsort, argsort_into, top_k, top_k_into};

use crate::step::Op;
use crate::{Error, Result, Tensor};
use kukri_ops::View;
use kukri_ops::layer::{INPUTS, LayerOp};

/// One of [`LayerOp::inputs`], with its name for errors.
type Input<'a> = (&'static str, Option<&'a Tensor>);

const IDS: &str = "the tensor of ids";

pub(crate) fn run(op: &LayerOp, inputs: &[Input], y: &Tensor) -> Result<()> {
    let device = inputs.first().and_then(|&(_, x)| x).map_or(&y.device, |x| &x.device);
    device.check_holds("the output", &y.device)?;
    let mut operands = [None; INPUTS];
    for (slot, &(operand, input)) in inputs.iter().enumerate() {
        let Some(input) = input else { continue };
        device.check_holds(operand, &input.device)?;
        if !op.replaces(slot) && input.overlaps(y) {
            return Err(Error::Aliased(operand));
        }
        operands[slot] = Some(&input.storage);
    }
    if op.rows() * op.output_columns() == 0 { Ok(()) } else { device.submit(Op::Layer(*op), &operands, &y.storage) }
}

/// A new tensor, once `write` has filled it.
fn written(like: &Tensor, shape: &[usize], write: impl FnOnce(&Tensor) -> Result<()>) -> Result<Tensor> {
    let y = Tensor::unwritten(&like.device, shape, like.dtype())?;
    write(&y).map(|()| y)
}

fn view(tensor: Option<&Tensor>) -> Option<&View> {
    tensor.map(|tensor| &tensor.view)
}
