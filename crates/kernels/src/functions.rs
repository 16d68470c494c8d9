//! Small functions that kernels of every family share.

use crate::Target;
use crate::target::as_computed;
use crate::target::math::{exp, logistic_base_2, reciprocal};
use cubecl::prelude::*;
use kukri_ops::Activation;
use kukri_ops::layer::{LOG_SERIES, TANH_SERIES, TANH_SERIES_END, Unary};
use std::f32::consts::LOG2_E;

#[cube]
pub fn activate(x: f32, #[comptime] activation: Activation, #[comptime] target: Target) -> f32 {
    if comptime![activation.sigmoid_gate().is_some()] {
        let (linear, cubic) = comptime![activation.sigmoid_gate().unwrap()];
        let mut slope = comptime![-linear * LOG2_E].runtime();
        if comptime![cubic != 0.0] {
            slope += x * x * comptime![-cubic * LOG2_E];
        }
        x * logistic_base_2(x * slope, target)
    } else {
        select(x < 0.0, 0f32, as_computed(x, target))
    }
}

#[cube]
pub fn unary(x: f32, #[comptime] function: Unary, #[comptime] target: Target) -> f32 {
    match function {
        Unary::Activate(activation) => activate(x, activation, target),
        Unary::Sigmoid => logistic_base_2(x * comptime![-LOG2_E], target),
        Unary::Tanh => {
            let far = fma(logistic_base_2(x * comptime![2.0 * LOG2_E], target), -2f32, 1f32);
            select(f32::abs(x) < TANH_SERIES_END, x * series(x * x, comptime![TANH_SERIES.to_vec()]), far)
        }
        Unary::Softplus => {
            let small = exp(-f32::abs(x), target);
            let s = small * reciprocal(small + 2f32, target);
            fma(s, series(s * s, comptime![LOG_SERIES.to_vec()]), max(x, 0f32))
        }
        Unary::Exp => exp(x, target),
        Unary::Negate => -x,
    }
}

#[cube]
fn series(x: f32, #[comptime] coefficients: Vec<f32>) -> f32 {
    let last = comptime![coefficients.len() - 1];
    let mut sum = comptime![coefficients[last]].runtime();
    #[unroll]
    for i in 0..last {
        sum = fma(sum, x, comptime![coefficients[last - 1 - i]]);
    }
    sum
}

#[cube]
pub fn zeros(#[comptime] count: usize) -> Array<f32> {
    let mut array = Array::<f32>::new(count);
    #[unroll]
    for index in 0..count {
        array[index] = 0f32;
    }
    array
}
