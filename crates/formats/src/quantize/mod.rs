//! From floats, or from a user's own codes, to a format's bytes.
//!
//! A rule chooses the numbers of one span: the weights that share their floats, which are a block or a whole row.
//! Rules read their ranges from the description, and one writer puts the numbers where the description says.

mod lanes;
mod legacy;
pub mod levels;
pub mod mix;
mod nearest;
mod nested;
mod write;

use crate::description::{BlockMut, Description};
use crate::{DType, Error, Format, Int4, Matrix, Result};
use rayon::prelude::*;
use write::{Floats, Overflow, write_dense, write_row};

impl Matrix<'static> {
    /// Quantizes row-major, finite values to a format that [has a quantizer](Format::has_quantizer).
    pub fn quantize(format: Format, rows: usize, columns: usize, values: &[f32]) -> Result<Self> {
        check_count("values", rows, columns, values.len())?;
        quantize_rows(format, rows, columns, |row| &values[row * columns..][..columns])
    }

    /// Quantizes the values that `value_at` gives for each row-major index.
    pub(crate) fn quantize_with(
        format: Format,
        rows: usize,
        columns: usize,
        value_at: impl Fn(usize) -> f32 + Sync,
    ) -> Result<Self> {
        quantize_rows(format, rows, columns, |row| Vec::from_iter((row * columns..(row + 1) * columns).map(&value_at)))
    }

    /// Quantizes one row into `out`, which has the row's size, on the calling thread.
    ///
    /// A block with a value that is not finite, or too large for its scale, gets weights that are not finite.
    /// Int4 in mode 0 has no scale to say so with.
    pub fn quantize_row(format: Format, values: &[f32], out: &mut [u8]) -> Result<()> {
        let quantize = quantizer(format)?;
        check_count("bytes", 1, format.row_bytes(values.len())?, out.len())?;
        quantize(format, values, out);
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
        quantizer(self).is_ok()
    }
}

/// Writes a row of a format, and returns the first float that it could not store as a finite one.
type Quantizer = fn(Format, &[f32], &mut [u8]) -> Option<Overflow>;

fn quantizer(format: Format) -> Result<Quantizer> {
    // Inlined, a constant description folds every range and bit position: the legacy types go four times as fast.
    macro_rules! rule {
        ($fit:expr, const $name:ident) => {
            rule!($fit, |_| const { Format::$name.description() })
        };
        ($fit:expr, $describe:expr) => {
            |format, values, out| {
                lanes::widest(
                    #[inline(always)]
                    || fit_row(&$describe(format), values, out, $fit),
                )
            }
        };
    }
    Ok(match format {
        Format::Q4_0 => rule!(legacy::fit, const Q4_0),
        Format::Q4_1 => rule!(legacy::fit, const Q4_1),
        Format::Q5_0 => rule!(legacy::fit, const Q5_0),
        Format::Q5_1 => rule!(legacy::fit, const Q5_1),
        Format::Q8_0 => rule!(legacy::fit, const Q8_0),
        Format::IQ4_NL => rule!(levels::fit, const IQ4_NL),
        Format::Q4_K => rule!(nested::fit::<32, 8, true>, const Q4_K),
        Format::Q5_K => rule!(nested::fit::<32, 8, true>, const Q5_K),
        Format::Q6_K => rule!(nested::fit::<16, 16, false>, const Q6_K),
        Format::Int4(_) => rule!(nearest::fit::<false>, Format::description),
        Format::Affine(_) => rule!(nearest::fit::<true>, Format::description),
        Format::Dense(DType::F16) => |_, values, out| write_dense(DType::F16, values, out),
        Format::Dense(DType::Bf16) => |_, values, out| write_dense(DType::Bf16, values, out),
        Format::Dense(DType::F32) => |_, values, out| write_dense(DType::F32, values, out),
        _ => return Err(Error::NoQuantizer(format)),
    })
}

/// Chooses a span's unsigned codes and its floats from finite values. It writes any other integers itself.
type Fit = fn(&Description, &[f32], &mut [u8], &mut BlockMut) -> Floats;

#[inline(always)]
fn fit_row(description: &Description, values: &[f32], out: &mut [u8], fit: Fit) -> Option<Overflow> {
    write_row(
        description,
        values.len(),
        out,
        #[inline(always)]
        |first, codes, block| {
            let values = &values[first..][..codes.len()];
            if lanes::all_finite(values) { fit(description, values, codes, block) } else { [f32::NAN; 2] }
        },
    )
}

fn check_finite(row: usize, values: &[f32]) -> Result<()> {
    if lanes::all_finite(values) {
        return Ok(());
    }
    let column = values.iter().take_while(|value| value.is_finite()).count();
    Err(Error::NonFinite { row, column, value: values[column] })
}

fn check_count(what: &'static str, rows: usize, per_row: usize, actual: usize) -> Result<()> {
    let expected = rows as u128 * per_row as u128;
    if expected == actual as u128 { Ok(()) } else { Err(Error::Count { what, expected, actual }) }
}

fn refuse(row: usize, overflow: Option<Overflow>) -> Result<()> {
    overflow.map_or(Ok(()), |Overflow { value, dtype }| Err(Error::Scale { row, value, dtype }))
}

fn quantize_rows<Row: AsRef<[f32]>>(
    format: Format,
    rows: usize,
    columns: usize,
    row_at: impl Fn(usize) -> Row + Sync,
) -> Result<Matrix<'static>> {
    let quantize = quantizer(format)?;
    encode(format, rows, columns, |row, out| {
        let values = row_at(row);
        check_finite(row, values.as_ref())?;
        refuse(row, quantize(format, values.as_ref(), out))
    })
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
