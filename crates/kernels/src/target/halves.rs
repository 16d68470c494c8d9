//! Arithmetic on pairs of halves, each pair in a word. Off CUDA they are f16, on a GPU that has it.

use super::Target;
use crate::ptx;
use cubecl::prelude::*;
use half::f16;
use kukri_formats::DType;

type Pair = Vector<f16, Const<2>>;
type Floats = Vector<f32, Const<2>>;

#[cube]
pub fn fma_pairs(a: u32, b: u32, c: u32, #[comptime] half: DType, #[comptime] target: Target) -> u32 {
    if comptime![target == Target::Cuda] {
        ptx::fma_pairs(a, b, c, half)
    } else {
        u32::reinterpret(fma(Pair::reinterpret(a), Pair::reinterpret(b), Pair::reinterpret(c)))
    }
}

#[cube]
pub fn mul_pairs(a: u32, b: u32, #[comptime] half: DType, #[comptime] target: Target) -> u32 {
    if comptime![target == Target::Cuda] {
        ptx::mul_pairs(a, b, half)
    } else {
        u32::reinterpret(Pair::reinterpret(a) * Pair::reinterpret(b))
    }
}

/// One half of a pair in both places.
#[cube]
pub fn splat(pair: u32, #[comptime] index: u32, #[comptime] target: Target) -> u32 {
    if comptime![target == Target::Cuda] {
        ptx::splat(pair, index)
    } else {
        u32::reinterpret(Pair::new(Pair::reinterpret(pair).extract(comptime![index as usize])))
    }
}

/// As [`super::narrow_pair`], in one instruction. A portable driver may round ties otherwise.
#[cube]
pub fn pair_of(first: f32, second: f32, #[comptime] half: DType, #[comptime] target: Target) -> u32 {
    if comptime![target == Target::Cuda] {
        ptx::narrow_pair(first, second, half)
    } else {
        let mut floats = Floats::new(first);
        floats.insert(1usize, second);
        u32::reinterpret(Pair::cast_from(floats))
    }
}

/// One f16 of a pair, on a portable GPU.
#[cube]
pub fn half_of(pair: u32, #[comptime] index: usize) -> f32 {
    f32::cast_from(Pair::reinterpret(pair).extract(index))
}
