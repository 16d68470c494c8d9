//! Expressions, a step at a time over runs that stay in the first cache, and the rows that ids name.

use super::Operands;
use super::functions::{join, unary};
use crate::Result;
use crate::cpu::memory::zeroed;
use crate::cpu::pool::Turn;
use crate::cpu::rows::{in_runs, in_shares};
use crate::cpu::simd::{Simd, vectorized};
use kukri_ops::layer::{AXES, Binary, Expression, Step, Table};

const RUN: usize = 512;

pub fn map<S: Simd>(simd: S, operands: &Operands, expression: &Expression, turn: &Turn) -> Result<()> {
    let (op, program, constants) = (operands.op, expression.program(), expression.constants());
    let (steps, row_runs, run_len) = (program.steps(), op.columns.div_ceil(RUN), op.columns.min(RUN));
    in_runs(turn, op.rows() * row_runs, run_len, |runs| {
        let mut registers = zeroed(steps.len() * run_len)?;
        for run in runs {
            let (place, first) = (op.place(run / row_runs), run % row_runs * RUN);
            let len = run_len.min(op.columns - first);
            for (at, &step) in steps.iter().enumerate() {
                let (earlier, values) = registers[..(at + 1) * len].split_at_mut(at * len);
                let register = |index: u8| &earlier[usize::from(index) * len..][..len];
                match step {
                    Step::Input(slot) => operands.input(slot.into()).read(place, first, values),
                    Step::Constant(index) => values.fill(constants[usize::from(index)]),
                    Step::Unary(function, x) => {
                        values.copy_from_slice(register(x));
                        vectorized!(simd, unary(function, values));
                    }
                    Step::Binary(operation, a, b) => {
                        values.copy_from_slice(register(a));
                        vectorized!(simd, binary(operation, values, register(b)));
                    }
                }
            }
            // SAFETY: no other task has this run.
            unsafe { operands.y.write(place, first, &registers[(steps.len() - 1) * len..][..len]) }
        }
        Ok(())
    })
}

#[inline(always)]
fn binary(operation: Binary, values: &mut [f32], right: &[f32]) {
    match operation {
        Binary::Add => join(values, right, |a, b| a + b),
        Binary::Sub => join(values, right, |a, b| a - b),
        Binary::Mul => join(values, right, |a, b| a * b),
        Binary::Div => join(values, right, |a, b| a / b),
        Binary::Min => join(values, right, |a, b| if b < a { b } else { a }),
        Binary::Max => join(values, right, |a, b| if b > a { b } else { a }),
    }
}

pub fn gather(operands: &Operands, table: Table, turn: &Turn) -> Result<()> {
    let (op, x) = (operands.op, operands.input(0));
    in_runs(turn, op.rows(), op.columns, |rows| {
        let mut values = zeroed(op.columns)?;
        for place in rows.map(|row| op.place(row)) {
            match id(operands, place, table) {
                Some(id) => x.grid.read(x.operand.row(place) + id * table.row_stride, 0, &mut values),
                None => values.fill(0.0),
            }
            // SAFETY: no other task has this row.
            unsafe { operands.y.write(place, 0, &values) }
        }
        Ok(())
    })
}

pub fn scatter(operands: &Operands, table: Table, turn: &Turn) -> Result<()> {
    let Operands { op, y, .. } = operands;
    in_shares(turn, op.rows() * op.columns, |is_own| {
        let mut values = zeroed(op.columns)?;
        for place in (0..op.rows()).map(|row| op.place(row)) {
            let Some(id) = id(operands, place, table).filter(|&id| is_own(id)) else { continue };
            operands.input(0).read(place, 0, &mut values);
            // SAFETY: validation leaves the table's rows apart, and no other task has this id.
            unsafe { y.grid.write(y.operand.row(place) + id * table.row_stride, 0, &values) }
        }
        Ok(())
    })
}

fn id(operands: &Operands, place: [usize; AXES], table: Table) -> Option<usize> {
    let ids = operands.input(1);
    ids.grid.index(ids.operand.row(place)).filter(|&id| id < table.rows)
}
