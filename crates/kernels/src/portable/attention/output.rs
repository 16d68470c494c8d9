//! From a row's sums to the output, at once or through the partial results of its splits.
//!
//! A partial result is a *slot* of cells: the base and the total of the weights, a spare cell, and then the sums,
//! which are left out if the total is zero.

use super::Place;
use super::item::NO_BASE;
use crate::arguments::{Argument, arguments};
use crate::attention::Operand;
use crate::compile::slice;
use crate::divisor::Divisor;
use crate::layer::combine::{Combine, floats_across};
use crate::portable::values::{CELL_BYTES, Sink, four};
use crate::ptx::F32x4;
use crate::target::{Target, block_index, widen};
use cubecl::prelude::*;
use kukri_formats::DType;

/// With the spare one, the sums start on a sector of memory.
pub(super) const HEADER_CELLS: u32 = 2;

arguments! {
    pub struct Shape {
        pub y: Place,
        pub sinks: Place,
        /// The sinks' type, by its place in [`DType::ALL`].
        pub sink_type: u32,
        /// Of the whole output.
        pub rows: u32,
        pub heads: Divisor,
        pub queries: Divisor,
        /// Of a row's sums.
        pub cells: Divisor,
        pub splits: Divisor,
    }
}

/// Only `cells` is used if the output is aligned f32, and otherwise only `values`.
#[derive(CubeType)]
pub(super) struct Output {
    values: Sink,
    cells: Box<[F32x4]>,
    sinks: Box<[u32]>,
    partials: Box<[F32x4]>,
    pub shape: Shape,
    #[cube(comptime)]
    y: Operand,
    #[cube(comptime)]
    target: Target,
}

#[derive(CubeType)]
pub(super) struct Name {
    pub entry: u32,
    pub head: u32,
    pub query: u32,
    pub exists: bool,
}

/// Where a row's sums go, and what they are multiplied by.
#[derive(CubeType)]
pub(super) struct Ending {
    /// A byte of the output, or a cell of the partial results.
    start: u32,
    factor: f32,
    is_partial: bool,
    is_wanted: bool,
}

impl Output {
    /// Buffers: the output twice, the sinks, and the partial results.
    pub fn declare(b: &mut KernelBuilder, y: Operand, target: Target) -> OutputExpand {
        let (values, cells) =
            (Sink::declare(b, y.dense().expect("an output is dense")), slice::<F32x4>(b).expand.into());
        let (sinks, partials) = (slice::<u32>(b).expand.into(), slice::<F32x4>(b).expand.into());
        OutputExpand { values, cells, sinks, partials, shape: Shape::declare(b), y, target }
    }
}

#[cube]
impl Output {
    /// One of the threads that call it for a row `leads`.
    pub fn end(&mut self, name: &Name, split: u32, base: f32, total: f32, leads: bool) -> Ending {
        let row = (name.entry * self.shape.heads.value + name.head) * self.shape.queries.value + name.query;
        let (slot, is_partial) = (self.slot(row, split), self.shape.splits.value > 1);
        if is_partial && leads && name.exists {
            self.partials[slot as usize] = four::<f32>(base, total, 0f32, 0f32);
        }
        let whole = self.end_whole(name, base, total);
        Ending {
            start: select(is_partial, slot + HEADER_CELLS, whole.start),
            factor: select(is_partial, 1f32, whole.factor),
            is_partial,
            is_wanted: name.exists && (!is_partial || has_weight(total)),
        }
    }

    /// Cells past the row's end are dropped.
    pub fn write(&mut self, ending: &Ending, cell: u32, sums: F32x4) {
        if ending.is_wanted && cell < self.shape.cells.value {
            let (y, values) = (comptime![self.y], sums * F32x4::new(ending.factor));
            if ending.is_partial {
                self.partials[(ending.start + cell) as usize] = values;
            } else if comptime![y.aligned] {
                self.cells[(ending.start / CELL_BYTES + cell) as usize] = values;
            } else {
                for index in 0..4u32 {
                    let byte = ending.start + (4 * cell + index) * self.shape.y.step;
                    let low = select(index == 0, values.extract(0usize), values.extract(1usize));
                    let value =
                        select(index < 2, low, select(index == 2, values.extract(2usize), values.extract(3usize)));
                    self.values.write(
                        byte / comptime![y.dense().unwrap().size() as u32],
                        value,
                        comptime![self.target],
                    );
                }
            }
        }
    }

    fn slot(&self, row: u32, split: u32) -> u32 {
        (row * self.shape.splits.value + split) * (HEADER_CELLS + self.shape.cells.value)
    }

    fn end_whole(&self, name: &Name, base: f32, total: f32) -> Ending {
        let mut all = total;
        if self.shape.sinks.columns != 0 {
            all += f32::exp(self.sink(name.head) - base);
        }
        Ending {
            start: self.shape.y.at(name.entry, name.head, name.query),
            factor: select(has_weight(total), 1f32 / all, 0f32),
            is_partial: false,
            is_wanted: name.exists,
        }
    }

    fn sink(&self, head: u32) -> f32 {
        let byte = self.shape.sinks.at(0u32, head, 0u32);
        let (bits, mut sink) = (self.sinks[(byte / 4) as usize] >> (byte % 4 * 8), 0f32.runtime());
        #[unroll]
        for index in 0..comptime![DType::ALL.len()] {
            let value = widen(bits, comptime![DType::ALL[index]], comptime![self.target]);
            sink = select(self.shape.sink_type == comptime![index as u32], value, sink);
        }
        sink
    }
}

/// By its bits, so that NaN has.
#[cube]
fn has_weight(total: f32) -> bool {
    u32::reinterpret(total) != 0
}

/// The kernel that adds up the splits, in a fixed order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Merge {
    pub y: Operand,
    /// That share a cell of the output, and take different splits.
    pub lanes: u32,
}

impl Merge {
    pub(crate) const THREADS: u32 = 256;

    /// Buffers: those of [`Output`].
    pub(crate) fn define(self, b: &mut KernelBuilder, target: Target) {
        let mut output = Output::declare(b, self.y, target);
        merge::expand(&b.scope, &mut output, self.lanes);
    }
}

#[cube]
fn merge(output: &mut Output, #[comptime] lanes: u32) {
    let target = comptime![output.target];
    let index = (block_index(target) * comptime![Merge::THREADS] + UNIT_POS) / lanes;
    let unclamped = output.shape.cells.quotient(index);
    let (row, cell) = (min(unclamped, output.shape.rows - 1), index - unclamped * output.shape.cells.value);
    let mut base = NO_BASE.runtime();
    let mut total = 0f32;
    let mut sums = F32x4::new(0f32);
    for split in range_stepped(UNIT_POS % lanes, output.shape.splits.value, lanes) {
        let slot = output.slot(row, split);
        let (header, found) = (output.partials[slot as usize], output.partials[(slot + HEADER_CELLS + cell) as usize]);
        let higher = max(base, header.extract(0usize));
        let (old, new) = (f32::exp(base - higher), f32::exp(header.extract(0usize) - higher));
        let added = select(has_weight(header.extract(1usize)), found * F32x4::new(new), F32x4::new(0f32));
        sums = sums * F32x4::new(old) + added;
        total = total * old + header.extract(1usize) * new;
        base = higher;
    }
    let highest = floats_across(base, Combine::FloatMax, lanes, target);
    let share = f32::exp(base - highest);
    #[unroll]
    for value in 0..4usize {
        sums.insert(value, floats_across(sums.extract(value) * share, Combine::FloatSum, lanes, target));
    }
    let heads = output.shape.queries.quotient(row);
    let entry = output.shape.heads.quotient(heads);
    let name = Name {
        entry,
        head: heads - entry * output.shape.heads.value,
        query: row - heads * output.shape.queries.value,
        exists: row == unclamped && UNIT_POS.is_multiple_of(lanes),
    };
    let ending = output.end_whole(&name, highest, floats_across(total * share, Combine::FloatSum, lanes, target));
    output.write(&ending, cell, sums);
}
