//! From floats, or from a user's own codes, to a format's bytes.

use crate::description::{BlockMut, Description, FloatKind, Home};
use crate::{Error, Format, Int4, Int4Mode, Matrix, Result};
use rayon::prelude::*;

/// A group's scale and offset. A format stores those that it has.
type Factors = [f32; 2];

impl Matrix<'static> {
    /// Quantizes row-major, finite values to Q4_0, Q8_0 or int4.
    pub fn quantize(format: Format, rows: usize, columns: usize, values: &[f32]) -> Result<Self> {
        check_count("values", rows, columns, values.len())?;
        Matrix::quantize_with(format, rows, columns, |index| values[index])
    }

    /// Quantizes the values that `value_at` gives for each row-major index.
    pub(crate) fn quantize_with(
        format: Format,
        rows: usize,
        columns: usize,
        value_at: impl Fn(usize) -> f32 + Sync,
    ) -> Result<Self> {
        let quantizer = Quantizer::of(format)?;
        encode(format, rows, columns, |row, codes, factors| {
            let values: Vec<f32> = (row * columns..(row + 1) * columns).map(&value_at).collect();
            if let Some(column) = values.iter().position(|value| !value.is_finite()) {
                return Err(Error::NonFinite { row, column, value: values[column] });
            }
            let group_len = columns / factors.len();
            for ((values, codes), factors) in values.chunks(group_len).zip(codes.chunks_mut(group_len)).zip(factors) {
                *factors = quantizer.fit(values, codes);
            }
            Ok(())
        })
    }

    /// Builds int4 weights from N x K codes, from -8 to 7, and a scale and a zero for each group, all row-major.
    ///
    /// Scales and zeros are rounded to the format's type; those that the mode lacks must be empty.
    pub fn from_int4(
        int4: Int4,
        rows: usize,
        columns: usize,
        codes: &[i8],
        scales: &[f32],
        zeros: &[f32],
    ) -> Result<Self> {
        let format = Format::Int4(int4);
        format.row_bytes(columns)?;
        let description = format.description();
        let groups = groups_in_row(&description, columns);
        check_count("codes", rows, columns, codes.len())?;
        check_count("scales", rows, description.scale.map_or(0, |_| groups), scales.len())?;
        check_count("zeros", rows, description.offset.map_or(0, |_| groups), zeros.len())?;
        encode(format, rows, columns, |row, row_codes, row_factors| {
            row_codes.copy_from_slice(&codes[row * columns..][..columns]);
            if let Some(column) = row_codes.iter().position(|code| !(-8..=7).contains(code)) {
                return Err(Error::Code { row, column, code: row_codes[column] });
            }
            for (group, factors) in (row * groups..).zip(row_factors) {
                *factors = [scales, zeros].map(|given| given.get(group).copied().unwrap_or_default());
            }
            Ok(())
        })
    }
}

fn check_count(what: &'static str, rows: usize, per_row: usize, actual: usize) -> Result<()> {
    let expected = rows as u128 * per_row as u128;
    if expected == actual as u128 { Ok(()) } else { Err(Error::Count { what, expected, actual }) }
}

fn groups_in_row(description: &Description, columns: usize) -> usize {
    if description.row_header_bytes > 0 { 1 } else { columns / description.block_len as usize }
}

/// Builds a matrix whose rows' codes and factors come from `choose`. The error is that of the first bad row.
fn encode(
    format: Format,
    rows: usize,
    columns: usize,
    choose: impl Fn(usize, &mut [i8], &mut [Factors]) -> Result<()> + Sync,
) -> Result<Matrix<'static>> {
    let description = format.description();
    let (mut bytes, row_bytes) = format.zeroed(rows, columns)?;
    let encode_row = |row, bytes: &mut [u8]| {
        let mut codes = vec![0; columns];
        let mut factors = vec![[0.0; 2]; groups_in_row(&description, columns)];
        choose(row, &mut codes, &mut factors)?;
        write_row(&description, row, &codes, &factors, bytes)
    };
    match bytes.par_chunks_mut(row_bytes).enumerate().find_map_first(|(row, bytes)| encode_row(row, bytes).err()) {
        Some(error) => Err(error),
        None => Matrix::new(format, rows, columns, bytes),
    }
}

fn write_row(description: &Description, row: usize, codes: &[i8], factors: &[Factors], bytes: &mut [u8]) -> Result<()> {
    let (row_header, blocks) = bytes.split_at_mut(description.row_header_bytes as usize);
    let blocks = blocks.chunks_mut(description.block_bytes as usize);
    for (position, (bytes, codes)) in blocks.zip(codes.chunks(description.block_len as usize)).enumerate() {
        let block = &mut BlockMut { row_header, bytes };
        for (index, &code) in (0..).zip(codes) {
            description.code.write(block, index, code.into());
        }
        for (which, float) in description.factors().map(|factor| factor.float).enumerate() {
            let value = factors[if float.bits.home == Home::Block { position } else { 0 }][which];
            float.write(block, 0, value);
            if let (FloatKind::Ieee(dtype), false) = (float.kind, float.read(block.as_block(), 0).is_finite()) {
                return Err(Error::Scale { row, value, dtype });
            }
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
enum Quantizer {
    Q4_0,
    Q8_0,
    Int4(Int4),
}

impl Quantizer {
    fn of(format: Format) -> Result<Quantizer> {
        match format {
            Format::Q4_0 => Ok(Quantizer::Q4_0),
            Format::Q8_0 => Ok(Quantizer::Q8_0),
            Format::Int4(int4) => Ok(Quantizer::Int4(int4)),
            _ => Err(Error::NoQuantizer(format)),
        }
    }

    /// Chooses one group's codes and factors.
    fn fit(self, values: &[f32], codes: &mut [i8]) -> Factors {
        match self {
            // ggml's bits depend on its order of operations: multiply by the inverse of the unrounded scale.
            Quantizer::Q4_0 => {
                let scale = first_largest(values, f32::abs) / -8.0;
                let inverse = inverse(scale);
                fill(codes, values, |value| ((value * inverse + 8.5) as i8).min(15) - 8);
                [scale, 0.0]
            }
            Quantizer::Q8_0 => {
                let scale = first_largest(values, f32::abs).abs() / 127.0;
                let inverse = inverse(scale);
                fill(codes, values, |value| (value * inverse).round() as i8);
                [scale, 0.0]
            }
            // The factors are rounded first, so that each code is the nearest for the grid that is stored.
            Quantizer::Int4(Int4 { mode, scales: dtype, .. }) => {
                let factors @ [scale, zero] = match mode {
                    Int4Mode::Plain => [1.0, 0.0],
                    Int4Mode::Scaled => [first_largest(values, f32::abs) / -8.0, 0.0],
                    Int4Mode::Affine => {
                        let (low, high) = (first_largest(values, |value| -value), first_largest(values, |value| value));
                        let scale = (high - low) / 15.0;
                        [scale, low + 8.0 * dtype.round(scale)]
                    }
                };
                let (scale, zero) = (dtype.round(scale), dtype.round(zero));
                let nearest = |value: f32| (((value - zero) / scale).round_ties_even() as i8).clamp(-8, 7);
                fill(codes, values, |value| if scale == 0.0 { 0 } else { nearest(value) });
                factors
            }
        }
    }
}

fn fill(codes: &mut [i8], values: &[f32], code_of: impl Fn(f32) -> i8) {
    codes.iter_mut().zip(values).for_each(|(code, &value)| *code = code_of(value));
}

/// The first value with the largest key. `f32::max` may return either of two zeros, which would vary the bits.
fn first_largest(values: &[f32], key: impl Fn(f32) -> f32) -> f32 {
    values.iter().fold(values[0], |best, &value| if key(value) > key(best) { value } else { best })
}

/// Zero for a scale too small to invert, which is zero in f16 too.
fn inverse(scale: f32) -> f32 {
    Some(1.0 / scale).filter(|inverse| inverse.is_finite()).unwrap_or(0.0)
}
