//! Norms, softmax and sums, a row at a time.

use super::Operands;
use super::functions::{by_halves, exp, join, update};
use crate::Result;
use crate::cpu::memory::zeroed;
use crate::cpu::pool::Turn;
use crate::cpu::rows::in_runs;
use crate::cpu::simd::{Simd, vectorized};
use kukri_ops::layer::{AXES, NormKind, Reduction};

/// Independent results let a loop vectorize, and hide the latency of a sum.
const CHAINS: usize = 32;
/// Longer sums go on in f64.
const F32_TERMS: usize = 32 * CHAINS;

pub(super) fn reduce<S: Simd>(
    simd: S,
    operands: &Operands,
    reduction: Reduction,
    number: f32,
    turn: &Turn,
) -> Result<()> {
    let op = operands.op;
    in_runs(turn, op.rows(), op.columns.max(1), |rows| {
        let (mut values, mut others) = (zeroed(op.columns)?, zeroed(op.columns)?);
        for place in rows.map(|row| op.place(row)) {
            let (row, others) = (&mut values[..], &mut others[..]);
            operands.input(0).read(place, 0, row);
            let mut total = [0.0];
            match reduction {
                Reduction::Norm(kind) => vectorized!(simd, norm(kind, number, operands, place, row, others)),
                Reduction::Softmax => vectorized!(simd, softmax(number, operands, place, row, others)),
                Reduction::Sum => total[0] = vectorized!(simd, sum(row, |x| x)) as f32,
            }
            // SAFETY: no other task has this row.
            unsafe { operands.y.write(place, 0, if reduction == Reduction::Sum { &total } else { &values }) }
        }
        Ok(())
    })
}

#[inline(always)]
fn norm(kind: NormKind, epsilon: f32, operands: &Operands, place: [usize; AXES], row: &mut [f32], others: &mut [f32]) {
    // The second round takes away what f32 missed of a mean that is large beside the spread.
    for _ in 0..if kind == NormKind::Layer { 2 } else { 0 } {
        let mean = (sum(row, |x| x) / row.len() as f64) as f32;
        update(row, |x| x - mean);
    }
    let scale = norm_scale(kind, epsilon, row);
    update(row, |x| x * scale);
    let [_, weight, bias, _] = &operands.inputs;
    if let Some(weight) = weight {
        weight.read(place, 0, others);
        join(row, others, |x, weight| x * weight);
    }
    if let Some(bias) = bias {
        bias.read(place, 0, others);
        join(row, others, |x, bias| x + bias);
    }
}

/// What a norm multiplies a row by, once any mean is gone.
#[inline(always)]
pub fn norm_scale(kind: NormKind, epsilon: f32, row: &[f32]) -> f32 {
    let (count, epsilon) = (row.len() as f64, f64::from(epsilon));
    let squares = sum(row, |x| x * x);
    let size = if kind == NormKind::L2 { squares.sqrt() } else { (squares / count + epsilon).sqrt() };
    (if kind == NormKind::L2 && size < epsilon { epsilon } else { size }).recip() as f32
}

#[inline(always)]
fn softmax(scale: f32, operands: &Operands, place: [usize; AXES], row: &mut [f32], others: &mut [f32]) {
    let [_, mask, sinks, slopes] = &operands.inputs;
    update(row, |x| x * scale);
    if let Some(mask) = mask {
        let slope = slopes.as_ref().map_or(1.0, |slopes| slopes.read_one(place));
        mask.read(place, 0, others);
        // What is masked may be NaN.
        join(row, others, |x, mask| if mask == f32::NEG_INFINITY { mask } else { x + slope * mask });
    }
    to_shares(row, sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| sinks.read_one(place)));
}

/// Turns scores into their softmax.
#[inline(always)]
pub fn to_shares(row: &mut [f32], sink: f32) {
    // A finite start leaves zeros, and no NaN, in a row that is all masked.
    let top = fold(row, sink.max(f32::MIN), |x| x, |top, x| if x > top { x } else { top });
    update(
        row,
        #[inline(always)]
        |x| exp(x - top),
    );
    let total = sum(row, |x| x) + f64::from(exp(sink - top));
    let scale = if total == 0.0 { 0.0 } else { total.recip() as f32 };
    update(row, |x| x * scale);
}

#[inline(always)]
fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f64 {
    let mut total = 0.0;
    for part in values.chunks(F32_TERMS) {
        total += f64::from(fold(part, 0.0, &term, |a, b| a + b));
    }
    total
}

#[inline(always)]
fn fold(values: &[f32], start: f32, term: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (mut chains, (whole, rest)) = ([start; CHAINS], values.as_chunks::<CHAINS>());
    for values in whole {
        join(&mut chains, values, |chain, x| combine(chain, term(x)));
    }
    join(&mut chains, rest, |chain, x| combine(chain, term(x)));
    by_halves(&mut chains, combine)
}
