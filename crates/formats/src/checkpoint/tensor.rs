//! A tensor in a checkpoint, and its way to a [`Matrix`].

use super::layers::Layer;
use crate::{DType, Error, Format, LayerProblem, Matrix, Result, names};
use std::fmt;

/// How a tensor's values are stored.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encoding {
    /// Plain floats.
    Dense(DType),
    /// Blocks, or the parts of a quantized layer.
    Quantized(Format),
    /// A type that Kukri can list but not read, by its name in lower case.
    Unsupported(String),
}

/// A tensor's bytes, borrowed from its mapped file.
#[derive(Clone, Copy)]
pub struct StoredTensor<'a> {
    pub(super) name: &'a str,
    pub(super) shape: &'a [usize],
    pub(super) encoding: &'a Encoding,
    pub(super) bytes: &'a [u8],
    pub(super) stored_len: usize,
    pub(super) source: Source<'a>,
}

/// Where a tensor's values come from.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Bytes,
    Layer(&'a Layer),
    Refused(&'a LayerProblem),
}

impl From<Format> for Encoding {
    fn from(format: Format) -> Encoding {
        match format {
            Format::Dense(dtype) => Encoding::Dense(dtype),
            quantized => Encoding::Quantized(quantized),
        }
    }
}

impl<'a> StoredTensor<'a> {
    /// As the file has it, so it may hold any characters.
    pub fn name(&self) -> &'a str {
        self.name
    }

    /// Outermost axis first, so a linear weight is `[N, K]` in every container.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// How its values are stored.
    pub fn encoding(&self) -> &'a Encoding {
        self.encoding
    }

    /// As the file holds them. Of a layer that is stored as several tensors, these are the packed codes alone.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The bytes that the tensor takes in its files, with all of a layer's parts.
    pub fn stored_len(&self) -> usize {
        self.stored_len
    }

    /// The format that [`StoredTensor::matrix`] gives, or why the tensor cannot be read.
    pub fn format(&self) -> Result<Format> {
        match (self.source, self.encoding) {
            (Source::Refused(problem), _) => Err(problem.of(self.name)),
            (_, Encoding::Dense(dtype)) => Ok(Format::Dense(*dtype)),
            (_, Encoding::Quantized(format)) => Ok(*format),
            (_, Encoding::Unsupported(encoding)) => {
                let supported = [names::list(Format::GGML), names::list(DType::ALL)].join(", ");
                Err(Error::Unsupported { name: self.name.to_owned(), encoding: encoding.clone(), supported })
            }
        }
    }

    /// A tensor of two axes as it is stored, without a copy. A layer of several tensors is converted, on each call.
    pub fn matrix(&self) -> Result<Matrix<'a>> {
        self.format()?;
        self.matrix_shape()?;
        self.all_rows()
    }

    /// A stack of matrices, such as experts: all their rows as one matrix, and the axes in front of `[N, K]`.
    pub fn stacked(&self) -> Result<(Matrix<'a>, &'a [usize])> {
        let (stack, [_, _]) = self.shape.split_last_chunk().ok_or_else(|| self.not_a_matrix())?;
        Ok((self.all_rows()?, stack))
    }

    /// A dense tensor, quantized as by [`Matrix::quantize`].
    pub fn quantize(&self, format: Format) -> Result<Matrix<'static>> {
        self.matrix_shape()?;
        self.quantize_stacked(format)
    }

    /// The same for a stack, as one matrix of all its rows.
    pub fn quantize_stacked(&self, format: Format) -> Result<Matrix<'static>> {
        let (&columns, leading) = self.shape.split_last().ok_or_else(|| self.not_a_matrix())?;
        let rows = leading.iter().product();
        let dtype = match self.format()? {
            Format::Dense(dtype) => dtype,
            format => return Err(Error::AlreadyQuantized { name: self.name.to_owned(), format }),
        };
        Matrix::quantize_with(format, rows, columns, |index| dtype.read(&self.bytes[index * dtype.size()..]))
    }

    /// The exact values of a tensor of any shape, in row-major order.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        match self.format()? {
            Format::Dense(dtype) => Ok(self.bytes.chunks_exact(dtype.size()).map(|bytes| dtype.read(bytes)).collect()),
            _ => Ok(self.all_rows()?.dequantize()),
        }
    }

    /// `[N, K]`, if the tensor has two axes.
    pub fn matrix_shape(&self) -> Result<[usize; 2]> {
        self.shape.try_into().map_err(|_| self.not_a_matrix())
    }

    fn all_rows(&self) -> Result<Matrix<'a>> {
        if let Source::Layer(layer) = self.source {
            return layer.convert();
        }
        let (format, columns) = (self.format()?, self.shape.last().copied().unwrap_or(1));
        Matrix::new(format, self.bytes.len() / format.row_bytes(columns)?, columns, self.bytes)
    }

    fn not_a_matrix(&self) -> Error {
        Error::NotAMatrix { name: self.name.to_owned(), shape: self.shape.to_vec() }
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Encoding::Dense(dtype) => dtype.fmt(f),
            Encoding::Quantized(format) => format.fmt(f),
            Encoding::Unsupported(name) => name.fmt(f),
        }
    }
}

impl fmt::Debug for StoredTensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StoredTensor({:?}, {}, {:?})", self.name, self.encoding, self.shape)
    }
}
