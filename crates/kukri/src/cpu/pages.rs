//! Memory for weights, on huge pages where the system has them: streaming through small ones misses the TLB every 4 KiB.
//!
//! Many weights are smaller than a huge page, so they lie one after another in slabs.

use super::memory::out_of_memory;
use super::simd::Strip;
use crate::Result;
use memmap2::{MmapOptions, MmapRaw};
use std::ops::{Deref, DerefMut, Range};
use std::slice;
use std::sync::{Arc, Mutex, PoisonError, Weak};

pub const HUGE_PAGE: usize = 2 << 20;
const SLAB: usize = 32 * HUGE_PAGE;
/// A larger weight has a mapping of its own, so little of a slab goes unused.
const MOST_IN_SLAB: usize = SLAB / 4;

/// The latest slab, and the bytes of it that have been given out. None is given out twice.
static OPEN: Mutex<(Weak<MmapRaw>, usize)> = Mutex::new((Weak::new(), 0));

pub struct Pages {
    map: Arc<MmapRaw>,
    bytes: Range<usize>,
}

impl Pages {
    pub const HUGE_PAGE_WORDS: usize = HUGE_PAGE / size_of::<u32>();

    pub fn zeroed(words: usize) -> Result<Pages> {
        let len = words.saturating_mul(size_of::<u32>());
        let map = |len| {
            let map = MmapOptions::new().len(len).map_anon().map_err(|_| out_of_memory::<u32>(words))?;
            // A refusal costs only speed.
            #[cfg(target_os = "linux")]
            let _ = map.advise(memmap2::Advice::HugePage);
            Result::<_>::Ok(Arc::new(MmapRaw::from(map)))
        };
        if len > MOST_IN_SLAB {
            return Ok(Pages { map: map(len)?, bytes: 0..len });
        }
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        let (slab, start) = match open.0.upgrade() {
            Some(slab) if open.1 + len <= SLAB => (slab, open.1),
            _ => (map(SLAB)?, 0),
        };
        *open = (Arc::downgrade(&slab), (start + len).next_multiple_of(size_of::<Strip>()));
        Ok(Pages { map: slab, bytes: start..start + len })
    }

    fn words(&self) -> (*mut u32, usize) {
        (self.map.as_mut_ptr().wrapping_add(self.bytes.start).cast(), self.bytes.len() / size_of::<u32>())
    }
}

impl Deref for Pages {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        let (start, len) = self.words();
        // SAFETY: the bytes lie in the mapping, and belong to `self` alone.
        unsafe { slice::from_raw_parts(start, len) }
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u32] {
        let (start, len) = self.words();
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }
}

/// A weight that outlives its neighbours must not keep their memory.
#[cfg(target_os = "linux")]
impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the call has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let (start, end) = (self.bytes.start.next_multiple_of(page), self.bytes.end / page * page);
        if start < end {
            // SAFETY: these pages are wholly this weight's, and are never read again.
            let _ = unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_start_as_zeros_and_outlive_each_other() {
        let mut kept = Vec::new();
        for (mark, words) in (1..).zip([0, 1, 1000, 5000, 1 << 18, 3].repeat(4)) {
            let mut pages = Pages::zeroed(words).unwrap();
            assert!(pages.len() == words && pages.iter().all(|&word| word == 0));
            pages.fill(mark);
            kept.extend((mark % 5 < 2).then_some((mark, pages)));
        }
        assert!(kept.iter().all(|(mark, pages)| pages.iter().all(|word| word == mark)));
    }
}
