//! Buffers, and copies between them and the host.

use super::Error;
use super::backend::Portable;
use super::queue::Queue;
use crate::Result;
use crate::backend::Storage;
use cubecl::bytes::Bytes;
use cubecl::future::block_on;
use cubecl::server::Handle;
use cubecl::{MemoryAllocationMode, MemoryScope};
use kukri_kernels::portable::{Program, splice};
use rayon::prelude::*;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

/// Kernels count bytes in 32 bits, and may form an address a little past the end.
const ADDRESSABLE_BYTES: usize = (4 << 30) - (1 << 20);
/// Kernels read whole cells.
const GRAIN: usize = 16;
/// From this size on a buffer that lasts gets an allocation of its own, and the host waits to hear that it succeeded.
const LARGE_BYTES: usize = 1 << 20;
/// Of a copy, so that the host's memory is never held twice.
const PIECE_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub(super) struct Buffer {
    pub handle: Handle,
    pub bytes: usize,
    /// A name for planners: see [`Program`].
    pub address: u64,
}

/// Zero for a buffer that has no memory yet, and will be as well aligned.
pub(super) fn address(storage: &Storage) -> u64 {
    storage.try_get::<Buffer>().map_or(0, |buffer| buffer.address)
}

impl Buffer {
    /// From an address on, if it is this buffer's.
    pub fn handle_at(&self, address: u64) -> Option<Handle> {
        let offset = address.checked_sub(self.address).filter(|&offset| offset < 1 << 32)?;
        Some(self.handle.clone().offset_start(offset))
    }

    /// The whole words that hold some bytes.
    fn words(&self, bytes: Range<usize>) -> Handle {
        let (start, end) = (bytes.start / 4 * 4, bytes.end.next_multiple_of(4));
        self.handle.clone().offset_start(start as u64).offset_end(self.handle.size_in_used() - end as u64)
    }
}

impl Queue {
    pub fn buffer_limit(&self) -> usize {
        (self.client.properties().memory.max_page_size as usize).min(ADDRESSABLE_BYTES) / GRAIN * GRAIN
    }

    pub fn memory_bytes(&self) -> u64 {
        self.client.properties().memory.max_memory().unwrap_or(0)
    }

    /// By this process.
    pub fn used_bytes(&self) -> u64 {
        self.client.memory_report(MemoryScope::Device).usage().bytes_in_use
    }

    /// For the holder of the turn. A buffer that `lasts` takes no more than its size.
    pub fn reserve(&self, bytes: usize, lasts: bool) -> Result<Buffer> {
        // Only the addresses of buffers that meet in one operation have to differ.
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let (limit, exhausted) = (self.buffer_limit(), crate::Error::OutOfMemory { device: self.id, bytes });
        if bytes > limit {
            let fits = bytes as u64 <= self.memory_bytes();
            return Err(if fits { Error::BufferLimit { device: self.id, bytes, limit }.into() } else { exhausted });
        }
        let is_large = bytes >= LARGE_BYTES;
        let in_mode = |mode| {
            if lasts && is_large {
                // SAFETY: the turn keeps other allocations out.
                unsafe { self.client.allocation_mode(mode) }
            }
        };
        in_mode(MemoryAllocationMode::Dedicated);
        let handle = self.client.empty(bytes.max(1).next_multiple_of(GRAIN));
        in_mode(MemoryAllocationMode::Auto);
        if is_large {
            self.client.check([&handle]).map_err(|_| exhausted)?;
        }
        Ok(Buffer { handle, bytes, address: (COUNT.fetch_add(1, Ordering::Relaxed) % (1 << 31) + 2) << 32 })
    }

    /// Whole words that no earlier launch reads, so they may arrive during a recording.
    pub fn constant(&self, words: &[u8]) -> Result<Buffer> {
        let _turn = self.turn();
        let buffer = self.reserve(words.len(), false)?;
        if !words.is_empty() {
            self.client.write(&buffer.words(0..words.len()), Bytes::from_bytes_vec(words.to_vec()));
        }
        Ok(buffer)
    }
}

impl Portable {
    pub(super) fn buffer(&self, bytes: usize, lasts: bool) -> Result<Buffer> {
        let _turn = self.queue.turn();
        self.queue.reserve(bytes, lasts)
    }

    pub(super) fn uploaded(&self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = self.buffer(bytes.len(), false)?;
        self.write_words(&buffer, 0, bytes).map(|()| buffer)
    }

    /// From the start of a word on. The rest of the last one becomes zeros.
    pub(super) fn write_words(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        for (piece, start) in bytes.chunks(PIECE_BYTES).zip((offset..).step_by(PIECE_BYTES)) {
            let mut words = Vec::with_capacity(piece.len().next_multiple_of(4));
            words.extend_from_slice(piece);
            words.resize(piece.len().next_multiple_of(4), 0);
            let turn = self.queue.immediate("copying to the GPU")?;
            self.queue.client.write(&buffer.words(start..start + piece.len()), Bytes::from_bytes_vec(words));
            drop(turn);
            // The runtime keeps a copy until the device has taken it.
            if piece.len() >= PIECE_BYTES / 4 {
                self.queue.synchronize()?;
            }
        }
        Ok(())
    }

    pub(super) fn write(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let end = offset + bytes.len();
        if bytes.is_empty() || (offset.is_multiple_of(4) && (end.is_multiple_of(4) || end == buffer.bytes)) {
            return self.write_words(buffer, offset, bytes);
        }
        self.copy(&self.uploaded(&[&[0; 3][..offset % 4], bytes].concat())?, buffer, offset..end)
    }

    /// The source's first word goes to the one in which the `bytes` start.
    pub(super) fn copy(&self, source: &Buffer, target: &Buffer, bytes: Range<usize>) -> Result<()> {
        self.splice(source, target, bytes, None)
    }

    pub(super) fn splice(
        &self,
        source: &Buffer,
        target: &Buffer,
        bytes: Range<usize>,
        filler: Option<u8>,
    ) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        assert!(bytes.end <= target.bytes && (filler.is_some() || bytes.len() <= source.bytes));
        let program = Program::single(splice::launch(bytes, filler), [source.address, target.address]);
        // SAFETY: both ranges have been checked, and buffers hold whole words.
        unsafe { self.submit(program, &[source, target]) }
    }

    pub(super) fn read(&self, buffer: &Buffer, offset: usize, into: &mut [u8]) -> Result<()> {
        for (piece, start) in into.chunks_mut(PIECE_BYTES).zip((offset..).step_by(PIECE_BYTES)) {
            let turn = self.queue.immediate("copying from the GPU")?;
            let arrival = self.queue.client.read_async(vec![buffer.words(start..start + piece.len())]);
            drop(turn);
            // The runtime marks what a failed launch should have written, and fails every launch that reads it.
            let words = block_on(arrival).inspect_err(|_| *self.queue.turn() = None);
            let words = words.map_err(|error| self.queue.failed(error))?.remove(0);
            // One core is slower than the bus.
            let parts = piece.par_chunks_mut(LARGE_BYTES).zip(words[start % 4..].par_chunks(LARGE_BYTES));
            parts.for_each(|(part, from)| part.copy_from_slice(&from[..part.len()]));
        }
        Ok(())
    }
}
