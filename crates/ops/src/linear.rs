//! The quantized product `Y = activation(X Wᵀ + bias) + residual`.

use crate::{Axis, Error, Result, View, View2, WeightView};

/// The most tokens, outputs or inputs in one product. Their products may be far larger.
pub const MAX_EXTENT: usize = 1 << 30;

/// A function applied to each output after the bias and before the residual.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// `x · sigmoid(x)`.
    Silu,
    /// GELU in its tanh form, as ggml and Gemma define it.
    Gelu,
}

impl Activation {
    /// Every activation.
    pub const ALL: [Activation; 3] = [Activation::Relu, Activation::Silu, Activation::Gelu];

    /// `(a, b)` such that the function is `x * sigmoid(a x + b x³)`; ReLU has no such form.
    pub fn sigmoid_gate(self) -> Option<(f32, f32)> {
        const GELU: f32 = 1.595_769_2; // 2 sqrt(2 / pi)
        match self {
            Activation::Relu => None,
            Activation::Silu => Some((1.0, 0.0)),
            Activation::Gelu => Some((GELU, GELU * 0.044715)),
        }
    }
}

/// How much accuracy a product may trade for speed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// Tensor cores on a GPU, int8 activations on the CPU.
    #[default]
    Fast,
    /// True f32 arithmetic throughout.
    Exact,
}

/// The settings of a product that are not tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LinearOptions {
    /// Applied after the bias, and before the residual.
    pub activation: Option<Activation>,
    /// How far the activations may be rounded.
    pub precision: Precision,
}

/// The tensors of a product.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct LinearViews<'a> {
    pub x: &'a View,
    /// Each token's experts, as i32.
    pub ids: Option<&'a View>,
    pub bias: Option<&'a View>,
    pub residual: Option<&'a View>,
    pub y: &'a View,
}

/// A validated product, or a batch of them: X is M x K, the residual and Y are M x N.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct LinearOp {
    pub weight: WeightView,
    pub x: View2,
    /// One row of N values, or with experts one for each.
    pub bias: Option<View2>,
    pub residual: Option<View2>,
    pub y: View2,
    /// The first two axes choose a matrix. Along the last two lie further tokens for the same matrix.
    pub batch: [Axis; 4],
    /// With experts, the element at which their ids start. M is then one, and the batch's first axes are the tokens
    /// and each token's experts. An id outside the stack gives a row of zeros.
    pub ids_offset: Option<usize>,
    pub options: LinearOptions,
}

impl LinearOp {
    /// One matrix times rows at one stride, with no epilogue.
    pub fn plain(weight: WeightView, x: View2, y: View2, options: LinearOptions) -> LinearOp {
        LinearOp { weight, x, bias: None, residual: None, y, batch: [Axis::SINGLE; 4], ids_offset: None, options }
    }

    /// The shape of Y: that of `x`, or of the `ids`, with N last.
    pub fn output_shape(weight: &WeightView, x: &View, ids: Option<&View>) -> Result<Vec<usize>> {
        let leading = x.shape().split_last().map_or(&[][..], |(_, leading)| leading);
        check_shape("x", x, &[leading, &[weight.columns()]].concat(), weight)?;
        let unsuited = |operand, view: &View, needs| {
            Err(Error::Stack { operand, actual: view.shape().to_vec(), weight: weight.shape(), needs })
        };
        let Some(ids) = ids else {
            let (stack, batch) = (weight.stack().iter().rev(), leading.iter().rev().skip(1));
            if batch.len() < stack.len() || batch.zip(stack).any(|(len, &matrices)| !len.is_multiple_of(matrices)) {
                return unsuited("x", x, "give it axes in front of [M, K] that are multiples of the stack's");
            }
            return Ok([leading, &[weight.rows()]].concat());
        };
        let (&[tokens, used], [1..=MAX_EXTENT]) = (ids.shape(), weight.stack()) else {
            return unsuited("the tensor of ids", ids, "give ids of [tokens, used] and a weight of [experts, N, K]");
        };
        if ![&[tokens][..], &[tokens, 1], &[tokens, used]].contains(&leading) {
            return unsuited("x", x, "give [tokens, K] or [tokens, used, K], with the tokens and experts of the ids");
        }
        Ok(vec![tokens, used, weight.rows()])
    }

    /// Checks the operands against each other.
    pub fn new(weight: WeightView, views: LinearViews, options: LinearOptions) -> Result<LinearOp> {
        let LinearViews { x, ids, bias, residual, y } = views;
        let output_shape = LinearOp::output_shape(&weight, x, ids)?;
        check_shape("the output", y, &output_shape, &weight)?;
        residual.map(|residual| check_shape("the residual", residual, &output_shape, &weight)).transpose()?;
        let bias_shape = [if ids.is_some() { weight.stack() } else { &[] }, &[weight.rows()]].concat();
        bias.map(|bias| check_shape("the bias", bias, &bias_shape, &weight)).transpose()?;
        if let (Some(residual), Some(_)) = (residual, ids) {
            let (actual, needs) =
                (residual.shape().to_vec(), "experts take no residual, so add it to their weighted sum");
            return Err(Error::Stack { operand: "the residual", actual, weight: weight.shape(), needs });
        }
        if !y.is_disjoint() {
            return Err(Error::OverlappingOutput(y.strides().to_vec()));
        }
        let extent = output_shape[..output_shape.len() - 1].iter().product();
        if extent > MAX_EXTENT {
            return Err(Error::TooLarge { what: "M", extent, limit: MAX_EXTENT });
        }

        let [a, b, c, d, tokens] = match ids {
            _ if y.element_count() == 0 => {
                [Axis::SINGLE, Axis::SINGLE, Axis::SINGLE, Axis::SINGLE, Axis { len: 0, ..Axis::SINGLE }]
            }
            Some(ids) => expert_axes(x, ids, y),
            None => batch_axes(&weight, views)?,
        };
        Ok(LinearOp {
            weight,
            x: x.rows(tokens.len, tokens.x),
            bias: bias.map(|bias| bias.merged("the bias")).transpose()?,
            residual: residual.map(|residual| residual.rows(tokens.len, tokens.residual)),
            y: y.rows(tokens.len, tokens.y),
            batch: [a, b, c, d],
            ids_offset: ids.map(View::offset),
            options,
        })
    }

    /// Tokens in one product of the batch; zero if there is nothing to write.
    pub fn m(&self) -> usize {
        self.x.rows
    }

    /// Outputs: the weight's rows.
    pub fn n(&self) -> usize {
        self.y.columns
    }

    /// Inputs: the weight's columns.
    pub fn k(&self) -> usize {
        self.x.columns
    }

    /// The products in the batch.
    pub fn products(&self) -> usize {
        self.batch.iter().map(|axis| axis.len).product()
    }

    /// Whether this is a single product with the weight's first matrix.
    pub fn is_plain(&self) -> bool {
        self.products() == 1 && self.ids_offset.is_none()
    }
}

fn expert_axes(x: &View, ids: &View, y: &View) -> [Axis; 5] {
    let x_strides = [x.strides()[0], if x.shape().len() == 3 && x.shape()[1] > 1 { x.strides()[1] } else { 0 }];
    let axis =
        |i| Axis { len: y.shape()[i], weight: ids.strides()[i], x: x_strides[i], residual: 0, y: y.strides()[i] };
    [axis(0), axis(1), Axis::SINGLE, Axis::SINGLE, Axis::SINGLE]
}

/// As in ggml, consecutive entries of an axis share a matrix where the stack is shorter than the activations.
fn batch_axes(weight: &WeightView, LinearViews { x, residual, y, .. }: LinearViews) -> Result<[Axis; 5]> {
    let (mut tokens, mut axes) = (Axis::leading(x, residual, y), [Axis::SINGLE; 5]);
    for (axis, at) in tokens.iter_mut().rev().skip(1).zip([1, 0]) {
        let (len, stride) = (weight.lens()[at], weight.strides()[at]);
        axis.len /= len;
        axes[at] = Axis { len, weight: stride, ..axis.times(axis.len) };
    }
    let tokens = Axis::merge(tokens);
    if tokens.len() > 3 {
        return Err(Error::Unmergeable { operand: "x", shape: x.shape().to_vec(), strides: x.strides().to_vec() });
    }
    axes[5 - tokens.len()..].copy_from_slice(&tokens);
    Ok(axes)
}

fn check_shape(operand: &'static str, view: &View, expected: &[usize], weight: &WeightView) -> Result<()> {
    if view.shape() == expected {
        return Ok(());
    }
    let (rows, columns) = (weight.rows(), weight.columns());
    Err(Error::Shape { operand, actual: view.shape().to_vec(), expected: expected.to_vec(), rows, columns })
}
