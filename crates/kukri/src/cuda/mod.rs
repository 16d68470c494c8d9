//! What only a CUDA device offers: the caller's own streams and memory, graphs, and the choice of kernel.

mod allocator;
mod attention;
mod backend;
mod blas;
mod blocks;
mod compiler;
mod context;
mod eager;
mod error;
mod event;
mod graph;
mod inbox;
mod int8;
mod launch;
mod layer;
mod lookup;
mod memo;
mod memory;
mod overlap;
mod pinned;
mod planner;
mod prepared;
mod products;
mod quantize;
mod queue;
mod surveys;
mod weights;

pub use allocator::{Allocation, Allocator};
pub use compiler::{Compiled, cache_folder, compile, compile_for, nvrtc_version};
pub use error::Error;
pub use kukri_kernels as kernels;
pub use kukri_kernels::linear::Kernels;
pub use queue::Recording;

use crate::backend::Storage;
use crate::{DType, Device, Linear, Result, Tensor};
pub(crate) use backend::Cuda;
pub(crate) use compiler::write_atomically;
use context::Context;
pub(crate) use event::Passage;
use kernels::linear::{Gpu, Plan};
pub(crate) use layer::address;
use memory::{Buffer, Stream};
pub(crate) use planner::profile_path;
pub(crate) use planner::{Choice, Planner};
use queue::Queue;
use std::collections::{BTreeMap, btree_map::Entry};
use std::sync::{Arc, Mutex};
use std::{any::Any, ffi::c_void};

pub(crate) fn device_count() -> Result<usize> {
    match context::device_count() {
        Err(Error::NoDriver) => Ok(0),
        count => Ok(count?),
    }
}

/// Whether a buffer wraps memory of the caller's.
pub(crate) fn is_foreign(storage: &Storage) -> bool {
    storage.try_get::<Buffer>().is_some_and(|buffer| buffer.borrowed)
}

/// Every handle to a GPU shares one stream, which is what makes tensors safe to pass between them.
pub(crate) fn open(index: usize) -> Result<Device> {
    static QUEUES: Mutex<BTreeMap<usize, Arc<Queue>>> = Mutex::new(BTreeMap::new());
    let queue = match QUEUES.lock().unwrap().entry(index) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(new) => new.insert(Queue::new(Stream::new(Box::leak(Box::new(Context::open(index)?)))?)).clone(),
    };
    Ok(Device(Arc::new(Cuda { queue, dependent: true, kernels: Kernels::Auto, trial: None, surveys: None })))
}

impl Cuda {
    /// # Safety
    /// The memory is on this GPU and outlives every use of the result.
    pub(crate) unsafe fn borrow(&self, address: u64, bytes: usize) -> Storage {
        // SAFETY: the caller's promise.
        Storage::new(unsafe { Buffer::borrowed(&self.queue.stream, address, bytes) })
    }
}

impl Device {
    pub(crate) fn as_cuda(&self) -> Result<&Cuda> {
        let backend: &dyn Any = &*self.0;
        Ok(backend.downcast_ref().ok_or(Error::NotCuda(self.id()))?)
    }

    /// The same device, where each product starts only after the one before has ended.
    ///
    /// By default a GPU overlaps them, and fetches a product's weights early. A product runs on the handle of `x`.
    pub fn with_plain_launches(&self) -> Device {
        let plain = |cuda: &Cuda| Device(Arc::new(Cuda { dependent: false, ..cuda.clone() }));
        self.as_cuda().map_or_else(|_| self.clone(), plain)
    }

    /// The same GPU, with its products planned from one family of kernels. A product runs on the handle of `x`.
    pub fn with_kernels(&self, kernels: Kernels) -> Result<Device> {
        let cuda = self.as_cuda()?;
        cuda.context().gpu(kernels)?;
        Ok(Device(Arc::new(Cuda { kernels, ..cuda.clone() })))
    }

    /// The same GPU, with its work queued on the caller's `CUstream` or `cudaStream_t`.
    ///
    /// The caller may capture that stream into a graph. Memory that Kukri allocates meanwhile lasts as long as
    /// this handle and the tensors made with it.
    ///
    /// # Safety
    /// The stream belongs to this GPU's primary context, and outlives the handle and its tensors. The handle, and
    /// every operand of a captured product, outlive the graph and its runs. A tensor or weight that is used on
    /// more than one stream is dropped only after its work has ended, and the caller orders its reads and
    /// writes.
    pub unsafe fn on_cuda_stream(&self, stream: *mut c_void) -> Result<Device> {
        let cuda = self.as_cuda()?;
        // SAFETY: the caller's promise.
        let queue = Queue::new(unsafe { Stream::borrowed(cuda.context(), stream.cast()) });
        Ok(Device(Arc::new(Cuda { queue, ..cuda.clone() })))
    }

    /// Captures the products that `work` queues from this thread as a CUDA graph, without running them.
    pub fn record(&self, mut work: impl FnMut() -> Result<()>) -> Result<Recording> {
        self.immediate("a recording")?;
        self.as_cuda()?.queue.record(&mut work)
    }

    /// Compiles and loads a kernel ahead of its first use. Calls from several threads run in parallel.
    pub fn prepare(&self, kernel: &kernels::Kernel) -> Result<()> {
        self.as_cuda()?.context().function(kernel)?;
        Ok(())
    }

    /// What the planner knows of this GPU.
    pub fn gpu(&self) -> Result<Gpu> {
        let cuda = self.as_cuda()?;
        Ok(cuda.context().gpu(cuda.kernels)?)
    }
}

impl Tensor {
    /// A view of the caller's GPU memory, with strides in elements. Kukri never frees it.
    ///
    /// # Safety
    /// All that the view spans is memory of this GPU, and outlives the tensor and the work queued on it. As an
    /// output it overlaps no input that was wrapped separately, other than an identical residual.
    pub unsafe fn from_cuda_pointer(
        device: &Device,
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Tensor> {
        device.as_cuda()?;
        // SAFETY: the caller's promise.
        unsafe { Tensor::from_pointer(device, address, dtype, shape, strides) }
    }

    /// The address of the first element in the GPU's memory.
    pub fn cuda_pointer(&self) -> Result<u64> {
        self.device.as_cuda()?;
        Ok(self.storage.settled()?.get::<Buffer>().address + self.view.byte_span().start as u64)
    }
}

impl Linear<'_> {
    /// [`Linear::apply_into`] with a plan of the caller's choice, for measuring the planner's alternatives.
    ///
    /// # Safety
    /// `plan` is one of [`kernels::linear::Problem::candidates`] for this product and GPU.
    pub unsafe fn apply_with_plan(&self, x: &Tensor, y: &Tensor, plan: &Plan) -> Result<()> {
        let (op, operands) = self.validate(x, y)?;
        if op.weight.raw_offset().is_some() {
            return Err(kukri_ops::Error::View("raw blocks take no plan; pack them first".into()).into());
        }
        let cuda = x.device.as_cuda()?;
        x.device.immediate("a product with its own plan")?;
        // SAFETY: the caller's promise.
        unsafe { cuda.run(&backend::call(&op, &operands), plan, &operands) }
    }
}
