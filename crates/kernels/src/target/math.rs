//! Functions that are good to a few units in the last place, and on CUDA take one instruction and no branch.

use super::Target;
use crate::ptx::{self, layer::special};
use cubecl::prelude::*;
use std::f32::consts::{LN_2, LOG2_E, TAU};

#[cube]
pub fn exp(x: f32, #[comptime] target: Target) -> f32 {
    if comptime![target == Target::Cuda] { special(x * LOG2_E, "ex2.approx.ftz") } else { f32::exp(x) }
}

/// `1 / (1 + 2^x)`.
#[cube]
pub fn logistic_base_2(x: f32, #[comptime] target: Target) -> f32 {
    if comptime![target == Target::Cuda] { ptx::logistic_base_2(x) } else { 1f32 / (1f32 + f32::exp(x * LN_2)) }
}

/// Of a number that is far from the ends of f32's range.
#[cube]
pub fn reciprocal(x: f32, #[comptime] target: Target) -> f32 {
    if comptime![target == Target::Cuda] { special(x, "rcp.approx.ftz") } else { 1f32 / x }
}

#[cube]
pub fn quotient(a: f32, b: f32, #[comptime] target: Target) -> f32 {
    if comptime![target == Target::Cuda] { ptx::layer::quotient(a, b) } else { a / b }
}

#[cube]
pub fn inverse_root(x: f32, #[comptime] target: Target) -> f32 {
    if comptime![target == Target::Cuda] { special(x, "rsqrt.approx") } else { f32::inverse_sqrt(x) }
}

/// The greater of two numbers, or NaN if either is.
#[cube]
pub fn max_or_nan(a: f32, b: f32, #[comptime] target: Target) -> f32 {
    if comptime![target == Target::Cuda] {
        ptx::layer::max_or_nan(a, b)
    } else {
        // By its bits, which a compiler's fast math cannot assume away.
        let is_nan = u32::reinterpret(b) & 0x7fff_ffff > comptime![f32::INFINITY.to_bits()];
        select(is_nan || b > a, b, a)
    }
}

/// Of about half a turn at most, either way.
#[cube]
pub fn sine(turns: f32, #[comptime] target: Target) -> f32 {
    if comptime![target == Target::Cuda] { special(turns * TAU, "sin.approx.ftz") } else { f32::sin(turns * TAU) }
}

#[cube]
pub fn cosine(turns: f32, #[comptime] target: Target) -> f32 {
    if comptime![target == Target::Cuda] { special(turns * TAU, "cos.approx.ftz") } else { f32::cos(turns * TAU) }
}
