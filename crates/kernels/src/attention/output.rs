//! From a row's sums to its output, directly or through partial results that are merged in a fixed order.
//!
//! A partial result is the weighted sums of the values, then the base and the total of the weights.

use super::Arguments;
use super::item::{Row, length};
use super::softmax::{LOWEST_BASE, PIECE};
use super::variant::Operand;
use crate::Target;
use crate::linear::epilogue::store_pair;
use crate::ptx::*;
use crate::target::widen;
use cubecl::prelude::*;
use kukri_formats::DType;
use std::f32::consts::LOG2_E;

/// In a block that combines splits. Each thread takes [`RUN`] values of a row.
pub const THREADS: u32 = 128;
pub const RUN: u32 = 4;
/// Splits that are on their way together.
const BATCH: u32 = 16;

/// The padding sends the rows of a piece to different banks.
pub fn partial_bytes(size: u32) -> u32 {
    4 * (size + 8)
}

/// Where one row's sums go: to a partial result at an address of type `A`, or else to the output.
#[derive(CubeType)]
pub struct Destination<A: Int> {
    address: A,
    step: A,
    exists: bool,
    factor: f32,
    #[cube(comptime)]
    y: Operand,
}

#[cube]
impl<A: Int> Destination<A> {
    fn new(address: A, step: A, exists: bool, factor: f32, #[comptime] y: Operand) -> Destination<A> {
        Destination::<A> { address, step, exists, factor, y }
    }

    /// One of the threads that share the row `leads`.
    pub fn partial(
        address: A,
        exists: bool,
        leads: bool,
        base: f32,
        total: f32,
        #[comptime] size: u32,
    ) -> Destination<A> {
        let mut tail = U32x2::empty();
        tail.insert(0usize, u32::reinterpret(base));
        tail.insert(1usize, u32::reinterpret(total));
        store_if::<A, U32x2>(exists && leads, address + A::cast_from(comptime![4 * size]), tail, 8u32);
        let y = comptime![Operand { format: kukri_formats::Format::Dense(DType::F32), size, aligned: true }];
        Destination::<A>::new(address, A::cast_from(4u32), exists, 1f32, y)
    }

    /// Writes the values at `column` and the next.
    pub fn store(&self, column: u32, first: f32, second: f32) {
        let (dtype, aligned) = comptime![(self.y.dense().unwrap(), self.y.aligned)];
        let step = if comptime![aligned] { A::cast_from(comptime![dtype.size() as u32]) } else { self.step };
        let (address, exists) =
            (self.address + A::cast_from(column) * step, self.exists && column < comptime![self.y.size]);
        store_pair::<A>(first * self.factor, second * self.factor, exists, exists, address, step, dtype, aligned);
    }
}

/// For the row's output if there is a `y`, and otherwise for the split's partial result. `queries` are the entry's.
#[cube]
pub fn destination(
    row: &Row,
    split: u32,
    queries: u32,
    leads: bool,
    base: f32,
    total: f32,
    arguments: &Arguments,
    #[comptime] size: u32,
    #[comptime] y: Option<Operand>,
) -> Destination<u64> {
    let exists = row.query < arguments.queries.value;
    if comptime![y.is_none()] {
        let address = row.within(&arguments.partials) + u64::cast_from(split) * arguments.partials.step;
        Destination::<u64>::partial(address, exists, leads, base, total, size)
    } else {
        let whole = total + sink_weight(row.head, base, arguments);
        let factor = select(total == 0.0 || row.query >= queries, 0f32, reciprocal(whole) * arguments.value_factor);
        Destination::<u64>::new(row.within(&arguments.y), arguments.y.step, exists, factor, comptime![y.unwrap()])
    }
}

#[cube]
fn sink_weight(head: u32, base: f32, arguments: &Arguments) -> f32 {
    let mut weight = 0f32;
    #[unroll]
    for index in 0..comptime![DType::ALL.len()] {
        if arguments.sinks.address != 0 && arguments.sink_type == comptime![index as u32] {
            let dtype = comptime![DType::ALL[index]];
            let bits = load::<u64, u32>(arguments.sinks.at(0u32, head, 0u32), comptime![dtype.size() as u32]);
            weight = exponential(fma(widen(bits, dtype, Target::Cuda), LOG2_E, -base));
        }
    }
    weight
}

/// Writes one of a lane's two rows of a strip, from its pieces for the columns from `first_column` on.
#[cube]
pub fn store_row<A: Int>(to: &Destination<A>, pieces: &Sequence<F32x4>, first_column: u32, #[comptime] row: usize) {
    #[unroll]
    for index in 0..pieces.len() {
        let (piece, column) = (pieces[index], first_column + lane_index() % 4 * 2 + comptime![index as u32 * PIECE]);
        to.store(column, piece.extract(comptime![row % 2 * 2]), piece.extract(comptime![row % 2 * 2 + 1]));
    }
}

/// Merges one run of a row's `count` partial results, which lie `stride` apart from `first` on, and writes it.
#[cube]
pub fn merge<A: Int>(
    first: A,
    stride: A,
    count: u32,
    column: u32,
    row: &Row,
    split: u32,
    queries: u32,
    arguments: &Arguments,
    #[comptime] batch: u32,
    #[comptime] size: u32,
    #[comptime] y: Option<Operand>,
) {
    let mut sums = F32x4::new(0f32);
    let mut base = LOWEST_BASE.runtime();
    let mut total = 0f32;
    for done in range_stepped(0u32, count, batch) {
        let (mut runs, mut tails) = (Sequence::<F32x4>::new(), Sequence::<F32x2>::new());
        #[unroll]
        for index in 0..batch {
            let partial = first + A::cast_from(min(done + index, count - 1)) * stride;
            runs.push(load::<A, F32x4>(partial + A::cast_from(column * 4), 16u32));
            tails.push(load::<A, F32x2>(partial + A::cast_from(comptime![4 * size]), 8u32));
        }
        let mut largest = base;
        #[unroll]
        for index in 0..comptime![batch as usize] {
            largest = max(largest, tails[index].extract(0usize));
        }
        let correction = exponential(base - largest);
        sums *= F32x4::new(correction);
        total *= correction;
        base = largest;
        #[unroll]
        for index in 0..comptime![batch as usize] {
            let share = exponential(tails[index].extract(0usize) - base);
            let weight = select(done + comptime![index as u32] < count, share, 0f32);
            sums += runs[index] * F32x4::new(weight);
            total += tails[index].extract(1usize) * weight;
        }
    }
    let to = destination(row, split, queries, column == 0, base, total, arguments, size, y);
    to.store(column, sums.extract(0usize), sums.extract(1usize));
    to.store(column + 2, sums.extract(2usize), sums.extract(3usize));
}

/// Merges the splits of every row.
#[cube]
pub fn combine(arguments: &Arguments, #[comptime] y: Operand) {
    launch_dependents();
    let (runs, thread) = (comptime![y.size / RUN], CUBE_POS_X * THREADS + UNIT_POS);
    let (query, outer) =
        (arguments.queries.wide_remainder(thread / runs), arguments.queries.wide_quotient(thread / runs));
    let entry = arguments.kv_heads.wide_quotient(arguments.group.wide_quotient(outer));
    let row = Row { entry, head: outer - entry * arguments.kv_heads.value * arguments.group.value, query };
    if row.entry < arguments.batch {
        let (queries, partials) =
            (length(&arguments.query_lengths, entry, arguments.queries.value), &arguments.partials);
        let (first, column) = (row.within(partials), thread % runs * RUN);
        wait_for_previous_kernel();
        merge::<u64>(
            first,
            partials.step,
            arguments.splits.value,
            column,
            &row,
            0u32,
            queries,
            arguments,
            BATCH,
            comptime![y.size],
            comptime![Some(y)],
        );
    }
}
