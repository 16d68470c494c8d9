//! From a weight's rows to dense ones, and back.

use super::memory::{Buffer, Grid, zeroed};
use super::pool::{Turn, items_per_task, thread_count};
use super::weights::{Scratch, Weights};
use crate::{Matrix, Result};
use kukri_ops::{LookupOp, QuantizeOp, View2};
use std::ops::Range;

pub fn lookup(op: &LookupOp, weights: &Weights, ids: Option<&Buffer>, y: &Buffer, turn: &Turn) -> Result<()> {
    let (y, rows, columns) = (y.grid(op.y, turn), weights.view.rows(), weights.view.columns());
    let Some((ids, view)) = ids.zip(op.ids) else {
        let (panels, lanes) = (weights.panel_count(), weights.kernels.lanes);
        return in_runs(turn, weights.view.matrices() * panels, lanes * columns, |run| {
            let mut reader = Reader::new(weights, lanes)?;
            for (matrix, first) in run.map(|index| (index / panels, index % panels * lanes)) {
                // SAFETY: no other task has this panel's rows.
                unsafe { reader.copy(matrix, first..rows.min(first + lanes), &y, matrix * rows + first) }
            }
            Ok(())
        });
    };
    let ids = ids.grid(view, turn);
    in_runs(turn, op.y.rows, columns, |run| {
        let mut reader = Reader::new(weights, 1)?;
        for place in run {
            let id = ids.index(place / view.columns * view.row_stride + place % view.columns * view.column_stride);
            // SAFETY: no other task has this row of the output.
            unsafe {
                match id.filter(|&id| id < weights.view.row_count()) {
                    Some(id) => reader.copy(id / rows, id % rows..id % rows + 1, &y, place),
                    None => y.clear(y.row(place)),
                }
            }
        }
        Ok(())
    })
}

/// Dequantizes some rows of a panel at a time.
struct Reader<'a> {
    weights: &'a Weights<'a>,
    scratch: Scratch,
    values: Vec<f32>,
}

impl<'a> Reader<'a> {
    fn new(weights: &'a Weights, rows: usize) -> Result<Self> {
        Ok(Reader { weights, scratch: Scratch::default(), values: zeroed(rows * weights.view.columns())? })
    }

    /// Writes `rows` of the stack's `matrix`-th matrix, which lie in one panel, to `y` from row `first_output` on.
    ///
    /// # Safety
    /// No other thread may use those rows of `y` meanwhile.
    unsafe fn copy(&mut self, matrix: usize, rows: Range<usize>, y: &Grid, first_output: usize) {
        let Reader { weights, scratch, values } = self;
        let (columns, order, mut first_column) = (weights.view.columns(), weights.order(), 0);
        let lanes = weights.kernels.lanes;
        weights.kernels.expand(weights.panel(weights.matrix(matrix), rows.start / lanes, scratch), |chunks| {
            for (row, values) in rows.clone().zip(values.chunks_exact_mut(columns)) {
                for (stored, column) in (first_column..columns).zip(chunks.chunks_exact(lanes)) {
                    values[order.map_or(stored, |order| order[stored] as usize)] = column[row % lanes];
                }
            }
            first_column += chunks.len() / lanes;
        });
        for (output, values) in (first_output..).zip(values.chunks_exact(columns).take(rows.len())) {
            // SAFETY: the caller has these rows to itself.
            unsafe { y.write(y.row(output), 0, values) }
        }
    }
}

pub fn quantize(op: &QuantizeOp, x: &Buffer, ids: Option<&Buffer>, blocks: &Buffer, turn: &Turn) -> Result<()> {
    let (columns, column_stride) = (op.blocks.columns(), op.x.strides()[op.x.shape().len() - 1]);
    let x = x.grid(View2 { dtype: op.x.dtype(), rows: 1, columns, row_stride: 0, column_stride, offset: 0 }, turn);
    // Takes rows of `x`, each with its row of blocks.
    let write = |rows: &mut dyn Iterator<Item = (usize, usize)>| {
        let mut values = zeroed(columns)?;
        for (from, to) in rows {
            x.read(op.x.position(from * columns), 0, &mut values);
            // SAFETY: validation leaves the rows apart from each other and from `x`, and no other task has this one.
            let bytes = unsafe { blocks.slice_mut(op.blocks.row_span(to), turn) };
            Matrix::quantize_row(op.blocks.format(), &values, bytes)?;
        }
        Ok(())
    };
    let Some((ids, view)) = ids.zip(op.ids.as_ref()) else {
        return in_runs(turn, op.blocks.row_count(), columns, |rows| write(&mut rows.map(|row| (row, row))));
    };
    let (ids, [.., x_rows], rows) = (ids.indices(0, turn), op.lens(), op.blocks.rows());
    let place = |row| Some((row, row / x_rows * rows + ids.index(view.position(row)).filter(|&id| id < rows)?));
    in_shares(turn, op.x.element_count(), |is_own| {
        write(&mut (0..view.element_count()).filter_map(place).filter(|&(_, to)| is_own(to)))
    })
}

/// Deals the rows that ids may name among the threads, so that no two write the same one.
pub fn in_shares(turn: &Turn, values: usize, task: impl Fn(&dyn Fn(usize) -> bool) -> Result<()> + Sync) -> Result<()> {
    let shares = values.div_ceil(items_per_task(values, 1)).min(thread_count());
    turn.try_for_each(shares, |share| task(&|row| row % shares == share))
}

/// Deals `count` items of `len` values each to the threads.
pub fn in_runs(turn: &Turn, count: usize, len: usize, task: impl Fn(Range<usize>) -> Result<()> + Sync) -> Result<()> {
    let run_len = items_per_task(count, len);
    turn.try_for_each(count.div_ceil(run_len), |index| task(index * run_len..count.min((index + 1) * run_len)))
}
