//! From a row's sums to its output, directly or through partial results.
//!
//! A partial result is the weighted sums of the values, then the base and the total of the weights.

use super::Arguments;
use super::block::BLOCK;
use super::item::Row;
use super::softmax::PIECE;
use super::variant::Operand;
use crate::Target;
use crate::linear::epilogue::store_pair;
use crate::ptx::*;
use crate::target::widen;
use cubecl::prelude::*;
use kukri_formats::DType;
use std::f32::consts::LOG2_E;

/// The base and the total fill a sector, which also sends the rows of a piece to different banks.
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

    /// One quad of those that share the row `leads`. A sector that is written in part would be read from DRAM.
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
        store_if::<A, U32x2>(
            exists && leads,
            address + A::cast_from(comptime![4 * size] + lane_index() % 4 * 8),
            tail,
            8u32,
        );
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

    /// The same for two values or four.
    pub fn store_run(&self, column: u32, values: &Array<f32>, #[comptime] count: usize) {
        if comptime![count == 4 && self.y.aligned && self.y.dense() == Some(DType::F32)] {
            let mut run = F32x4::empty();
            #[unroll]
            for index in 0..count {
                run.insert(index, values[index] * self.factor);
            }
            let exists = self.exists && column < comptime![self.y.size];
            store_if::<A, F32x4>(exists, self.address + A::cast_from(column * 4), run, 16u32);
        } else {
            #[unroll]
            for pair in 0..comptime![count / 2] {
                self.store(
                    column + comptime![2 * pair as u32],
                    values[comptime![2 * pair]],
                    values[comptime![2 * pair + 1]],
                );
            }
        }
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
///
/// `by_blocks`, each lane of a quad has a block's columns, and two pieces have four of them in turn.
#[cube]
pub fn store_row<A: Int>(
    to: &Destination<A>,
    pieces: &Sequence<F32x4>,
    first_column: u32,
    #[comptime] row: usize,
    #[comptime] by_blocks: bool,
) {
    #[unroll]
    for index in 0..pieces.len() {
        if comptime![by_blocks] {
            let column = first_column
                + lane_index() % 4 * BLOCK
                + comptime![index as u32 / 16 * 4 * BLOCK + index as u32 % 16 * 2];
            let (first, place) = comptime![(index / 2 * 2, row % 2 * 2 + index % 2)];
            to.store(column, pieces[first].extract(place), pieces[comptime![first + 1]].extract(place));
        } else {
            let (piece, column) =
                (pieces[index], first_column + lane_index() % 4 * 2 + comptime![index as u32 * PIECE]);
            to.store(column, piece.extract(comptime![row % 2 * 2]), piece.extract(comptime![row % 2 * 2 + 1]));
        }
    }
}
