//! Sorting, as far as it is asked for. `pick`, `sift`, `sort` or `network` turns each segment of a row into a *run* of
//! its first values in order, and `merge` joins neighbouring runs until a row has one.
//!
//! A value's *key* is an integer that is greater the earlier the value comes. Zero means that there is no value.

use super::combine::{Combine, across, least_across};
use super::operands::{Form, Input, Output};
use super::share::{FEW_VALUES, PLANE, Pattern, Share};
use super::{Call, Plan, merge, network, pick, sift, sort};
use crate::arguments::arguments;
use crate::{Launch, Target};
use cubecl::prelude::*;
use kukri_ops::layer::Order;

/// A key and its column.
pub const ENTRY_BYTES: u32 = 8;
/// Each value that is picked costs a pass over the registers.
pub const MOST_PICKED: usize = 8;

arguments! {
    /// The runs that a launch writes, or has written.
    pub struct Runs {
        /// In a row.
        pub count: u32,
        /// The columns that each was chosen from.
        pub span: u32,
        /// The entries that each has room for. Only a row's last may have fewer.
        pub len: u32,
        /// One, or minus one if small values come first.
        pub direction: u32,
    }
}

impl Runs {
    pub fn new(columns: usize, span: usize, keep: usize, direction: u32) -> Runs {
        let span = span.min(columns);
        Runs { count: columns.div_ceil(span) as u32, span: span as u32, len: keep.min(span) as u32, direction }
    }

    pub fn entries(&self) -> usize {
        self.count as usize * self.len as usize
    }
}

pub fn plan(call: &Call, order: Order, keep: usize, target: Target) -> Plan {
    let op = &call.op;
    let (pattern, first) = first_kernel(call, keep, target);
    let direction = if order == Order::Descending { 1 } else { u32::MAX };
    let mut runs = Runs::new(op.columns, pattern.span() as usize, keep, direction);
    let (mut launches, mut entries) = (vec![first(call, pattern, runs)], 0);
    while runs.count > 1 {
        entries = runs.entries().max(entries);
        let (launch, merged) = merge::launch(call, runs, keep);
        launches.push(launch);
        runs = merged;
    }
    Plan { launches, area_bytes: op.rows() * entries * ENTRY_BYTES as usize }
}

type Launcher = fn(&Call, Pattern, Runs) -> Launch;

/// The result is exact, so the choice may depend on the number of rows.
fn first_kernel(call: &Call, keep: usize, target: Target) -> (Pattern, Launcher) {
    let (columns, has_few_values) = (call.op.columns, call.op.rows() * call.op.columns < FEW_VALUES);
    let least_lanes = if has_few_values || keep > MOST_PICKED { PLANE } else { 1 };
    let row = Pattern::for_row(columns, call.piece_len(&[0]), least_lanes);
    if keep <= MOST_PICKED {
        // It compares floats, whose subnormals a portable driver may flush.
        match sift::pattern(call).filter(|_| !has_few_values && target == Target::Cuda) {
            Some(pattern) => (pattern, sift::launch),
            None => (pick::pattern(row), pick::launch),
        }
    } else {
        match sort::pattern(row, columns, keep, has_few_values, target) {
            Some(pattern) => (pattern, sort::launch),
            None => (network::pattern(row, columns), network::launch),
        }
    }
}

#[cube]
impl Runs {
    /// Puts a value at its `rank` in a run of the share's row, unless that is too late or it has no key.
    pub fn put(&self, y: &mut Output, share: &Share, run: u32, rank: u32, entry: Entry, #[comptime] is_last: bool) {
        let wanted = entry.key != 0 && rank < self.len;
        if is_last {
            y.write_one(wanted, share, rank, entry.column, 4u32);
        } else {
            let mut words = Sequence::<u32>::new();
            words.push(entry.key);
            words.push(entry.column);
            y.write_record(wanted, self.start(share.row, run) + rank as usize, &words, comptime![share.target]);
        }
    }

    /// The number of a run's first entry in scratch.
    pub fn start(&self, row: u32, run: u32) -> usize {
        (row * self.count + run) as usize * self.len as usize
    }
}

#[derive(CubeType)]
pub struct Entry {
    pub key: u32,
    pub column: u32,
}

/// The size of every NaN. Like that of any half, it has no low bits.
const NAN_SIZE: u32 = 0x7fc0_0000;
/// The key of both zeros.
const ZERO_KEY: u32 = 1 << 31;

/// `direction` is as in [`Runs`].
#[cube]
pub fn key_of(value: f32, direction: u32, #[comptime] target: Target) -> u32 {
    let size = u32::reinterpret(value) & 0x7fff_ffff;
    let size = select(size > comptime![f32::INFINITY.to_bits()], NAN_SIZE, size);
    let is_negative = if comptime![target == Target::Cuda] {
        value < 0f32
    } else {
        u32::reinterpret(value) >> 31 == 1 && size != NAN_SIZE
    };
    size * select(is_negative, 0u32 - direction, direction) + ZERO_KEY
}

/// The reverse, where great values come first.
#[cube]
pub fn value_of(key: u32) -> f32 {
    f32::reinterpret(select(key < ZERO_KEY, 0u32 - key, key - ZERO_KEY))
}

#[cube]
pub fn read_keys(x: &Input, share: &Share, direction: u32, #[comptime] form: Form) -> Array<u32> {
    let values = x.read(share, form);
    let mut keys = Array::<u32>::new(comptime![share.pattern.values()]);
    #[unroll]
    for index in 0..comptime![share.pattern.values()] {
        keys[index] = select(share.has(index), key_of(values[index], direction, comptime![share.target]), 0u32);
    }
    keys
}

/// The first of the values that a group of `lanes` holds.
#[cube]
pub fn first_across(keys: &Array<u32>, share: &Share, #[comptime] lanes: u32) -> Entry {
    let target = comptime![share.target];
    let key = across(greatest(keys, comptime![share.pattern.values()]), Combine::Max, lanes, target);
    Entry { key, column: least_across(first_with(keys, key, share), lanes, target) }
}

/// The value that comes at `rank` among those of a group of `lanes`. The first `count` are taken away.
#[cube]
pub fn ranked(keys: &mut Array<u32>, share: &Share, rank: u32, count: u32, #[comptime] lanes: u32) -> Entry {
    let mut key = 0u32;
    let mut column = 0u32;
    for next in 0..count {
        let first = first_across(&*keys, share, lanes);
        key = select(next == rank, first.key, key);
        column = select(next == rank, first.column, column);
        remove(keys, first.column, share);
    }
    Entry { key, column }
}

/// Takes away the key of a column, if the thread has it.
#[cube]
pub fn remove(keys: &mut Array<u32>, column: u32, share: &Share) {
    let distance = column - share.first as u32;
    #[unroll]
    for index in 0..comptime![share.pattern.values()] {
        keys[index] = select(distance == comptime![share.pattern.column(index)], 0u32, keys[index]);
    }
}

/// The greatest of a thread's keys.
#[cube]
pub fn greatest(keys: &Array<u32>, #[comptime] count: usize) -> u32 {
    let mut best = 0u32;
    #[unroll]
    for index in 0..count {
        best = max(best, keys[index]);
    }
    best
}

/// The first of the share's columns with that key, or a number beyond every column.
#[cube]
pub fn first_with(keys: &Array<u32>, key: u32, share: &Share) -> u32 {
    let count = comptime![share.pattern.values()];
    let mut distance = 0x8000_0000u32;
    #[unroll]
    for step in 0..count {
        let index = comptime![count - 1 - step];
        distance = select(keys[index] == key, comptime![share.pattern.column(index)], distance);
    }
    share.first as u32 + distance
}
