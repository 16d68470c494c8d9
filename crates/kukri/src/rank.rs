//! Whether a weight's energy lies in so few directions that int8 activations are too coarse for it.
//!
//! Rounding costs a token 5e-3 or 6e-3 of its result on average. Where a few directions hold most of a weight's energy, as in
//! an embedding table, nothing averages: a token nearly orthogonal to them has a small result but the usual error.

use std::array::from_fn;

/// Enough random tokens to estimate a rank near 100 to a tenth.
pub const PROBES: usize = 32;
/// With fewer outputs the bound is on all tokens together, and that does average.
pub const MIN_ROWS: usize = 64;

/// A random token's value, within about ±1.
pub fn probe_value(index: usize) -> f32 {
    scramble(index) as i32 as f32 / 2e9
}

/// Whether the effective rank, (Σσ²)² / Σσ⁴, is under `safe_rank`, by the probes' results. Not so if they are zero
/// or not finite. The logarithm of a token's error varies by 1/√rank.
pub fn is_low(results: &[impl AsRef<[f32]>], safe_rank: f64) -> bool {
    // On average, and up to a common factor, a result times itself is Σσ², and times another it is ±√Σσ⁴.
    let product = |a: usize, b: usize| dot(results[a].as_ref(), results[b].as_ref());
    let energy = (0..PROBES).map(|a| product(a, a)).sum::<f64>() / PROBES as f64;
    let pairs = (0..PROBES).flat_map(|a| (0..a).map(move |b| product(a, b).powi(2)));
    energy * energy < safe_rank * pairs.sum::<f64>() / (PROBES * (PROBES - 1) / 2) as f64
}

/// Over whole runs of eight, and in f64, where no square of a finite result overflows.
pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    // Independent sums let the loop vectorize.
    const SUMS: usize = 8;
    let mut sums = [0.0; SUMS];
    for (a, b) in a.as_chunks::<SUMS>().0.iter().zip(b.as_chunks::<SUMS>().0) {
        sums = from_fn(|lane| sums[lane] + f64::from(a[lane]) * f64::from(b[lane]));
    }
    sums.iter().sum()
}

/// Random bits that no release of a library can change: the finalizer of MurmurHash3.
pub fn scramble(index: usize) -> u32 {
    let mix = |bits: u32, shift: u32| bits ^ bits >> shift;
    mix(mix(mix(index as u32, 16).wrapping_mul(0x85eb_ca6b), 13).wrapping_mul(0xc2b2_ae35), 16)
}
