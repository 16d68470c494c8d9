//! The product in f64, the measure of error against it, and the bounds that every backend must meet.

use crate::{Activation, Precision};
use kukri_formats::{DType, Format, Matrix};
use rayon::prelude::*;

/// With fewer outputs than this a token's norm is too noisy to divide by, so all tokens are pooled.
pub(crate) const MIN_OUTPUTS_PER_TOKEN: usize = 64;

/// The operands of a product, row-major, and already rounded to the types that the device sees.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    /// N x K.
    pub weight: &'a Matrix<'a>,
    /// M x K.
    pub x: &'a [f32],
    /// N.
    pub bias: Option<&'a [f32]>,
    /// Applied after the bias.
    pub activation: Option<Activation>,
    /// M x N.
    pub residual: Option<&'a [f32]>,
}

/// Every token's true result for some rows of the weight.
#[derive(Clone, Debug)]
pub struct Reference {
    m: usize,
    n: usize,
    /// A row of the weight, and its M results.
    outputs: Vec<(usize, Vec<f64>)>,
}

impl<'a> Product<'a> {
    /// `x · weightᵀ`, with no epilogue.
    pub fn new(weight: &'a Matrix<'a>, x: &'a [f32]) -> Self {
        Product { weight, x, bias: None, activation: None, residual: None }
    }

    /// All the results, in f64.
    pub fn reference(&self) -> Reference {
        self.reference_for_rows(0..self.weight.rows())
    }

    /// The results of these rows of the weight alone, for products too large to check in full.
    ///
    /// # Panics
    /// If an operand's length does not fit the weight, or a row lies outside it.
    pub fn reference_for_rows(&self, rows: impl IntoIterator<Item = usize>) -> Reference {
        let (n, k) = (self.weight.rows(), self.weight.columns());
        let m = self.x.len() / k;
        assert_eq!(self.x.len(), m * k, "x needs K values for each token");
        assert!(self.bias.is_none_or(|bias| bias.len() == n), "the bias needs N values");
        assert!(self.residual.is_none_or(|residual| residual.len() == m * n), "the residual needs M x N values");

        let evaluate = |weights: &mut Vec<f32>, row: usize| {
            self.weight.dequantize_row(row, weights);
            let result = |(token, x)| {
                let sum = dot(x, weights) + self.bias.map_or(0.0, |bias| f64::from(bias[row]));
                let activated = self.activation.map_or(sum, |activation| activate(activation, sum));
                activated + self.residual.map_or(0.0, |residual| f64::from(residual[token * n + row]))
            };
            (row, self.x.chunks_exact(k).enumerate().map(result).collect())
        };
        let rows: Vec<usize> = rows.into_iter().collect();
        Reference { m, n, outputs: rows.into_par_iter().map_init(|| vec![0.0; k], evaluate).collect() }
    }
}

impl Reference {
    /// The largest ‖y − ref‖ / ‖ref‖ of any token, or that of the whole output when it has under 64 columns.
    ///
    /// `y` is the whole M x N output, even if the reference covers only some rows of the weight. The error is
    /// infinite, never NaN, if any of `y` is not finite, so that it fails whichever way it is compared.
    ///
    /// # Panics
    /// If `y` does not hold M x N values.
    pub fn error(&self, y: &[f32]) -> f64 {
        assert_eq!(y.len(), self.m * self.n, "the output needs M x N values");
        if !y.iter().all(|value| value.is_finite()) {
            return f64::INFINITY;
        }
        let add = |a: (f64, f64), b: (f64, f64)| (a.0 + b.0, a.1 + b.1);
        let squared_norms = (0..self.m).map(|token| {
            let pairs = self.outputs.iter().map(|(row, results)| (f64::from(y[token * self.n + row]), results[token]));
            pairs.map(|(actual, expected)| ((actual - expected).powi(2), expected.powi(2))).fold((0.0, 0.0), add)
        });
        let relative = |(difference, norm): (f64, f64)| match (difference / norm).sqrt() {
            _ if difference == 0.0 => 0.0,
            error if error.is_nan() => f64::INFINITY,
            error => error,
        };
        if self.outputs.len() < MIN_OUTPUTS_PER_TOKEN {
            relative(squared_norms.fold((0.0, 0.0), add))
        } else {
            squared_norms.map(relative).fold(0.0, f64::max)
        }
    }
}

/// How a device multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// 16-bit floats, summed in f32.
    TensorCores,
    /// Activations rounded to int8, with scales and sums in f32.
    Int8,
    /// [`Precision::Exact`], on any device.
    F32,
}

impl Arithmetic {
    /// What the CPU does at that precision.
    pub fn on_cpu(precision: Precision) -> Arithmetic {
        if precision == Precision::Exact { Arithmetic::F32 } else { Arithmetic::Int8 }
    }

    /// What a GPU does at that precision, unless it takes int8.
    pub fn on_gpu(precision: Precision) -> Arithmetic {
        if precision == Precision::Exact { Arithmetic::F32 } else { Arithmetic::TensorCores }
    }
}

/// What the activations look like, which matters once they share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inputs {
    /// With one deviation in all channels.
    Gaussian,
    /// A few channels are far larger than the rest.
    Outliers,
}

/// The largest [`Reference::error`] allowed for activations of type `x` and an output of type `y`.
pub fn error_bound(arithmetic: Arithmetic, format: Format, x: DType, y: DType, inputs: Inputs) -> f64 {
    // Added only where the output is coarser than the arithmetic.
    let rounding = rounding(y);
    match arithmetic {
        Arithmetic::F32 => 1e-5 + rounding,
        Arithmetic::Int8 if inputs == Inputs::Outliers => 4e-2,
        Arithmetic::Int8 => 1e-2,
        Arithmetic::TensorCores if x == DType::Bf16 && format.description().is_asymmetric() => 1e-2,
        Arithmetic::TensorCores if x == DType::Bf16 => 6e-3,
        Arithmetic::TensorCores if y == DType::Bf16 => 2e-3 + rounding,
        Arithmetic::TensorCores => 2e-3,
    }
}

/// Half an ulp of an output's type, if it is coarser than f32.
pub(crate) fn rounding(y: DType) -> f64 {
    match y {
        DType::F16 => 2f64.powi(-11),
        DType::Bf16 => 2f64.powi(-8),
        DType::F32 => 0.0,
    }
}

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f64 {
    // Independent sums let the loop vectorize.
    const SUMS: usize = 8;
    let product = |(&a, &b): (&f32, &f32)| f64::from(a) * f64::from(b);
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<SUMS>(), b.as_chunks::<SUMS>());
    let mut sums = [0.0; SUMS];
    for (a, b) in a.iter().zip(b) {
        sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, pair)| *sum += product(pair));
    }
    a_tail.iter().zip(b_tail).map(product).chain(sums).sum()
}

/// The textbook forms, independent of the [`Activation::sigmoid_gate`] that kernels use.
pub(crate) fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Relu if x < 0.0 => 0.0,
        Activation::Relu => x,
        Activation::Silu => x / (1.0 + libm::exp(-x)),
        Activation::Gelu => {
            let inner = std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
            0.5 * x * (1.0 + libm::tanh(inner))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use kukri_formats::{Group, Int4, Int4Mode};

    /// Every weight is one.
    fn ones(rows: usize) -> Matrix<'static> {
        let format = Format::Int4(Int4 { mode: Int4Mode::Plain, group: Group::Of32, scales: DType::F16 });
        Matrix::new(format, rows, 32, vec![0x11; rows * 16]).unwrap()
    }

    #[test]
    fn the_activation_comes_between_the_bias_and_the_residual() {
        let (weight, bias, residual) = (ones(2), Some(&[-40.0, 1.0][..]), Some(&[-2.0, 4.0][..]));
        let product = Product { weight: &weight, x: &[1.0; 32], bias, activation: Some(Activation::Relu), residual };
        assert_eq!(product.reference().error(&[-2.0, 37.0]), 0.0);
    }

    #[test]
    fn activations_have_their_known_values() {
        assert!((activate(Activation::Silu, 1.0) - 0.731_058_578_6).abs() < 1e-9);
        assert!((activate(Activation::Gelu, 1.0) - 0.841_191_990_6).abs() < 1e-9);
    }

    #[test]
    fn a_small_token_counts_alone_from_64_outputs_on() {
        let x = [[1.0; 32], [1024.0; 32]].concat();
        let error = |n| Product::new(&ones(n), &x).reference().error(&[vec![48.0; n], vec![32768.0; n]].concat());
        assert_eq!(error(64), 0.5);
        assert!((error(63) - 0.5 / 1024.0).abs() < 1e-9);
    }

    #[test]
    fn a_sample_judges_its_own_rows_but_no_nan_passes() {
        let reference = Product::new(&ones(3), &[1.0; 32]).reference_for_rows([2]);
        assert_eq!(reference.error(&[0.0, 0.0, 40.0]), 0.25);
        assert_eq!(reference.error(&[f32::NAN, 32.0, 32.0]), f64::INFINITY);
        assert_eq!(Product::new(&ones(1), &[f32::NAN; 32]).reference().error(&[0.0]), f64::INFINITY);
    }

    #[test]
    fn only_zero_matches_zero() {
        let reference = Product::new(&ones(1), &[0.0; 32]).reference();
        assert_eq!((reference.error(&[-0.0]), reference.error(&[1e-30])), (0.0, f64::INFINITY));
    }
}
