//! Products on a caller's own CUDA stream and memory, and in a graph that the caller captures.

use crate::case::{Case, FEW_AND_MANY, assert_refused, assert_same_bits, gaussian};
use crate::cuda::direct_and_staged;
use crate::{Outcome, Suite, on_cuda};
use cudarc::driver::{result, sys};
use kukri::DType::F32;
use kukri::{DType, Device, Linear, Tensor, Weight, linear};
use std::sync::{Mutex, MutexGuard};

pub fn register(suite: &mut Suite) {
    for case in FEW_AND_MANY.into_iter().flat_map(direct_and_staged) {
        let (case, name) = (case.shape(768, 768), format!("{}_m{}", case.x, case.m));
        suite.add_where(on_cuda, format!("foreign::eager_{name}"), move |gpu| two_products(gpu, case, false));
        suite.add_where(on_cuda, format!("foreign::captured_{name}"), move |gpu| two_products(gpu, case, true));
    }
    suite.add_where(on_cuda, "foreign::bad_pointers", bad_pointers);
}

/// A program that uses the driver itself.
struct Caller {
    stream: sys::CUstream,
    allocations: Vec<u64>,
    /// A capture in global mode forbids other threads' allocations. Kukri's are exempt, but not these.
    _alone: MutexGuard<'static, ()>,
}

impl Caller {
    fn new() -> Outcome<Caller> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _alone = ONE_AT_A_TIME.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        // SAFETY: the device came from the driver, and its context is never released.
        unsafe { result::ctx::set_current(result::primary_ctx::retain(result::device::get(0)?)?)? };
        let stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
        Ok(Caller { stream, allocations: Vec::new(), _alone })
    }

    fn allocate(&mut self, bytes: usize) -> Outcome<u64> {
        // SAFETY: the memory is only ever read by copies.
        let address = unsafe { result::malloc_sync(bytes)? };
        self.allocations.push(address);
        Ok(address)
    }

    /// # Safety
    /// The values fit at `address`.
    unsafe fn write(&self, address: u64, values: &[f32], dtype: DType) -> Outcome {
        let mut bytes = vec![0; values.len() * dtype.size()];
        bytes.chunks_mut(dtype.size()).zip(values).for_each(|(element, &value)| dtype.write(value, element));
        // SAFETY: the caller's promise; the bytes outlive the wait.
        unsafe {
            result::memcpy_htod_async(address, &bytes, self.stream)?;
            Ok(result::stream::synchronize(self.stream)?)
        }
    }

    /// Waits for this stream alone, so that it misses work queued on any other.
    ///
    /// # Safety
    /// There are `len` elements at `address`.
    unsafe fn read(&self, address: u64, len: usize, dtype: DType) -> Outcome<Vec<f32>> {
        let mut bytes = vec![0u8; len * dtype.size()];
        // SAFETY: the caller's promise; the bytes outlive the wait.
        unsafe {
            result::memcpy_dtoh_async(&mut bytes, address, self.stream)?;
            result::stream::synchronize(self.stream)?;
        }
        Ok(bytes.chunks(dtype.size()).map(|element| dtype.read(element)).collect())
    }

    /// Captures in global mode, as PyTorch does: the strictest.
    fn capture(&self, work: impl FnOnce() -> kukri::Result<()>) -> Outcome<Graph> {
        // SAFETY: the stream is alive, and the graph is destroyed after its last use.
        unsafe {
            result::stream::begin_capture(self.stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
            let outcome = work();
            let graph = result::stream::end_capture(self.stream);
            outcome?;
            let (graph, mut executable) = (graph?, std::ptr::null_mut());
            sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result()?;
            result::graph::destroy(graph)?;
            Ok(Graph(executable))
        }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        // SAFETY: each is released once, after the stream's work has ended.
        unsafe {
            sys::cuStreamSynchronize(self.stream);
            for &address in &self.allocations {
                sys::cuMemFree_v2(address);
            }
            sys::cuStreamDestroy_v2(self.stream);
        }
    }
}

struct Graph(sys::CUgraphExec);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is destroyed once.
        unsafe { sys::cuGraphExecDestroy(self.0) };
    }
}

/// Kukri allocates the tensor between the two products, and any scratch, on the caller's stream.
fn two_products(gpu: &Device, case: Case, captured: bool) -> Outcome {
    let (shape, strides, len, dtype) = ([case.m, case.k], [case.k, 1], case.m * case.k, case.x);
    let weight = Weight::new(gpu, &case.matrix()?)?;
    let mut caller = Caller::new()?;
    let (from, to) = (caller.allocate(len * dtype.size())?, caller.allocate(len * dtype.size())?);
    // SAFETY: the stream and the memory outlive everything below, and each read waits for the stream.
    let (own, x, y) = unsafe {
        let own = gpu.on_cuda_stream(caller.stream.cast())?;
        let [x, y] = [from, to].map(|address| Tensor::from_cuda_pointer(&own, address, dtype, &shape, &strides));
        (own, x?, y?)
    };
    assert_eq!(x.narrow(0, 1..2)?.cuda_pointer()?, from + (case.k * dtype.size()) as u64);

    let work = || Linear::new(&weight).apply_into(&linear(&x, &weight)?, &y);
    let without_waits = || {
        assert_refused(own.synchronize(), "cannot be part of a recording");
        work()
    };
    let graph = captured.then(|| caller.capture(without_waits)).transpose()?;
    for seed in 0..3 {
        let values = gaussian(len, seed);
        // SAFETY: both allocations hold `len` elements, and the graph's operands are alive.
        let actual = unsafe {
            caller.write(from, &values, dtype)?;
            match &graph {
                Some(graph) => result::graph::launch(graph.0, caller.stream)?,
                None => work()?,
            }
            caller.read(to, len, dtype)?
        };
        let expected = linear(&linear(&Tensor::from_f32(gpu, &values, &shape, dtype)?, &weight)?, &weight)?;
        assert_same_bits(&actual, &expected.to_f32()?, format_args!("input {seed}"));
    }
    Ok(())
}

fn bad_pointers(gpu: &Device) -> Outcome {
    let memory = Tensor::zeros(gpu, &[64], F32)?;
    let address = memory.cuda_pointer()?;
    // SAFETY: each view lies within `memory`.
    let wrap = |device, address, strides| unsafe { Tensor::from_cuda_pointer(device, address, F32, &[2, 8], strides) };
    let cpu = Device::cpu();
    assert_refused(wrap(gpu, address, &[8]), "needs one stride for each axis");
    assert_refused(wrap(gpu, address + 2, &[8, 1]), "is not aligned to f32");
    assert_refused(wrap(&cpu, address, &[8, 1]), "cpu is not a CUDA device");
    assert_refused(Tensor::zeros(&cpu, &[1], F32)?.cuda_pointer(), "cpu is not a CUDA device");
    Ok(())
}
