//! GPU memory from the caller's own allocator.

use super::backend::Cuda;
use super::memory::Stream;
use super::queue::Queue;
use crate::{Device, Result};
use std::sync::Arc;
use std::{any::Any, ffi::c_void};

/// The most scratch that such a stream keeps. Work that needs more lasts far longer than an allocation.
const KEPT_SCRATCH_BYTES: usize = 32 << 20;

/// Gives that many bytes, or none if there is too little memory.
pub type Allocator = fn(gpu: usize, bytes: usize) -> Option<Allocation>;

/// Memory from an [`Allocator`].
pub struct Allocation {
    /// A multiple of 256.
    pub address: u64,
    /// Dropping it frees the memory, in the order of the stream.
    pub owner: Box<dyn Any + Send + Sync>,
}

impl Stream {
    /// Whether scratch of this size is taken from the caller's allocator for one operation. In a capture all is, so
    /// that it belongs to the caller's graph and ends with it.
    pub fn borrows_scratch(&self, bytes: usize, is_captured: bool) -> bool {
        self.allocator.is_some() && (bytes > KEPT_SCRATCH_BYTES || is_captured)
    }
}

impl Device {
    /// [`Device::on_cuda_stream`], with tensors, weights and all but 32 MiB of scratch from the caller's allocator.
    ///
    /// Kukri then keeps no memory for the caller's graphs. It holds none of its locks while it allocates.
    ///
    /// # Safety
    /// As for [`Device::on_cuda_stream`]. The allocator's memory is this GPU's. Once freed, it is reused only by later
    /// work on the stream, and what is freed during a capture stays valid for that graph, as in PyTorch. Nothing on
    /// the handle is recorded by [`Device::record`] or [`crate::Graph`].
    pub unsafe fn on_cuda_stream_with(&self, stream: *mut c_void, allocator: Allocator) -> Result<Device> {
        let cuda = self.as_cuda()?;
        // SAFETY: the caller's promise.
        let mut stream = unsafe { Stream::borrowed(cuda.context(), stream.cast()) };
        stream.allocator = Some(allocator);
        Ok(Device(Arc::new(Cuda { queue: Queue::new(stream), ..cuda.clone() })))
    }
}
