//! The first few values of a segment, one after another: argmax, and a router's choice of experts.

use super::Call;
use super::combine::{self, Combine, across, least_across};
use super::operands::{Form, Operands, Output};
use super::runs::{Entry, Runs, first_with, greatest};
use super::share::{Deal, Pattern};
use crate::target::memory::take_turn;
use crate::{Launch, Target};
use cubecl::prelude::*;

const MOST_LANES: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    x: Form,
    pub(super) pattern: Pattern,
    is_last: bool,
}

pub type Arguments = Runs;

pub fn pattern(row: Pattern) -> Pattern {
    row.with_at_most(MOST_LANES)
}

pub fn launch(call: &Call, pattern: Pattern, runs: Runs) -> Launch {
    let kernel = super::Kernel::Pick(Kernel { x: call.own_form(0, pattern), pattern, is_last: runs.count == 1 });
    let deal = Deal::new(call.op.lens, call.op.columns, pattern);
    call.launch(kernel, deal, deal.blocks(pattern, pattern.threads()), 2 * combine::SHARED_BYTES, runs)
}

#[cube]
pub fn pick(operands: &Operands, y: &mut Output, runs: &Runs, #[comptime] kernel: Kernel, #[comptime] target: Target) {
    let (pattern, lanes) = comptime![(kernel.pattern, kernel.pattern.lanes)];
    let share = operands.deal.own(pattern, comptime![pattern.threads()], target);
    take_turn(target);
    let mut keys = runs.keys(&operands.inputs[0usize], &share, comptime![kernel.x]);
    for rank in 0..runs.len {
        let key = across(greatest(&keys, comptime![pattern.values()]), Combine::Max, lanes, target);
        let column = least_across(first_with(&keys, key, &share), lanes, target);
        let entry = Entry { key: select(share.lane == 0, key, 0u32), column };
        runs.put(y, &share, share.segment, rank, entry, comptime![kernel.is_last]);
        if rank + 1 < runs.len {
            let distance = column - share.first as u32;
            #[unroll]
            for index in 0..comptime![pattern.values()] {
                keys[index] = select(distance == comptime![pattern.column(index)], 0u32, keys[index]);
            }
        }
    }
}
