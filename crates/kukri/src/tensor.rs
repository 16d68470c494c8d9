//! Dense arrays on a device.

use crate::backend::Storage;
use crate::cpu::zeroed;
use crate::step::Op;
use crate::{DType, Device, Error, Result};
use kukri_ops::View;
use rayon::prelude::*;
use std::{fmt, ops::Range};

/// A strided array of f16, bf16 or f32. Clones and views share its memory.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) device: Device,
    pub(crate) storage: Storage,
    pub(crate) view: View,
}

impl Tensor {
    /// Copies little-endian, row-major elements to the device.
    pub fn from_bytes(device: &Device, bytes: &[u8], shape: &[usize], dtype: DType) -> Result<Tensor> {
        let view = View::contiguous(dtype, shape)?;
        let expected = view.byte_span().len();
        if bytes.len() != expected {
            return Err(Error::DataLength { shape: shape.to_vec(), expected, actual: bytes.len() });
        }
        Ok(Tensor { device: device.clone(), storage: device.0.upload(bytes)?, view })
    }

    /// Rounds row-major values to `dtype` and copies them to the device.
    pub fn from_f32(device: &Device, values: &[f32], shape: &[usize], dtype: DType) -> Result<Tensor> {
        let mut bytes = zeroed(values.len() * dtype.size())?;
        let elements = bytes.par_chunks_exact_mut(dtype.size()).zip(values).with_min_len(PARALLEL_ELEMENTS);
        elements.for_each(|(element, &value)| dtype.write(value, element));
        Tensor::from_bytes(device, &bytes, shape, dtype)
    }

    /// A new contiguous tensor.
    pub fn zeros(device: &Device, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let tensor = Tensor::unwritten(device, shape, dtype)?;
        device.submit(Op::Clear, &[], &tensor.storage)?;
        Ok(tensor)
    }

    /// A tensor for an operation to write into. Until then its values may be anything.
    pub fn unwritten(device: &Device, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let view = View::contiguous(dtype, shape)?;
        Ok(Tensor { device: device.clone(), storage: device.allocate(view.byte_span().len())?, view })
    }

    /// Where its values are.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Of its values.
    pub fn dtype(&self) -> DType {
        self.view.dtype()
    }

    /// The outermost axis comes first.
    pub fn shape(&self) -> &[usize] {
        self.view.shape()
    }

    /// The distance between neighbours along each axis, in elements.
    pub fn strides(&self) -> &[usize] {
        self.view.strides()
    }

    /// A view of `range` along one axis.
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Result<Tensor> {
        Ok(self.with_view(self.view.narrow(axis, range)?))
    }

    /// A view with two axes swapped.
    pub fn transpose(&self, a: usize, b: usize) -> Result<Tensor> {
        Ok(self.with_view(self.view.transpose(a, b)?))
    }

    /// A view that repeats this one to `shape`, along new leading axes and those of length one.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Tensor> {
        Ok(self.with_view(self.view.broadcast("the tensor", shape)?))
    }

    /// Any view between this tensor's first and last elements, starting `offset` elements after the first.
    pub fn as_strided(&self, shape: &[usize], strides: &[usize], offset: usize) -> Result<Tensor> {
        let view = View::new(self.dtype(), shape, strides, self.view.offset().saturating_add(offset))?;
        if view.byte_span().end > self.view.byte_span().end {
            let cause = format!(
                "shape {shape:?} with strides {strides:?} at offset {offset} reaches past a tensor of {:?}; check them",
                self.shape()
            );
            return Err(kukri_ops::Error::View(cause).into());
        }
        Ok(self.with_view(view))
    }

    /// Waits for the device and returns the elements in row-major order.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        let (span, dtype) = (self.view.byte_span(), self.dtype());
        let bytes = self.device.download(&self.storage, span.clone())?;
        let element = |index| dtype.read(&bytes[self.view.position(index) * dtype.size() - span.start..]);
        let mut values = zeroed(self.view.element_count())?;
        let places = values.par_iter_mut().enumerate().with_min_len(PARALLEL_ELEMENTS);
        places.for_each(|(index, value)| *value = element(index));
        Ok(values)
    }

    /// Whether the stretches of memory that the two tensors span meet.
    pub(crate) fn overlaps(&self, other: &Tensor) -> bool {
        let (a, b) = (self.view.byte_span(), other.view.byte_span());
        self.storage.is(&other.storage) && a.start < b.end && b.start < a.end
    }

    pub(crate) fn with_view(&self, view: View) -> Tensor {
        Tensor { device: self.device.clone(), storage: self.storage.clone(), view }
    }
}

/// Fewer elements than this convert faster than another thread wakes.
const PARALLEL_ELEMENTS: usize = 1 << 14;

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}, {:?}, {})", self.dtype(), self.shape(), self.device.id())
    }
}
