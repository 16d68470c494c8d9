//! Exact products of bytes.

use super::Gemm;
use crate::{Device, Error, Indices, Result, Tensor};
use kukri_ops::View;
use std::{fmt, ops::Range};

/// `a · b` in i32, with the shapes of [`super::matmul`]. A sum that does not fit wraps around.
pub fn matmul_int8(a: &Int8Tensor, b: &Int8Tensor) -> Result<Indices> {
    Gemm::int8(false).apply(&a.0, &b.0).map(Indices)
}

/// `c = a · b`, or `c += a · b`.
pub fn gemm_int8(a: &Int8Tensor, b: &Int8Tensor, accumulate: bool, c: &Indices) -> Result<()> {
    Gemm::int8(accumulate).apply_into(&a.0, &b.0, &c.0)
}

/// A strided array of i8. Clones and views share its memory.
// The tensor's view counts elements. Its type is that of the products, so nothing else may read through it.
#[derive(Clone)]
pub struct Int8Tensor(Tensor);

impl Int8Tensor {
    /// Copies row-major values to the device.
    pub fn new(device: &Device, values: &[i8], shape: &[usize]) -> Result<Int8Tensor> {
        let view = View::contiguous(Indices::CARRIER, shape)?;
        let (expected, actual) = (view.element_count(), values.len());
        if actual != expected {
            return Err(Error::DataLength { shape: shape.to_vec(), expected, actual });
        }
        Ok(Int8Tensor(Tensor { device: device.clone(), storage: device.0.upload(bytemuck::cast_slice(values))?, view }))
    }

    /// Where its values are.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// The outermost axis comes first.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// A view of `range` along one axis.
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Result<Int8Tensor> {
        self.0.narrow(axis, range).map(Int8Tensor)
    }

    /// A view with two axes swapped.
    pub fn transpose(&self, a: usize, b: usize) -> Result<Int8Tensor> {
        self.0.transpose(a, b).map(Int8Tensor)
    }

    /// As [`Tensor::as_strided`].
    pub fn as_strided(&self, shape: &[usize], strides: &[usize], offset: usize) -> Result<Int8Tensor> {
        self.0.as_strided(shape, strides, offset).map(Int8Tensor)
    }
}

impl fmt::Debug for Int8Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Int8Tensor({:?}, {})", self.shape(), self.device().id())
    }
}
