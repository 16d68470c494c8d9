//! The dense products in f64, the measure of error against them, and the bounds that every backend must meet.

use super::GemmOptions;
use crate::reference::{activate, rounding};
use kukri_formats::DType;

/// The sum of the products, in f64.
pub fn dot(x: &[f32], y: &[f32]) -> f64 {
    crate::reference::dot(x, y)
}

/// The Euclidean norm, in f64.
pub fn nrm2(x: &[f32]) -> f64 {
    dot(x, x).sqrt()
}

/// One value of a product, from a row of A, a column of B, what C held, and the bias.
pub fn output(options: &GemmOptions, row: &[f32], column: &[f32], c: f32, bias: f32) -> f64 {
    let term = |factor: f32, value: f64| if factor == 0.0 { 0.0 } else { f64::from(factor) * value };
    let sum = term(options.alpha, dot(row, column)) + term(options.beta, c.into()) + f64::from(bias);
    options.activation.map_or(sum, |activation| activate(activation, sum))
}

/// One value of an int8 product, which wraps around.
pub fn int8_output(row: &[i8], column: &[i8], c: i32) -> i32 {
    row.iter().zip(column).fold(c, |sum, (&a, &b)| sum.wrapping_add(i32::from(a) * i32::from(b)))
}

/// ‖y − ref‖ / ‖ref‖ over the whole output. It is infinite, never NaN, if a value is not finite.
///
/// # Panics
/// If the lengths differ.
pub fn error(y: &[f32], expected: &[f64]) -> f64 {
    assert_eq!(y.len(), expected.len(), "the output needs a value for each of the reference's");
    let difference: f64 = y.iter().zip(expected).map(|(&y, expected)| (f64::from(y) - expected).powi(2)).sum();
    match (difference / expected.iter().map(|value| value * value).sum::<f64>()).sqrt() {
        _ if difference == 0.0 => 0.0,
        error if error.is_nan() => f64::INFINITY,
        error => error,
    }
}

/// The largest [`error`] allowed for an output of type `y`, where terms do not cancel more than random ones do.
pub fn error_bound(y: DType, tf32: bool) -> f64 {
    rounding(y) + if tf32 { 2e-3 } else { 1e-5 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Activation;

    #[test]
    fn the_activation_comes_last_and_a_factor_of_zero_hides_its_operand() {
        let options = GemmOptions { alpha: 2.0, beta: -1.0, activation: Some(Activation::Relu), ..Default::default() };
        assert_eq!([3.0, 30.0].map(|c| output(&options, &[1.0, 2.0], &[3.0, 4.0], c, 0.5)), [19.5, 0.0]);
        let zeros = GemmOptions { alpha: 0.0, ..Default::default() };
        assert_eq!(output(&zeros, &[f32::NAN], &[1.0], f32::NAN, 0.5), 0.5);
    }

    #[test]
    fn no_nan_passes_and_only_zero_matches_zero() {
        assert_eq!(error(&[3.0, 5.0], &[3.0, 4.0]), 0.2);
        assert_eq!([f32::NAN, 1e-30, 0.0].map(|y| error(&[y], &[0.0])), [f64::INFINITY, f64::INFINITY, 0.0]);
    }
}
