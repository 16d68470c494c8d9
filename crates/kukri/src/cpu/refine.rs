//! Decides which tokens need their remainder, what rounding to int8 lost, multiplied as well; see [`crate::rank`].

use super::kernels::Int8;
use super::layout::CHUNK;
use super::memory::zeroed;
use super::pool::{Crew, Turn};
use super::quantize::Quantized;
use super::scratch::Vectors;
use super::weights::{Scratch, Weights};
use crate::Result;
use crate::rank::{self, MIN_ROWS, PROBES, dot, is_low, scramble};
use std::array::from_fn;

/// A token and its remainder, side by side in a tile.
pub const LIMBS: usize = 2;

/// From here on the bound of 1e-2 is over 5 deviations away.
const SAFE_RANK: f64 = 80.0;
/// The same for bf16, whose usual error is 2.4e-3.
const SAFE_BF16_RANK: f64 = 16.0;
/// The same for [`Int8::limited`], whose usual error is 6.8e-3, takes a rank of 200. A sample has no more directions than
/// rows, so this many in it stand for 230 in a weight of [`MIN_ROWS_TO_LIMIT`].
const SAFE_LIMITED_RANK: f64 = 140.0;
const MIN_ROWS_TO_LIMIT: usize = 4 * SAMPLE_ROWS;
/// The error that a token may have on the sample, which leaves room for the other rows to differ.
const SAFE_ERROR: f64 = 7e-3;
/// The rows that stand for the whole weight.
const SAMPLE_ROWS: usize = 256;
/// Below this, trying tokens on the sample would cost about as much as it saves.
const MIN_ROWS_TO_TRY: usize = 8 * SAMPLE_ROWS;
/// The rows times tokens of a tile from which the remainders cost several times what the probes do.
const MIN_WORK_TO_PROBE: usize = 4 * SAMPLE_ROWS * PROBES;
/// Up to this many tokens, each is promised the bits that it has alone.
pub const DRAFT: usize = 16;
const UNKNOWN: Verdict = Verdict { needs_remainders: true, takes_limited: false, takes_bf16: false };

/// What a matrix's effective rank means for its tokens.
#[derive(Clone, Copy)]
pub struct Verdict {
    /// Some need more than int8.
    pub needs_remainders: bool,
    /// There is an [`Int8::limited`], and it is fine enough for all.
    pub takes_limited: bool,
    /// There is a matrix unit, and [`super::bf16`] is fine enough for all.
    pub takes_bf16: bool,
}

/// For each matrix; nothing where the rank cannot matter.
pub fn verdicts(weights: &Weights, turn: &Turn) -> Result<Vec<Verdict>> {
    let Some(int8) = weights.kernels.int8.as_ref().filter(|_| weights.view.rows() >= MIN_ROWS) else {
        return Ok(Vec::new());
    };
    let probes = probes(weights, int8)?;
    let judge = |matrix, crew| Sample { weights, int8, matrix }.probe(&probes, crew);
    if weights.view.matrices() == 1 {
        return Ok(vec![judge(0, Crew::All(turn))]);
    }
    let mut verdicts = vec![UNKNOWN; weights.view.matrices()];
    turn.for_each_of(verdicts.iter_mut().enumerate(), |(matrix, verdict)| *verdict = judge(matrix, Crew::Alone));
    Ok(verdicts)
}

/// A tile of random tokens, and one of their remainders.
fn probes(weights: &Weights, int8: &Int8) -> Result<[Vec<Quantized>; LIMBS]> {
    let chunks = weights.view.columns() / CHUNK;
    let (mut probes, mut limbs) = ([zeroed(chunks * PROBES)?, zeroed(chunks * PROBES)?], zeroed(PROBES * LIMBS)?);
    for chunk in 0..chunks {
        let values: [[f32; CHUNK]; PROBES] =
            from_fn(|probe| from_fn(|column| rank::probe_value((chunk * PROBES + probe) * CHUNK + column)));
        weights.kernels.common.quantize(int8.rounding, &values.each_ref(), &mut limbs);
        for (index, &limb) in limbs.iter().enumerate() {
            probes[index % LIMBS][chunk * PROBES + index / LIMBS] = limb;
        }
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
    /// For a tile in a product of `m` tokens.
    ///
    /// Nothing is known of raw blocks, so they are probed if that pays, and otherwise assumed to be the worst.
    pub fn verdict(&self, m: usize, tile_tokens: usize, crew: Crew) -> Result<Verdict> {
        let Sample { weights, int8, matrix } = *self;
        let is_worth_probing = m > DRAFT && tile_tokens * weights.view.rows() >= MIN_WORK_TO_PROBE;
        Ok(match weights.verdict(matrix) {
            _ if weights.view.rows() < MIN_ROWS => Verdict { needs_remainders: false, ..UNKNOWN },
            Some(verdict) => verdict,
            None if is_worth_probing => self.probe(&probes(weights, int8)?, crew),
            None => UNKNOWN,
        })
    }

    /// Whether [`Sample::prune`] saves more than it costs.
    pub fn is_worth_trying(&self) -> bool {
        self.weights.view.rows() >= MIN_ROWS_TO_TRY
    }

    /// Remainders do not meet a group's middle, so weights that merely lean to one side count only against bf16.
    fn probe(&self, [tokens, remainders]: &[Vec<Quantized>; LIMBS], crew: Crew) -> Verdict {
        let Sample { weights, int8, .. } = *self;
        let takes_bf16 = weights.kernels.unit.is_some() && !is_low(&self.multiply(tokens, crew), SAFE_BF16_RANK);
        let errors = self.multiply(remainders, crew);
        let takes_limited =
            int8.limited.is_some() && weights.view.rows() >= MIN_ROWS_TO_LIMIT && !is_low(&errors, SAFE_LIMITED_RANK);
        Verdict { needs_remainders: is_low(&errors, SAFE_RANK), takes_limited, takes_bf16 }
    }

    /// Closes a tile up over the remainders that are not needed, and returns how many limbs each token is left with.
    ///
    /// Each token is judged alone, so its result does not depend on its company.
    pub fn prune(&self, tile: &mut [Quantized], crew: Crew) -> Vec<usize> {
        let needed = |[result, error]: &[Vec<f32>; LIMBS]| dot(error, error) > SAFE_ERROR.powi(2) * dot(result, result);
        let results = self.multiply(tile, crew);
        let limbs: Vec<_> = results.as_chunks().0.iter().map(|token| if needed(token) { LIMBS } else { 1 }).collect();
        let firsts = (0..tile.len()).step_by(LIMBS).zip(limbs.iter().cycle());
        for (to, from) in firsts.flat_map(|(first, &count)| first..first + count).enumerate() {
            tile[to] = tile[from];
        }
        limbs
    }

    /// The results of each of a tile's limbs.
    fn multiply(&self, tile: &[Quantized], crew: Crew) -> Vec<Vec<f32>> {
        let Sample { weights, int8, matrix } = *self;
        let (width, lanes) = (tile.len() / (weights.view.columns() / CHUNK), weights.kernels.lanes);
        // A last panel that is not full repeats a row, which would pass for a dominant direction.
        let panels = weights.view.rows() / lanes;
        let count = panels.min(SAMPLE_ROWS / lanes);
        let mut sums = Vectors::zeroed(count * width * lanes);
        crew.for_each_of(sums.chunks_exact_mut(width * lanes).enumerate(), |(stretch, sums)| {
            let [start, end] = [stretch, stretch + 1].map(|stretch| stretch * panels / count);
            // Even steps could meet the same rows of every attention head.
            let index = start + scramble(stretch) as usize % (end - start);
            int8.family.multiply(int8.rounding, weights.panel(matrix, index, &mut Scratch::default()), tile, sums);
        });
        (0..width).map(|limb| Vec::from_iter(sums.chunks_exact(lanes).skip(limb).step_by(width)).concat()).collect()
    }
}
