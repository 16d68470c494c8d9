//! Keeps memory busy between products: idle workers read the start of their share of the weights that come next.
//!
//! A model multiplies by its weights in the same order for every token, so each weight remembers which one followed it.
//! A wrong guess, even of memory that has been freed, costs only some bandwidth.

use super::pool::thread_count;
use super::simd::{CACHE_LINE, prefetch_far};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

/// For each worker: a part of the second-level cache that leaves room for the operations between.
const MOST_BYTES: usize = 256 << 10;
/// What a core reads during one pause of a spinning loop. More at once would be dropped.
const STEP_BYTES: usize = 512;

/// Some addresses. They are only hints, so it does not matter if they are read while they change.
#[derive(Default)]
#[repr(align(128))]
pub struct Stretch {
    start: AtomicUsize,
    len: AtomicUsize,
}

static NEXT: Stretch = Stretch { start: AtomicUsize::new(0), len: AtomicUsize::new(0) };
/// Where the latest weight keeps its successor.
static LATEST: Mutex<Option<Arc<Stretch>>> = Mutex::new(None);

impl Stretch {
    fn get(&self) -> (usize, usize) {
        (self.start.load(Relaxed), self.len.load(Relaxed))
    }

    fn set(&self, (start, len): (usize, usize)) {
        self.start.store(start, Relaxed);
        self.len.store(len, Relaxed);
    }
}

/// Notes that a product is about to read `words`, and that what followed them last time is likely to again.
pub fn announce(words: &[u32], successor: &Arc<Stretch>) {
    let latest = LATEST.lock().unwrap_or_else(PoisonError::into_inner).replace(successor.clone());
    if let Some(latest) = latest {
        latest.set((words.as_ptr().addr(), size_of_val(words)));
    }
    NEXT.set(successor.get());
}

/// One worker's progress.
#[derive(Default)]
pub struct Reader {
    of: (usize, usize),
    done: usize,
}

impl Reader {
    pub fn step(&mut self, thread: usize) {
        let next @ (start, len) = NEXT.get();
        if next != self.of {
            *self = Reader { of: next, done: 0 };
        }
        let share = len / thread_count();
        if self.done < share.min(MOST_BYTES) {
            let first = start + thread * share + self.done;
            (first..first + STEP_BYTES)
                .step_by(CACHE_LINE)
                .for_each(|line| prefetch_far(std::ptr::without_provenance(line)));
            self.done += STEP_BYTES;
        }
    }
}
