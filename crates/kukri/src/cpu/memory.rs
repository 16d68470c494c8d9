//! Host memory: allocation that can fail, and buffers for tensors.

use super::pool::Turn;
use super::simd::{CACHE_LINE, prefetch_far};
use crate::{DType, DeviceId, Error, Indices, Result};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use kukri_ops::View2;
use std::ops::{Deref, Range};
use std::{alloc, cell::UnsafeCell, marker::PhantomData, slice};

/// The f32 values in a line of the cache.
pub const LINE: usize = 16;
/// How many of them a stream prefetches. On an EPYC with AVX-512, 8 KiB read 15% faster than 2 KiB.
pub const AHEAD: usize = 2048;
/// The rows that a product with a vector reads side by side. A core of Sapphire Rapids reads four 38% faster than one.
pub const STREAMS: usize = 4;
/// How many values each of those prefetches.
pub const STREAM_AHEAD: usize = 256;

/// `len` zeros, or [`Error::OutOfMemory`] where `vec!` would abort.
pub fn zeroed<T: Pod>(len: usize) -> Result<Vec<T>> {
    let layout = alloc::Layout::array::<T>(len).map_err(|_| out_of_memory::<T>(len))?;
    if layout.size() == 0 {
        return Ok(vec![T::zeroed(); len]);
    }
    // SAFETY: the layout is not empty.
    let items = unsafe { alloc::alloc_zeroed(layout) };
    if items.is_null() {
        return Err(out_of_memory::<T>(len));
    }
    // SAFETY: the global allocator gave this memory for `len` items, and zeros are a valid `Pod`.
    Ok(unsafe { Vec::from_raw_parts(items.cast(), len, len) })
}

pub fn out_of_memory<T>(len: usize) -> Error {
    Error::OutOfMemory { device: DeviceId::Cpu, bytes: len.saturating_mul(size_of::<T>()) }
}

/// For the huge pages that lie wholly within `words`. A refusal costs only speed.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(words: *mut [u32]) {
    use super::pages::HUGE_PAGE;
    let skipped = words.addr().next_multiple_of(HUGE_PAGE) - words.addr();
    let len = (words.len() * size_of::<u32>()).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the pages are mapped, and the advice changes none of their bytes.
        unsafe { libc::madvise(words.byte_add(skipped).cast(), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn prefer_huge_pages(_: *mut [u32]) {}

/// Words that start on a line of the cache, so that no vector of an aligned row straddles two.
struct Aligned {
    padded: Box<UnsafeCell<[u32]>>,
    len: usize,
}

impl Aligned {
    fn zeroed(len: usize) -> Result<Aligned> {
        let words = Box::into_raw(zeroed::<u32>(len + LINE - 1)?.into_boxed_slice());
        prefer_huge_pages(words);
        // SAFETY: the pointer came from a box, and a cell has the layout of its contents.
        Ok(Aligned { padded: unsafe { Box::from_raw(words as *mut UnsafeCell<[u32]>) }, len })
    }
}

impl Deref for Aligned {
    type Target = UnsafeCell<[u32]>;

    fn deref(&self) -> &UnsafeCell<[u32]> {
        let start = self.padded.get().cast::<u32>().map_addr(|at| at.next_multiple_of(LINE * size_of::<u32>()));
        // SAFETY: the padding covers the words that are skipped.
        unsafe { &*(std::ptr::slice_from_raw_parts_mut(start, self.len) as *const UnsafeCell<[u32]>) }
    }
}

/// A tensor's memory, aligned to its elements.
pub struct Buffer(Memory);

enum Memory {
    Own(Aligned),
    Foreign(*mut [u8]),
}

// SAFETY: every access borrows the `Turn`, which one thread holds at a time.
unsafe impl Sync for Buffer {}
// SAFETY: the caller's memory belongs to no thread.
unsafe impl Send for Buffer {}

impl Buffer {
    pub fn zeroed(bytes: usize) -> Result<Buffer> {
        Aligned::zeroed(bytes.div_ceil(size_of::<u32>())).map(|words| Buffer(Memory::Own(words)))
    }

    /// # Safety
    /// The memory outlives every use of the result, and nothing else writes to it during one.
    pub unsafe fn foreign(address: usize, bytes: usize) -> Buffer {
        // An empty array's address may be null, which no slice's may.
        let start = std::ptr::with_exposed_provenance_mut(if bytes == 0 { align_of::<u32>() } else { address });
        Buffer(Memory::Foreign(std::ptr::slice_from_raw_parts_mut(start, bytes)))
    }

    pub fn is_foreign(&self) -> bool {
        matches!(self.0, Memory::Foreign(_))
    }

    fn whole(&self) -> *mut [u8] {
        match &self.0 {
            Memory::Own(words) => std::ptr::slice_from_raw_parts_mut(words.get().cast(), size_of_val(&**words)),
            Memory::Foreign(bytes) => *bytes,
        }
    }

    pub fn copy_of(bytes: &[u8]) -> Result<Buffer> {
        let buffer = Buffer::zeroed(bytes.len())?;
        // SAFETY: nothing else has the buffer yet.
        (unsafe { &mut *buffer.whole() })[..bytes.len()].copy_from_slice(bytes);
        Ok(buffer)
    }

    /// The whole buffer, which is rounded up to words unless it is foreign.
    pub fn bytes<'a>(&'a self, _turn: &'a mut Turn) -> &'a mut [u8] {
        // SAFETY: no other access can exist while the turn is borrowed exclusively.
        unsafe { &mut *self.whole() }
    }

    /// The whole buffer, to share among the turn's tasks.
    ///
    /// # Safety
    /// Nothing may write to the buffer while the slice lives.
    pub unsafe fn slice<'a>(&'a self, _turn: &'a Turn) -> &'a [u8] {
        // SAFETY: only this turn's tasks can reach the buffer, and the caller answers for them.
        unsafe { &*self.whole() }
    }

    /// Some of the buffer, to share among the turn's tasks.
    ///
    /// # Safety
    /// Nothing may write to these bytes while the slice lives.
    pub unsafe fn part<'a>(&'a self, bytes: Range<usize>, _turn: &'a Turn) -> &'a [u8] {
        assert!(bytes.start <= bytes.end && bytes.end <= self.whole().len());
        // SAFETY: the bytes lie in the buffer, and the caller answers for the turn's tasks.
        unsafe { slice::from_raw_parts(self.whole().cast::<u8>().add(bytes.start), bytes.len()) }
    }

    /// # Safety
    /// Nothing else may read or write these bytes while the slice lives.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn slice_mut<'a>(&'a self, bytes: Range<usize>, _turn: &'a Turn) -> &'a mut [u8] {
        assert!(bytes.start <= bytes.end && bytes.end <= self.whole().len());
        // SAFETY: the bytes lie in the buffer, and the caller has them to itself.
        unsafe { slice::from_raw_parts_mut(self.whole().cast::<u8>().add(bytes.start), bytes.len()) }
    }

    /// Rows like those of `view`, to share among the turn's tasks.
    pub fn grid<'a>(&'a self, view: View2, _turn: &'a Turn) -> Grid<'a> {
        Grid { base: self.whole().cast(), bytes: self.whole().len(), view, buffer: PhantomData }
    }

    /// The ids from element `offset` on, for [`Grid::index`].
    pub fn indices<'a>(&'a self, offset: usize, turn: &'a Turn) -> Grid<'a> {
        self.grid(View2 { dtype: Indices::CARRIER, rows: 1, columns: 1, row_stride: 0, column_stride: 1, offset }, turn)
    }
}

/// Strided rows of any element type, read and written as runs of f32.
///
/// A row is named by its distance from the view's first, in elements, so that it may lie along any axes of a batch.
pub struct Grid<'a> {
    base: *mut u8,
    bytes: usize,
    view: View2,
    buffer: PhantomData<&'a Buffer>,
}

// SAFETY: threads can only read through a grid, unless they take on the contract of `Grid::write`.
unsafe impl Sync for Grid<'_> {}

impl Grid<'_> {
    /// The name of the view's own `index`-th row.
    pub fn row(&self, index: usize) -> usize {
        index * self.view.row_stride
    }

    /// The i32 that a row starts with, unless it is negative.
    pub fn index(&self, row: usize) -> Option<usize> {
        usize::try_from(self.integer(row)).ok()
    }

    /// The i32 that a row starts with.
    pub fn integer(&self, row: usize) -> i32 {
        // SAFETY: the element lies in the buffer, is aligned as it is, and no task writes to ids.
        unsafe { self.run(row, 0, 1).0.cast::<i32>().read() }
    }

    /// Reads the first `values.len()` of `columns`.
    pub fn gather(&self, row: usize, columns: &[u32], values: &mut [f32]) {
        for (value, &column) in values.iter_mut().zip(columns) {
            let (start, len) = self.run(row, column as usize, 1);
            // SAFETY: the element lies in the buffer, and writers keep away from elements that others use.
            *value = self.view.dtype.read(unsafe { slice::from_raw_parts(start, len) });
        }
    }

    pub fn read(&self, row: usize, first_column: usize, values: &mut [f32]) {
        if let Some(own) = self.borrow(row, first_column, values.len()) {
            return values.copy_from_slice(own);
        }
        let run_len = self.run_len(values.len());
        for (column, values) in (first_column..).step_by(run_len).zip(values.chunks_mut(run_len)) {
            let (start, len) = self.run(row, column, run_len);
            // SAFETY: the run lies in the buffer, and writers keep away from elements that others use.
            let bytes = unsafe { slice::from_raw_parts(start, len) };
            match self.view.dtype {
                DType::F16 => cast_slice::<_, f16>(bytes).convert_to_f32_slice(values),
                DType::Bf16 => cast_slice::<_, bf16>(bytes).convert_to_f32_slice(values),
                DType::F32 => values.copy_from_slice(cast_slice(bytes)),
            }
        }
    }

    /// As many values as `buffer` holds: where they lie, if they are contiguous f32, and otherwise in it.
    pub fn borrow_or_read<'a>(&'a self, row: usize, first_column: usize, buffer: &'a mut [f32]) -> &'a [f32] {
        self.borrow(row, first_column, buffer.len()).unwrap_or_else(|| {
            self.read(row, first_column, buffer);
            buffer
        })
    }

    /// Values that are contiguous f32.
    pub fn borrow(&self, row: usize, first_column: usize, len: usize) -> Option<&[f32]> {
        let is_plain = (self.view.dtype, self.view.column_stride) == (DType::F32, 1) && len > 0;
        // SAFETY: the run lies in the buffer, and writers keep away from elements that others use.
        is_plain.then(|| unsafe { slice::from_raw_parts(self.run(row, first_column, len).0.cast(), len) })
    }

    /// # Safety
    /// No other thread may read or write these elements meanwhile, through any grid.
    pub unsafe fn write(&self, row: usize, first_column: usize, values: &[f32]) {
        let run_len = self.run_len(values.len());
        for (column, values) in (first_column..).step_by(run_len).zip(values.chunks(run_len)) {
            let (start, len) = self.run(row, column, run_len);
            // SAFETY: the run lies in the buffer, and the caller has it to itself.
            let bytes = unsafe { slice::from_raw_parts_mut(start, len) };
            match self.view.dtype {
                DType::F16 => cast_slice_mut::<_, f16>(bytes).convert_from_f32_slice(values),
                DType::Bf16 => cast_slice_mut::<_, bf16>(bytes).convert_from_f32_slice(values),
                DType::F32 => cast_slice_mut(bytes).copy_from_slice(values),
            }
        }
    }

    /// A hint, which is no use unless the columns are neighbours.
    pub fn prefetch(&self, row: usize, columns: Range<usize>) {
        let (start, len) = self.run(row, columns.start, self.run_len(columns.len()));
        (0..len).step_by(CACHE_LINE).for_each(|byte| prefetch_far(start.wrapping_add(byte)));
    }

    /// Fills a row with zeros.
    ///
    /// # Safety
    /// As for [`Grid::write`].
    pub unsafe fn clear(&self, row: usize) {
        const ZEROS: [f32; 256] = [0.0; 256];
        for column in (0..self.view.columns).step_by(ZEROS.len()) {
            // SAFETY: the caller has the row to itself.
            unsafe { self.write(row, column, &ZEROS[..ZEROS.len().min(self.view.columns - column)]) }
        }
    }

    /// How many of `len` neighbours in a row are neighbours in memory.
    fn run_len(&self, len: usize) -> usize {
        if self.view.column_stride == 1 { len.max(1) } else { 1 }
    }

    /// The address of a run of elements, and its length in bytes.
    pub fn run(&self, row: usize, column: usize, len: usize) -> (*mut u8, usize) {
        let size = self.view.dtype.size();
        let start = self.view.byte(0, column) + row * size;
        assert!(column + len <= self.view.columns && start + len * size <= self.bytes);
        (self.base.wrapping_add(start), len * size)
    }
}
