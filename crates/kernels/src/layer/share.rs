//! Which values are a thread's.
//!
//! A row is cut into segments, and a *group* of lanes takes one segment. Each lane takes a few *turns*, and in each a
//! *piece* of values, which is 16 bytes where it can be.

use crate::Target;
use crate::arguments::arguments;
use crate::divisor::Divisor;
use crate::target::block_index;
use crate::target::memory::Count;
use cubecl::prelude::*;
use kukri_ops::layer::AXES;

pub const PLANE: u32 = 32;
/// Enough loads in flight from each thread to keep the memory busy.
pub const TURNS: u32 = 4;
/// With fewer values than this some multiprocessors of a large GPU are idle, so threads should each take few.
pub const FEW_VALUES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Walk {
    /// A piece's values are neighbours, and a turn's pieces too. Rows hold whole pieces.
    Pieces,
    /// The lanes' values are neighbours, so that narrow accesses coalesce.
    Values,
    /// Each turn takes the same piece of the next row.
    Down,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pattern {
    pub walk: Walk,
    pub len: u32,
    pub turns: u32,
    pub lanes: u32,
}

impl Pattern {
    /// One value for each lane.
    pub fn single(lanes: u32) -> Pattern {
        Pattern { walk: Walk::Values, len: 1, turns: 1, lanes }
    }

    /// A group for a whole row, with `least` lanes or more. The order of a row's sums depends on nothing else.
    pub fn for_row(columns: usize, len: u32, least: u32) -> Pattern {
        let pieces = columns.div_ceil(len as usize).max(1) as u32;
        let needed = pieces.div_ceil(TURNS).max(least);
        // Two sizes of block in each octave leave at most a third of the lanes idle.
        let lanes = match needed.next_power_of_two() {
            lanes if lanes >= 4 * PLANE && lanes / 4 * 3 >= needed => lanes / 4 * 3,
            lanes => lanes,
        };
        let walk = if columns.is_multiple_of(len as usize) { Walk::Pieces } else { Walk::Values };
        Pattern { walk, len, turns: if lanes > PLANE { TURNS } else { pieces.div_ceil(lanes) }, lanes }
    }

    pub fn with_at_most(self, lanes: u32) -> Pattern {
        Pattern { lanes: self.lanes.min(lanes), ..self }
    }

    pub fn has_pieces(self) -> bool {
        self.walk != Walk::Values && self.len > 1
    }

    /// A thread's.
    pub fn values(self) -> usize {
        (self.len * self.turns) as usize
    }

    /// The columns of a segment.
    pub fn span(self) -> u32 {
        self.lanes * self.len * if self.walk == Walk::Down { 1 } else { self.turns }
    }

    /// A group that is wider than a plane has a block to itself.
    pub fn threads(self) -> u32 {
        if self.lanes > PLANE { self.lanes } else { 4 * PLANE }
    }

    /// How many columns a thread's `index`-th value lies from its first.
    pub fn column(self, index: usize) -> u32 {
        let (turn, within) = (index as u32 / self.len, index as u32 % self.len);
        match self.walk {
            Walk::Pieces => turn * self.lanes * self.len + within,
            Walk::Values => index as u32 * self.lanes,
            Walk::Down => within,
        }
    }

    /// What [`Share::left`] must exceed for that value to exist.
    fn reach(self, index: usize) -> u32 {
        match self.walk {
            Walk::Pieces => self.column(index - index % self.len as usize),
            Walk::Values => self.column(index),
            Walk::Down => index as u32 / self.len,
        }
    }
}

arguments! {
    /// Numbers the groups by segment, and then along each axis.
    pub struct Deal {
        pub segments: Divisor,
        pub len_0: Divisor,
        pub len_1: Divisor,
        pub len_2: Divisor,
        pub groups: u32,
        pub columns: Count,
    }
}

impl Deal {
    pub fn new(lens: [usize; AXES], columns: usize, pattern: Pattern) -> Deal {
        let segments = columns.div_ceil(pattern.span() as usize).max(1);
        let [len_0, len_1, len_2, _] = lens.map(Divisor::new);
        let groups = (lens.iter().product::<usize>() * segments) as u32;
        Deal { segments: Divisor::new(segments), len_0, len_1, len_2, groups, columns: columns.into() }
    }

    pub fn blocks(&self, pattern: Pattern, threads: u32) -> u32 {
        self.groups.div_ceil(threads / pattern.lanes)
    }
}

/// One thread's values.
#[derive(CubeType)]
pub struct Share {
    /// The row, or with [`Walk::Down`] the first, along each axis.
    pub at_0: u32,
    pub at_1: u32,
    pub at_2: u32,
    pub at_3: u32,
    pub row: u32,
    /// False in the groups that fill up the last block.
    pub has_row: bool,
    pub segment: u32,
    pub lane: u32,
    /// The column of the first value.
    pub first: usize,
    /// The columns from there on, or with [`Walk::Down`] the rows. Zero if the thread has no value.
    pub left: u32,
    #[cube(comptime)]
    pub pattern: Pattern,
    #[cube(comptime)]
    pub target: Target,
}

#[cube]
impl Deal {
    /// In a grid whose blocks of `threads` take the groups in order.
    pub fn own(&self, #[comptime] pattern: Pattern, #[comptime] threads: u32, #[comptime] target: Target) -> Share {
        if comptime![pattern.lanes == threads] {
            self.share(block_index(target), UNIT_POS, pattern, target)
        } else {
            let lanes = comptime![pattern.lanes];
            self.share(
                block_index(target) * comptime![threads / lanes] + UNIT_POS / lanes,
                UNIT_POS % lanes,
                pattern,
                target,
            )
        }
    }

    pub fn share(&self, group: u32, lane: u32, #[comptime] pattern: Pattern, #[comptime] target: Target) -> Share {
        let row = self.segments.quotient(group);
        let segment = group - row * self.segments.value;
        let past_0 = self.len_0.quotient(row);
        let past_1 = self.len_1.quotient(past_0);
        let at_3 = self.len_2.quotient(past_1);
        let lane_columns = comptime![if pattern.walk == Walk::Values { 1 } else { pattern.len }];
        let first = segment as usize * comptime![pattern.span() as usize] + (lane * lane_columns) as usize;
        let (columns, has_row) = (self.columns.get(target), group < self.groups);
        let left = select(has_row && first < columns, min(columns - first, comptime![1usize << 30]) as u32, 0u32);
        Share {
            at_0: row - past_0 * self.len_0.value,
            at_1: past_0 - past_1 * self.len_1.value,
            at_2: past_1 - at_3 * self.len_2.value,
            at_3,
            row,
            has_row,
            segment,
            lane,
            first,
            left,
            pattern,
            target,
        }
    }

    /// The values in a segment of a row whose length fits 32 bits.
    pub fn segment_len(&self, segment: u32, #[comptime] pattern: Pattern) -> u32 {
        min(self.columns.low - segment * comptime![pattern.span()], comptime![pattern.span()])
    }
}

#[cube]
impl Share {
    pub fn has(&self, #[comptime] index: usize) -> bool {
        self.left > comptime![self.pattern.reach(index)]
    }

    /// The column of a value, in a row whose length fits 32 bits.
    pub fn column(&self, #[comptime] index: usize) -> u32 {
        self.first as u32 + comptime![self.pattern.column(index)]
    }

    /// Other values at the same place along the outer axes.
    pub fn moved(&self, at_0: u32, first: usize, left: u32, #[comptime] pattern: Pattern) -> Share {
        Share {
            at_0,
            at_1: self.at_1,
            at_2: self.at_2,
            at_3: self.at_3,
            row: self.row,
            has_row: self.has_row,
            segment: self.segment,
            lane: self.lane,
            first,
            left,
            pattern,
            target: comptime![self.target],
        }
    }

    pub fn only_if(&self, wanted: bool) -> Share {
        self.moved(self.at_0, self.first, select(wanted, self.left, 0u32), comptime![self.pattern])
    }
}
