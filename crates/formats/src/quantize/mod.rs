//! From floats, or from a user's own codes, to a format's bytes.
//!
//! A rule chooses the numbers of one span: the weights that share their floats, which are a block or a whole row.
//! Rules read their ranges from the description, and [`write`] puts the numbers where the description says.

mod lanes;
mod legacy;
pub mod levels;
mod nearest;
mod nested;
mod write;

use crate::description::{BlockMut, Description};
use crate::{DType, Error, Format, Int4, Matrix, Result};
use rayon::prelude::*;
use write::{Floats, Overflow, write_row};

impl Matrix<'static> {
    /// Quantizes row-major, finite values to a format that [has a quantizer](Format::has_quantizer).
    pub fn quantize(format: Format, rows: usize, columns: usize, values: &[f32]) -> Result<Self> {
        check_count("values", rows, columns, values.len())?;
        let rule = Rule::of(format)?;
        encode(format, rows, columns, |row, out| rule.quantize_finite(row, &values[row * columns..][..columns], out))
    }

    /// Quantizes the values that `value_at` gives for each row-major index.
    pub(crate) fn quantize_with(
        format: Format,
        rows: usize,
        columns: usize,
        value_at: impl Fn(usize) -> f32 + Sync,
    ) -> Result<Self> {
        let rule = Rule::of(format)?;
        encode(format, rows, columns, |row, out| {
            let values: Vec<f32> = (row * columns..(row + 1) * columns).map(&value_at).collect();
            rule.quantize_finite(row, &values, out)
        })
    }

    /// Quantizes one row into `out`, which has the row's size, on the calling thread.
    ///
    /// A block with a value that is not finite, or too large for its scale, gets weights that are not finite.
    /// Int4 in mode 0 has no scale to say so with.
    pub fn quantize_row(format: Format, values: &[f32], out: &mut [u8]) -> Result<()> {
        let rule = Rule::of(format)?;
        check_count("bytes", 1, format.row_bytes(values.len())?, out.len())?;
        rule.quantize(values, out);
        Ok(())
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
        let groups = columns / write::span_len(&description, columns);
        check_count("codes", rows, columns, codes.len())?;
        check_count("scales", rows, description.scale.map_or(0, |_| groups), scales.len())?;
        check_count("zeros", rows, description.offset.map_or(0, |_| groups), zeros.len())?;
        encode(format, rows, columns, |row, out| {
            let codes = &codes[row * columns..][..columns];
            if let Some(column) = codes.iter().position(|code| !(-8..=7).contains(code)) {
                return Err(Error::Code { row, column, code: codes[column] });
            }
            let overflow = write_row(&description, columns, out, |first, numbers, _| {
                numbers.iter_mut().zip(&codes[first..]).for_each(|(number, code)| *number = (code + 8) as u8);
                [scales, zeros].map(|given| given.get(row * groups + first / numbers.len()).copied().unwrap_or(0.0))
            });
            refuse(row, overflow)
        })
    }
}

impl Format {
    /// Whether [`Matrix::quantize`] writes this format: Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, Q4_K, Q5_K, Q6_K,
    /// int4, affine and the dense ones.
    pub fn has_quantizer(self) -> bool {
        Rule::of(self).is_ok()
    }
}

/// Chooses a span's unsigned codes and its floats from finite values. It writes any other integers itself.
type Fit = fn(&Description, &[f32], &mut [u8], &mut BlockMut) -> Floats;

#[derive(Clone, Copy)]
enum Rule {
    Dense(DType),
    Fit(Format, Fit),
}

impl Rule {
    fn of(format: Format) -> Result<Rule> {
        let fit = match format {
            Format::Dense(dtype) => return Ok(Rule::Dense(dtype)),
            Format::Q4_0 | Format::Q4_1 | Format::Q5_0 | Format::Q5_1 | Format::Q8_0 => legacy::fit,
            Format::IQ4_NL => levels::fit,
            Format::Q4_K | Format::Q5_K => nested::fit::<32, 8, true>,
            Format::Q6_K => nested::fit::<16, 16, false>,
            Format::Int4(_) | Format::Affine(_) => nearest::fit,
            _ => return Err(Error::NoQuantizer(format)),
        };
        Ok(Rule::Fit(format, fit))
    }

    /// Writes a row, and returns the first float that it could not store as a finite one.
    fn quantize(self, values: &[f32], out: &mut [u8]) -> Option<Overflow> {
        match self {
            Rule::Dense(dtype) => write::write_dense(dtype, values, out),
            Rule::Fit(format, fit) => {
                let description = format.description();
                write_row(&description, values.len(), out, |first, codes, block| {
                    let values = &values[first..][..codes.len()];
                    if lanes::all_finite(values) { fit(&description, values, codes, block) } else { [f32::NAN; 2] }
                })
            }
        }
    }

    fn quantize_finite(self, row: usize, values: &[f32], out: &mut [u8]) -> Result<()> {
        if !lanes::all_finite(values) {
            let column = values.iter().take_while(|value| value.is_finite()).count();
            return Err(Error::NonFinite { row, column, value: values[column] });
        }
        refuse(row, self.quantize(values, out))
    }
}

fn check_count(what: &'static str, rows: usize, per_row: usize, actual: usize) -> Result<()> {
    let expected = rows as u128 * per_row as u128;
    if expected == actual as u128 { Ok(()) } else { Err(Error::Count { what, expected, actual }) }
}

fn refuse(row: usize, overflow: Option<Overflow>) -> Result<()> {
    overflow.map_or(Ok(()), |Overflow { value, dtype }| Err(Error::Scale { row, value, dtype }))
}

/// Builds a matrix from its rows, in parallel. The error is that of the first bad row.
fn encode(
    format: Format,
    rows: usize,
    columns: usize,
    encode_row: impl Fn(usize, &mut [u8]) -> Result<()> + Sync,
) -> Result<Matrix<'static>> {
    let (mut bytes, row_bytes) = format.zeroed(rows, columns)?;
    match bytes.par_chunks_mut(row_bytes).enumerate().find_map_first(|(row, bytes)| encode_row(row, bytes).err()) {
        Some(error) => Err(error),
        None => Matrix::new(format, rows, columns, bytes),
    }
}
