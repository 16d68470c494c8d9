//! One call to measure, what it costs, and the plain loop that it is compared with.

use kukri::DType;
use std::{fmt, hint::black_box, time::Instant};

#[derive(Clone, Copy, PartialEq)]
pub enum Op {
    Axpy(f32),
    Dot,
    Gemv,
    Gemm { tf32: bool },
}

#[derive(Clone, Copy)]
pub struct Subject {
    pub op: Op,
    /// M, N and K as a product of matrices has them, so K is the length of a vector.
    pub sizes: [usize; 3],
    pub batch: usize,
    pub dtype: DType,
    /// Whether the matrix of `gemv`, or B of `gemm`, is column-major.
    pub transposed: bool,
}

impl Subject {
    /// The values in A, B and C, or the most that a `usize` holds. `axpy` writes to B.
    pub fn lens(&self) -> [usize; 3] {
        let [m, n, k] = self.sizes;
        [m * k, k * n, if matches!(self.op, Op::Axpy(_)) { 0 } else { m * n }].map(|len| len.saturating_mul(self.batch))
    }

    pub fn output_dtype(&self) -> DType {
        if self.op == Op::Dot { DType::F32 } else { self.dtype }
    }

    /// All that the call must read and write, once each.
    pub fn bytes(&self) -> usize {
        let [a, b, c] = self.lens();
        let written = if matches!(self.op, Op::Axpy(_)) { b } else { c };
        let read = a.saturating_add(b).saturating_mul(self.dtype.size());
        read.saturating_add(written.saturating_mul(self.output_dtype().size()))
    }

    pub fn operations(&self) -> f64 {
        self.sizes.iter().fold(2.0 * self.batch as f64, |product, &size| product * size as f64)
    }

    /// As the command line spells it.
    pub fn shape(&self) -> String {
        let [m, n, k] = self.sizes;
        match self.op {
            Op::Axpy(_) | Op::Dot => k.to_string(),
            Op::Gemv => format!("{m}x{k}"),
            Op::Gemm { .. } => format!("{m}x{n}x{k}"),
        }
    }

    /// One problem, halved until the textbook loop is quick on it, and that loop's seconds in f32.
    pub fn naive(&self) -> (Subject, f64) {
        const MOST_OPERATIONS: f64 = (1 << 28) as f64;
        const MOST_BYTES: usize = 1 << 27;
        let mut small = Subject { batch: 1, dtype: DType::F32, ..*self };
        while small.operations() > MOST_OPERATIONS || small.bytes() > MOST_BYTES {
            small.sizes.iter_mut().max().into_iter().for_each(|largest| *largest /= 2);
        }
        let ([m, n, k], [a, mut b, mut c]) = (small.sizes, small.lens().map(|len| black_box(vec![0.5f32; len])));
        let start = Instant::now();
        if let Op::Axpy(alpha) = self.op {
            b.iter_mut().zip(&a).for_each(|(y, x)| *y += alpha * x);
        } else {
            for (row, column) in (0..m).flat_map(|row| (0..n).map(move |column| (row, column))) {
                c[row * n + column] = (0..k).map(|step| a[row * k + step] * b[step * n + column]).sum();
            }
        }
        black_box((&b, &c));
        (small, start.elapsed().as_secs_f64())
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Op::Axpy(_) => "axpy",
            Op::Dot => "dot",
            Op::Gemv => "gemv",
            Op::Gemm { .. } => "gemm",
        })
    }
}
