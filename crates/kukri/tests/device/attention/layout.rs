//! Where an operand's rows lie in its buffer. Every other byte of the buffer decodes as NaN.

use crate::Outcome;
use kukri::ops::attention_reference::all_rows;
use kukri::{Blocks, Cache, DType, Device, Format, Matrix, Tensor};
use std::ops::Range;

pub const NAN_BYTE: u8 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    Contiguous,
    /// The heads of a token lie side by side, as in llama.cpp.
    Interleaved,
    /// Rows start at multiples of 16 bytes, with gaps between them and spare rows after each head's.
    Padded,
    /// The offset and the strides are odd numbers of elements, or of a quantized row's 16-bit words.
    Unaligned,
    /// They are odd numbers of bytes, which only [`Blocks`] can have.
    OddBytes,
    /// The last two axes are swapped, which only queries and outputs can be.
    Transposed,
}

/// An operand on a device.
#[derive(Clone, Debug)]
pub enum Placed {
    Dense { tensor: Tensor, buffer: Tensor },
    Blocks(Blocks),
}

impl Layout {
    /// Puts the rows of `matrix` on the device as `[batch, heads, rows, columns]`, less the first `dropped` axes.
    pub fn place(self, device: &Device, matrix: &Matrix, lens: [usize; 3], dropped: usize) -> Outcome<Placed> {
        let (format, row_bytes, columns) = (matrix.format(), matrix.row_bytes(), matrix.columns());
        let unit = if let Format::Dense(dtype) = format { dtype.size() } else { 2 };
        let (offset, strides) = self.offset_and_strides(lens, row_bytes, unit);
        let counts = [lens[0], lens[1], lens[2], row_bytes / unit];
        let reach: usize = counts.iter().zip(strides).map(|(len, stride)| len.saturating_sub(1) * stride).sum();
        let spare = if self == Layout::Contiguous { 0 } else { 2 * row_bytes };
        let mut bytes = vec![NAN_BYTE; (offset + reach + unit + spare).next_multiple_of(row_bytes)];
        for (row, values) in all_rows(lens).zip(matrix.bytes().chunks(row_bytes)) {
            let start = offset + row.iter().zip(strides).map(|(at, stride)| at * stride).sum::<usize>();
            let run = if strides[3] == unit { row_bytes } else { unit };
            for (index, values) in values.chunks(run).enumerate() {
                bytes[start + index * strides[3]..][..run].copy_from_slice(values);
            }
        }

        let shape = &[lens[0], lens[1], lens[2], columns][dropped..];
        Ok(match format {
            Format::Dense(dtype) if self != Layout::OddBytes => {
                let buffer = Tensor::from_bytes(device, &bytes, &[bytes.len() / unit], dtype)?;
                let tensor = buffer.as_strided(shape, &strides.map(|bytes| bytes / unit)[dropped..], offset / unit)?;
                Placed::Dense { tensor, buffer }
            }
            _ => {
                let buffer = Blocks::new(device, &Matrix::new(format, bytes.len() / row_bytes, columns, bytes)?, &[])?;
                Placed::Blocks(buffer.as_strided(shape, &strides[dropped..3], offset)?)
            }
        })
    }

    /// In bytes. The last stride is from one `unit` of a row to the next.
    fn offset_and_strides(self, [_, heads, rows]: [usize; 3], row_bytes: usize, unit: usize) -> (usize, [usize; 4]) {
        let odd = |bytes: usize, unit: usize| (bytes + 1).next_multiple_of(2 * unit) + unit;
        let odd_strides = |unit| {
            let row = odd(row_bytes, unit);
            [odd(heads * odd(rows * row, unit), unit), odd(rows * row, unit), row]
        };
        let (offset, [entry, head, row]) = match self {
            Layout::Contiguous => (0, [heads * rows, rows, 1].map(|count| count * row_bytes)),
            Layout::Interleaved => (256, [heads * rows, 1, heads].map(|count| count * row_bytes)),
            Layout::Padded => {
                let row = row_bytes.next_multiple_of(16) + 16;
                (48, [heads * (rows + 5), rows + 5, 1].map(|count| count * row))
            }
            Layout::Unaligned => (unit, odd_strides(unit)),
            Layout::OddBytes => (1, odd_strides(1)),
            Layout::Transposed => return (256, [heads * rows * row_bytes, rows * row_bytes, unit, rows * unit]),
        };
        (offset, [entry, head, row, unit])
    }
}

impl Placed {
    pub fn cache(&self) -> Cache<'_> {
        match self {
            Placed::Dense { tensor, .. } => tensor.into(),
            Placed::Blocks(blocks) => blocks.into(),
        }
    }

    pub fn tensor(&self) -> &Tensor {
        let Placed::Dense { tensor, .. } = self else { panic!("{self:?} is no tensor") };
        tensor
    }

    /// A view of some queries or keys.
    pub fn rows(&self, range: Range<usize>) -> Outcome<Placed> {
        Ok(match self {
            Placed::Dense { tensor, buffer } => {
                Placed::Dense { tensor: tensor.narrow(tensor.shape().len() - 2, range)?, buffer: buffer.clone() }
            }
            Placed::Blocks(blocks) => Placed::Blocks(blocks.narrow(blocks.shape().len() - 2, range)?),
        })
    }

    /// The values of an output, if nothing around them was written.
    pub fn written(&self) -> Outcome<Vec<f32>> {
        let Placed::Dense { tensor, buffer } = self else { panic!("{self:?} is no output") };
        let (inside, all) = (tensor.to_f32()?, buffer.to_f32()?);
        let numbers = |values: &[f32]| values.iter().filter(|value| !value.is_nan()).count();
        match numbers(&all) - numbers(&inside) {
            0 => Ok(inside),
            strays => Err(format!("{strays} elements outside the output were written").into()),
        }
    }
}

/// Rounds values, which need not be finite, to a dense matrix.
pub fn dense(dtype: DType, columns: usize, values: &[f32]) -> Outcome<Matrix<'static>> {
    let mut bytes = vec![0; values.len() * dtype.size()];
    bytes.chunks_mut(dtype.size()).zip(values).for_each(|(element, &value)| dtype.write(value, element));
    Ok(Matrix::new(Format::Dense(dtype), values.len() / columns, columns, bytes)?)
}
