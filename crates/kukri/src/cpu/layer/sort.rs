//! The first values of each row in order, through integers that sort as they do.

use super::Operands;
use crate::Result;
use crate::cpu::memory::zeroed;
use crate::cpu::pool::Turn;
use crate::cpu::rows::in_runs;
use crate::cpu::simd::{Simd, vectorized};
use kukri_ops::layer::Order;

pub fn sort<S: Simd>(simd: S, operands: &Operands, order: Order, keep: usize, turn: &Turn) -> Result<()> {
    let op = operands.op;
    in_runs(turn, op.rows(), op.columns, |rows| {
        let (mut values, mut entries) = (zeroed(op.columns)?, zeroed::<i64>(op.columns)?);
        for place in rows.map(|row| op.place(row)) {
            operands.input(0).read(place, 0, &mut values);
            put_first(simd, order, keep, &values, &mut entries);
            for (id, &entry) in values.iter_mut().zip(&entries[..keep]) {
                *id = f32::from_bits(entry as u32);
            }
            // SAFETY: no other task has this row.
            unsafe { operands.y.write(place, 0, &values[..keep]) }
        }
        Ok(())
    })
}

/// Leaves the first `keep` entries in order.
pub fn put_first<S: Simd>(simd: S, order: Order, keep: usize, values: &[f32], entries: &mut [i64]) {
    let all = &mut *entries;
    vectorized!(simd, enter(order, values, all));
    entries.select_nth_unstable(keep - 1).0.sort_unstable();
}

/// An entry is less the earlier its value comes, and has the column in its low half.
#[inline(always)]
fn enter(order: Order, values: &[f32], entries: &mut [i64]) {
    for (column, (entry, &value)) in entries.iter_mut().zip(values).enumerate() {
        // Both zeros get one size, and so does every NaN.
        let size = value.abs().to_bits().min(f32::INFINITY.to_bits() + 1) as i32;
        let key = if (value < 0.0) == (order == Order::Ascending) { -size } else { size };
        *entry = i64::from(key) << 32 | column as i64;
    }
}
