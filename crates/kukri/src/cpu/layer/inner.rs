//! Inner products and lengths, in segments that threads share and whose sums meet in f64.

use super::Operands;
use super::functions::activate;
use crate::Result;
use crate::cpu::memory::{AHEAD, LINE, zeroed};
use crate::cpu::pool::Turn;
use crate::cpu::rows::in_runs;
use crate::cpu::simd::{LANES, Lanes, Simd, vectorized};
use kukri_ops::layer::{AXES, Inner, Terms};
use std::ops::Range;

/// The values that one task reads: a few pages, so that the processor's own prefetching gets under way.
const SEGMENT: usize = 1 << 16;
/// Converted values stay in the first cache.
const RUN: usize = 2048;
/// Independent sums hide their latency.
const CHAINS: usize = 4 * LANES;
/// What finishing a row costs, in values.
const ROW_COST: usize = 64;

pub fn inner<S: Simd>(simd: S, operands: &Operands, inner: Inner, turn: &Turn) -> Result<()> {
    let op = operands.op;
    let (segments, per_task) = (op.columns.div_ceil(SEGMENT).max(1), SEGMENT.div_ceil(op.columns.max(ROW_COST)));
    let mut sums = zeroed::<f64>(op.rows() * segments)?;
    turn.for_each_of(sums.chunks_mut(per_task).enumerate(), |(task, sums)| {
        let mut buffers = [[0.0; RUN]; 2];
        for (index, sum) in (task * per_task..).zip(sums) {
            let (place, first) = (op.place(index / segments), index % segments * SEGMENT);
            *sum = measure(simd, operands, place, first..op.columns.min(first + SEGMENT), &mut buffers);
        }
    });
    in_runs(turn, op.rows(), ROW_COST, |rows| {
        for row in rows {
            let (place, sum) = (op.place(row), sums[row * segments..][..segments].iter().sum::<f64>());
            let total = if inner.terms == Terms::Squares { sum.sqrt() } else { sum };
            let [_, _, old, bias] = &operands.inputs;
            let [old, bias] = [old, bias].map(|input| input.as_ref().map_or(0.0, |input| input.read_one(place)));
            let mut result = [(f64::from(inner.alpha) * total + f64::from(inner.beta * old + bias)) as f32];
            inner.activation.into_iter().for_each(|activation| activate(activation, &mut result));
            // SAFETY: no other task has this row.
            unsafe { operands.y.write(place, 0, &result) }
        }
        Ok(())
    })
}

fn measure<S: Simd>(
    simd: S,
    operands: &Operands,
    place: [usize; AXES],
    columns: Range<usize>,
    [buffer, other_buffer]: &mut [[f32; RUN]; 2],
) -> f64 {
    let mut total = 0.0;
    for first in columns.clone().step_by(RUN) {
        let (len, x) = (RUN.min(columns.end - first), operands.input(0));
        let x = x.grid.borrow_or_read(x.operand.row(place), first, &mut buffer[..len]);
        total += match &operands.inputs[1] {
            Some(other) => {
                let other = other.grid.borrow_or_read(other.operand.row(place), first, &mut other_buffer[..len]);
                vectorized!(simd, products(simd, x, other))
            }
            None => vectorized!(simd, squares(x)),
        };
    }
    total
}

#[inline(always)]
fn products<S: Simd>(simd: S, x: &[f32], y: &[f32]) -> f64 {
    let (mut sums, (x, x_rest), (y, y_rest)) = ([simd.splat(0.0); 4], x.as_chunks::<CHAINS>(), y.as_chunks::<CHAINS>());
    for (x, y) in x.iter().zip(y) {
        for line in (0..CHAINS).step_by(LINE) {
            simd.prefetch(x.as_ptr().wrapping_add(AHEAD + line).cast());
        }
        for (sum, (&x, &y)) in sums.iter_mut().zip(x.as_chunks().0.iter().zip(y.as_chunks().0)) {
            *sum = simd.mul_add(simd.load(&Lanes(x)), simd.load(&Lanes(y)), *sum);
        }
    }
    let [a, b, c, d] = sums;
    let Lanes(lanes) = simd.store(simd.add(simd.add(a, b), simd.add(c, d)));
    lanes.into_iter().chain(x_rest.iter().zip(y_rest).map(|(x, y)| x * y)).sum::<f32>().into()
}

/// In f64, where no square of an f32 overflows or vanishes.
#[inline(always)]
fn squares(x: &[f32]) -> f64 {
    let (mut sums, (x, rest)) = ([0.0; CHAINS], x.as_chunks::<CHAINS>());
    let square = |x: f32| f64::from(x) * f64::from(x);
    for x in x {
        for chain in 0..CHAINS {
            sums[chain] += square(x[chain]);
        }
    }
    sums.into_iter().chain(rest.iter().copied().map(square)).sum()
}
