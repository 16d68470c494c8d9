//! Elementary functions of each lane. NaN gives NaN.

use super::Simd;
use std::f32::consts::{LN_2, LOG2_E};

/// eˣ, to a few ulps. It is zero below -88, and infinite from 88.4 up.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    let (power, excess) = split_exp(simd, simd.min(simd.splat(89.0), simd.max(simd.splat(-88.0), x)));
    simd.mul_add(power, excess, power)
}

/// To a few ulps, near zero too.
#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    // Beyond this it rounds to one.
    let x = simd.min(simd.splat(10.0), simd.max(simd.splat(-10.0), x));
    let (power, excess) = split_exp(simd, simd.add(x, x));
    let less_one = simd.mul_add(power, excess, simd.sub(power, simd.splat(1.0)));
    simd.div(less_one, simd.add(less_one, simd.splat(2.0)))
}

/// eˣ as `power · (1 + excess)`, with the nearest power of two.
#[inline(always)]
fn split_exp<S: Simd>(simd: S, x: S::Floats) -> (S::Floats, S::Floats) {
    /// Adding this rounds to an integer, and leaves it in the low bits with the bias of an exponent.
    const ROUNDER: f32 = ((3 << 22) + 127) as f32;
    /// ln 2 in two parts, the first so short that its products with exponents are exact.
    const LN_2_HIGH: f32 = f32::from_bits(LN_2.to_bits() & !0xfff);
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let rounded = simd.mul_add(x, simd.splat(LOG2_E), simd.splat(ROUNDER));
    let exponent = simd.sub(rounded, simd.splat(ROUNDER));
    let rest = simd.mul_add(exponent, simd.splat(-LN_2_LOW), simd.mul_add(exponent, simd.splat(-LN_2_HIGH), x));
    let mut series = simd.splat(1.0 / 720.0);
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0] {
        series = simd.mul_add(series, rest, simd.splat(1.0 / factorial));
    }
    (simd.f32_bits(simd.shift_left(simd.to_bits(rounded), 23)), simd.mul(series, rest))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::Portable;

    fn at(function: fn(Portable, [f32; 8]) -> [f32; 8], x: f32) -> f64 {
        function(Portable, Portable.splat(x))[0].into()
    }

    #[test]
    fn both_are_within_a_millionth() {
        for x in (-8700..8800).map(|step| step as f32 / 100.0).chain([1e-20, -3e-5]) {
            let exact = f64::from(x);
            assert!((at(exp, x) - exact.exp()).abs() <= 1e-6 * exact.exp(), "exp({x})");
            assert!((at(tanh, x) - exact.tanh()).abs() <= 1e-6 * exact.tanh().abs(), "tanh({x})");
        }
    }

    #[test]
    fn the_ends_are_exact() {
        assert_eq!([f32::NEG_INFINITY, 0.0, f32::INFINITY].map(|x| at(exp, x)), [0.0, 1.0, f64::INFINITY]);
        assert_eq!([f32::NEG_INFINITY, 0.0, f32::INFINITY].map(|x| at(tanh, x)), [-1.0, 0.0, 1.0]);
        assert!(at(exp, f32::NAN).is_nan() && at(tanh, f32::NAN).is_nan());
    }
}
