//! Parts of a matrix as f32, and their products.

use crate::cpu::layer::functions::join;
use crate::cpu::memory::{Buffer, Grid, LINE, STREAM_AHEAD, STREAMS, zeroed};
use crate::cpu::pool::Turn;
use crate::cpu::simd::{Simd, vectorized};
use crate::{DType, Result};
use kukri_ops::View2;
use std::{array, ops::Range, slice};

/// An input of any type.
pub struct Source<'a> {
    view: View2,
    /// Whether the values of its columns are the closer, so that it is read a column at a time.
    by_columns: bool,
    lines: Lines<'a>,
}

enum Lines<'a> {
    Floats(Grid<'a>),
    Bytes(&'a [u8]),
}

impl<'a> Source<'a> {
    pub fn new(buffer: &'a Buffer, view: View2, int8: bool, turn: &'a Turn) -> Source<'a> {
        let by_columns = view.row_stride == 1 && view.column_stride != 1;
        let View2 { rows, columns, row_stride, column_stride, .. } = view;
        let turned =
            View2 { rows: columns, columns: rows, row_stride: column_stride, column_stride: row_stride, ..view };
        let view = if by_columns { turned } else { view };
        let lines = match int8 {
            // SAFETY: nothing ever writes to a tensor of bytes.
            true => Lines::Bytes(unsafe { buffer.slice(turn) }),
            false => Lines::Floats(buffer.grid(view, turn)),
        };
        Source { view, by_columns, lines }
    }

    pub fn is_f32(&self) -> bool {
        matches!(self.lines, Lines::Floats(_)) && self.view.dtype == DType::F32
    }

    /// Part of the matrix that lies `start` elements from the first: where it is, or else converted into `buffer`.
    pub fn block(
        &self,
        start: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        buffer: &mut Vec<f32>,
    ) -> Result<Block> {
        let (lines, along) = if self.by_columns { (columns, rows) } else { (rows, columns) };
        let block = match &self.lines {
            Lines::Floats(grid) if self.is_f32() => Block::of(grid, self.view, start, lines, along),
            _ => {
                if buffer.len() < lines.len() * along.len() {
                    *buffer = zeroed(lines.len() * along.len())?;
                }
                let values = &mut buffer[..lines.len() * along.len()];
                for (line, values) in lines.zip(values.chunks_exact_mut(along.len())) {
                    self.read(start + line * self.view.row_stride, along.start, values);
                }
                Block::row_major(values, along.len())
            }
        };
        Ok(if self.by_columns { block.transposed() } else { block })
    }

    fn read(&self, line: usize, first: usize, values: &mut [f32]) {
        match self.lines {
            Lines::Floats(ref grid) => grid.read(line, first, values),
            Lines::Bytes(bytes) => {
                for (index, value) in (first..).zip(values) {
                    *value = bytes[self.view.offset + line + index * self.view.column_stride].cast_signed().into();
                }
            }
        }
    }
}

/// Strided values. Each pair is for the rows and then the columns.
#[derive(Clone, Copy)]
pub struct Block {
    start: *mut f32,
    lens: [usize; 2],
    strides: [usize; 2],
}

impl Block {
    /// Part of the matrix that lies `start` elements from the first of a grid of f32, which has this `view`.
    pub fn of(grid: &Grid, view: View2, start: usize, rows: Range<usize>, columns: Range<usize>) -> Block {
        let corner = |row, column| grid.run(start + grid.row(row), column, 1).0.cast();
        // This checks the bounds.
        corner(rows.end - 1, columns.end - 1);
        let (lens, strides) = ([rows.len(), columns.len()], [view.row_stride, view.column_stride]);
        Block { start: corner(rows.start, columns.start), lens, strides }
    }

    pub fn row_major(values: &mut [f32], columns: usize) -> Block {
        Block { start: values.as_mut_ptr(), lens: [values.len() / columns, columns], strides: [columns, 1] }
    }

    fn transposed(mut self) -> Block {
        self.lens.reverse();
        self.strides.reverse();
        self
    }

    /// `c = alpha · self · b + beta · c`. With a beta of zero, `c` is not read.
    ///
    /// # Safety
    /// The blocks' memory is alive, nothing writes to the inputs, and nothing else uses `c`.
    pub unsafe fn multiply(self, alpha: f32, b: Block, beta: f32, c: Block) {
        let ([m, k], [_, n]) = (self.lens, b.lens);
        assert_eq!((b.lens, c.lens), ([k, n], [m, n]));
        let [[a_0, a_1], [b_0, b_1], [c_0, c_1]] = [self, b, c].map(|block| block.strides.map(usize::cast_signed));
        let (reads_c, alone) = (beta != 0.0, gemm::Parallelism::None);
        // SAFETY: the caller's promise. `gemm` takes the stride between columns first, and calls our beta alpha.
        unsafe {
            gemm::gemm(
                m, n, k, c.start, c_1, c_0, reads_c, self.start, a_1, a_0, b.start, b_1, b_0, beta, alpha, false,
                false, false, alone,
            )
        }
    }

    /// `sums += self · b`, for one row. Unlike `gemm`'s loop for that, it prefetches.
    ///
    /// # Safety
    /// As for [`Block::multiply`].
    pub unsafe fn add_rows<S: Simd>(self, simd: S, b: Block, sums: &mut [f32]) {
        let [depth, n] = b.lens;
        assert_eq!((self.lens, sums.len(), b.strides[1]), ([1, depth], n, 1));
        let ahead = if n > STREAM_AHEAD { STREAM_AHEAD } else { STREAM_AHEAD.div_ceil(n) * b.strides[0] };
        // SAFETY: the caller's promise.
        let term = |row: usize| unsafe {
            (self.start.add(row * self.strides[1]).read(), slice::from_raw_parts(b.start.add(row * b.strides[0]), n))
        };
        let stream_len = depth / STREAMS;
        vectorized!(simd, {
            for row in 0..stream_len {
                add_terms::<S, STREAMS>(simd, array::from_fn(|stream| term(stream * stream_len + row)), ahead, sums);
            }
            for row in STREAMS * stream_len..depth {
                add_terms(simd, [term(row)], ahead, sums);
            }
        })
    }
}

/// Each term is a factor and a row as long as `sums`.
#[inline(always)]
fn add_terms<S: Simd, const N: usize>(simd: S, terms: [(f32, &[f32]); N], ahead: usize, sums: &mut [f32]) {
    let (lines, rest) = sums.as_chunks_mut::<LINE>();
    for (index, line) in lines.iter_mut().enumerate() {
        let mut own = *line;
        for (factor, values) in terms {
            let values = &values[index * LINE..][..LINE];
            simd.prefetch(values.as_ptr().wrapping_add(ahead).cast());
            join(&mut own, values, |sum, value| sum + factor * value);
        }
        *line = own;
    }
    for (factor, values) in terms {
        join(rest, &values[lines.len() * LINE..], |sum, value| sum + factor * value);
    }
}
