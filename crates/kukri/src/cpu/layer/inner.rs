//! Inner products and lengths, in segments that threads share and whose sums meet in f64.

use super::Operands;
use super::functions::activate;
use crate::cpu::memory::{AHEAD, LINE, STREAM_AHEAD, STREAMS, zeroed};
use crate::cpu::pool::Turn;
use crate::cpu::rows::in_runs;
use crate::cpu::simd::{LANES, Lanes, Simd, vectorized};
use crate::{DType, Result};
use kukri_ops::layer::{AXES, Inner, Operand, Terms};
use std::{array, ops::Range, slice};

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
    let is_plain = |input: &Option<Operand>| input.is_some_and(|it| (it.dtype, it.column_stride) == (DType::F32, 1));
    let has_streams = (1..=SEGMENT).contains(&op.columns) && op.inputs[..2].iter().all(is_plain);
    let per_task = if has_streams { per_task.next_multiple_of(STREAMS) } else { per_task };
    let mut sums = zeroed::<f64>(op.rows() * segments)?;
    turn.for_each_of(sums.chunks_mut(per_task).enumerate(), |(task, sums)| {
        let stream_len = if has_streams { sums.len() / STREAMS } else { 0 };
        for row in 0..stream_len {
            let rows: [usize; STREAMS] = array::from_fn(|stream| stream * stream_len + row);
            let totals = measure_streams(simd, operands, rows.map(|row| op.place(task * per_task + row)));
            rows.into_iter().zip(totals).for_each(|(row, total)| sums[row] = total);
        }
        if STREAMS * stream_len == sums.len() {
            return;
        }
        let mut buffers = [[0.0; RUN]; 2];
        for (index, sum) in (task * per_task..).zip(sums).skip(STREAMS * stream_len) {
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

/// Of whole rows of contiguous f32.
fn measure_streams<S: Simd>(simd: S, operands: &Operands, places: [[usize; AXES]; STREAMS]) -> [f64; STREAMS] {
    let (columns, mut totals) = (operands.op.columns, [0.0; STREAMS]);
    for first in (0..columns).step_by(2 * RUN) {
        let len = (2 * RUN).min(columns - first);
        let [x, other] = [0, 1].map(|slot| {
            let input = operands.input(slot);
            // SAFETY: `run` checks the bounds, and the output overlaps neither input.
            places.map(|place| unsafe {
                slice::from_raw_parts(input.grid.run(input.operand.row(place), first, len).0.cast(), len)
            })
        });
        let sums = vectorized!(simd, products(simd, x, other, STREAM_AHEAD));
        totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
    }
    totals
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
                vectorized!(simd, products(simd, [x], [other], AHEAD)[0])
            }
            None => vectorized!(simd, squares(x)),
        };
    }
    total
}

/// Of `N` pairs of rows, which all have one length.
#[inline(always)]
fn products<S: Simd, const N: usize>(simd: S, x: [&[f32]; N], y: [&[f32]; N], ahead: usize) -> [f64; N] {
    let (mut sums, whole) = ([[simd.splat(0.0); LINE / LANES]; N], x[0].len() / LINE * LINE);
    for first in (0..whole).step_by(LINE) {
        for row in 0..N {
            let (x, y) = (&x[row][first..first + LINE], &y[row][first..first + LINE]);
            simd.prefetch(x.as_ptr().wrapping_add(ahead).cast());
            for (sum, (&x, &y)) in sums[row].iter_mut().zip(x.as_chunks().0.iter().zip(y.as_chunks().0)) {
                *sum = simd.mul_add(simd.load(&Lanes(x)), simd.load(&Lanes(y)), *sum);
            }
        }
    }
    let mut totals = [0.0; N];
    for (row, [a, b]) in sums.into_iter().enumerate() {
        let (Lanes(lanes), rest) = (simd.store(simd.add(a, b)), x[row][whole..].iter().zip(&y[row][whole..]));
        totals[row] = lanes.into_iter().chain(rest.map(|(x, y)| x * y)).sum::<f32>().into();
    }
    totals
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
