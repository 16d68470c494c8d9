//! Joins sorted runs. A group takes one entry, and its lanes find by bisection how many of each other run precede it.

use super::Call;
use super::combine::{Combine, across};
use super::operands::{Operands, Output};
use super::runs::{ENTRY_BYTES, Entry, Runs};
use super::share::{Deal, Pattern};
use crate::arguments::arguments;
use crate::divisor::Divisor;
use crate::target::memory::{load_if, load_word_if, take_turn};
use crate::{Launch, Target};
use cubecl::prelude::*;

/// The runs that a lane searches side by side.
const LANE_RUNS: u32 = 4;
/// Up to this many entries, a launch costs more than searching eight times the runs.
const FEW_ENTRIES: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub(super) pattern: Pattern,
    is_last: bool,
}

arguments! {
    pub struct Arguments {
        pub from: Runs,
        pub from_len: Divisor,
        /// The greatest power of two within that length.
        pub first_step: u32,
        pub columns: u32,
        pub to: Runs,
    }
}

/// With the runs that it leaves.
pub fn launch(call: &Call, from: Runs, keep: usize) -> (Launch, Runs) {
    let op = &call.op;
    let pattern = Pattern::single(if op.rows() * from.entries() <= FEW_ENTRIES { 16 } else { 2 });
    let to = Runs::new(op.columns, from.span as usize * (pattern.lanes * LANE_RUNS) as usize, keep, from.direction);
    let deal = Deal::new(op.lens, from.entries() * pattern.lanes as usize, pattern);
    let (from_len, first_step) = (Divisor::new(from.len as usize), 1 << from.len.ilog2());
    let arguments = Arguments { from, from_len, first_step, columns: op.columns as u32, to };
    let kernel = super::Kernel::Merge(Kernel { pattern, is_last: to.count == 1 });
    (call.launch(kernel, deal, deal.blocks(pattern, pattern.threads()), 0, arguments), to)
}

#[cube]
pub fn merge(
    operands: &Operands,
    y: &mut Output,
    arguments: &Arguments,
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    let (pattern, joined) = comptime![(kernel.pattern, kernel.pattern.lanes * LANE_RUNS)];
    let share = operands.deal.own(pattern, comptime![pattern.threads()], target);
    let run = arguments.from_len.quotient(share.segment);
    let place = share.segment - run * arguments.from.len;
    let exists = share.has_row && place < arguments.len_of(run);
    let first_other = run / joined * joined + share.lane * LANE_RUNS;
    take_turn(target);

    let own = load_if(exists, &operands.earlier, arguments.byte(share.row, run, place), ENTRY_BYTES, target);
    let mut counts = Array::<u32>::new(LANE_RUNS as usize);
    #[unroll]
    for i in 0..LANE_RUNS as usize {
        counts[i] = 0u32;
    }
    let mut step = arguments.first_step;
    while step > 0 {
        #[unroll]
        for i in 0..LANE_RUNS {
            let (other, count) = (first_other + i, counts[i as usize] + step);
            let is_there = exists & (other != run) & (count <= arguments.len_of(other));
            let key = load_word_if(is_there, &operands.earlier, arguments.byte(share.row, other, count - 1), target);
            // Of equal keys, that of the earlier run has the earlier column.
            let precedes = is_there & (key + u32::cast_from(other < run) > own[0usize]);
            counts[i as usize] = select(precedes, count, counts[i as usize]);
        }
        step /= 2;
    }
    let mut before = 0u32;
    #[unroll]
    for i in 0..LANE_RUNS as usize {
        before += counts[i];
    }
    let rank = place + across(before, Combine::Sum, comptime![pattern.lanes], target);
    let entry = Entry { key: select(exists && share.lane == 0, own[0usize], 0u32), column: own[1usize] };
    arguments.to.put(y, &share, run / joined, rank, entry, comptime![kernel.is_last]);
}

#[cube]
impl Arguments {
    /// Zero past a row's last run.
    fn len_of(&self, run: u32) -> u32 {
        select(run < self.from.count, min(self.from.len, self.columns - run * self.from.span), 0u32)
    }

    fn byte(&self, row: u32, run: u32, place: u32) -> usize {
        (self.from.start(row, run) + place as usize) * ENTRY_BYTES as usize
    }
}
