//! Memory of the host's that every GPU can read and write by itself.

use super::context::{Context, Handle};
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

impl Deref for Pinned {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: the values are initialized, and every copy to them has ended before it returns.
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
