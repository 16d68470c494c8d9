//! A router's choice, and the weighted sum of the experts' outputs.

use super::Operands;
use super::functions::{activate, join};
use super::reduce::to_shares;
use super::sort::put_first;
use crate::Result;
use crate::cpu::memory::zeroed;
use crate::cpu::pool::Turn;
use crate::cpu::rows::in_runs;
use crate::cpu::simd::{Simd, vectorized};
use kukri_ops::layer::{Mixture, Order, Router};

pub fn route<S: Simd>(simd: S, operands: &Operands, Router { used, normalize }: Router, turn: &Turn) -> Result<()> {
    let op = operands.op;
    let softmax = |scores: &mut [f32]| vectorized!(simd, to_shares(scores, f32::NEG_INFINITY));
    in_runs(turn, op.rows(), op.columns, |rows| {
        let (mut scores, mut entries, mut both) = (zeroed(op.columns)?, zeroed(op.columns)?, zeroed(2 * used)?);
        for place in rows.map(|row| op.place(row)) {
            operands.input(0).read(place, 0, &mut scores);
            put_first(simd, Order::Descending, used, &scores, &mut entries);
            if !normalize {
                softmax(&mut scores);
            }
            for (rank, expert) in entries[..used].iter().map(|&entry| entry as u32).enumerate() {
                (both[rank], both[used + rank]) = (f32::from_bits(expert), scores[expert as usize]);
            }
            if normalize {
                softmax(&mut both[used..]);
            }
            // SAFETY: no other task has this row.
            unsafe { operands.y.write(place, 0, &both) }
        }
        Ok(())
    })
}

pub fn mix<S: Simd>(simd: S, operands: &Operands, mixture: Mixture, turn: &Turn) -> Result<()> {
    let (op, outputs, weights) = (operands.op, operands.input(0), operands.input(Mixture::WEIGHTS));
    in_runs(turn, op.rows(), op.columns * mixture.used.max(1), |rows| {
        let (mut sums, mut buffer) = (zeroed(op.columns)?, zeroed(op.columns)?);
        let mut factors = zeroed(if weights.operand.column_stride == 0 { 1 } else { op.columns })?;
        for place in rows.map(|row| op.place(row)) {
            sums.fill(0.0);
            for expert in 0..mixture.used {
                weights.grid.read(weights.operand.row(place) + expert * mixture.weight_stride, 0, &mut factors);
                let row = outputs.operand.row(place) + expert * mixture.output_stride;
                let (sums, values) = (&mut sums[..], outputs.grid.borrow_or_read(row, 0, &mut buffer));
                if let [weight] = factors[..] {
                    vectorized!(simd, join(sums, values, |sum, value| sum + weight * value));
                } else {
                    join(&mut factors, values, |weight, value| weight * value);
                    join(sums, &factors, |sum, term| sum + term);
                }
            }
            if let (Some(activation), sums) = (mixture.activation, &mut sums[..]) {
                vectorized!(simd, activate(activation, sums));
            }
            if let Some(residual) = &operands.inputs[Mixture::RESIDUAL] {
                residual.read(place, 0, &mut buffer);
                join(&mut sums, &buffer, |sum, value| sum + value);
            }
            // SAFETY: no other task has this row.
            unsafe { operands.y.write(place, 0, &sums) }
        }
        Ok(())
    })
}
