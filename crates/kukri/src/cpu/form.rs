//! The forms in which a tile's tokens meet a matrix.

use super::decode::Panel;
use super::int16::{self, Stretch};
use super::kernels::Kernels;
use super::layout::CHUNK;
use super::quantize::{Quantized, Rounding};
use super::scratch::Vectors;
use bytemuck::{cast_slice, cast_slice_mut};

/// A token becomes operands of [`Form::columns`] columns. A tile has every limb's first operand, then their second...
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// The products of a token's limbs add up to its own.
    Int8 {
        rounding: Rounding,
        limbs: usize,
    },
    Int16,
    F32,
}

impl Form {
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
            Form::F32 => size_of::<[f32; CHUNK]>(),
        };
        bytes / size_of::<u32>()
    }

    /// Fills `out` from the same whole operands' columns of each token.
    pub fn prepare(self, kernels: &Kernels, rows: &[&[f32]], out: &mut [u32]) {
        match self {
            Form::Int8 { rounding, .. } => kernels.common.quantize(rounding, &interleaved(rows), cast_slice_mut(out)),
            Form::Int16 => kernels.common.round_to_int16(&interleaved(rows), cast_slice_mut(out)),
            Form::F32 => {
                let chunks = interleaved::<CHUNK>(rows);
                cast_slice_mut(out).as_chunks_mut().0.iter_mut().zip(chunks).for_each(|(out, chunk)| *out = *chunk);
            }
        }
    }

    /// Adds the panel's product with each limb to `sums`.
    pub fn multiply(self, kernels: &Kernels, panel: Panel, mut x: &[u32], sums: &mut [f32]) {
        let (common, limbs) = (&kernels.common, sums.len() / kernels.lanes);
        let mut operands_for = |chunks: &[f32]| {
            let operands = (chunks.len() / kernels.lanes).div_ceil(self.columns()) * limbs;
            x.split_off(..operands * self.words()).expect("x has K columns")
        };
        match self {
            Form::Int8 { .. } => {
                kernels.int8.as_ref().expect("they gave the rounding").family.multiply(panel, cast_slice(x), sums)
            }
            Form::Int16 => {
                kernels.expand(panel, |chunks| common.accumulate_int16(chunks, cast_slice(operands_for(chunks)), sums))
            }
            Form::F32 => {
                let mut compensations = Vectors::zeroed(sums.len());
                kernels.expand(panel, |chunks| {
                    common.accumulate(chunks, cast_slice(operands_for(chunks)), sums, &mut compensations)
                });
            }
        }
    }
}

/// Every row's first `N` values, then their second..., so that a kernel reads the tokens in one stream.
fn interleaved<'a, const N: usize>(rows: &[&'a [f32]]) -> Vec<&'a [f32; N]> {
    let mut runs = Vec::with_capacity(rows[0].len() / N * rows.len());
    (0..rows[0].len() / N).for_each(|run| runs.extend(rows.iter().map(|row| &row.as_chunks().0[run])));
    runs
}
