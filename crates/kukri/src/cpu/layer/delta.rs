//! The gated delta rule. A task keeps some rows of one head's state in its cache, and walks through the tokens.

use super::Rows;
use super::functions::{exp, join, update};
use super::inner::dot;
use crate::cpu::memory::zeroed;
use crate::cpu::pool::Turn;
use crate::cpu::simd::{Simd, vectorized};
use crate::{Result, backend::Storage};
use kukri_ops::layer::{DeltaOp, Series};

/// Enough to share a token's key and query among, and few enough that a single head keeps several threads busy.
const TASK_ROWS: usize = 32;

pub fn run<S: Simd>(simd: S, op: &DeltaOp, buffers: [&Storage; 8], turn: &Turn) -> Result<()> {
    let all: Vec<Series> = op.inputs.into_iter().chain(op.outputs).collect();
    let [q, k, v, gate, rate, start, y, snapshots] =
        std::array::from_fn(|slot| (Rows::new(all[slot].first, buffers[slot], op.columns, turn), all[slot].step));
    let ([values, key_heads, sharers, _], columns) = (op.lens, op.columns);
    let runs = values.div_ceil(TASK_ROWS);
    turn.try_for_each(op.rows() / values * runs, |task| {
        let (head, first) = (task / runs, task % runs * TASK_ROWS);
        let place =
            |row: usize| [first + row, head % key_heads, head / key_heads % sharers, head / key_heads / sharers];
        let at = |(rows, step): &(Rows, usize), row: usize, index: usize| rows.operand.row(place(row)) + index * step;
        let read =
            |series: &(Rows, usize), row, index, into: &mut [f32]| series.0.grid.read(at(series, row, index), 0, into);

        let mut state = zeroed(TASK_ROWS.min(values - first) * columns)?;
        state.chunks_mut(columns).enumerate().for_each(|(row, held)| read(&start, row, 0, held));
        let (mut query, mut key, mut decays) = (zeroed(columns)?, zeroed(columns)?, zeroed(columns)?);
        let (mut own_rate, mut value) = ([0.0], [0.0]);
        for token in 0..op.tokens {
            for (series, into) in [(&q, &mut query[..]), (&k, &mut key), (&gate, &mut decays), (&rate, &mut own_rate)] {
                read(series, 0, token, into);
            }
            let gates = &mut decays[..];
            vectorized!(simd, update(gates, exp));
            let (age, decays, key, query) = (op.tokens - 1 - token, &decays[..], &key[..], &query[..]);
            for (row, held) in state.chunks_mut(columns).enumerate() {
                read(&v, row, token, &mut value);
                let changed = &mut *held;
                let output =
                    vectorized!(simd, learn(simd, changed, decays, key, query, value[0], own_rate[0])) * op.scale();
                // SAFETY: no other task has this row, and it has read all of the state that it writes.
                unsafe {
                    y.0.grid.write(at(&y, row, token), 0, &[output]);
                    if age < op.snapshots {
                        snapshots.0.grid.write(at(&snapshots, row, age), 0, held);
                    }
                }
            }
        }
        Ok(())
    })
}

/// One token's change to one row, and the row's answer to the query.
#[inline(always)]
fn learn<S: Simd>(simd: S, held: &mut [f32], decays: &[f32], key: &[f32], query: &[f32], value: f32, rate: f32) -> f32 {
    join(held, decays, |held, decay| held * decay);
    let change = (value - dot(simd, held, key)) * rate;
    join(held, key, |held, key| held + change * key);
    dot(simd, held, query)
}
