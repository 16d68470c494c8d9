//! A tensor in a checkpoint, and its way to a [`Matrix`].

use crate::{DType, Error, Format, Matrix, Result, names};
use std::fmt;

/// How a tensor's values are stored.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encoding {
    Dense(DType),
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
}

impl Encoding {
    /// Containers and Kukri name types alike, so a format is readable as soon as it is in the catalog.
    pub(super) fn named(name: &str) -> Encoding {
        let known = name.parse().map(Encoding::Dense).or_else(|_| name.parse().map(Encoding::Quantized));
        known.unwrap_or_else(|_| Encoding::Unsupported(name.to_ascii_lowercase()))
    }
}

impl<'a> StoredTensor<'a> {
    pub fn name(&self) -> &'a str {
        self.name
    }

    /// Outermost axis first, so a linear weight is `[N, K]` in every container.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    pub fn encoding(&self) -> &'a Encoding {
        self.encoding
    }

    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// A quantized tensor as it is stored, without a copy.
    pub fn matrix(&self) -> Result<Matrix<'a>> {
        let [rows, columns] = self.matrix_shape()?;
        match *self.encoding {
            Encoding::Quantized(format) => Matrix::new(format, rows, columns, self.bytes),
            _ => Err(self.wrong_encoding()),
        }
    }

    /// A dense tensor, quantized as by [`Matrix::quantize`].
    pub fn quantize(&self, format: Format) -> Result<Matrix<'static>> {
        let [rows, columns] = self.matrix_shape()?;
        let Encoding::Dense(dtype) = *self.encoding else { return Err(self.wrong_encoding()) };
        Matrix::quantize_with(format, rows, columns, |index| dtype.read(&self.bytes[index * dtype.size()..]))
    }

    /// The exact values of a tensor of any shape, in row-major order.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        match *self.encoding {
            Encoding::Dense(dtype) => {
                Ok(self.bytes.chunks_exact(dtype.size()).map(|bytes| dtype.read(bytes)).collect())
            }
            Encoding::Quantized(format) => {
                let columns = self.shape.last().copied().unwrap_or(1);
                let rows = self.bytes.len() / format.row_bytes(columns)?;
                Ok(Matrix::new(format, rows, columns, self.bytes)?.dequantize())
            }
            Encoding::Unsupported(_) => Err(self.wrong_encoding()),
        }
    }

    /// `[N, K]`, if the tensor has two axes.
    pub fn matrix_shape(&self) -> Result<[usize; 2]> {
        self.shape.try_into().map_err(|_| Error::NotAMatrix { name: self.name.to_owned(), shape: self.shape.to_vec() })
    }

    fn wrong_encoding(&self) -> Error {
        let name = self.name.to_owned();
        match self.encoding.clone() {
            Encoding::Dense(dtype) => Error::NotQuantized { name, dtype },
            Encoding::Quantized(format) => Error::AlreadyQuantized { name, format },
            Encoding::Unsupported(encoding) => {
                let supported = [names::list(Format::GGML), names::list(DType::ALL)].join(", ");
                Error::Unsupported { name, encoding, supported }
            }
        }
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
