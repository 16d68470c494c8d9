//! The process's one queue of CPU work, and the threads that serve it.
//!
//! A product for one token takes tens of microseconds, about as long as waking a thread, so workers spin briefly
//! between jobs. The caller works too and waits only for tasks that were claimed: a descheduled worker delays nobody
//! unless it holds one. Unlike rayon's, a waiting caller runs no foreign job, so it may hold the queue's lock.

use crate::Result;
use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Longer than the gap between a model's operations, and too short to matter to other programs.
const SPIN: Duration = Duration::from_micros(200);

static WORKERS: LazyLock<Mutex<Vec<Thread>>> = LazyLock::new(|| {
    // A thread that cannot start only leaves more tasks for the others.
    let spawn = |index| thread::Builder::new().name(format!("kukri-{index}")).spawn(serve).ok();
    Mutex::new((1..thread_count()).filter_map(spawn).map(|handle| handle.thread().clone()).collect())
});
static LATEST_JOB: RwLock<Option<Arc<Job>>> = RwLock::new(None);
static JOBS_POSTED: AtomicUsize = AtomicUsize::new(0);

/// One for each core that the process may use, unless `KUKRI_THREADS` says otherwise.
pub fn thread_count() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        let requested = std::env::var("KUKRI_THREADS").ok().and_then(|count| count.parse().ok());
        requested.or(thread::available_parallelism().ok()).map_or(1, usize::from)
    });
    *COUNT
}

/// The head of the queue. Its holder alone may use the workers and touch the memory of CPU tensors.
pub struct Turn(MutexGuard<'static, Vec<Thread>>);

impl Turn {
    pub fn wait() -> Turn {
        Turn(WORKERS.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Calls `task` once for each index below `count`, in parallel.
    pub fn for_each(&self, count: usize, task: impl Fn(usize) + Sync) {
        if count <= 1 {
            return (0..count).for_each(task);
        }
        // SAFETY: only the lifetime changes. The task is called only for a claimed index, and this function does not
        // return, or unwind, before every index has finished.
        let task = unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(&task) };
        let job = Arc::new(Job { task, count, claimed: 0.into(), finished: 0.into(), panic: None.into() });
        *LATEST_JOB.write().unwrap_or_else(PoisonError::into_inner) = Some(job.clone());
        JOBS_POSTED.fetch_add(1, Ordering::Release);
        self.0.iter().take(count - 1).for_each(Thread::unpark);

        job.work();
        wait_until(|| job.finished.load(Ordering::Acquire) == count, thread::yield_now);
        if let Some(payload) = job.panic.lock().unwrap_or_else(PoisonError::into_inner).take() {
            panic::resume_unwind(payload);
        }
    }

    /// The same for a task that can fail. Every index is tried, and one of the failures is returned.
    pub fn try_for_each(&self, count: usize, task: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
        let failure = OnceLock::new();
        self.for_each(count, |index| drop(task(index).map_err(|error| failure.set(error))));
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Calls `task` on each item, in parallel.
    pub fn for_each_of<T: Send>(&self, items: impl Iterator<Item = T>, task: impl Fn(T) + Sync) {
        let items: Vec<_> = items.map(|item| Mutex::new(Some(item))).collect();
        let take = |index: usize| items[index].lock().ok()?.take();
        self.for_each(items.len(), |index| task(take(index).expect("an index is claimed once")));
    }
}

/// The threads for a piece of work: all of them, or just the one whose task it is.
#[derive(Clone, Copy)]
pub enum Crew<'a> {
    All(&'a Turn),
    Alone,
}

impl Crew<'_> {
    pub fn len(self) -> usize {
        if matches!(self, Crew::All(_)) { thread_count() } else { 1 }
    }

    pub fn for_each(self, count: usize, task: impl Fn(usize) + Sync) {
        match self {
            Crew::All(turn) => turn.for_each(count, task),
            Crew::Alone => (0..count).for_each(task),
        }
    }

    pub fn for_each_of<T: Send>(self, items: impl Iterator<Item = T>, task: impl Fn(T) + Sync) {
        match self {
            Crew::All(turn) => turn.for_each_of(items, task),
            Crew::Alone => items.for_each(task),
        }
    }
}

type Task<'a> = dyn Fn(usize) + Sync + 'a;

struct Job {
    task: *const Task<'static>,
    count: usize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: the pointer stands for a shared reference to a task that is `Sync`.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    fn work(&self) {
        let claims = std::iter::repeat_with(|| self.claimed.fetch_add(1, Ordering::Relaxed));
        let mut finished = 0;
        for index in claims.take_while(|&index| index < self.count) {
            // SAFETY: this index has not finished, so `Turn::for_each` still owns the task.
            let task = unsafe { &*self.task };
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| task(index))) {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
            }
            finished += 1;
        }
        self.finished.fetch_add(finished, Ordering::Release);
    }
}

fn serve() {
    let mut seen = 0;
    loop {
        wait_until(|| JOBS_POSTED.load(Ordering::Acquire) != seen, thread::park);
        seen = JOBS_POSTED.load(Ordering::Acquire);
        let job = LATEST_JOB.read().unwrap_or_else(PoisonError::into_inner).clone();
        job.iter().for_each(|job| job.work());
    }
}

/// Spins for [`SPIN`], then gives the core away with `rest` between looks.
fn wait_until(ready: impl Fn() -> bool, rest: fn()) {
    let start = Instant::now();
    while !ready() {
        if start.elapsed() < SPIN { std::hint::spin_loop() } else { rest() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_reaches_the_caller_after_every_task_and_spares_the_pool() {
        let calls = AtomicUsize::new(0);
        let task = |index| {
            calls.fetch_add(1, Ordering::Relaxed);
            assert_ne!(index, 50, "on purpose");
        };
        assert!(panic::catch_unwind(|| Turn::wait().for_each(100, task)).is_err());
        assert_eq!(calls.load(Ordering::Relaxed), 100);
        Turn::wait().for_each(50, task);
        assert_eq!(calls.load(Ordering::Relaxed), 150);
    }
}
