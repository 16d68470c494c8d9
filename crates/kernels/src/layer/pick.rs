//! The first few values of a segment, one after another.

use super::Call;
use super::combine;
use super::operands::{Form, Operands, Output};
use super::runs::{Entry, Runs, first_across, read_keys, remove};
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
    let mut keys = read_keys(&operands.inputs[0usize], &share, runs.direction, comptime![kernel.x]);
    for rank in 0..runs.len {
        let first = first_across(&keys, &share, lanes);
        let entry = Entry { key: select(share.lane == 0, first.key, 0u32), column: first.column };
        runs.put(y, &share, share.segment, rank, entry, comptime![kernel.is_last]);
        if rank + 1 < runs.len {
            remove(&mut keys, first.column, &share);
        }
    }
}
