//! Streams, and device memory whose allocation and release are ordered on one.

use super::allocator::{Allocation, Allocator};
use super::context::{Context, Handle};
use super::error::{During, Error, query};
use super::pinned::Pinned;
use crate::{DeviceId, Result};
use cudarc::driver::{result, sys};
use rayon::prelude::*;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

/// A long copy to the GPU goes in pieces of this size, which cores fill a task at a time.
const PIECE_BYTES: usize = 4 << 20;
const TASK_BYTES: usize = 256 << 10;
/// The largest copy to the GPU that the host does not wait for, and the most of them in a row.
pub(super) const QUEUED_BYTES: usize = 64 << 10;
const QUEUED_WRITES: usize = 256;

/// Pairs of such pieces. Pinning is slow, so they are kept for the next copy.
static SPARE: Mutex<Vec<Pinned>> = Mutex::new(Vec::new());

pub(super) struct Stream {
    pub context: &'static Context,
    pub raw: Handle<sys::CUstream>,
    owned: bool,
    pub allocator: Option<Allocator>,
    /// Memory that a graph of the caller's may use, freed with the stream.
    parked: Mutex<Vec<u64>>,
    /// What copies that nobody has waited for may still be reading.
    sources: Mutex<Vec<Vec<u8>>>,
    has_replay: AtomicBool,
}

impl Stream {
    pub fn new(context: &'static Context) -> Result<Stream, Error> {
        let _bound = context.bind()?;
        let raw = result::stream::create(result::stream::StreamKind::NonBlocking).during("creating a stream")?;
        let (parked, sources, has_replay) = Default::default();
        Ok(Stream { context, raw: Handle(raw), owned: true, allocator: None, parked, sources, has_replay })
    }

    /// # Safety
    /// `raw` is a stream of this context that outlives the result.
    pub unsafe fn borrowed(context: &'static Context, raw: sys::CUstream) -> Stream {
        let (parked, sources, has_replay) = Default::default();
        Stream { context, raw: Handle(raw), owned: false, allocator: None, parked, sources, has_replay }
    }

    pub fn note_replay(&self) {
        self.has_replay.store(true, Ordering::Relaxed);
    }

    /// Whether it is Kukri's own, and has been given a recording since the host last waited for it.
    pub fn is_replaying(&self) -> bool {
        self.owned && self.has_replay.load(Ordering::Relaxed)
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        let _bound = self.context.bind()?;
        self.has_replay.store(false, Ordering::Relaxed);
        let _read_by_then = std::mem::take(&mut *self.sources.lock().unwrap());
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamSynchronize(self.raw.0) }.during("running on the GPU")
    }

    /// The id of the capture that the stream's owner has begun on it, if any.
    pub fn foreign_capture(&self) -> Result<Option<u64>, Error> {
        if self.owned {
            return Ok(None);
        }
        let _bound = self.context.bind()?;
        let (mut id, null) = (0, std::ptr::null_mut::<()>());
        // SAFETY: the stream is alive, the null outputs are optional, and zero means no capture.
        let status = unsafe {
            query("asking about a stream", |out| {
                sys::cuStreamGetCaptureInfo_v3(
                    self.raw.0,
                    out,
                    &mut id,
                    null.cast(),
                    null.cast(),
                    null.cast(),
                    null.cast(),
                )
            })?
        };
        Ok((status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE).then_some(id))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let Ok(_bound) = self.context.bind() else { return };
        let parked = std::mem::take(self.parked.get_mut().unwrap());
        // Waiting for the whole context would invalidate every capture under way in it.
        let idle = !parked.is_empty() && matches!(self.foreign_capture(), Ok(None)) && self.synchronize().is_ok();
        // SAFETY: no buffer refers to the parked memory, and the caller's graphs on other streams have ended.
        unsafe {
            for address in parked.into_iter().filter(|_| idle) {
                sys::cuMemFree_v2(address);
            }
            if self.owned {
                sys::cuStreamDestroy_v2(self.raw.0);
            }
        }
    }
}

pub(super) struct Buffer {
    pub address: u64,
    pub bytes: usize,
    stream: Arc<Stream>,
    pooled: bool,
    /// Whether the memory is the caller's.
    pub borrowed: bool,
    _allocation: Option<Allocation>,
}

/// Kernels read a file's rows in aligned pieces of up to 16 bytes.
fn padded(bytes: usize) -> usize {
    bytes.max(1).checked_next_multiple_of(16).unwrap_or(bytes)
}

impl Buffer {
    pub fn allocate(stream: &Arc<Stream>, bytes: usize) -> Result<Buffer> {
        let (Some(allocator), device @ DeviceId::Cuda(gpu)) = (stream.allocator, stream.context.info.id) else {
            return Buffer::from_driver(stream, bytes);
        };
        let allocation = allocator(gpu, padded(bytes)).ok_or(crate::Error::OutOfMemory { device, bytes })?;
        let (address, stream) = (allocation.address, stream.clone());
        Ok(Buffer { address, bytes, stream, pooled: false, borrowed: false, _allocation: Some(allocation) })
    }

    /// Never from the caller's allocator.
    pub fn from_driver(stream: &Arc<Stream>, bytes: usize) -> Result<Buffer> {
        let context = stream.context;
        let out_of_memory = || crate::Error::OutOfMemory { device: context.info.id, bytes };
        if bytes as u64 > context.info.memory_bytes {
            return Err(out_of_memory());
        }
        // Taken from the pool during a capture, the memory would exist only while the graph runs.
        let pooled = stream.foreign_capture()?.is_none();
        let _bound = context.bind()?;
        let (mut address, size) = (0, padded(bytes));
        // SAFETY: the pool and the stream are alive.
        let status = unsafe {
            if pooled {
                sys::cuMemAllocFromPoolAsync(&mut address, size, context.pool.0, stream.raw.0)
            } else {
                sys::cuMemAlloc_v2(&mut address, size)
            }
        };
        if status == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Err(out_of_memory());
        }
        status.during("allocating memory")?;
        if !pooled {
            stream.parked.lock().unwrap().push(address);
        }
        Ok(Buffer { address, bytes, stream: stream.clone(), pooled, borrowed: false, _allocation: None })
    }

    /// # Safety
    /// The memory is on this GPU and outlives every use of the result.
    pub unsafe fn borrowed(stream: &Arc<Stream>, address: u64, bytes: usize) -> Buffer {
        Buffer { address, bytes, stream: stream.clone(), pooled: false, borrowed: true, _allocation: None }
    }

    /// Copies into the buffer, and waits, since the source may be pinned memory.
    pub fn write(&self, offset: usize, bytes: &[u8], stream: &Stream) -> Result<(), Error> {
        let new = || Pinned::zeroed(stream.context, 2 * PIECE_BYTES / size_of::<f32>());
        let spare = || SPARE.lock().unwrap().pop();
        let Some(mut pinned) = (bytes.len() > PIECE_BYTES).then(|| spare().or_else(new)).flatten() else {
            return self.write_directly(offset, bytes, stream);
        };
        // Several cores fill one piece while the other is on the bus. The driver would use one core.
        for (index, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
            let filled = &mut bytemuck::cast_slice_mut(&mut pinned)[index % 2 * PIECE_BYTES..][..piece.len()];
            let tasks = filled.par_chunks_mut(TASK_BYTES).zip(piece.par_chunks(TASK_BYTES));
            tasks.for_each(|(to, from)| to.copy_from_slice(from));
            stream.synchronize()?;
            // SAFETY: this half is filled again only after the next wait.
            unsafe { self.queue_write(offset + index * PIECE_BYTES, filled, stream)? };
        }
        stream.synchronize()?;
        SPARE.lock().unwrap().push(pinned);
        Ok(())
    }

    fn write_directly(&self, offset: usize, bytes: &[u8], stream: &Stream) -> Result<(), Error> {
        // SAFETY: the bytes stay as they are until the wait returns.
        unsafe { self.queue_write(offset, bytes, stream)? };
        stream.synchronize()
    }

    /// # Safety
    /// The bytes stay as they are until the stream has been waited for.
    unsafe fn queue_write(&self, offset: usize, bytes: &[u8], stream: &Stream) -> Result<(), Error> {
        assert!(offset + bytes.len() <= self.bytes);
        let _bound = stream.context.bind()?;
        // SAFETY: the range lies in the buffer, and the caller answers for the source.
        unsafe { result::memcpy_htod_async(self.address + offset as u64, bytes, stream.raw.0) }
            .during("copying to the GPU")
    }

    /// As [`Buffer::write`], but a few bytes are only queued: a model writes some before every token.
    pub fn write_in_order(&self, offset: usize, bytes: &[u8], stream: &Stream) -> Result<(), Error> {
        if bytes.len() > PIECE_BYTES && is_pinned(bytes, stream)? {
            return self.write_directly(offset, bytes, stream);
        }
        let mut sources = stream.sources.lock().unwrap();
        // Only a stream of Kukri's own lasts as long as the process.
        if !stream.owned || bytes.len() > QUEUED_BYTES || sources.len() == QUEUED_WRITES {
            drop(sources);
            return self.write(offset, bytes, stream);
        }
        // SAFETY: the source stays until the stream has been waited for.
        unsafe { self.queue_write(offset, sources.push_mut(bytes.to_vec()), stream) }
    }

    /// Queues a copy of some bytes of a buffer on any GPU, to `offset` in this one.
    pub fn copy(&self, offset: usize, from: &Buffer, bytes: Range<usize>, stream: &Stream) -> Result<(), Error> {
        assert!(offset + bytes.len() <= self.bytes && bytes.end <= from.bytes);
        let (_bound, source) = (stream.context.bind()?, from.address + bytes.start as u64);
        // SAFETY: both ranges lie in their buffers, whose release the caller orders after this stream's work.
        unsafe { sys::cuMemcpyDtoDAsync_v2(self.address + offset as u64, source, bytes.len(), stream.raw.0) }
            .during("copying on the GPU")
    }

    pub fn read(&self, offset: usize, into: &mut [u8], stream: &Stream) -> Result<(), Error> {
        assert!(offset + into.len() <= self.bytes);
        let _bound = stream.context.bind()?;
        // SAFETY: both ranges are valid until the wait below returns.
        unsafe { result::memcpy_dtoh_async(into, self.address + offset as u64, stream.raw.0) }
            .during("copying from the GPU")?;
        stream.synchronize()
    }
}

/// Whether the GPU can read the host's bytes where they lie.
fn is_pinned(bytes: &[u8], stream: &Stream) -> Result<bool, Error> {
    let (_bound, mut flags) = (stream.context.bind()?, 0);
    // SAFETY: the driver only looks the address up, and fails for memory that it has not pinned.
    Ok(unsafe { sys::cuMemHostGetFlags(&mut flags, bytes.as_ptr().cast_mut().cast()) }.result().is_ok())
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if !self.pooled {
            return;
        }
        if !matches!(self.stream.foreign_capture(), Ok(None)) {
            return self.stream.parked.lock().unwrap().push(self.address);
        }
        let Ok(_bound) = self.stream.context.bind() else { return };
        // SAFETY: the release is ordered after all work on the stream that allocated the memory.
        unsafe { sys::cuMemFreeAsync(self.address, self.stream.raw.0) };
    }
}

impl Context {
    /// With what the pool holds but does not use.
    pub fn free_memory(&self) -> Result<u64, Error> {
        use sys::CUmemPool_attribute::{CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, CU_MEMPOOL_ATTR_USED_MEM_CURRENT};
        let (_bound, doing) = (self.bind()?, "asking about memory");
        // SAFETY: the pool is alive, and both attributes are 64-bit counts.
        let pooled =
            |what| unsafe { query(doing, |out: *mut u64| sys::cuMemPoolGetAttribute(self.pool.0, what, out.cast())) };
        let (held, used) = (pooled(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?, pooled(CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?);
        Ok(result::mem_get_info().during(doing)?.0 as u64 + held.saturating_sub(used))
    }

    /// Queues the zeroing of the two words that packing raises.
    ///
    /// # Safety
    /// The words and the stream are this GPU's, and stay valid until then.
    pub unsafe fn clear_reach(&self, address: u64, stream: sys::CUstream) -> Result<(), Error> {
        let _bound = self.bind()?;
        // SAFETY: the caller's promise.
        unsafe { sys::cuMemsetD32Async(address, 0, 2, stream) }.during("clearing memory")
    }
}
