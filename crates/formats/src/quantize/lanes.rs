//! Arithmetic that the compiler vectorizes on every processor, with the same bits on each.
//!
//! `f32::max`, `round` and `as` are calls or several instructions on plain x86-64, so these stand in for them.

use std::array::from_fn;

/// Adding this to a float below 2²² rounds it to an integer, which the sum's low bits then hold.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

const LANES: usize = 8;
type Lanes = [f32; LANES];

/// Runs `work`, and all that is inlined into it, on the widest vectors. Rust never fuses or reorders, so the bits stay.
#[inline(always)]
pub fn widest<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        #[target_feature(enable = "avx2,f16c")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has both.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// `b` where `a` is NaN.
#[inline(always)]
pub fn min(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

/// `b` where `a` is NaN.
#[inline(always)]
pub fn max(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// The integer from `low` to `high` that is nearest to `value`, with ties to even.
#[inline(always)]
pub fn nearest(value: f32, [low, high]: [f32; 2]) -> f32 {
    min(max(value, low), high) + ROUNDER - ROUNDER
}

/// Rounds towards zero, to an integer of at most `limit` in magnitude. NaN becomes `-limit`.
#[inline(always)]
pub fn truncate(value: f32, limit: u16) -> i32 {
    // SAFETY: the clamped value is no NaN, and within the range of a u16 or its negative.
    unsafe { min(max(value, -f32::from(limit)), limit.into()).to_int_unchecked() }
}

/// Sets each code to the low byte of what `code_of` gives for its value.
#[inline(always)]
pub fn fill(codes: &mut [u8], values: &[f32], code_of: impl Fn(f32) -> i32) {
    for (codes, values) in codes.as_chunks_mut::<16>().0.iter_mut().zip(values.as_chunks::<16>().0) {
        *codes = from_fn(|i| code_of(values[i]) as u8);
    }
}

/// The unsigned code that is [`nearest`] to `value`.
#[inline(always)]
pub fn nearest_code(value: f32, [low, high]: [f32; 2]) -> i32 {
    (min(max(value, low), high) + ROUNDER).to_bits() as i32 - (low + ROUNDER).to_bits() as i32
}

/// Folds `term` of each value, in lanes. There is a positive multiple of [`LANES`] values.
#[inline(always)]
pub fn fold(values: &[f32], term: impl Fn(f32) -> f32, merge: impl Fn(f32, f32) -> f32) -> f32 {
    let chunks = values.as_chunks::<LANES>().0;
    let step = |all: Lanes, chunk: &Lanes| from_fn(|lane| merge(all[lane], term(chunk[lane])));
    let all = chunks[1..].iter().fold(chunks[0].map(&term), step);
    let half: [f32; 4] = from_fn(|lane| merge(all[lane], all[lane + 4]));
    merge(merge(half[0], half[2]), merge(half[1], half[3]))
}

#[inline(always)]
pub fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |all, value| all & (value.abs() <= f32::MAX))
}

/// The least and the greatest of some finite values. Of two zeros, the first counts: their signs reach the bytes.
#[inline(always)]
pub fn extremes(values: &[f32]) -> [f32; 2] {
    let settle = |extreme: f32| if extreme == 0.0 { first_of_size(values, 0.0) } else { extreme };
    [settle(fold(values, |value| value, min)), settle(fold(values, |value| value, max))]
}

/// The first of the finite values with the largest magnitude.
#[inline(always)]
pub fn peak(values: &[f32]) -> f32 {
    let [low, high] = extremes(values);
    if high == -low { first_of_size(values, high.abs()) } else { [low, high][usize::from(high > -low)] }
}

#[cold]
fn first_of_size(values: &[f32], magnitude: f32) -> f32 {
    values.iter().copied().find(|value| value.abs() == magnitude).unwrap_or(magnitude)
}

/// Zero for a scale too small to invert, which is zero in f16 too.
#[inline(always)]
pub fn inverse(scale: f32) -> f32 {
    Some(1.0 / scale).filter(|inverse| inverse.is_finite()).unwrap_or(0.0)
}
