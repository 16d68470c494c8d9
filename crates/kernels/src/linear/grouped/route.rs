//! Stages a batch's rows matrix by matrix, and lists its jobs.
//!
//! Which of an expert's rows comes first may vary from run to run. No result depends on it, since a tensor core
//! keeps its tokens apart.

use super::Batch;
use crate::Shape;
use crate::arguments::arguments;
use crate::linear::epilogue::Output;
use crate::linear::gain::gain_exponent;
use crate::linear::job::ENTRY_BYTES;
use crate::linear::stage::{SHARED_BYTES, StageArguments, Staging};
use crate::linear::token::Token;
use crate::ptx::*;
use cubecl::prelude::*;
use kukri_formats::DType;

/// Each takes a word of the shared memory that every card has.
pub const MAX_EXPERTS: usize = 16384;
/// Up to this many rows, each block finds its place by reading all the ids.
pub(super) const COUNTED_ROWS: u32 = 512;
const SORTING_WARPS: u32 = 32;
/// The place of a row whose expert does not exist.
const NOWHERE: u32 = u32::MAX;

/// How a row finds its place among the staged ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Placing {
    /// A batch is in order already.
    InOrder,
    /// By counting the ids that come before its own.
    Counted,
    /// From the table of a sorting kernel.
    Sorted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Routing {
    /// One block that lists the jobs and gives each row its place.
    Sort,
    /// A block for each distinct row of the activations, after one that lists the jobs unless they are sorted.
    Stage { staging: Staging, placing: Placing, y: DType },
}

arguments! {
    pub struct Route {
        pub stage: StageArguments,
        pub batch: Batch,
        pub output: Output,
        pub rows: u32,
        /// Consecutive rows that have the same activations, and so one block.
        pub copies: u32,
        /// Each row's place, once sorted.
        pub places: u64,
        pub jobs: u64,
        pub most_jobs: u32,
        pub job_tokens: u32,
        /// Where the weights' reach is, if their gain is still to be found; otherwise zero.
        pub reach: u64,
    }
}

impl Routing {
    pub(crate) fn shape(self) -> Shape {
        match self {
            Routing::Sort => Shape::new("kukri_sort", SORTING_WARPS * 32, 1),
            Routing::Stage { staging, .. } => {
                let shape = staging.shape();
                Shape { name: "kukri_route", registers: shape.registers + 16, ..shape }
            }
        }
    }

    /// A word for each warp, twice, and a count for each expert.
    pub(super) fn shared_bytes(experts: u32) -> u32 {
        2 * SHARED_BYTES + 4 * experts
    }
}

#[cube]
pub fn route(route: &Route, #[comptime] routing: Routing) {
    launch_dependents();
    let shared = declare_shared();
    match routing {
        Routing::Sort => {
            list_experts(route, shared, SORTING_WARPS);
            sync_cube();
            for row in range_stepped(UNIT_POS, route.rows, CUBE_DIM) {
                let expert = route.batch.expert(row);
                let mut place = NOWHERE.runtime();
                if expert < route.batch.matrices {
                    place = add_shared(count_address(shared, expert), 1u32);
                }
                store::<u64, u32>(route.places + u64::cast_from(row) * 4, place, 4u32);
            }
        }
        Routing::Stage { staging, placing, y } => {
            if comptime![placing == Placing::Sorted] {
                stage_rows(route, CUBE_POS_X * route.copies, shared, staging, placing, y);
            } else if CUBE_POS_X > 0 {
                stage_rows(route, CUBE_POS_X - 1, shared, staging, placing, y);
            } else if comptime![placing == Placing::Counted] {
                list_experts(route, shared, comptime![staging.warps]);
            } else {
                list_batch(route);
            }
        }
    }
}

#[cube]
fn stage_rows(
    route: &Route,
    first_row: u32,
    shared: u32,
    #[comptime] staging: Staging,
    #[comptime] placing: Placing,
    #[comptime] y: DType,
) {
    let first = route.batch.place(first_row);
    wait_for_previous_kernel();
    let mut place = first_row;
    if comptime![placing == Placing::Counted] {
        place = count_place(route, first_row, shared + SHARED_BYTES, comptime![staging.warps]);
    }
    let token = Token::load(&route.stage.input, first.x, shared, staging);
    for copy in 0..route.copies {
        if comptime![placing == Placing::Sorted] {
            place = load::<u64, u32>(route.places + u64::cast_from(first_row + copy) * 4, 4u32);
        }
        let output_row = first.y + copy * route.batch.inner.y;
        if place == NOWHERE {
            route.output.clear(output_row, 0u32, route.output.n, y);
        } else {
            route.stage.write(&token, place, staging);
            store_if::<u64, u32>(UNIT_POS == 0, route.output.rows + u64::cast_from(place) * 4, output_row, 4u32);
        }
    }
}

#[cube]
fn count_place(route: &Route, row: u32, words: u32, #[comptime] warps: u32) -> u32 {
    let own = route.batch.expert(row);
    let mut before = 0u32;
    #[unroll]
    for turn in 0..comptime![COUNTED_ROWS.div_ceil(warps * 32)] {
        let other = UNIT_POS + comptime![turn * warps * 32];
        let expert = route.batch.expert(min(other, route.rows - 1));
        before += u32::cast_from(other < route.rows && (expert < own || (expert == own && other < row)));
    }
    store_if::<u32, u32>(lane_index() == 0, words + UNIT_POS / 32 * 4, warp_sum(before), 4u32);
    sync_cube();
    select(own < route.batch.matrices, sum_of_warps(words, warps), NOWHERE)
}

/// The sum of the first `warps` words.
#[cube]
fn sum_of_warps(words: u32, warps: u32) -> u32 {
    let mut word = 0u32;
    if lane_index() < warps {
        word = load::<u32, u32>(words + lane_index() * 4, 4u32);
    }
    warp_sum(word)
}

/// The sum of `own` over the block's earlier threads. It leaves each warp's total in `words`.
#[cube]
fn sum_before(own: u32, words: u32) -> u32 {
    let mut sum = own;
    #[unroll]
    for level in 0..5u32 {
        let distance = comptime![1u32 << level];
        sum += select(lane_index() >= distance, shuffle(sum, lane_index() - distance, 32u32), 0u32);
    }
    store_if::<u32, u32>(lane_index() == 31, words + UNIT_POS / 32 * 4, sum, 4u32);
    sync_cube();
    sum_of_warps(words, UNIT_POS / 32) + sum - own
}

#[cube]
fn count_address(shared: u32, expert: u32) -> u32 {
    shared + comptime![2 * SHARED_BYTES] + expert * 4
}

/// Lists the jobs, and leaves each expert's first place where its count was.
#[cube]
fn list_experts(route: &Route, shared: u32, #[comptime] warps: u32) {
    let (experts, tokens) = (route.batch.matrices, route.job_tokens);
    for expert in range_stepped(UNIT_POS, experts, CUBE_DIM) {
        store::<u32, u32>(count_address(shared, expert), 0u32, 4u32);
    }
    sync_cube();
    let exponent = further_gain(route);
    for row in range_stepped(UNIT_POS, route.rows, CUBE_DIM) {
        let expert = route.batch.expert(row);
        if expert < experts {
            add_shared(count_address(shared, expert), 1u32);
        }
    }
    sync_cube();

    let each = experts.div_ceil(CUBE_DIM);
    let (first, end) = (min(UNIT_POS * each, experts), min(UNIT_POS * each + each, experts));
    let mut rows = 0u32;
    let mut jobs = 0u32;
    for expert in first..end {
        let count = load::<u32, u32>(count_address(shared, expert), 4u32);
        rows += count;
        jobs += count.div_ceil(tokens);
    }
    let mut place = sum_before(rows, shared);
    let mut job = sum_before(jobs, shared + SHARED_BYTES);
    for expert in first..end {
        let end_place = place + load::<u32, u32>(count_address(shared, expert), 4u32);
        store::<u32, u32>(count_address(shared, expert), place, 4u32);
        while place < end_place {
            write_job(route, job, expert, place, min(place + tokens, end_place), exponent);
            place = min(place + tokens, end_place);
            job += 1;
        }
    }
    let count = sum_of_warps(shared + SHARED_BYTES, warps);
    for empty in range_stepped(count + UNIT_POS, route.most_jobs, CUBE_DIM) {
        write_job(route, empty, 0u32, 0u32, 0u32, 0u32);
    }
    store_if::<u64, u32>(UNIT_POS == 0, route.jobs, count, 4u32);
}

#[cube]
fn list_batch(route: &Route) {
    let (rows, jobs) = (route.rows / route.batch.matrices, route.most_jobs / route.batch.matrices);
    let exponent = further_gain(route);
    for job in range_stepped(UNIT_POS, route.most_jobs, CUBE_DIM) {
        let (matrix, first) = (job / jobs, job % jobs * route.job_tokens);
        write_job(
            route,
            job,
            matrix,
            matrix * rows + first,
            matrix * rows + min(first + route.job_tokens, rows),
            exponent,
        );
    }
    store_if::<u64, u32>(UNIT_POS == 0, route.jobs, route.most_jobs, 4u32);
}

/// Waits for the previous kernel.
#[cube]
fn further_gain(route: &Route) -> u32 {
    wait_for_previous_kernel();
    let mut exponent = 0u32;
    if route.reach != 0 {
        exponent = u32::reinterpret(gain_exponent(load::<u64, u32>(route.reach, 4u32)));
    }
    exponent
}

#[cube]
fn write_job(route: &Route, job: u32, matrix: u32, first: u32, end: u32, exponent: u32) {
    let mut entry = U32x4::empty();
    entry.insert(0usize, matrix);
    entry.insert(1usize, first);
    entry.insert(2usize, end);
    entry.insert(3usize, exponent);
    store::<u64, U32x4>(route.jobs + u64::cast_from(job + 1) * comptime![ENTRY_BYTES as u64], entry, 16u32);
}
