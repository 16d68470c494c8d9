//! Decides which tokens need their remainder, what rounding to int8 lost, multiplied as well.
//!
//! Rounding costs a token 5e-3 of its result on average. Where a few directions hold most of a weight's energy, as in
//! an embedding table, nothing averages: a token nearly orthogonal to them has a small result but the usual error.

use super::int8::Quantized;
use super::kernels::Int8;
use super::layout::CHUNK;
use super::memory::zeroed;
use super::pool::{Crew, Turn};
use super::simd::{LANES, Lanes};
use super::weights::{Scratch, Weights};
use crate::Result;
use std::array::from_fn;
use std::sync::atomic::{AtomicBool, Ordering};

/// A token and its remainder, side by side in a tile.
pub const LIMBS: usize = 2;

/// The logarithm of a token's error varies by 1/√rank, so from here on the bound of 1e-2 is over 5 deviations away.
const SAFE_RANK: f64 = 80.0;
/// The error that a token may have on the sample, which leaves room for the other rows to differ.
const SAFE_ERROR: f64 = 7e-3;
/// The panels that stand for the whole weight.
const SAMPLE_PANELS: usize = 32;
/// Below this, trying tokens on the sample would cost about as much as it saves.
const MIN_PANELS_TO_TRY: usize = 8 * SAMPLE_PANELS;
/// With fewer outputs the bound is on all tokens together, and that does average.
const MIN_ROWS: usize = 64;
/// Enough random tokens to estimate a rank near [`SAFE_RANK`] to a tenth.
const PROBES: usize = 32;
/// The panels times tokens of a tile from which the remainders cost several times what the probes do.
const MIN_WORK_TO_PROBE: usize = 4 * SAMPLE_PANELS * PROBES;
/// Up to this many tokens, each is promised the bits that it has alone.
const DRAFT: usize = 16;

/// For each matrix, whether its effective rank is too low; nothing where that cannot matter.
pub fn anisotropy(weights: &Weights, turn: &Turn) -> Result<Vec<bool>> {
    let Some(int8) = weights.kernels.int8.as_ref().filter(|_| weights.view.rows() >= MIN_ROWS) else {
        return Ok(Vec::new());
    };
    let probes = probes(weights, int8)?;
    let judge = |matrix, crew| Sample { weights, int8, matrix }.has_low_rank(&probes, crew);
    if weights.view.matrices() == 1 {
        return Ok(vec![judge(0, Crew::All(turn))]);
    }
    let verdicts: Vec<_> = (0..weights.view.matrices()).map(|_| AtomicBool::new(false)).collect();
    turn.for_each(verdicts.len(), |matrix| verdicts[matrix].store(judge(matrix, Crew::Alone), Ordering::Relaxed));
    Ok(verdicts.into_iter().map(AtomicBool::into_inner).collect())
}

/// A tile of random tokens.
fn probes(weights: &Weights, int8: &Int8) -> Result<Vec<Quantized>> {
    let mut probes = zeroed::<Quantized>(weights.view.columns() / CHUNK * PROBES)?;
    let mut limbs = zeroed::<Quantized>(PROBES * LIMBS)?;
    for (chunk, out) in probes.chunks_exact_mut(PROBES).enumerate() {
        let values: [[f32; CHUNK]; PROBES] =
            from_fn(|probe| from_fn(|column| scramble((chunk * PROBES + probe) * CHUNK + column) as i32 as f32 / 2e9));
        weights.kernels.common.quantize(int8.rounding, &values, &mut limbs, LIMBS, true);
        // Remainders do not meet a group's middle, so weights that merely lean to one side do not count.
        out.iter_mut().zip(limbs.chunks_exact(LIMBS)).for_each(|(out, limbs)| *out = limbs[1]);
    }
    Ok(probes)
}

/// Some fixed rows of one matrix.
pub struct Sample<'a> {
    pub weights: &'a Weights<'a>,
    pub int8: &'a Int8,
    pub matrix: usize,
}

impl Sample<'_> {
    /// Whether a tile's tokens are prepared with their remainders, in a product of `m` tokens.
    ///
    /// Nothing is known of raw blocks, so they are probed if that pays, and otherwise assumed to need it.
    pub fn needs_remainders(&self, m: usize, tile_tokens: usize, crew: Crew) -> Result<bool> {
        let Sample { weights, int8, matrix } = *self;
        let is_worth_probing = m > DRAFT && tile_tokens * weights.panel_count() >= MIN_WORK_TO_PROBE;
        Ok(match weights.is_anisotropic(matrix) {
            _ if weights.view.rows() < MIN_ROWS => false,
            Some(verdict) => verdict,
            None => !is_worth_probing || self.has_low_rank(&probes(weights, int8)?, crew),
        })
    }

    /// Whether the effective rank, (Σσ²)² / Σσ⁴, is too low. Not so if the sample is zero or not finite.
    fn has_low_rank(&self, probes: &[Quantized], crew: Crew) -> bool {
        // On average, and up to a common factor, a result times itself is Σσ², and times another it is ±√Σσ⁴.
        let results = self.multiply(probes, crew);
        let energy = results.iter().map(|a| dot(a, a)).sum::<f64>() / PROBES as f64;
        let pairs =
            results.iter().enumerate().flat_map(|(index, a)| results[..index].iter().map(|b| dot(a, b).powi(2)));
        let overlap = pairs.sum::<f64>() / (PROBES * (PROBES - 1) / 2) as f64;
        energy * energy < SAFE_RANK * overlap
    }

    /// Drops from a tile the remainders that are not needed, and returns how many limbs each token is left with.
    ///
    /// Each token is judged alone, so its result does not depend on its company.
    pub fn prune(&self, tile: &mut Vec<Quantized>, tokens: usize, crew: Crew) -> Vec<usize> {
        if self.weights.panel_count() < MIN_PANELS_TO_TRY {
            return vec![LIMBS; tokens];
        }
        let needed = |[result, error]: &[Vec<f32>; LIMBS]| dot(error, error) > SAFE_ERROR.powi(2) * dot(result, result);
        let results = self.multiply(tile, crew);
        let limbs: Vec<_> = results.as_chunks().0.iter().map(|token| if needed(token) { LIMBS } else { 1 }).collect();
        let mut kept = limbs.iter().flat_map(|&count| (0..LIMBS).map(move |limb| limb < count)).cycle();
        tile.retain(|_| kept.next() == Some(true));
        limbs
    }

    /// The results of each of a tile's limbs.
    fn multiply(&self, tile: &[Quantized], crew: Crew) -> Vec<Vec<f32>> {
        let Sample { weights, int8, matrix } = *self;
        let (width, count) = (tile.len() / (weights.view.columns() / CHUNK), weights.panel_count().min(SAMPLE_PANELS));
        let mut sums = vec![Lanes::default(); count * width];
        crew.for_each_of(sums.chunks_exact_mut(width).enumerate(), |(stretch, sums)| {
            let [start, end] = [stretch, stretch + 1].map(|stretch| stretch * weights.panel_count() / count);
            // Even steps could meet the same rows of every attention head.
            let index = start + scramble(stretch) as usize % (end - start);
            int8.family.multiply(weights.panel(matrix, index, &mut Scratch::default()), tile, sums);
        });
        (0..width).map(|limb| sums[limb..].iter().step_by(width).flat_map(|sums| sums.0).collect()).collect()
    }
}

/// In f64, where no square of a finite result overflows.
fn dot(a: &[f32], b: &[f32]) -> f64 {
    // Independent sums let the loop vectorize.
    let mut sums = [0.0; LANES];
    for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
        sums = from_fn(|lane| sums[lane] + f64::from(a[lane]) * f64::from(b[lane]));
    }
    sums.iter().sum()
}

/// Random bits that no release of a library can change: the finalizer of MurmurHash3.
fn scramble(index: usize) -> u32 {
    let mix = |bits: u32, shift: u32| bits ^ bits >> shift;
    mix(mix(mix(index as u32, 16).wrapping_mul(0x85eb_ca6b), 13).wrapping_mul(0xc2b2_ae35), 16)
}
