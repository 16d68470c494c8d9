//! The one product of attention: rows of f32 times a decoded strip, for scores and for values alike.
//!
//! Each output is a single chain of multiply-adds, so its bits do not depend on the rows beside it.

use super::{STRIP, Strip};
use crate::cpu::simd::{Simd, vectorized};
use std::slice::{from_mut, from_ref};

/// With two vectors to a row, these sums and their operands fill the registers.
const MOST_ROWS: usize = 6;

pub struct Product<'a> {
    pub rows: usize,
    /// Each row starts with a value for each of `b`.
    pub a: &'a [f32],
    pub a_stride: usize,
    pub b: &'a [Strip],
    /// The columns of a strip that matter.
    pub columns: usize,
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
        let width = WIDTH.min(STRIP / S::LANES);
        for part in 0..self.columns.min(STRIP).div_ceil(width * S::LANES) {
            let mut sums = [[simd.splat(0.0); WIDTH]; ROWS];
            for (step, strip) in b.iter().enumerate() {
                let lanes = &simd.vectors(from_ref(strip))[part * width..];
                for row in 0..ROWS {
                    // SAFETY: each row is as long as `b`.
                    let value = simd.splat(unsafe { *rows[row].get_unchecked(step) });
                    for vector in 0..width {
                        sums[row][vector] = simd.mul_add(value, lanes[vector], sums[row][vector]);
                    }
                }
            }
            for (row, sums) in (first..).zip(sums) {
                let out =
                    &mut simd.vectors_mut(from_mut(&mut self.out[row * self.out_stride]))[part * width..][..width];
                for (out, sum) in out.iter_mut().zip(sums) {
                    *out = match self.factors {
                        Some(factors) => simd.mul_add(*out, simd.splat(factors[row]), sum),
                        None => sum,
                    };
                }
            }
        }
    }
}
