//! The most that the kernels' threads and instructions can do on this machine.

use super::host;
use super::layout::QUADS;
use super::memory::STREAMS;
use super::pages::Pages;
use super::pool::{Turn, thread_count};
use super::simd::{Simd, Strip, vectorized};
use crate::{Ceilings, Result};
use bytemuck::cast_slice;
use std::hint::black_box;
use std::time::Instant;

/// The fastest of these counts, since other programs only ever slow one down.
const TRIALS: usize = 8;

pub fn measure<S: Simd>(simd: S, turn: &Turn) -> Result<Ceilings> {
    Ok(Ceilings { bytes_per_second: read_bandwidth(simd, turn)?, operations_per_second: int8_rate(simd, turn) })
}

fn read_bandwidth<S: Simd>(simd: S, turn: &Turn) -> Result<f64> {
    let bytes = (8 * host::cache_bytes()).clamp(1 << 28, 1 << 30) as usize;
    let mut words = Pages::zeroed(bytes / size_of::<u32>())?;
    // Pages that were never written all read from one page of zeros.
    turn.for_each_of(words.chunks_mut(Pages::HUGE_PAGE_WORDS), |words| words.fill(1));
    let read = |words: &[u32]| {
        vectorized!(simd, {
            let mut folded = simd.splat_int(0);
            for words in cast_slice(words).chunks_exact(step::<S>()) {
                for (index, word) in words.iter().enumerate() {
                    folded = simd.xor(folded, simd.stream_nth(word, index));
                }
            }
            black_box(folded);
        })
    };
    // Some processors are faster with several streams, which they prefetch themselves.
    let read_streams = |words: &[u32]| {
        vectorized!(simd, {
            let (mut folded, words) = (simd.splat_int(0), cast_slice(words));
            for first in (0..words.len() / STREAMS).step_by(step::<S>()) {
                for stream in 0..STREAMS {
                    for &word in &words[stream * (words.len() / STREAMS) + first..][..step::<S>()] {
                        folded = simd.xor(folded, word);
                    }
                }
            }
            black_box(folded);
        })
    };
    let rate = |read: &(dyn Fn(&[u32]) + Sync)| {
        best_rate(bytes, || turn.for_each_of(words.chunks(Pages::HUGE_PAGE_WORDS), read))
    };
    Ok(rate(&read).max(rate(&read_streams)))
}

/// The vectors that are read at once.
const fn step<S: Simd>() -> usize {
    size_of::<Strip>() / size_of::<S::Ints>()
}

/// Dot products of 4-bit codes in registers with activations in the first-level cache, and no scales.
fn int8_rate<S: Simd>(simd: S, turn: &Turn) -> f64 {
    const CHUNKS: usize = 128;
    const PASSES: usize = 128;
    const TOKENS: usize = 6;
    let (x, tasks) = ([[[[1; 4]; QUADS]; TOKENS]; CHUNKS], 16 * thread_count());
    let task = |_| {
        vectorized!(simd, {
            let (codes, mut sums) = (black_box([simd.splat_int(1); QUADS]), [simd.splat_int(0); TOKENS]);
            for _ in 0..PASSES {
                for [a, b, c, d, e, f] in black_box(&x) {
                    simd.dot(4, &codes, [a, b, c, d, e, f], &mut sums);
                }
            }
            black_box(sums);
        })
    };
    best_rate(2 * tasks * PASSES * size_of_val(&x) * S::LANES, || turn.for_each(tasks, task))
}

/// Multiply-adds in registers, as wide as `gemm` makes them.
pub fn f32_rate<S: Simd>(simd: S, turn: &Turn) -> f64 {
    /// Enough to hide their latency, and few enough for AVX2's registers.
    const CHAINS: usize = 12;
    const STEPS: usize = 1 << 16;
    macro_rules! spin {
        ($one:expr, $mul_add:expr) => {{
            let (mut sums, [factor, term]) = (black_box([$one; CHAINS]), black_box([$one; 2]));
            for _ in 0..STEPS {
                for sum in &mut sums {
                    *sum = $mul_add(factor, term, *sum);
                }
            }
            black_box(sums);
        }};
    }
    let tasks = 16 * thread_count();
    let rate = |lanes: usize, task: &(dyn Fn(usize) + Sync)| {
        best_rate(2 * tasks * STEPS * CHAINS * lanes, || turn.for_each(tasks, task))
    };
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") {
        use std::arch::x86_64::{_mm512_fmadd_ps, _mm512_set1_ps};
        #[target_feature(enable = "avx512f")]
        fn spin() {
            spin!(_mm512_set1_ps(1.0), _mm512_fmadd_ps)
        }
        // SAFETY: the processor has these instructions.
        return rate(16, &|_| unsafe { spin() });
    }
    rate(S::LANES, &|_| vectorized!(simd, spin!(simd.splat(1.0), |a, b, c| simd.mul_add(a, b, c))))
}

fn best_rate(amount: usize, work: impl Fn()) -> f64 {
    let rate = |_| {
        let start = Instant::now();
        work();
        amount as f64 / start.elapsed().as_secs_f64()
    };
    (0..TRIALS).map(rate).fold(0.0, f64::max)
}
