//! The forms in which a tile's tokens meet a matrix, and the choice among them.

use super::bf16::{self, Pairs};
use super::decode::Panel;
use super::int16::{self, Stretch};
use super::kernels::Kernels;
use super::layout::CHUNK;
use super::pool::Crew;
use super::quantize::{Quantized, Rounding};
use super::refine::{self, DRAFT, Sample};
use super::weights::Weights;
use crate::{Precision, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use kukri_ops::LinearOp;

/// Enough tokens to hide the decoding of weights, and few enough that their activations stay near the core.
pub const TILE_TOKENS: usize = 64;
/// From this many tokens in a tile, it pays to round dense weights to integers.
const MIN_INT16_TOKENS: usize = 12;
/// And from this many, to expand quantized ones for a matrix unit.
const MIN_BF16_TOKENS: usize = 48;
const CHOSEN: &str = "a form is chosen among those that the kernels take";

/// A token becomes operands of [`Form::columns`] columns. A tile has every limb's first operand, then their second...
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// The products of a token's limbs add up to its own.
    Int8 {
        rounding: Rounding,
        limbs: usize,
    },
    Int16,
    Bf16,
    F32,
}

/// The tokens of one sequence.
fn sequence_len(op: &LinearOp) -> usize {
    if op.ids_offset.is_some() { op.batch[0].len } else { op.m() }
}

impl Form {
    /// The form that is not the same for few tokens, if the product may take one.
    fn of_prompts(op: &LinearOp, weights: &Weights) -> Option<Form> {
        let Kernels { int16, unit, .. } = weights.kernels;
        // Raw dense rows are often a cache, whose scores go on to an exponential.
        let int16 = (int16.is_some() && op.weight.raw_offset().is_none()).then_some(Form::Int16);
        let is_allowed = op.options.precision == Precision::Fast && sequence_len(op) > DRAFT;
        int16.or(unit.map(|_| Form::Bf16)).filter(|_| is_allowed)
    }

    /// A multiple of [`TILE_TOKENS`]. The forms of prompts spend longer on each weight.
    pub fn most_tile_tokens(op: &LinearOp, weights: &Weights) -> usize {
        match Form::of_prompts(op, weights) {
            Some(Form::Bf16) if weights.verdict(0).is_none_or(|verdict| verdict.takes_bf16) => 4 * TILE_TOKENS,
            Some(Form::Int16) => 2 * TILE_TOKENS,
            _ => TILE_TOKENS,
        }
    }

    /// For a tile of that many tokens. Where a sample comes with it, that judges which of their limbs to keep.
    pub fn choose<'a>(
        op: &LinearOp,
        weights: &'a Weights,
        matrix: usize,
        tokens: usize,
        crew: Crew,
    ) -> Result<(Form, Option<Sample<'a>>)> {
        let of_prompts = Form::of_prompts(op, weights);
        let Some(int8) = weights.kernels.int8.as_ref().filter(|_| op.options.precision == Precision::Fast) else {
            return Ok((of_prompts.filter(|_| tokens >= MIN_INT16_TOKENS).unwrap_or(Form::F32), None));
        };
        let sample = Sample { weights, int8, matrix };
        let verdict = sample.verdict(sequence_len(op), tokens, crew)?;
        let rounding = int8.limited.filter(|_| verdict.takes_limited).unwrap_or(int8.rounding);
        let rounded = |limbs| Form::Int8 { rounding, limbs };
        Ok(match of_prompts.filter(|_| verdict.takes_bf16 && tokens >= MIN_BF16_TOKENS) {
            Some(form) => (form, None),
            None if verdict.needs_remainders => (rounded(refine::LIMBS), sample.is_worth_trying().then_some(sample)),
            None => (rounded(1), None),
        })
    }

    pub fn limbs(self) -> usize {
        if let Form::Int8 { limbs, .. } = self { limbs } else { 1 }
    }

    pub fn columns(self) -> usize {
        if self == Form::Int16 { int16::COLUMNS } else { CHUNK }
    }

    /// Of one operand.
    pub fn words(self) -> usize {
        let bytes = match self {
            Form::Int8 { .. } => size_of::<Quantized>(),
            Form::Int16 => size_of::<Stretch>(),
            Form::Bf16 => size_of::<Pairs>(),
            Form::F32 => size_of::<[f32; CHUNK]>(),
        };
        bytes / size_of::<u32>()
    }

    /// Fills `out` from the same whole operands' columns of each token.
    pub fn prepare(self, kernels: &Kernels, rows: &[&[f32]], out: &mut [u32]) {
        match self {
            Form::Int8 { rounding, .. } => kernels.common.quantize(rounding, &interleaved(rows), cast_slice_mut(out)),
            Form::Int16 => kernels.int16.as_ref().expect(CHOSEN).round(&interleaved(rows), cast_slice_mut(out)),
            Form::Bf16 => kernels.unit.expect(CHOSEN).round_tokens(&interleaved(rows), cast_slice_mut(out)),
            Form::F32 => {
                let chunks = interleaved::<CHUNK>(rows);
                cast_slice_mut(out).as_chunks_mut().0.iter_mut().zip(chunks).for_each(|(out, chunk)| *out = *chunk);
            }
        }
    }

    /// Whether [`Form::multiply`] takes a task's panels together, and not each in turn.
    pub fn joins_panels(self) -> bool {
        self == Form::Bf16
    }

    /// Turns `sums`, which are zeros, into each panel's product with each limb.
    pub fn multiply(self, kernels: &Kernels, panels: &[Panel], x: &[u32], sums: &mut [f32]) {
        let panel = panels[0];
        match self {
            Form::Int8 { rounding, .. } => {
                kernels.int8.as_ref().expect(CHOSEN).family.multiply(rounding, panel, cast_slice(x), sums)
            }
            Form::Int16 => kernels.int16.as_ref().expect(CHOSEN).multiply(panel, cast_slice(x), sums),
            Form::Bf16 => {
                bf16::multiply(kernels.unit.expect(CHOSEN), kernels, panels, cast_slice(x), cast_slice_mut(sums))
            }
            Form::F32 => kernels.multiply_exactly(panel, cast_slice(x), sums),
        }
    }
}

/// Every row's first `N` values, then their second..., so that a kernel reads the tokens in one stream.
fn interleaved<'a, const N: usize>(rows: &[&'a [f32]]) -> Vec<&'a [f32; N]> {
    let mut runs = Vec::with_capacity(rows[0].len() / N * rows.len());
    (0..rows[0].len() / N).for_each(|run| runs.extend(rows.iter().map(|row| &row.as_chunks().0[run])));
    runs
}
