//! Dense products. Threads share out tiles of C, and `gemm` multiplies each in f32.

mod block;

use super::layer::functions::{activate, join};
use super::memory::{Grid, zeroed};
use super::pool::{Crew, Turn, thread_count};
use super::simd::{Simd, vectorized};
use crate::backend::{GemmOperands, Storage};
use crate::{DType, Result};
use block::{Block, Source};
use kukri_ops::blas::{GemmOp, GemmOptions};
use kukri_ops::{Axis, View2};
use std::ops::Range;

/// A tile this large spends a few percent of its time on packing its operands.
const TILE_SIDE: usize = 1024;
/// A vector's sums stay in the first cache.
const VECTOR_COLUMNS: usize = 4096;
/// Fewer multiply-adds than this take less time than waking a thread.
const LEAST_TASK: usize = 1 << 18;
/// The same where each needs a value from memory.
const LEAST_VECTOR_TASK: usize = 1 << 15;
/// Of the part of K that is converted at once. So few products of bytes have an exact sum in f32.
const DEPTH: usize = 256;
/// A vector uses each converted value once, so they must stay in the second cache.
const VECTOR_DEPTH: usize = 32;

pub fn gemm<S: Simd>(simd: S, op: &GemmOp, operands: &GemmOperands, turn: &Turn) -> Result<()> {
    let grid = |storage, view: View2| Storage::get::<super::Buffer>(storage).grid(view, turn);
    let source = |storage, view| Source::new(Storage::get(storage), view, op.options.int8, turn);
    let product = Product {
        op,
        a: source(operands.a, op.a),
        b: source(operands.b, op.b),
        bias: op.bias.map(|bias| grid(operands.bias, bias)),
        c: grid(operands.c, op.c),
    };
    let ([m, n, _], [rows, columns]) = (op.sizes(), tile(op));
    let (down, across) = (m.div_ceil(rows), n.div_ceil(columns));
    let tiles = op.products() * down * across;
    let compute = |index: usize, crew| {
        let (row, column) = (index / across % down * rows, index % across * columns);
        let at = Axis::place(&op.batch, index / across / down);
        // SAFETY: validation leaves the values of C apart from each other and from the inputs, and tiles do not meet.
        unsafe { product.tile(simd, at, row..m.min(row + rows), column..n.min(column + columns), crew) }
    };
    if is_vector(op) && tiles < thread_count() && columns.min(n) * op.sizes()[2] >= 2 * LEAST_VECTOR_TASK {
        return (0..tiles).try_for_each(|index| compute(index, Crew::All(turn)));
    }
    turn.try_for_each(tiles, |index| compute(index, Crew::Alone))
}

/// Whether it sums contiguous rows of B. Threads then share out those rows, since strips of them would stream badly.
fn is_vector(op: &GemmOp) -> bool {
    op.a.rows == 1 && op.b.column_stride == 1 && !op.options.int8
}

/// The rows and columns of the largest tiles that give each thread as many.
fn tile(op: &GemmOp) -> [usize; 2] {
    let [m, n, k] = op.sizes();
    let mut cuts = [m.div_ceil(TILE_SIDE), n.div_ceil(if m == 1 { VECTOR_COLUMNS } else { TILE_SIDE })];
    loop {
        // Whole vectors, so that only the last tile has an edge.
        let sides @ [rows, columns] = [m.div_ceil(cuts[0]), n.div_ceil(cuts[1])].map(|side| side.next_multiple_of(16));
        let tasks = op.products() * cuts[0] * cuts[1];
        let is_even = tasks.is_multiple_of(thread_count()) || tasks >= 4 * thread_count();
        if is_even || is_vector(op) || rows.min(m) * columns.min(n) * k < 2 * LEAST_TASK {
            return sides;
        }
        cuts[usize::from(columns > rows)] += 1;
    }
}

struct Product<'a> {
    op: &'a GemmOp,
    a: Source<'a>,
    b: Source<'a>,
    bias: Option<Grid<'a>>,
    c: Grid<'a>,
}

impl Product<'_> {
    /// `sums += alpha · a · b`, for a vector.
    fn add_rows<S: Simd>(&self, simd: S, at: Axis, columns: Range<usize>, sums: &mut [f32], crew: Crew) -> Result<()> {
        let (k, step) = (self.op.sizes()[2], if self.a.is_f32() { DEPTH } else { VECTOR_DEPTH });
        let run = k.div_ceil(crew.len()).max(LEAST_VECTOR_TASK / columns.len());
        let sum_from = |start: usize| -> Result<Vec<f32>> {
            let (mut total, mut line, end) = (zeroed(columns.len())?, zeroed(columns.len())?, k.min(start + run));
            let (mut a_buffer, mut b_buffer) = (Vec::new(), Vec::new());
            for depth in (start..end).step_by(step).map(|first| first..end.min(first + step)) {
                let a = self.a.block(at.x, 0..1, depth.clone(), &mut a_buffer)?;
                let b = self.b.block(at.weight, depth, columns.clone(), &mut b_buffer)?;
                line.fill(0.0);
                // SAFETY: the blocks lie in their buffers.
                unsafe { a.add_rows(simd, b, &mut line) };
                join(&mut total, &line, |sum, part| sum + part);
            }
            Ok(total)
        };
        let mut totals: Vec<_> = (0..k).step_by(run).map(|_| Ok(Vec::new())).collect();
        crew.for_each_of(totals.iter_mut().enumerate(), |(index, total)| *total = sum_from(index * run));
        for total in totals {
            join(sums, &total?, |sum, part| sum + self.op.options.alpha * part);
        }
        Ok(())
    }

    /// # Safety
    /// No other thread may use this tile of C meanwhile.
    unsafe fn tile<S: Simd>(
        &self,
        simd: S,
        at: Axis,
        rows: Range<usize>,
        columns: Range<usize>,
        crew: Crew,
    ) -> Result<()> {
        let (GemmOptions { alpha, beta, activation, int8, .. }, [_, _, k]) = (self.op.options, self.op.sizes());
        let is_vector = is_vector(self.op);
        let in_place = self.op.c.dtype == DType::F32 && !int8 && !is_vector;
        let mut sums = zeroed::<f32>(if in_place { 0 } else { rows.len() * columns.len() })?;
        let (mut a_buffer, mut b_buffer, mut line) = (Vec::new(), Vec::new(), zeroed::<f32>(columns.len())?);
        let c_row = |row| at.y + self.c.row(row);

        if is_vector {
            self.add_rows(simd, at, columns.clone(), &mut sums, crew)?;
        }
        let step = if self.a.is_f32() { k } else { DEPTH };
        for first in (0..k).step_by(step).filter(|_| !is_vector) {
            let depth = first..k.min(first + step);
            let a = self.a.block(at.x, rows.clone(), depth.clone(), &mut a_buffer)?;
            let b = self.b.block(at.weight, depth, columns.clone(), &mut b_buffer)?;
            // SAFETY: the blocks lie in their buffers, and the caller has this tile of C to itself.
            unsafe {
                if in_place {
                    let c = Block::of(&self.c, self.op.c, at.y, rows.clone(), columns.clone());
                    a.multiply(alpha, b, if first == 0 { beta } else { 1.0 }, c);
                } else {
                    a.multiply(alpha, b, 1.0, Block::row_major(&mut sums, columns.len()));
                }
            }
            if int8 {
                for (row, sums) in rows.clone().zip(sums.chunks_exact_mut(columns.len())) {
                    self.c.read(c_row(row), columns.start, &mut line);
                    let kept = if first == 0 && beta == 0.0 { 0 } else { u32::MAX };
                    join(&mut line, sums, |c, sum| {
                        f32::from_bits((c.to_bits() & kept).wrapping_add_signed(sum as i32))
                    });
                    sums.fill(0.0);
                    // SAFETY: the caller's promise.
                    unsafe { self.c.write(c_row(row), columns.start, &line) }
                }
            }
        }
        if int8 || in_place && self.bias.is_none() && activation.is_none() {
            return Ok(());
        }

        let mut terms = zeroed(columns.len())?;
        for (index, row) in rows.enumerate() {
            if in_place || beta != 0.0 {
                self.c.read(c_row(row), columns.start, &mut line);
            }
            if !in_place {
                let sums = &sums[index * columns.len()..][..columns.len()];
                join(&mut line, sums, |old, sum| if beta == 0.0 { sum } else { sum + beta * old });
            }
            if let Some(bias) = &self.bias {
                bias.read(at.residual + bias.row(row), columns.start, &mut terms);
                join(&mut line, &terms, |sum, bias| sum + bias);
            }
            if let (Some(activation), line) = (activation, &mut line) {
                vectorized!(simd, activate(activation, line));
            }
            // SAFETY: the caller's promise.
            unsafe { self.c.write(c_row(row), columns.start, &line) }
        }
        Ok(())
    }
}
