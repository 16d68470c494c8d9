//! Where a batch's tokens lie, and the kernel that sorts them by expert.
//!
//! Each token of a batch, or each choice of an expert, has a *slot*. A *job* is up to a tile of neighbouring slots
//! that meet one matrix.

use crate::arguments::{Argument, List, arguments};
use crate::compile::slice;
use crate::divisor::Divisor;
use cubecl::prelude::*;
use kukri_ops::{Axis, LinearOp};

pub const THREADS: u32 = 512;
/// Their counts fit shared memory. More experts than this are not sorted.
pub(super) const MOST_EXPERTS: usize = 4096;
/// In the place of an id that is out of range.
pub(super) const NO_MATRIX: u32 = u32::MAX;
const AXES: usize = 5;

arguments! {
    /// An [`Axis`].
    pub struct Step {
        pub len: Divisor,
        pub weight: u32,
        pub x: u32,
        pub residual: u32,
        pub y: u32,
    }
}

arguments! {
    pub struct Choices {
        pub count: u32,
        /// Zero without ids.
        pub experts: u32,
        pub first_id: u32,
    }
}

/// The axes, from the fastest on.
pub(super) type Batch = (Choices, List<Step, AXES>);

pub(super) fn batch(op: &LinearOp) -> Batch {
    let residual = op.residual.map_or(0, |residual| residual.row_stride);
    let tokens = Axis { len: op.m(), weight: 0, x: op.x.row_stride, residual, y: op.y.row_stride };
    let [a, b, c, d] = op.batch;
    let step = |axis: Axis| {
        let [weight, x, residual, y] = [axis.weight, axis.x, axis.residual, axis.y].map(|stride| stride as u32);
        Step { len: Divisor::new(axis.len), weight, x, residual, y }
    };
    let (experts, first_id) = op.ids_offset.map_or((0, 0), |first| (op.weight.matrices() as u32, first as u32));
    (Choices { count: (op.products() * op.m()) as u32, experts, first_id }, List([tokens, d, c, b, a].map(step)))
}

/// Past each operand's own offset.
#[derive(CubeType)]
pub(super) struct Place {
    pub matrix: u32,
    pub x: u32,
    pub residual: u32,
    pub y: u32,
}

#[cube]
pub(super) fn place(batch: &(Choices, Sequence<Step>), ids: &[u32], choice: u32) -> Place {
    let mut left = choice;
    let mut matrix = 0u32;
    let mut x = 0u32;
    let mut residual = 0u32;
    let mut y = 0u32;
    #[unroll]
    for axis in 0..AXES {
        let step = &batch.1[axis];
        let further = step.len.quotient(left);
        let at = left - further * step.len.value;
        matrix += at * step.weight;
        x += at * step.x;
        residual += at * step.residual;
        y += at * step.y;
        left = further;
    }
    if batch.0.experts != 0 {
        let id = ids[(batch.0.first_id + matrix) as usize];
        matrix = select(id < batch.0.experts, id, NO_MATRIX);
    }
    Place { matrix, x, residual, y }
}

arguments! {
    pub struct Jobs {
        pub tokens: u32,
        /// Those that are not needed get no slot.
        pub most: u32,
    }
}

/// Buffers: the ids, each slot's choice, and each job's first slot and count.
pub fn define(b: &mut KernelBuilder) {
    let (ids, mut choices, mut table) = (slice(b), slice(b), slice(b));
    let (batch, jobs) = <(Batch, Jobs)>::declare(b);
    route::expand(&b.scope, &ids, &mut choices, &mut table, &batch, &jobs);
}

/// One block's counting sort. An expert's slots come in any order, on which no result depends.
#[cube]
fn route(ids: &[u32], choices: &mut [u32], table: &mut [u32], batch: &(Choices, Sequence<Step>), jobs: &Jobs) {
    let (count, experts) = (batch.0.count, batch.0.experts);
    let cursors = Shared::<[Atomic<u32>]>::new_slice(comptime![MOST_EXPERTS + 1]);
    for expert in range_stepped(UNIT_POS, experts + 1, THREADS) {
        cursors[expert as usize].store(0u32);
    }
    sync_cube();
    for choice in range_stepped(UNIT_POS, count, THREADS) {
        cursors[min(place(batch, ids, choice).matrix, experts) as usize].fetch_add(1u32);
    }
    sync_cube();
    if UNIT_POS == 0 {
        let mut slot = 0u32;
        let mut job = 0u32;
        for expert in 0..experts + 1 {
            let end = slot + cursors[expert as usize].load();
            cursors[expert as usize].store(slot);
            for first in range_stepped(slot, end, jobs.tokens) {
                table[2 * job as usize] = first;
                table[2 * job as usize + 1] = min(end - first, jobs.tokens);
                job += 1;
            }
            slot = end;
        }
        for spare in job..jobs.most {
            table[2 * spare as usize] = 0u32;
            table[2 * spare as usize + 1] = 0u32;
        }
    }
    sync_cube();
    for choice in range_stepped(UNIT_POS, count, THREADS) {
        let slot = cursors[min(place(batch, ids, choice).matrix, experts) as usize].fetch_add(1u32);
        choices[slot as usize] = choice;
    }
}
