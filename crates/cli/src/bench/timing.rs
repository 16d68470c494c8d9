//! Timing one product with cold weights.

use crate::bench::median;
use kukri::{Device, DeviceId, Result};
use std::time::Duration;

/// A sample this long hides the cost of starting and of timing it.
const SAMPLE_SECONDS: f64 = 1e-3;
/// From this many tokens on a GPU rests first, so that earlier work has not left it at its power limit.
const RESTING_TOKENS: usize = 64;
/// The rest, as a multiple of the time that a row is timed for.
const REST: f64 = 2.5;
const CPU_LIMIT_SECONDS: f64 = 2.0;
const DEFAULT_ITERATIONS: usize = 100;
const DEFAULT_WARMUP: usize = 10;

/// The copies of a weight that together overflow the cache, whatever its policy of replacement.
pub fn copies_to_stay_cold(weight_bytes: usize, cache_bytes: u64) -> usize {
    const CACHES: u64 = 4;
    /// A weight that needs more is so small that launching the product takes longer than reading it.
    const MAX_COPIES: u64 = 512;
    (CACHES * cache_bytes).div_ceil(weight_bytes as u64).clamp(1, MAX_COPIES) as usize
}

/// Few of a stack's experts may be read, so that copies enough to stay cold can be far larger than the cache.
pub fn copies_that_fit(weight_bytes: usize, memory_bytes: u64) -> usize {
    (memory_bytes / 4 / weight_bytes as u64).max(1) as usize
}

/// How long to time each product.
#[derive(Clone, Copy)]
pub struct Timer {
    iterations: Option<usize>,
    warmup: Option<usize>,
    /// The default counts grow to fill this.
    target_seconds: f64,
    /// The default counts shrink to fit in this.
    limit_seconds: f64,
    rest: Duration,
}

pub struct Timing {
    /// The median over the samples, for one product.
    pub seconds: f64,
    /// The products timed.
    pub iterations: usize,
}

#[derive(Debug, PartialEq)]
struct Schedule {
    sample_len: usize,
    warmup_samples: usize,
    samples: usize,
}

impl Timer {
    pub fn new(device: DeviceId, m: usize, ms: usize, iterations: Option<usize>, warmup: Option<usize>) -> Timer {
        let (is_cpu, target_seconds) = (device == DeviceId::Cpu, ms as f64 / 1e3);
        let limit_seconds = if is_cpu { CPU_LIMIT_SECONDS.max(target_seconds) } else { target_seconds };
        let rest = Duration::from_secs_f64(if !is_cpu && m >= RESTING_TOKENS { REST * target_seconds } else { 0.0 });
        Timer { iterations, warmup, target_seconds, limit_seconds, rest }
    }

    /// Times `product` back to back on each of `copies` in turn.
    pub fn time<T>(&self, device: &Device, copies: &[T], product: impl Fn(&T) -> Result<()>) -> Result<Timing> {
        let mut rotation = copies.iter().cycle();
        let mut run = |Schedule { sample_len, warmup_samples, samples }| -> Result<Timing> {
            let sample = || rotation.by_ref().take(sample_len).try_for_each(&product);
            let mut times = device.time(warmup_samples + samples, sample)?;
            let seconds = median(&mut times[warmup_samples..]).as_secs_f64() / sample_len as f64;
            Ok(Timing { seconds, iterations: samples * sample_len })
        };
        let one_sample = |sample_len| Schedule { sample_len, warmup_samples: 0, samples: 1 };

        // A short product timed alone is mostly overhead, so it is estimated again from a longer run.
        let mut estimate = run(one_sample(1))?;
        if estimate.seconds < SAMPLE_SECONDS {
            estimate = run(one_sample(products_in(SAMPLE_SECONDS / 2.0, estimate.seconds).max(1)))?;
        }
        match self.schedule(estimate.seconds, copies.len()) {
            schedule if schedule == one_sample(estimate.iterations) => Ok(estimate),
            schedule => {
                std::thread::sleep(self.rest);
                run(schedule)
            }
        }
    }

    fn schedule(&self, product_seconds: f64, copies: usize) -> Schedule {
        let within = |seconds| products_in(seconds, product_seconds);
        // Where a whole round takes too long, the product is bound by arithmetic and part of a round will do.
        let whole_rounds = (within(SAMPLE_SECONDS) + 1).next_multiple_of(copies);
        let sample_len = whole_rounds.min(within(self.limit_seconds / 4.0)).max(1);
        let default_iterations = DEFAULT_ITERATIONS.clamp(within(self.target_seconds), within(self.limit_seconds));
        let default_warmup = DEFAULT_WARMUP.min(within(self.limit_seconds / 4.0));
        Schedule {
            sample_len,
            warmup_samples: self.warmup.unwrap_or(default_warmup).div_ceil(sample_len),
            samples: self.iterations.unwrap_or(default_iterations).div_ceil(sample_len).max(1),
        }
    }
}

fn products_in(seconds: f64, product_seconds: f64) -> usize {
    /// A coarse clock may report no time at all.
    const SHORTEST_SECONDS: f64 = 1e-7;
    (seconds / product_seconds.max(SHORTEST_SECONDS)) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    const GPU: DeviceId = DeviceId::Cuda(0);

    fn schedule(device: DeviceId, explicit: Option<usize>, product_seconds: f64, copies: usize) -> [usize; 3] {
        let schedule = Timer::new(device, 1, 40, explicit, explicit).schedule(product_seconds, copies);
        [schedule.sample_len, schedule.warmup_samples, schedule.samples]
    }

    #[test]
    fn a_gpu_is_timed_for_about_40_ms() {
        assert_eq!(schedule(GPU, None, 6e-6, 24), [168, 1, 40]);
        assert_eq!(schedule(GPU, None, 1.3e-3, 4), [4, 2, 8]);
        assert_eq!(schedule(GPU, None, 0.1, 1), [1, 0, 1]);
    }

    #[test]
    fn the_cpu_runs_100_products_unless_they_take_over_two_seconds() {
        assert_eq!(schedule(DeviceId::Cpu, None, 3e-3, 10), [10, 1, 10]);
        assert_eq!(schedule(DeviceId::Cpu, None, 0.3, 10), [1, 1, 6]);
    }

    #[test]
    fn explicit_counts_are_a_minimum_however_slow() {
        assert_eq!(schedule(GPU, Some(100), 0.1, 3), [1, 100, 100]);
        assert_eq!(schedule(GPU, Some(200), 6e-6, 24), [168, 2, 2]);
    }

    #[test]
    fn copies_overflow_the_cache_and_are_bounded() {
        assert_eq!([18, 9 << 20, 1 << 30].map(|bytes| copies_to_stay_cold(bytes, 50 << 20)), [512, 23, 1]);
    }
}
