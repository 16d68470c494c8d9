//! Arrays of row and expert ids on a device.

use crate::{DType, Device, Error, Result, Tensor};
use kukri_ops::View;
use std::{fmt, ops::Range};

/// A strided array of i32. Clones and views share its memory.
// It is kept as a tensor of another type of the same size, whose elements nobody reads as floats.
#[derive(Clone)]
pub struct Indices(pub(crate) Tensor);

impl Indices {
    pub(crate) const CARRIER: DType = DType::F32;

    /// Copies row-major ids to the device.
    pub fn new(device: &Device, ids: &[i32], shape: &[usize]) -> Result<Indices> {
        Tensor::from_bytes(device, bytemuck::cast_slice(ids), shape, Indices::CARRIER).map(Indices)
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
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Result<Indices> {
        self.0.narrow(axis, range).map(Indices)
    }

    /// As [`Tensor::as_strided`].
    pub fn as_strided(&self, shape: &[usize], strides: &[usize], offset: usize) -> Result<Indices> {
        self.0.as_strided(shape, strides, offset).map(Indices)
    }

    /// Waits for the device and returns the ids in row-major order.
    pub fn to_vec(&self) -> Result<Vec<i32>> {
        Ok(self.0.to_f32()?.into_iter().map(|carrier| carrier.to_bits() as i32).collect())
    }

    /// Replaces all the ids, which must lie with no gaps, after the work that is already queued.
    pub fn write(&self, ids: &[i32]) -> Result<()> {
        let Tensor { device, storage, view } = &self.0;
        let (span, actual) = (view.byte_span(), size_of_val(ids));
        let expected = View::contiguous(Indices::CARRIER, view.shape())?.byte_span().len();
        if span.len() != expected {
            return Err(
                kukri_ops::Error::View("these ids have gaps; write to the array that they came from".into()).into()
            );
        }
        if actual != expected {
            return Err(Error::DataLength { shape: view.shape().to_vec(), expected, actual });
        }
        device.immediate("writing ids")?.overwrite(storage.settled()?, span.start, bytemuck::cast_slice(ids))
    }
}

impl fmt::Debug for Indices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Indices({:?}, {})", self.shape(), self.device().id())
    }
}
