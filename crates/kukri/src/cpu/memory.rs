//! Host memory: allocation that can fail, pages for weights and buffers for tensors.

use super::pool::Turn;
use super::simd::Word;
use crate::{DType, DeviceId, Error, Result};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use kukri_ops::View2;
use memmap2::MmapMut;
use std::ops::{Deref, DerefMut};
use std::{alloc, cell::UnsafeCell, marker::PhantomData, slice};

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

fn out_of_memory<T>(len: usize) -> Error {
    Error::OutOfMemory { device: DeviceId::Cpu, bytes: len.saturating_mul(size_of::<T>()) }
}

/// Words on huge pages where the system has them: streaming through small ones misses the TLB every 4 KiB.
pub struct Pages(MmapMut);

impl Pages {
    pub const HUGE_PAGE_WORDS: usize = (2 << 20) / size_of::<Word>();

    pub fn zeroed(words: usize) -> Result<Pages> {
        let map =
            MmapMut::map_anon(words.saturating_mul(size_of::<Word>())).map_err(|_| out_of_memory::<Word>(words))?;
        // A refusal costs only speed.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Pages(map))
    }
}

impl Deref for Pages {
    type Target = [Word];

    fn deref(&self) -> &[Word] {
        cast_slice(&self.0)
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [Word] {
        cast_slice_mut(&mut self.0)
    }
}

/// A tensor's memory, in words so that every element type is aligned.
pub struct Buffer(Box<UnsafeCell<[u32]>>);

// SAFETY: every access borrows the `Turn`, which one thread holds at a time.
unsafe impl Sync for Buffer {}

impl Buffer {
    pub fn zeroed(bytes: usize) -> Result<Buffer> {
        let words = Box::into_raw(zeroed::<u32>(bytes.div_ceil(size_of::<u32>()))?.into_boxed_slice());
        // SAFETY: the pointer came from a box, and a cell has the layout of its contents.
        Ok(Buffer(unsafe { Box::from_raw(words as *mut UnsafeCell<[u32]>) }))
    }

    pub fn copy_of(bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = Buffer::zeroed(bytes.len())?;
        cast_slice_mut(buffer.0.get_mut())[..bytes.len()].copy_from_slice(bytes);
        Ok(buffer)
    }

    /// The whole buffer, rounded up to words.
    pub fn bytes<'a>(&'a self, _turn: &'a mut Turn) -> &'a mut [u8] {
        // SAFETY: no other access can exist while the turn is borrowed exclusively.
        cast_slice_mut(unsafe { &mut *self.0.get() })
    }

    /// The elements of `view`, to share among the turn's tasks.
    pub fn grid<'a>(&'a self, view: View2, _turn: &'a Turn) -> Grid<'a> {
        let is_empty = view.rows == 0 || view.columns == 0;
        assert!(is_empty || view.byte(view.rows - 1, view.columns - 1) < size_of_val(&*self.0));
        Grid { base: self.0.get().cast(), view, buffer: PhantomData }
    }
}

/// A strided matrix of any element type, read and written as runs of f32 along a row.
pub struct Grid<'a> {
    base: *mut u8,
    view: View2,
    buffer: PhantomData<&'a Buffer>,
}

// SAFETY: threads can only read through a grid, unless they take on the contract of `Grid::write`.
unsafe impl Sync for Grid<'_> {}

impl Grid<'_> {
    pub fn read(&self, row: usize, first_column: usize, values: &mut [f32]) {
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

    /// How many of `len` neighbours in a row are neighbours in memory.
    fn run_len(&self, len: usize) -> usize {
        if self.view.column_stride == 1 { len.max(1) } else { 1 }
    }

    /// The address of a run of elements, and its length in bytes.
    fn run(&self, row: usize, column: usize, len: usize) -> (*mut u8, usize) {
        assert!(row < self.view.rows && column + len <= self.view.columns);
        (self.base.wrapping_add(self.view.byte(row, column)), len * self.view.dtype.size())
    }
}
