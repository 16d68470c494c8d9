//! The operations before and after a layer of experts.

use super::op::{check_output, mismatch, repeat};
use super::{Kind, LayerOp};
use crate::{Activation, Error, MAX_EXTENT, Result, View};

/// The greatest shares of a softmax.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Router {
    /// How many each token chooses.
    pub used: usize,
    /// Whether the chosen shares are scaled to a sum of one.
    pub normalize: bool,
}

impl Router {
    /// The most to choose among.
    pub const MAX_EXPERTS: usize = 4096;
    /// The most that a token may choose.
    pub const MAX_USED: usize = 32;

    /// That of the ids and the weights side by side.
    pub fn output_shape(self, logits: &View) -> Result<Vec<usize>> {
        let (used, experts) = (self.used, logits.shape().last().copied().unwrap_or(0));
        if experts < used {
            return Err(mismatch("the tensor of logits", logits, format!("rows of at least the {used} that are used")));
        }
        if used > Router::MAX_USED || experts > Router::MAX_EXPERTS {
            return Err(Error::Setting(format!(
                "a router chooses at most {} of {} experts, not {used} of {experts}: use Softmax and top_k",
                Router::MAX_USED,
                Router::MAX_EXPERTS
            )));
        }
        LayerOp::shape_with(logits, 2 * used)
    }
}

/// The axis of a token's experts, or of a convolution's taps. The operands have no other stride for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Mixture {
    pub used: usize,
    pub output_stride: usize,
    pub weight_stride: usize,
    /// Of the sum, before the residual.
    pub activation: Option<Activation>,
}

impl Mixture {
    // The inputs after the experts' outputs.
    /// Its place among the inputs.
    pub const WEIGHTS: usize = 1;
    /// Its place among the inputs.
    pub const RESIDUAL: usize = 2;

    /// That of `outputs`, which is `[..., used, N]`, less the axis of the experts.
    pub fn output_shape(outputs: &View) -> Result<Vec<usize>> {
        let Some((tokens, &[_, columns])) = outputs.shape().split_last_chunk() else {
            return Err(mismatch("the tensor of outputs", outputs, "[tokens, used, columns]"));
        };
        Ok([tokens, &[columns]].concat())
    }

    /// That of `x`, less the tokens that only lead up to the others.
    pub fn convolved_shape(x: &View, weights: &View) -> Result<Vec<usize>> {
        let &[taps @ 1..=MAX_EXTENT, channels] = weights.shape() else {
            return Err(mismatch(WEIGHTS, weights, "[taps, channels], with at least one tap"));
        };
        match x.shape().split_last_chunk() {
            Some((leading, &[len, own])) if len + 1 >= taps && own == channels => {
                Ok([leading, &[len + 1 - taps, channels]].concat())
            }
            _ => Err(mismatch(
                "x",
                x,
                format!("[{} + tokens, {channels}], with or without more axes in front", taps - 1),
            )),
        }
    }
}

const WEIGHTS: &str = "the tensor of weights";

impl LayerOp {
    /// `y` is f32, and has [`Router::output_shape`].
    pub fn route(router: Router, logits: &View, y: &View) -> Result<LayerOp> {
        check_output(y, &router.output_shape(logits)?)?;
        LayerOp::new(Kind::Route(router), logits.shape(), &[Some(logits.clone())], y)
    }

    /// The weights repeat to `[..., used]`, and the residual to the shape of `y`.
    pub fn mix(outputs: &View, weights: &View, residual: Option<&View>, y: &View) -> Result<LayerOp> {
        check_output(y, &Mixture::output_shape(outputs)?)?;
        let axis = outputs.shape().len() - 2;
        let weights = weights.broadcast(WEIGHTS, &outputs.shape()[..=axis])?.with_last_axis();
        let used = outputs.shape()[axis];
        if used > MAX_EXTENT {
            return Err(Error::TooLarge { what: "the number of experts to mix", extent: used, limit: MAX_EXTENT });
        }
        let mixture = Mixture {
            used,
            output_stride: outputs.strides()[axis],
            weight_stride: weights.strides()[axis],
            activation: None,
        };
        let [outputs, weights] = [outputs, &weights].map(|view| Some(view.without_axis(axis)));
        let inputs = [outputs, weights, repeat("the residual", residual, y.shape())?];
        LayerOp::new(Kind::Mix(mixture), y.shape(), &inputs, y)
    }

    /// A mix of neighbouring rows, with a weight for each column.
    pub fn convolve(x: &View, weights: &View, activation: Option<Activation>, y: &View) -> Result<LayerOp> {
        check_output(y, &Mixture::convolved_shape(x, weights)?)?;
        let (used, output_stride) = (weights.shape()[0], x.strides()[x.shape().len() - 2]);
        let mixture = Mixture { used, output_stride, weight_stride: weights.strides()[0], activation };
        let first_rows = View::new(x.dtype(), y.shape(), x.strides(), x.offset())?;
        let inputs = [Some(first_rows), repeat(WEIGHTS, Some(&weights.without_axis(0)), y.shape())?];
        LayerOp::new(Kind::Mix(mixture), y.shape(), &inputs, y)
    }
}
