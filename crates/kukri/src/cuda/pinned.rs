//! Memory of the host's that every GPU can read and write by itself.

use super::backend::Cuda;
use super::context::{Context, Handle};
use crate::backend::Storage;
use cudarc::driver::{result, sys};
use std::ops::{Deref, DerefMut};

pub(super) struct Pinned {
    start: Handle<*mut f32>,
    len: usize,
    context: &'static Context,
}

impl Pinned {
    /// `None` if the system has no more to pin.
    pub fn zeroed(context: &'static Context, len: usize) -> Option<Pinned> {
        let (_bound, bytes) = (context.bind().ok()?, len.max(1).checked_mul(size_of::<f32>())?);
        // SAFETY: the memory is new, and has room for `len` values.
        unsafe {
            let start = result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_PORTABLE).ok()?.cast::<f32>();
            start.write_bytes(0, len);
            Some(Pinned { start: Handle(start), len, context })
        }
    }
}

impl Cuda {
    /// The values as a buffer of this GPU's, if they are pinned.
    ///
    /// # Safety
    /// Work on the buffer runs only while the values are there, and nothing else uses them.
    pub unsafe fn mapped(&self, values: &mut [f32]) -> Option<Storage> {
        let (_bound, mut address) = (self.context().bind().ok()?, 0);
        // SAFETY: the driver only looks the pointer up, and the rest is the caller's promise.
        unsafe {
            sys::cuMemHostGetDevicePointer_v2(&mut address, values.as_mut_ptr().cast(), 0).result().ok()?;
            Some(self.borrow(address, size_of_val(values)))
        }
    }
}

impl Deref for Pinned {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: the values are initialized, and whatever has a GPU write to them waits for it.
        unsafe { std::slice::from_raw_parts(self.start.0, self.len) }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start.0, self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let Ok(_bound) = self.context.bind() else { return };
        // SAFETY: the memory is freed once.
        unsafe { sys::cuMemFreeHost(self.start.0.cast()) };
    }
}
