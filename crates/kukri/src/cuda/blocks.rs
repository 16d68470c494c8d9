//! Blocks and ids in the caller's own memory.

use crate::{Blocks, Device, Format, Indices, Result};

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
        device.as_cuda()?;
        // SAFETY: the caller's promise.
        unsafe { Blocks::from_pointer(device, address, format, shape, strides) }
    }
}

impl Indices {
    /// A view of the caller's i32 on the GPU, with strides in elements. Kukri never frees it.
    ///
    /// # Safety
    /// As for [`crate::Tensor::from_cuda_pointer`].
    pub unsafe fn from_cuda_pointer(
        device: &Device,
        address: u64,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Indices> {
        device.as_cuda()?;
        // SAFETY: the caller's promise.
        unsafe { Indices::from_pointer(device, address, shape, strides) }
    }
}
