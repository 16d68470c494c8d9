//! One dense product to check against the reference, and the layouts of its operands.

use crate::Outcome;
use crate::case::gaussian;
use kukri::blas::Gemm;
use kukri::ops::View;
use kukri::ops::blas::{GemmOptions, reference};
use kukri::{Activation, DType, Device, Tensor};
use std::fmt::Debug;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    RowMajor,
    ColumnMajor,
    /// Aligned gaps along every axis.
    Padded,
    /// Column-major, and the columns start anywhere.
    Odd,
    /// The batch lies between the rows and the columns, as heads do.
    Interleaved,
    /// No axis is contiguous.
    Scattered,
    /// Each row starts one value after the one before, which only an input can.
    Overlapping,
}

impl Layout {
    pub const LIBRARY: [Layout; 5] =
        [Layout::RowMajor, Layout::ColumnMajor, Layout::Padded, Layout::Odd, Layout::Interleaved];

    /// A view, in a buffer that reaches 64 elements past it.
    pub fn view(self, shape: &[usize], dtype: DType) -> Outcome<(View, usize)> {
        let (mut axes, mut strides) = (Vec::from_iter((0..shape.len()).rev()), vec![0; shape.len()]);
        let (mut reach, gap, offset) = match self {
            Layout::Padded => (1, 16, 32),
            Layout::Odd => (1, 1, 3),
            Layout::Scattered => (2, 1, 1),
            _ => (1, 0, 0),
        };
        match self {
            Layout::ColumnMajor | Layout::Odd if shape.len() > 1 => axes.swap(0, 1),
            Layout::Interleaved if shape.len() > 2 => axes.swap(1, 2),
            _ => {}
        }
        for axis in axes {
            (strides[axis], reach) = (reach, reach * shape[axis] + gap);
        }
        if let (Layout::Overlapping, [.., rows, _]) = (self, &mut strides[..]) {
            *rows = 1;
        }
        Ok((View::new(dtype, shape, &strides, offset)?, offset + reach + 64))
    }

    /// Gaussian values, or with no seed NaNs, among NaNs that no result may depend on and no operation may write.
    pub fn place(self, device: &Device, shape: &[usize], dtype: DType, seed: Option<u64>) -> Outcome<Placed> {
        let (view, len) = self.view(shape, dtype)?;
        let mut all = vec![f32::NAN; len];
        let values = seed.map_or(Vec::new(), |seed| gaussian(view.element_count(), seed));
        values.into_iter().enumerate().for_each(|(index, value)| all[view.position(index)] = value);
        let whole = Tensor::from_f32(device, &all, &[len], dtype)?;
        Ok(Placed { tensor: whole.as_strided(shape, view.strides(), view.offset())?, whole })
    }

    pub fn gaussian(self, device: &Device, shape: &[usize], dtype: DType, seed: u64) -> Outcome<Tensor> {
        Ok(self.place(device, shape, dtype, Some(seed))?.tensor)
    }
}

pub struct Placed {
    pub tensor: Tensor,
    whole: Tensor,
}

impl Placed {
    pub fn judge(&self, expected: &[f64], tf32: bool, what: impl Debug) -> Outcome {
        let numbers = |values: &[f32]| values.iter().filter(|value| !value.is_nan()).count();
        let actual = self.tensor.to_f32()?;
        if numbers(&self.whole.to_f32()?) != numbers(&actual) {
            return Err(format!("{what:?} wrote outside its output").into());
        }
        judge(&actual, expected, reference::error_bound(self.tensor.dtype(), tf32), what)
    }
}

pub fn judge(actual: &[f32], expected: &[f64], bound: f64, what: impl Debug) -> Outcome {
    let error = reference::error(actual, expected);
    if error <= bound {
        return Ok(());
    }
    let gap = |&index: &usize| (f64::from(actual[index]) - expected[index]).abs();
    let worst = (0..actual.len()).max_by(|a, b| gap(a).total_cmp(&gap(b))).unwrap_or(0);
    let (actual, expected) = (actual[worst], expected[worst]);
    Err(format!("error {error:.1e} exceeds {bound:.1e} in {what:?}: value {worst} is {actual:e}, not {expected:e}")
        .into())
}

#[derive(Clone, Copy, Debug)]
pub enum Bias {
    /// `[N]`.
    Row,
    /// The same, but not aligned.
    OddRow,
    /// `[M, 1]`.
    Column,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// M, N and K.
    pub sizes: [usize; 3],
    /// The leading axes of A, B and C, as `layouts` is.
    pub batches: [[usize; 2]; 3],
    pub layouts: [Layout; 3],
    pub inputs: DType,
    pub output: DType,
    pub bias: Option<Bias>,
    pub options: GemmOptions,
}

impl Case {
    pub fn new(dtype: DType, sizes: [usize; 3]) -> Case {
        let (batches, layouts, options) = ([[1; 2]; 3], [Layout::RowMajor; 3], GemmOptions::default());
        Case { sizes, batches, layouts, inputs: dtype, output: dtype, bias: None, options }
    }

    pub fn batch(self, batch: [usize; 2]) -> Case {
        Case { batches: [batch; 3], ..self }
    }

    pub fn scales(self, alpha: f32, beta: f32) -> Case {
        Case { options: GemmOptions { alpha, beta, ..self.options }, ..self }
    }

    pub fn epilogue(self, bias: Option<Bias>, activation: Option<Activation>) -> Case {
        Case { bias, options: GemmOptions { activation, ..self.options }, ..self }
    }

    /// Of A, B and C.
    pub fn shapes(&self) -> [Vec<usize>; 3] {
        let [m, n, k] = self.sizes;
        std::array::from_fn(|operand| [self.batches[operand], [[m, k], [k, n], [m, n]][operand]].concat())
    }

    /// For each value of C, where its row of A and its column of B start among their rows and their columns.
    pub fn starts(&self) -> impl Iterator<Item = [usize; 2]> {
        let ([m, n, k], [a, b, c]) = (self.sizes, self.batches);
        let matrix = move |own: [usize; 2], entry: usize| entry / c[1] % own[0] * own[1] + entry % c[1] % own[1];
        (0..c[0] * c[1] * m * n).map(move |index| {
            let entry = index / n / m;
            [(matrix(a, entry) * m + index / n % m) * k, (matrix(b, entry) * n + index % n) * k]
        })
    }

    pub fn check(&self, device: &Device) -> Outcome {
        let (GemmOptions { alpha, beta, activation, tf32, .. }, [m, n, k]) = (self.options, self.sizes);
        let ([a, b, c], [a_layout, b_layout, c_layout]) = (self.shapes(), self.layouts);
        // What must not be read is NaN.
        let a = a_layout.place(device, &a, self.inputs, (alpha != 0.0).then_some(1))?.tensor;
        let b = b_layout.gaussian(device, &b, self.inputs, 2)?;
        let c = c_layout.place(device, &c, self.output, (beta != 0.0).then_some(3))?;
        let bias = self.bias.map(|bias| match bias {
            Bias::Row => Layout::RowMajor.gaussian(device, &[n], self.output, 4),
            Bias::OddRow => Layout::Odd.gaussian(device, &[n], self.output, 4),
            Bias::Column => Layout::RowMajor.gaussian(device, &[m, 1], self.output, 4),
        });
        let bias = bias.transpose()?;

        let (rows, columns, old) = (a.to_f32()?, b.transpose(2, 3)?.to_f32()?, c.tensor.to_f32()?);
        let biases = bias.as_ref().map(|bias| bias.broadcast(c.tensor.shape())?.to_f32()).transpose()?;
        let output = |(index, [row, column]): (usize, [usize; 2])| {
            let bias = biases.as_ref().map_or(0.0, |biases| biases[index]);
            reference::output(&self.options, &rows[row..][..k], &columns[column..][..k], old[index], bias)
        };
        let expected = Vec::from_iter(self.starts().enumerate().map(output));

        let gemm = bias.iter().fold(Gemm::new().alpha(alpha).beta(beta).tf32(tf32), Gemm::bias);
        let done = activation.into_iter().fold(gemm, Gemm::activation).apply_into(&a, &b, &c.tensor);
        done.map_err(|error| format!("{self:?}: {error}"))?;
        c.judge(&expected, tf32, self)
    }
}
