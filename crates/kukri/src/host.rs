//! Results on the host, with no allocation for each one.

use crate::backend::{Backend, HostMemory};
use crate::{DType, Device, Result, Tensor};
use std::fmt;

/// Where [`Tensor::read`] puts values. It grows as needed, and a GPU writes to it at the bus's full speed.
#[derive(Default)]
pub struct HostBuffer(Option<HostMemory>);

impl HostBuffer {
    /// An empty one.
    pub fn new() -> HostBuffer {
        HostBuffer::default()
    }

    /// At least `len` bytes for the caller's own use, which `device` copies to and from at the bus's full speed.
    pub fn bytes(&mut self, device: &Device, len: usize) -> Result<&mut [u8]> {
        self.room(&*device.0, len.div_ceil(size_of::<f32>())).map(bytemuck::cast_slice_mut)
    }

    pub(crate) fn room(&mut self, backend: &dyn Backend, count: usize) -> Result<&mut [f32]> {
        let memory = match self.0.take().filter(|memory| memory.len() >= count) {
            Some(memory) => memory,
            None => backend.host_memory(count)?,
        };
        Ok(&mut self.0.insert(memory)[..count])
    }
}

impl Tensor {
    /// As [`Tensor::to_f32`], into memory that is kept from call to call. Contiguous f32 takes one copy.
    pub fn read<'a>(&self, host: &'a mut HostBuffer) -> Result<&'a [f32]> {
        let (backend, count) = (self.device.immediate("reading a tensor")?, self.view.element_count());
        let values = host.room(backend, count)?;
        if count > 0 && self.dtype() == DType::F32 && self.is_contiguous() {
            backend.download(self.storage.settled()?, self.view.byte_span().start, bytemuck::cast_slice_mut(values))?;
        } else {
            values.copy_from_slice(&self.to_f32()?);
        }
        Ok(values)
    }

    /// Whether the elements are in row-major order with no gaps, as those of an empty tensor are.
    pub fn is_contiguous(&self) -> bool {
        let mut axes = self.shape().iter().zip(self.strides()).rev();
        let follows = |run: usize, (&len, &stride): (&usize, &usize)| (len == 1 || stride == run).then_some(run * len);
        self.view.element_count() == 0 || axes.try_fold(1, follows).is_some()
    }
}

impl fmt::Debug for HostBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer({} values)", self.0.as_ref().map_or(0, |memory| memory.len()))
    }
}
