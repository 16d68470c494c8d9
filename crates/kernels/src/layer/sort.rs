//! Sorts a segment in shared memory: a value's rank is the number of those that come before it.
//!
//! That is quadratic, so either the segment is short, or few values are wanted and a filter drops most others first.

use super::Call;
use super::combine::{self, Combine, across, least_across};
use super::operands::{Form, Operands, Output};
use super::runs::{ENTRY_BYTES, Entry, Runs, first_with, greatest, read_keys};
use super::share::{Deal, PLANE, Pattern, Share};
use crate::ptx::U32x2;
use crate::target::memory::take_turn;
use crate::{Launch, Target};
use cubecl::prelude::*;

/// The longest segment with no filter.
const SHORT: usize = 256;
/// The longest with one. All its values may pass, and then fill 32 KiB, which only CUDA is sure to have to spare.
const FILTERED: u32 = 4096;
/// Entries that a thread compares its own with before it asks whether to go on.
const BATCH: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    x: Form,
    pub(super) pattern: Pattern,
    is_last: bool,
}

pub type Arguments = Runs;

/// None where counting would take longer than a sorting network.
pub fn pattern(row: Pattern, columns: usize, keep: usize, has_few_values: bool, target: Target) -> Option<Pattern> {
    if columns > SHORT {
        let span = if target == Target::Cuda { FILTERED } else { FILTERED / 2 };
        Some(row.with_at_most(span / row.values() as u32)).filter(|filtered| 2 * keep <= filtered.lanes as usize)
    } else {
        has_few_values.then(|| Pattern::single(columns.next_power_of_two().max(PLANE as usize) as u32))
    }
}

pub fn launch(call: &Call, pattern: Pattern, runs: Runs) -> Launch {
    let kernel = super::Kernel::Sort(Kernel { x: call.own_form(0, pattern), pattern, is_last: runs.count == 1 });
    let deal = Deal::new(call.op.lens, call.op.columns, pattern);
    call.launch(kernel, deal, deal.groups, pattern.span() * ENTRY_BYTES + 3 * combine::SHARED_BYTES, runs)
}

#[cube]
pub fn sort(operands: &Operands, y: &mut Output, runs: &Runs, #[comptime] kernel: Kernel, #[comptime] target: Target) {
    let (pattern, lanes) = comptime![(kernel.pattern, kernel.pattern.lanes)];
    let mut entries = Shared::<[U32x2]>::new_aligned_slice(comptime![pattern.span() as usize], 16usize);
    let share = operands.deal.own(pattern, lanes, target);
    take_turn(target);
    let keys = read_keys(&operands.inputs[0usize], &share, runs.direction, comptime![kernel.x]);

    if comptime![pattern.values() == 1] {
        entries[UNIT_POS as usize] = joined(keys[0usize], share.column(0usize));
        sync_cube();
        let count = operands.deal.segment_len(share.segment, pattern);
        put_ranked(&entries, count, &share, runs, y, lanes, comptime![kernel.is_last]);
    } else {
        let count = filter(&mut entries, &keys, &share, bar(&keys, &share, runs.len), lanes);
        put_ranked(&entries, count, &share, runs, y, lanes, comptime![kernel.is_last]);
    }
}

/// Lists a group's values that do not come after `bar`, and counts them. Their order varies from launch to launch.
#[cube]
pub fn filter(
    entries: &mut Shared<[U32x2]>,
    keys: &Array<u32>,
    share: &Share,
    bar: Entry,
    #[comptime] lanes: u32,
) -> u32 {
    let passed = Shared::<[Atomic<u32>]>::new_slice(1usize);
    if UNIT_POS.is_multiple_of(lanes) {
        passed[0usize].store(0u32);
    }
    let mut passing = 0u32;
    #[unroll]
    for index in 0..comptime![share.pattern.values()] {
        let passes = share.has(index) & !precedes(bar.key, bar.column, keys[index], share.column(index));
        passing |= select(passes, comptime![1u32 << index], 0u32);
    }
    sync_group(lanes, comptime![share.target]);
    if passing != 0 {
        let mut place = passed[0usize].fetch_add(passing.count_ones());
        #[unroll]
        for index in 0..comptime![share.pattern.values()] {
            if passing & comptime![1u32 << index] != 0 {
                entries[place as usize] = joined(keys[index], share.column(index));
                place += 1;
            }
        }
    }
    sync_group(lanes, comptime![share.target]);
    passed[0usize].load()
}

#[cube]
fn sync_group(#[comptime] lanes: u32, #[comptime] target: Target) {
    if comptime![lanes == PLANE && target.has_warps()] {
        sync_plane();
    } else {
        sync_cube();
    }
}

/// Makes the first `count` entries the run of a group's segment.
#[cube]
pub fn put_ranked(
    entries: &Shared<[U32x2]>,
    count: u32,
    share: &Share,
    runs: &Runs,
    y: &mut Output,
    #[comptime] lanes: u32,
    #[comptime] is_last: bool,
) {
    for own in range_stepped(UNIT_POS % lanes, count, lanes) {
        let entry = entries[own as usize];
        let (key, column) = (entry.extract(0usize), entry.extract(1usize));
        let mut rank = 0u32;
        let mut next = 0u32;
        while next < count && rank < runs.len {
            #[unroll]
            for i in 0..BATCH {
                let other = entries[(next + i) as usize];
                let is_earlier = precedes(other.extract(0usize), other.extract(1usize), key, column);
                rank += u32::cast_from(is_earlier & (next + i < count));
            }
            next += BATCH;
        }
        runs.put(y, share, share.segment, rank, Entry { key, column }, is_last);
    }
}

/// An entry that at least `keep` do not come after. Each plane finds its part of them among its lanes' first values.
#[cube]
fn bar(keys: &Array<u32>, share: &Share, keep: u32) -> Entry {
    let (lanes, target) = comptime![(share.pattern.lanes, share.target)];
    let mut own_key = greatest(keys, comptime![share.pattern.values()]);
    let own_column = first_with(keys, own_key, share);
    let mut key = 0u32;
    let mut column = 0u32;
    for _ in 0..(keep + comptime![lanes / PLANE - 1]) / comptime![lanes / PLANE] {
        key = across(own_key, Combine::Max, PLANE, target);
        column = least_across(select(own_key == key, own_column, u32::MAX), PLANE, target);
        own_key = select(own_column == column, 0u32, own_key);
    }
    let least = least_across(key, lanes, target);
    Entry { key: least, column: across(select(key == least, column, 0u32), Combine::Max, lanes, target) }
}

/// No key is the greatest integer.
#[cube]
fn precedes(key: u32, column: u32, other_key: u32, other_column: u32) -> bool {
    key + u32::cast_from(column < other_column) > other_key
}

#[cube]
fn joined(key: u32, column: u32) -> U32x2 {
    let mut entry = U32x2::new(key);
    entry.insert(1usize, column);
    entry
}
