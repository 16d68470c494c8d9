//! The one product of attention: rows of f32 times a decoded strip, for scores and for values alike.
//!
//! Each output is a single chain of multiply-adds, so its bits do not depend on the rows beside it.

use super::{Strip, VECTORS};
use crate::cpu::simd::{Simd, vectorized};

/// With two vectors to a row, these sums and their operands fill 15 of AVX2's 16 registers.
const MOST_ROWS: usize = 6;

pub struct Product<'a> {
    pub rows: usize,
    /// Each row starts with a value for each of `b`.
    pub a: &'a [f32],
    pub a_stride: usize,
    pub b: &'a [Strip],
    /// The vectors of a strip that matter.
    pub vectors: usize,
    pub out: &'a mut [Strip],
    pub out_stride: usize,
    /// What multiplies each row of `out` before the product is added. Without them it is replaced.
    pub factors: Option<&'a [f32]>,
}

impl Product<'_> {
    pub fn run<S: Simd>(mut self, simd: S) {
        vectorized!(simd, {
            for first in (0..self.rows).step_by(MOST_ROWS) {
                // Fewer rows take more vectors, so that enough sums are in flight.
                match self.rows - first {
                    1 => self.patch::<S, 1, 4>(simd, first),
                    2 => self.patch::<S, 2, 4>(simd, first),
                    3 => self.patch::<S, 3, 2>(simd, first),
                    4 => self.patch::<S, 4, 2>(simd, first),
                    5 => self.patch::<S, 5, 2>(simd, first),
                    _ => self.patch::<S, MOST_ROWS, 2>(simd, first),
                }
            }
        })
    }

    #[inline(always)]
    fn patch<S: Simd, const ROWS: usize, const WIDTH: usize>(&mut self, simd: S, first: usize) {
        let (a, b) = (self.a, self.b);
        let mut rows = [&a[..b.len()]; ROWS];
        for (row, values) in (first..).zip(&mut rows) {
            *values = &a[row * self.a_stride..][..b.len()];
        }
        for part in 0..self.vectors.min(VECTORS).div_ceil(WIDTH) {
            let mut sums = [[simd.splat(0.0); WIDTH]; ROWS];
            for (step, strip) in b.iter().enumerate() {
                let lanes = &strip.as_chunks::<WIDTH>().0[part];
                for row in 0..ROWS {
                    // SAFETY: each row is as long as `b`.
                    let value = simd.splat(unsafe { *rows[row].get_unchecked(step) });
                    for vector in 0..WIDTH {
                        sums[row][vector] = simd.mul_add(value, simd.load(&lanes[vector]), sums[row][vector]);
                    }
                }
            }
            for (row, sums) in (first..).zip(sums) {
                let out = &mut self.out[row * self.out_stride].as_chunks_mut::<WIDTH>().0[part];
                for (out, sum) in out.iter_mut().zip(sums) {
                    *out = simd.store(match self.factors {
                        Some(factors) => simd.mul_add(simd.load(out), simd.splat(factors[row]), sum),
                        None => sum,
                    });
                }
            }
        }
    }
}
