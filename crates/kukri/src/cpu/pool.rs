//! The process's one queue of CPU work, and the threads that serve it.
//!
//! A product for one token takes tens of microseconds, about as long as waking a thread, so workers spin briefly
//! between jobs. Each thread starts with a run of the tasks, so that it reads one stream of weights, and then takes from
//! the ends of the others' runs. The caller works too and waits only for tasks that were claimed: a descheduled worker
//! delays nobody unless it holds one. Unlike rayon's, a waiting caller runs no foreign job, so it may hold the queue's lock.

use super::ahead::Reader;
use crate::Result;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Longer than the gap between a model's operations, and too short to matter to other programs.
const SPIN: Duration = Duration::from_micros(200);
/// After that, how long the caller leaves its core to a worker that may need it.
const NAP: Duration = Duration::from_micros(10);

static WORKERS: LazyLock<Mutex<Vec<Thread>>> = LazyLock::new(|| {
    // A thread that cannot start only leaves more tasks for the others.
    let spawn = |index| thread::Builder::new().name(format!("kukri-{index}")).spawn(move || serve(index)).ok();
    Mutex::new((1..thread_count()).filter_map(spawn).map(|handle| handle.thread().clone()).collect())
});
/// Each thread's tasks. The caller's come first.
static SHARES: LazyLock<Vec<Share>> = LazyLock::new(|| (0..thread_count()).map(|_| Share::default()).collect());

/// One for each core that the process may use, unless `KUKRI_THREADS` says otherwise.
pub fn thread_count() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        let requested = std::env::var("KUKRI_THREADS").ok().and_then(|count| count.parse().ok());
        requested.or(thread::available_parallelism().ok()).map_or(1, usize::from)
    });
    *COUNT
}

/// How many of `count` items of `len` values each make a task: a thread's share, within limits.
pub fn items_per_task(count: usize, len: usize) -> usize {
    /// A few microseconds of work, which is worth handing to another thread.
    const LEAST_VALUES: usize = 1 << 12;
    /// Beyond this a task's own costs are nothing, and more tasks share out better.
    const MOST_VALUES: usize = 1 << 14;
    count.div_ceil(thread_count()).clamp(LEAST_VALUES.div_ceil(len), MOST_VALUES.div_ceil(len))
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
        let panic = Mutex::new(None);
        for first in (0..count).step_by(u32::MAX as usize) {
            self.share_out((count - first).min(u32::MAX as usize), &|index| {
                if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| task(first + index))) {
                    *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
                }
            });
        }
        if let Some(payload) = panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(payload);
        }
    }

    /// The task does not unwind, so the job outlives every claim on it.
    fn share_out(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let (job, shares) = (Job { task, unfinished: count.into() }, &SHARES[..count.min(SHARES.len())]);
        let edge = |index: usize| (index as u64 * count as u64) / shares.len() as u64;
        for (index, share) in shares.iter().enumerate().rev() {
            share.job.store((&raw const job).cast_mut().cast(), Ordering::Relaxed);
            share.tasks.store(edge(index) << 32 | edge(index + 1), Ordering::Release);
        }
        self.0.iter().take(count - 1).for_each(Thread::unpark);
        work(0);
        let is_done = || job.unfinished.load(Ordering::Acquire) == 0;
        spin_until(is_done);
        while !is_done() {
            thread::sleep(NAP);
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

    pub fn for_each_of<T: Send>(self, items: impl Iterator<Item = T>, task: impl Fn(T) + Sync) {
        match self {
            Crew::All(turn) => turn.for_each_of(items, task),
            Crew::Alone => items.for_each(task),
        }
    }
}

/// It has lines of the cache to itself, since the stack around it keeps changing.
#[repr(align(128))]
struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    unfinished: AtomicUsize,
}

/// Apart from the others, even where lines of the cache are fetched in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    /// The first unclaimed task in the high half, and the end of them in the low.
    tasks: AtomicU64,
    job: AtomicPtr<Job<'static>>,
}

impl Share {
    fn is_empty(&self) -> bool {
        let tasks = self.tasks.load(Ordering::Relaxed);
        (tasks >> 32) as u32 == tasks as u32
    }

    /// Half of what is left, since a claim waits for all of its thread's memory traffic. The owner's is the first half.
    fn claim(&self, is_own: bool) -> Option<Range<usize>> {
        let mut claimed = 0..0;
        let rest = |tasks: u64| {
            let (first, end) = (tasks >> 32, tasks & u64::from(u32::MAX));
            let count = (end - first).div_ceil(2);
            claimed = if is_own { first..first + count } else { end - count..end };
            (count > 0).then(|| if is_own { tasks + (count << 32) } else { tasks - count })
        };
        self.tasks.try_update(Ordering::Acquire, Ordering::Relaxed, rest).ok()?;
        Some(claimed.start as usize..claimed.end as usize)
    }
}

fn work(thread: usize) {
    for index in (thread..SHARES.len()).chain(0..thread) {
        let (share, mut finished) = (&SHARES[index], 0);
        // SAFETY: it is used only while this thread has claimed tasks that it has not reported, which the job outlives.
        let job = || unsafe { &*share.job.load(Ordering::Relaxed) };
        while let Some(tasks) = share.claim(index == thread) {
            finished += tasks.len();
            tasks.for_each(job().task);
        }
        if finished > 0 {
            job().unfinished.fetch_sub(finished, Ordering::Release);
        }
    }
}

fn serve(thread: usize) {
    let mut reader = Reader::default();
    loop {
        let has_work = || {
            reader.step(thread);
            !SHARES[thread].is_empty()
        };
        if !spin_until(has_work) {
            thread::park();
        }
        work(thread);
    }
}

/// Gives up after [`SPIN`], and says whether it saw `ready`.
fn spin_until(mut ready: impl FnMut() -> bool) -> bool {
    /// Reading the clock takes longer than a look.
    const LOOKS: usize = 32;
    let mut start = None;
    while !(0..LOOKS).inspect(|_| std::hint::spin_loop()).any(|_| ready()) {
        if start.get_or_insert_with(Instant::now).elapsed() > SPIN {
            return false;
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_index_runs_once_however_the_threads_meet() {
        for count in (0..2000).map(|round| round % 41) {
            let calls = Vec::from_iter((0..count).map(|_| AtomicUsize::new(0)));
            Turn::wait().for_each(count, |index| {
                // Uneven tasks make the threads take each other's.
                (0..index % 7 * 20).for_each(|_| std::hint::spin_loop());
                calls[index].fetch_add(1, Ordering::Relaxed);
            });
            assert!(calls.into_iter().all(|calls| calls.into_inner() == 1));
        }
    }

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
