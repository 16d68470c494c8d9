//! Operands in the caller's own memory, on any device.

use crate::backend::Storage;
use crate::{Blocks, DType, Device, DeviceId, Format, Indices, Result, Tensor, Weight, cpu, cuda};
use kukri_ops::{View, WeightView};

impl Device {
    /// # Safety
    /// The memory is this device's, and outlives every use of the result.
    unsafe fn borrow(&self, address: u64, bytes: usize) -> Result<Storage> {
        // SAFETY: the caller's promise.
        Ok(unsafe {
            match self.id() {
                DeviceId::Cpu => Storage::new(cpu::Buffer::foreign(address as usize, bytes)),
                _ => self.as_cuda()?.borrow(address, bytes),
            }
        })
    }
}

/// Whether a buffer wraps memory of the caller's.
pub(crate) fn is_foreign(storage: &Storage) -> bool {
    cuda::is_foreign(storage) || storage.try_get().is_some_and(cpu::Buffer::is_foreign)
}

fn check_aligned(address: u64, size: usize, element: impl std::fmt::Display) -> Result<()> {
    if address.is_multiple_of(size as u64) {
        return Ok(());
    }
    Err(kukri_ops::Error::View(format!("address {address:#x} is not aligned to {element}; check its offset")).into())
}

impl Tensor {
    /// A view of the caller's memory on any device, with strides in elements. Kukri never frees it.
    ///
    /// # Safety
    /// All that the view spans is memory of this device, and outlives the tensor and the work queued on it. Nothing
    /// else writes to it during that work. As an output it overlaps no input that was wrapped separately, other than
    /// an identical residual.
    pub unsafe fn from_pointer(
        device: &Device,
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Tensor> {
        let view = View::new(dtype, shape, strides, 0)?;
        check_aligned(address, dtype.size(), dtype)?;
        // SAFETY: the caller's promise.
        Ok(Tensor { device: device.clone(), storage: unsafe { device.borrow(address, view.byte_span().end) }?, view })
    }
}

impl Indices {
    /// A view of the caller's i32 on any device, with strides in elements. Kukri never frees it.
    ///
    /// # Safety
    /// As for [`Tensor::from_pointer`].
    pub unsafe fn from_pointer(device: &Device, address: u64, shape: &[usize], strides: &[usize]) -> Result<Indices> {
        check_aligned(address, size_of::<i32>(), "i32")?;
        // SAFETY: the caller's promise.
        unsafe { Tensor::from_pointer(device, address, Indices::CARRIER, shape, strides) }.map(Indices)
    }
}

impl Blocks {
    /// A view of the caller's memory on any device, with a stride in bytes for each axis but the last.
    ///
    /// The address and the strides need no alignment. Kukri never frees it.
    ///
    /// # Safety
    /// As for [`Tensor::from_pointer`].
    pub unsafe fn from_pointer(
        device: &Device,
        address: u64,
        format: Format,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Blocks> {
        let view = WeightView::raw(format, shape, strides, 0)?;
        // SAFETY: the caller's promise.
        let storage = unsafe { device.borrow(address, view.byte_span().end) }?;
        Ok(Blocks(Weight { device: device.clone(), storage, view, order: None }))
    }
}

impl Weight {
    /// The same weight on another handle of its device, which then runs the operations that have no other input.
    pub fn with_handle(&self, device: &Device) -> Result<Weight> {
        device.check_holds("the weight", &self.device)?;
        Ok(Weight { device: device.clone(), ..self.clone() })
    }
}
