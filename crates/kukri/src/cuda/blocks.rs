//! Products on raw blocks.

use super::backend::Cuda;
use super::memory::Buffer;
use crate::backend::{LinearOperands, Storage};
use crate::{Blocks, Device, Format, Indices, Result, Tensor, Weight};
use kukri_ops::{LinearOp, WeightView};

impl Cuda {
    pub fn multiply_blocks(&self, _: &LinearOp, _: &LinearOperands) -> Result<()> {
        todo!()
    }
}

impl Blocks {
    /// A view of the caller's GPU memory, with a stride in bytes for each axis but the last. Kukri never frees it.
    ///
    /// The address and the strides need no alignment.
    ///
    /// # Safety
    /// All that the view spans is memory of this GPU, and outlives the blocks and the work queued on them. It
    /// overlaps no output of that work that was wrapped separately, nor, where it is written, any input.
    pub unsafe fn from_cuda_pointer(
        device: &Device,
        address: u64,
        format: Format,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Blocks> {
        let view = WeightView::raw(format, shape, strides, 0)?;
        // SAFETY: the caller's promise.
        let buffer = unsafe { Buffer::borrowed(&device.as_cuda()?.queue.stream, address, view.byte_span().end) };
        Ok(Blocks(Weight { device: device.clone(), storage: Storage::new(buffer), view, order: None }))
    }
}

impl Indices {
    /// A view of the caller's i32 on the GPU, with strides in elements. Kukri never frees it.
    ///
    /// # Safety
    /// As for [`Tensor::from_cuda_pointer`].
    pub unsafe fn from_cuda_pointer(
        device: &Device,
        address: u64,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Indices> {
        if !address.is_multiple_of(size_of::<i32>() as u64) {
            let cause = format!("address {address:#x} is not aligned to i32; check its offset");
            return Err(kukri_ops::Error::View(cause).into());
        }
        // SAFETY: the caller's promise.
        unsafe { Tensor::from_cuda_pointer(device, address, Indices::CARRIER, shape, strides) }.map(Indices)
    }
}
