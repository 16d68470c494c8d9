//! The quantized product `Y = activation(X Wᵀ + bias) + residual`.

use crate::{Error, Result, View, View2};
use kukri_formats::Format;

/// The most tokens, outputs or inputs in one product. Their products may be far larger.
pub const MAX_EXTENT: usize = 1 << 30;

/// A function applied to each output after the bias and before the residual.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    Relu,
    Silu,
    /// GELU in its tanh form, as ggml and Gemma define it.
    Gelu,
}

impl Activation {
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
    pub activation: Option<Activation>,
    pub precision: Precision,
}

/// A validated product: X is M x K, the bias 1 x N, the residual and Y are M x N.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinearOp {
    pub format: Format,
    pub x: View2,
    pub bias: Option<View2>,
    pub residual: Option<View2>,
    pub y: View2,
    pub options: LinearOptions,
}

impl LinearOp {
    /// The shape of Y: that of `x`, with N in place of K.
    pub fn output_shape(weight: [usize; 2], x: &View) -> Result<Vec<usize>> {
        let leading = x.shape().split_last().map_or(&[][..], |(_, leading)| leading);
        check_shape("x", x, &[leading, &weight[1..]].concat(), weight)?;
        Ok([leading, &weight[..1]].concat())
    }

    /// Checks the operands against a weight of `[N, K]`.
    pub fn new(
        format: Format,
        weight: [usize; 2],
        x: &View,
        bias: Option<&View>,
        residual: Option<&View>,
        y: &View,
        options: LinearOptions,
    ) -> Result<LinearOp> {
        let output_shape = LinearOp::output_shape(weight, x)?;
        let checked = |operand, view: &View, expected: &[usize]| {
            check_shape(operand, view, expected, weight)?;
            view.merged(operand)
        };
        let op = LinearOp {
            format,
            x: x.merged("x")?,
            bias: bias.map(|bias| checked("the bias", bias, &weight[..1])).transpose()?,
            residual: residual.map(|residual| checked("the residual", residual, &output_shape)).transpose()?,
            y: checked("the output", y, &output_shape)?,
            options,
        };
        for (what, extent) in [("M", op.m()), ("N", op.n()), ("K", op.k())] {
            if extent > MAX_EXTENT {
                return Err(Error::TooLarge { what, extent, limit: MAX_EXTENT });
            }
        }
        if !op.y.is_disjoint() {
            return Err(Error::OverlappingOutput(y.strides().to_vec()));
        }
        Ok(op)
    }

    /// Tokens.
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
}

fn check_shape(operand: &'static str, view: &View, expected: &[usize], [rows, columns]: [usize; 2]) -> Result<()> {
    if view.shape() == expected {
        return Ok(());
    }
    Err(Error::Shape { operand, actual: view.shape().to_vec(), expected: expected.to_vec(), rows, columns })
}
