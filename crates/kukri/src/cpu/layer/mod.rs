//! The layer operations. Each reads runs of a row as f32, works on them in loops that vectorize, and writes them.

pub mod chain;
pub mod delta;
mod experts;
pub mod functions;
mod inner;
mod map;
pub mod reduce;
mod rope;
mod sort;

use super::memory::{Buffer, Grid};
use super::{pool::Turn, simd::Simd};
use crate::{Result, backend::Storage};
use kukri_ops::View2;
use kukri_ops::layer::{AXES, INPUTS, Kind, LayerOp, Operand};

pub fn run<S: Simd>(simd: S, op: &LayerOp, buffers: &[&Storage], turn: &Turn) -> Result<()> {
    let operands = Operands::new(op, buffers, turn);
    match op.kind {
        Kind::Map(expression) => map::map(simd, &operands, &expression, turn),
        Kind::Gather(table) => map::gather(&operands, table, turn),
        Kind::Scatter(table) => map::scatter(&operands, table, turn),
        Kind::Reduce(reduction, number) => reduce::reduce(simd, &operands, reduction, number, turn),
        Kind::Inner(inner) => inner::inner(simd, &operands, inner, turn),
        Kind::Rope(rotation) => rope::rope(simd, &operands, &rotation, turn),
        Kind::Sort { order, keep } => sort::sort(simd, &operands, order, keep, turn),
        Kind::Route(router) => experts::route(simd, &operands, router, turn),
        Kind::Mix(mixture) => experts::mix(simd, &operands, mixture, turn),
    }
}

struct Operands<'a> {
    op: &'a LayerOp,
    inputs: [Option<Rows<'a>>; INPUTS],
    y: Rows<'a>,
}

impl<'a> Operands<'a> {
    fn new(op: &'a LayerOp, buffers: &[&'a Storage], turn: &'a Turn) -> Self {
        let rows = |operand, slot: usize, columns| Rows::new(operand, buffers[slot], columns, turn);
        let inputs = std::array::from_fn(|slot| op.inputs[slot].map(|input| rows(input, slot, op.columns)));
        Operands { op, inputs, y: rows(op.y, INPUTS, op.output_columns()) }
    }

    /// One that every such operation has.
    fn input(&self, slot: usize) -> &Rows<'_> {
        self.inputs[slot].as_ref().expect("the op has this input")
    }
}

struct Rows<'a> {
    buffer: &'a Buffer,
    grid: Grid<'a>,
    operand: Operand,
}

impl Rows<'_> {
    fn new<'a>(operand: Operand, buffer: &'a Storage, columns: usize, turn: &'a Turn) -> Rows<'a> {
        let Operand { dtype, offset, column_stride, .. } = operand;
        let (view, buffer) =
            (View2 { dtype, rows: 1, columns, row_stride: 0, column_stride, offset }, buffer.get::<Buffer>());
        Rows { buffer, grid: buffer.grid(view, turn), operand }
    }

    /// With the `len` rows along the first axis as its columns.
    fn down<'a>(&'a self, len: usize, turn: &'a Turn) -> Grid<'a> {
        let Operand { dtype, offset, strides: [column_stride, ..], .. } = self.operand;
        self.buffer.grid(View2 { dtype, rows: 1, columns: len, row_stride: 0, column_stride, offset }, turn)
    }

    fn read(&self, place: [usize; AXES], first_column: usize, values: &mut [f32]) {
        if let (0, [first, rest @ ..]) = (self.operand.column_stride, &mut *values) {
            *first = self.read_one(place);
            rest.fill(*first);
        } else {
            self.grid.read(self.operand.row(place), first_column, values);
        }
    }

    fn read_one(&self, place: [usize; AXES]) -> f32 {
        let mut value = [0.0];
        self.grid.read(self.operand.row(place), 0, &mut value);
        value[0]
    }

    /// # Safety
    /// No other thread may use these values meanwhile. Validation leaves the rows apart from each other, and from all
    /// inputs but the same values of one that is replaced in place.
    unsafe fn write(&self, place: [usize; AXES], first_column: usize, values: &[f32]) {
        // SAFETY: the caller's promise.
        unsafe { self.grid.write(self.operand.row(place), first_column, values) }
    }
}
