//! The functions of one value that epilogues and layer operations share. None has a branch or a call.

use crate::Activation;
use kukri_ops::layer::{LOG_SERIES, TANH_SERIES, TANH_SERIES_END, Unary};
use std::f32::consts::{LN_2, LOG2_E};

#[inline(always)]
pub fn activate(activation: Activation, values: &mut [f32]) {
    match activation.sigmoid_gate() {
        // Not `max`, which would hide a NaN.
        None => update(values, |x| if x < 0.0 { 0.0 } else { x }),
        Some((a, b)) => update(
            values,
            #[inline(always)]
            |x| x / (1.0 + exp(-x * (a + b * x * x))),
        ),
    }
}

#[inline(always)]
pub fn unary(function: Unary, values: &mut [f32]) {
    match function {
        Unary::Activate(activation) => activate(activation, values),
        Unary::Sigmoid => update(values, sigmoid),
        Unary::Tanh => update(values, tanh),
        Unary::Softplus => update(values, softplus),
        Unary::Exp => update(values, exp),
        Unary::Negate => update(values, |x| -x),
    }
}

#[inline(always)]
pub fn update(values: &mut [f32], function: impl Fn(f32) -> f32) {
    for value in values {
        *value = function(*value);
    }
}

#[inline(always)]
pub fn join(values: &mut [f32], others: &[f32], function: impl Fn(f32, f32) -> f32) {
    for (value, &other) in values.iter_mut().zip(others) {
        *value = function(*value, other);
    }
}

/// Combines a power of two of values, which vectorizes where a running total cannot.
#[inline(always)]
pub fn by_halves(values: &mut [f32], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for level in (0..values.len().ilog2()).rev() {
        let (low, high) = values.split_at_mut(1 << level);
        join(low, high, &combine);
    }
    values[0]
}

/// To a few units in the last place. What would be under 2e-38 is zero.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    /// A sum with this has the nearest integer in its low bits.
    const ROUNDER: f32 = 12_582_912.0;
    /// So few bits of ln 2 that their products with an exponent are exact.
    const COARSE_LN_2: f32 = f32::from_bits(LN_2.to_bits() & !0xfff);
    const REST_OF_LN_2: f32 = (std::f64::consts::LN_2 - COARSE_LN_2 as f64) as f32;
    /// Twice the exponential's, which leaves room for an exponent of 128.
    const SERIES: [f32; 7] = [2.0, 2.0, 1.0, 1.0 / 3.0, 1.0 / 12.0, 1.0 / 60.0, 1.0 / 360.0];
    let x = x.clamp(-87.5, 89.0);
    let rounded = x * LOG2_E + ROUNDER;
    let exponent = rounded - ROUNDER;
    let half_power = f32::from_bits(rounded.to_bits().wrapping_add(126) << 23);
    series(x - exponent * COARSE_LN_2 - exponent * REST_OF_LN_2, SERIES) * half_power
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
fn tanh(x: f32) -> f32 {
    let (near, far) = (x * series(x * x, TANH_SERIES), 1.0 - 2.0 * sigmoid(-2.0 * x));
    if x.abs() < TANH_SERIES_END { near } else { far }
}

#[inline(always)]
fn softplus(x: f32) -> f32 {
    let small = exp(-x.abs());
    let s = small / (2.0 + small);
    s * series(s * s, LOG_SERIES) + x.max(0.0)
}

#[inline(always)]
fn series<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for index in (0..N - 1).rev() {
        sum = sum * x + coefficients[index];
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_close_over_its_whole_range() {
        for x in (-8600..=8870).map(|step| step as f32 / 100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 4e-7, "at {x}");
        }
        assert_eq!(
            [f32::NEG_INFINITY, -100.0, 0.0, 88.8, 1e30].map(exp),
            [0.0, 0.0, 1.0, f32::INFINITY, f32::INFINITY]
        );
        assert!(exp(f32::NAN).is_nan());
    }
}
