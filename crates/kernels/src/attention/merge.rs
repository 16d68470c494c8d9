//! Merges a row's partial results in a fixed order: those of a split's teams, and then those of its splits.
//!
//! A warp takes some columns of a row. Each lane weighs one partial result, and adds up a run of columns of them all.

use super::Arguments;
use super::item::{Lengths, Row};
use super::output::{destination, partial_bytes};
use super::softmax::LOWEST_BASE;
use super::variant::Operand;
use crate::Shape;
use crate::functions::zeros;
use crate::ptx::*;
use cubecl::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Merge {
    /// Values in a row.
    size: u32,
    /// Partial results that are on their way together.
    batch: u32,
}

impl Merge {
    pub(super) fn new(size: u32, count: u32) -> Merge {
        Merge { size, batch: count.next_power_of_two().min(32) }
    }

    /// A lane's columns, which take 64 registers at most.
    fn run(self) -> u32 {
        if self.batch > 16 || self.size <= 64 { 2 } else { 4 }
    }

    /// For each partial result.
    pub(super) fn sent_bytes(self) -> u32 {
        4 * (self.size + 2)
    }

    /// The warps that share a row.
    pub(super) fn parts(self) -> u32 {
        self.size.div_ceil(32 * self.run())
    }
}

/// The kernel that merges splits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Combine {
    pub(super) merge: Merge,
    y: Operand,
    pub(super) warps: u32,
}

impl Combine {
    /// A few rows have a block each, which spreads their loads. Many such blocks would take too long to start.
    pub(super) fn new(y: Operand, splits: u32, rows: u32) -> Combine {
        Combine { merge: Merge::new(y.size, splits), y, warps: if rows <= 128 { 1 } else { 4 } }
    }

    /// A warp finds registers beside a block of attention and one of a product.
    pub(super) fn shape(self) -> Shape {
        Shape::new("kukri_combine_splits", 32 * self.warps, 20 / self.warps)
    }
}

/// A lane's part of a row that is merged.
#[derive(CubeType)]
pub struct Run {
    column: u32,
    sums: Array<f32>,
    base: f32,
    total: f32,
    #[cube(comptime)]
    merge: Merge,
}

#[cube]
impl Run {
    pub fn new(part: u32, #[comptime] merge: Merge) -> Run {
        let sums = zeros(comptime![merge.run() as usize]);
        let column = (part * 32 + lane_index()) * comptime![merge.run()];
        Run { column, sums, base: LOWEST_BASE.runtime(), total: 0f32, merge }
    }

    /// Writes a partial result in another block's shared memory, and counts [`Merge::sent_bytes`] on its `barrier`.
    pub fn send(&self, partial: u32, barrier: u32) {
        let (size, run) = comptime![(self.merge.size, self.merge.run())];
        if comptime![run == 4] {
            send::<F32x4>(
                self.column < size,
                partial + 4 * self.column,
                vector::<Const<4>>(&self.sums, run),
                barrier,
                run,
            );
        } else {
            send::<F32x2>(
                self.column < size,
                partial + 4 * self.column,
                vector::<Const<2>>(&self.sums, run),
                barrier,
                run,
            );
        }
        let mut tail = F32x2::new(self.total);
        tail.insert(0usize, self.base);
        send::<F32x2>(self.column == 0, partial + 4 * size, tail, barrier, 2u32);
    }

    /// See [`destination`].
    pub fn write(&self, row: &Row, split: u32, queries: u32, arguments: &Arguments, #[comptime] y: Option<Operand>) {
        let (size, run) = comptime![(self.merge.size, self.merge.run())];
        let to = destination(row, split, queries, self.column < 4 * run, self.base, self.total, arguments, size, y);
        to.store_run(self.column, &self.sums, comptime![run as usize]);
    }
}

#[cube]
fn vector<N: Size>(values: &Array<f32>, #[comptime] count: u32) -> Vector<f32, N> {
    let mut vector = Vector::<f32, N>::empty();
    #[unroll]
    for index in 0..comptime![count as usize] {
        vector.insert(index, values[index]);
    }
    vector
}

#[cube]
fn load_run<A: Int, N: Size>(values: &mut Sequence<f32>, wanted: bool, address: A, #[comptime] count: u32) {
    let run = load_afresh::<A, Vector<f32, N>>(wanted, address, comptime![4 * count]);
    #[unroll]
    for index in 0..comptime![count as usize] {
        values.push(run.extract(index));
    }
}

/// Adds a batch of partial results, or the `count` that are left. They lie `stride` apart from `first` on.
#[cube]
pub fn add<A: Int>(to: &mut Run, first: A, #[comptime] stride: u32, count: u32) {
    let (size, batch, run) = comptime![(to.merge.size, to.merge.batch, to.merge.run())];
    let (own, mut values) = (lane_index() % batch, Sequence::<f32>::new());
    let tail = load_afresh::<A, F32x2>(true, first + A::cast_from(min(own, count - 1) * stride + 4 * size), 8u32);
    let columns = first + A::cast_from(4 * min(to.column, size - run));
    #[unroll]
    for index in 0..batch {
        let address = columns + A::cast_from(comptime![index * stride]);
        if comptime![run == 4] {
            load_run::<A, Const<4>>(&mut values, count > index, address, run);
        } else {
            load_run::<A, Const<2>>(&mut values, count > index, address, run);
        }
    }
    let mut base = max(to.base, tail.extract(0usize));
    #[unroll]
    for bit in 0..comptime![batch.ilog2()] {
        base = max(base, exchange(base, comptime![1u32 << bit]));
    }
    let (correction, weight) = (exponential(to.base - base), exponential(tail.extract(0usize) - base));
    let weight = select(own < count, weight, 0f32);
    let mut total = rounded_product(tail.extract(1usize), weight);
    #[unroll]
    for bit in 0..comptime![batch.ilog2()] {
        total += exchange(total, comptime![1u32 << bit]);
    }
    to.base = base;
    to.total = fma(to.total, correction, total);
    #[unroll]
    for index in 0..comptime![run as usize] {
        to.sums[index] *= correction;
    }
    #[unroll]
    for partial in 0..batch {
        let weight = f32::reinterpret(shuffle(u32::reinterpret(weight), partial, 32u32));
        #[unroll]
        for index in 0..comptime![run as usize] {
            let value = values[comptime![(partial * run) as usize + index]];
            to.sums[index] = select(count > partial, fma(value, weight, to.sums[index]), to.sums[index]);
        }
    }
}

#[cube]
pub fn combine(arguments: &Arguments, #[comptime] kernel: Combine) {
    launch_dependents();
    let (parts, batch) = comptime![(kernel.merge.parts(), kernel.merge.batch)];
    let warp =
        if comptime![kernel.warps == 1] { CUBE_POS_X } else { CUBE_POS_X * comptime![kernel.warps] + warp_index() };
    let (query, outer) =
        (arguments.queries.wide_remainder(warp / parts), arguments.queries.wide_quotient(warp / parts));
    let entry = arguments.kv_heads.wide_quotient(arguments.group.wide_quotient(outer));
    let row = Row { entry, head: outer - entry * arguments.kv_heads.value * arguments.group.value, query };
    if row.entry < arguments.batch {
        let (first, splits) = (row.within(&arguments.partials), arguments.splits.value);
        let stride = comptime![partial_bytes(kernel.y.size)];
        let mut run = Run::new(warp % parts, comptime![kernel.merge]);
        wait_for_previous_kernel();
        let lengths = Lengths::read(entry, arguments);
        if comptime![batch < 32] {
            add::<u64>(&mut run, first, stride, splits);
        } else {
            for done in range_stepped(0u32, splits, batch) {
                add::<u64>(&mut run, first + u64::cast_from(done * stride), stride, splits - done);
            }
        }
        run.write(&row, 0u32, lengths.clamped(arguments).queries, arguments, comptime![Some(kernel.y)]);
    }
}
