//! Inner products and lengths, in segments that threads share and whose sums meet in f64.

use super::Operands;
use super::functions::{activate, by_halves, join};
use crate::cpu::memory::{AHEAD, LINE, STREAM_AHEAD, STREAMS, zeroed};
use crate::cpu::pool::{Turn, thread_count};
use crate::cpu::rows::in_runs;
use crate::cpu::simd::{Simd, vectorized};
use crate::{DType, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use kukri_ops::layer::{AXES, Inner, LayerOp, Terms};
use std::{array, ops::Range, slice};

/// The values that one task reads: a few pages, so that the processor's own prefetching gets under way.
const SEGMENT: usize = 1 << 16;
/// Converted values stay in the first cache.
const RUN: usize = 2048;
/// Independent sums hide their latency.
const CHAINS: usize = 32;
/// What finishing a row costs, in values.
const ROW_COST: usize = 64;

pub fn inner<S: Simd>(simd: S, operands: &Operands, inner: Inner, turn: &Turn) -> Result<()> {
    let op = operands.op;
    let (segments, per_task) = (op.columns.div_ceil(SEGMENT).max(1), SEGMENT.div_ceil(op.columns.max(ROW_COST)));
    let has_streams = has_streams(op);
    // Longer streams read faster, as long as each thread has several tasks.
    let longer = (op.rows() / (4 * thread_count())).clamp(per_task, 8 * per_task).next_multiple_of(STREAMS);
    let per_task = if has_streams { longer } else { per_task };
    let mut sums = zeroed::<f64>(op.rows() * segments)?;
    turn.for_each_of(sums.chunks_mut(per_task).enumerate(), |(task, sums)| {
        let streamed = if has_streams { sums.len() / STREAMS * STREAMS } else { 0 };
        let (first_sums, sums) = sums.split_at_mut(streamed);
        if streamed > 0 {
            vectorized!(simd, measure_streams(simd, operands, task * per_task, first_sums));
        }
        let mut buffers = [[0.0; RUN]; 2];
        for (index, sum) in (task * per_task + streamed..).zip(sums) {
            let (place, first) = (op.place(index / segments), index % segments * SEGMENT);
            *sum = measure(simd, operands, place, first..op.columns.min(first + SEGMENT), &mut buffers);
        }
    });
    let line_runs = op.lens[0].div_ceil(RUN);
    in_runs(turn, op.rows() / op.lens[0] * line_runs, op.lens[0].min(RUN) + ROW_COST, |runs| {
        let mut buffers = [zeroed(op.lens[0].min(RUN))?, zeroed(op.lens[0].min(RUN))?];
        for (line, first) in runs.map(|run| (run / line_runs * op.lens[0], run % line_runs * RUN)) {
            let len = RUN.min(op.lens[0] - first);
            let [results, terms] = buffers.each_mut().map(|buffer| &mut buffer[..len]);
            for (result, sums) in results.iter_mut().zip(sums[(line + first) * segments..].chunks(segments)) {
                let sum = sums.iter().sum::<f64>();
                *result =
                    (f64::from(inner.alpha) * if inner.terms == Terms::Squares { sum.sqrt() } else { sum }) as f32;
            }
            // SAFETY: no other task has these rows.
            unsafe { finish(operands, inner, op.place(line), first, [results, terms], turn) }
        }
        Ok(())
    })
}

/// Adds the old output and the bias to the results of rows along the first axis, and writes them.
///
/// # Safety
/// No other thread may use those outputs meanwhile.
unsafe fn finish(
    operands: &Operands,
    inner: Inner,
    line: [usize; AXES],
    first: usize,
    [results, terms]: [&mut [f32]; 2],
    turn: &Turn,
) {
    let (len, [_, _, old, bias]) = (operands.op.lens[0], &operands.inputs);
    for (input, factor) in [(old, inner.beta), (bias, 1.0)] {
        let Some(input) = input else { continue };
        input.down(len, turn).read(input.operand.row(line), first, terms);
        join(results, terms, |result, term| result + factor * term);
    }
    inner.activation.into_iter().for_each(|activation| activate(activation, results));
    // SAFETY: the caller's promise.
    unsafe { operands.y.down(len, turn).write(operands.y.operand.row(line), first, results) }
}

/// Whether it is one matrix times a vector, both of contiguous f32.
fn has_streams(op: &LayerOp) -> bool {
    let [Some(matrix), Some(vector), ..] = op.inputs else { return false };
    let are_plain = [matrix, vector].iter().all(|input| (input.dtype, input.column_stride) == (DType::F32, 1));
    are_plain && op.rows() == op.lens[0] && vector.strides[0] == 0 && (1..=SEGMENT).contains(&op.columns)
}

/// Of the rows from `first` on. Each stream takes an equal run of them.
#[inline(always)]
fn measure_streams<S: Simd>(simd: S, operands: &Operands, first: usize, sums: &mut [f64]) {
    let (columns, stream_len) = (operands.op.columns, sums.len() / STREAMS);
    let whole = |slot: usize, row: usize| {
        let input = operands.input(slot);
        // SAFETY: `run` checks the bounds, and the output overlaps neither input.
        unsafe { slice::from_raw_parts(input.grid.run(row * input.operand.strides[0], 0, columns).0.cast(), columns) }
    };
    for row in 0..stream_len {
        for (index, vector) in whole(1, 0).chunks(2 * RUN).enumerate() {
            let mut rows = [vector; STREAMS];
            for (stream, values) in rows.iter_mut().enumerate() {
                *values = &whole(0, first + stream * stream_len + row)[index * 2 * RUN..];
            }
            for (stream, sum) in products(simd, rows, vector, STREAM_AHEAD).into_iter().enumerate() {
                sums[stream * stream_len + row] += sum;
            }
        }
    }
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
                vectorized!(simd, products(simd, [x], other, AHEAD)[0])
            }
            None => vectorized!(simd, squares(x)),
        };
    }
    total
}

/// Of values that are in the cache.
#[inline(always)]
pub fn dot<S: Simd>(simd: S, a: &[f32], b: &[f32]) -> f32 {
    products(simd, [a], b, 0)[0] as f32
}

/// Of the start of each row with a vector.
#[inline(always)]
fn products<S: Simd, const N: usize>(simd: S, rows: [&[f32]; N], vector: &[f32], ahead: usize) -> [f64; N] {
    // Whole lines of the cache, and whole vectors.
    let step = S::LANES.max(LINE);
    let (mut sums, whole) = ([[simd.splat(0.0); 2]; N], vector.len() / step * step);
    let bytes = |values| cast_slice::<f32, u8>(values);
    let starts: [_; N] = array::from_fn(|row| &rows[row][..whole]);
    for (index, values) in vector.chunks_exact(step).enumerate() {
        for (sums, row) in sums.iter_mut().zip(starts) {
            let row = &row[index * step..][..step];
            for line in row.chunks_exact(LINE) {
                simd.prefetch(line.as_ptr().wrapping_add(ahead).cast());
            }
            for (sum, (x, y)) in sums.iter_mut().zip(row.chunks_exact(S::LANES).zip(values.chunks_exact(S::LANES))) {
                *sum = simd.mul_add(simd.f32s(bytes(x)), simd.f32s(bytes(y)), *sum);
            }
        }
    }
    let mut totals = [0.0; N];
    for (row, [low, high]) in sums.into_iter().enumerate() {
        let lanes = by_halves(cast_slice_mut(&mut [simd.add(low, high)]), |a, b| a + b);
        totals[row] = rows[row][whole..].iter().zip(&vector[whole..]).fold(lanes, |sum, (x, y)| sum + x * y).into();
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
