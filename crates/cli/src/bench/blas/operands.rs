//! Copies of a call's tensors: the call on them, and its error.

use super::subject::{Op, Subject};
use crate::bench::gemm::{activations, spread};
use anyhow::Result;
use kukri::blas::{Gemm, axpy, dot_into};
use kukri::ops::blas::reference;
use kukri::{DType, Device, Tensor, layer};
use rayon::prelude::*;

/// The inputs repeat after this many values, so that the device can make them. No power of two is a multiple of it.
const PERIOD: usize = 8 * 32_749;
/// Runs of the output that are checked, and values in each. A run is a row, or this much of a vector.
const CHECKED: usize = 16;
const RUN_LEN: usize = 4096;

/// Gaussian values for A and for B. Those of B lean towards A's, so that an inner product is far from zero.
pub struct Source {
    values: [Vec<f32>; 2],
    tensors: [Tensor; 2],
}

impl Source {
    pub fn new(device: &Device, dtype: DType) -> Result<Source> {
        let normals = Vec::from_iter(activations(2, PERIOD, DType::F32).chunks(4).map(|bytes| DType::F32.read(bytes)));
        let (a, noise) = normals.split_at(PERIOD);
        let values = [(1.0, 0.0), (0.6, 0.8)].map(|(own, other)| {
            Vec::from_iter(a.iter().zip(noise).map(|(a, noise)| dtype.round(own * a + other * noise)))
        });
        let [a, b] = values.each_ref().map(|values| Tensor::from_f32(device, values, &[PERIOD], dtype));
        Ok(Source { values, tensors: [a?, b?] })
    }

    pub fn copies(&self, subject: Subject, count: usize) -> Result<Vec<Operands>> {
        let (Subject { sizes: [m, n, k], batch, .. }, device) = (subject, self.tensors[0].device());
        // Each copy is as aligned as a tensor of its own.
        let lens = subject.lens().map(|len| len.next_multiple_of(256));
        let [a, b] = [0, 1].map(|operand| {
            let all = Tensor::zeros(device, &[(count * lens[operand]).div_ceil(PERIOD), PERIOD], subject.dtype)?;
            layer::copy(&self.tensors[operand], &all).map(|()| all)
        });
        let (a, b, c) = (a?, b?, Tensor::zeros(device, &[count * lens[2]], subject.output_dtype())?);
        let (is_gemv, transposed) = (subject.op == Op::Gemv, subject.transposed);
        let copy = |copy: usize| {
            let matrices = |all: &Tensor, operand: usize, [rows, columns]: [usize; 2], by_columns: bool| {
                let strides = if by_columns { [rows * columns, 1, rows] } else { [rows * columns, columns, 1] };
                all.as_strided(&[batch, rows, columns], &strides, copy * lens[operand])
            };
            let vectors = |all: &Tensor| all.as_strided(&[batch, k], &[k, 1], copy * lens[0]);
            let [a, b, c] = match subject.op {
                Op::Axpy(_) => [vectors(&a), vectors(&b), vectors(&b)],
                Op::Dot => [vectors(&a), vectors(&b), c.as_strided(&[batch], &[1], copy * lens[2])],
                Op::Gemv | Op::Gemm { .. } => [
                    matrices(&a, 0, [m, k], transposed && is_gemv),
                    matrices(&b, 1, [k, n], transposed && !is_gemv),
                    matrices(&c, 2, [m, n], false),
                ],
            };
            Ok(Operands { subject, a: a?, b: b?, c: c? })
        };
        (0..count).map(copy).collect()
    }

    /// Of the first copy after its first call, on a sample of the output.
    pub fn error(&self, Operands { subject, a, b, c }: &Operands) -> Result<f64> {
        let [m, n, k] = subject.sizes;
        let value = |operand: usize, at: usize| self.values[operand][at % PERIOD];
        let line = |operand: usize, first: usize, stride: usize, len: usize| {
            Vec::from_iter((0..len).map(|step| value(operand, first + step * stride)))
        };
        let product = |[a, b]: [usize; 2], [a_stride, b_stride]: [usize; 2]| {
            let part = |len| reference::dot(&line(0, a, a_stride, len), &line(1, b, b_stride, len));
            // The terms repeat as the inputs do.
            part(k % PERIOD) + if k < PERIOD { 0.0 } else { (k / PERIOD) as f64 * part(PERIOD) }
        };
        let expected = |index: usize| match subject.op {
            Op::Axpy(alpha) => f64::from(alpha) * f64::from(value(0, index)) + f64::from(value(1, index)),
            Op::Dot => product([index * k; 2], [1; 2]),
            Op::Gemv | Op::Gemm { .. } => {
                let (entry, row, column, a, b) = (index / n / m, index / n % m, index % n, a.strides(), b.strides());
                product([entry * a[0] + row * a[1], entry * b[0] + column * b[2]], [a[2], b[1]])
            }
        };
        // Each run is one copy from the device.
        let len = c.shape().iter().product::<usize>();
        let run_len = len.min(if n > 1 { n } else { RUN_LEN });
        let (mut places, mut actual) = (Vec::new(), Vec::new());
        for first in spread(len.div_ceil(run_len), CHECKED).map(|run| run * run_len) {
            let run = c.as_strided(&[run_len.min(len - first)], &[1], first)?.to_f32()?;
            for index in spread(run.len(), CHECKED) {
                places.push(first + index);
                actual.push(run[index]);
            }
        }
        Ok(reference::error(&actual, &places.into_par_iter().map(expected).collect::<Vec<_>>()))
    }
}

pub struct Operands {
    subject: Subject,
    a: Tensor,
    b: Tensor,
    /// Contiguous.
    pub c: Tensor,
}

impl Operands {
    pub fn run(&self) -> kukri::Result<()> {
        let Operands { subject, a, b, c } = self;
        match subject.op {
            Op::Axpy(alpha) => axpy(alpha, a, b),
            Op::Dot => dot_into(a, b, c),
            op => Gemm::new().tf32(op == Op::Gemm { tf32: true }).apply_into(a, b, c),
        }
    }
}
