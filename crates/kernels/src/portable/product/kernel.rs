//! The product's kernel: its arguments, and which part of the work is whose.

use super::finish::{Epilogue, Output};
use super::inline::{self, Inline, Source, SourceExpand};
use super::plan::{TEAM, Tile};
use super::route::NO_MATRIX;
use super::stage::MATRIX;
use super::tokens::Staged;
use super::weights::Packed;
use super::{lanes, matrices};
use crate::Target;
use crate::arguments::{Argument, arguments};
use crate::compile::slice;
use crate::divisor::Divisor;
use crate::linear::{MAX_MEMBERS, Prologue};
use crate::packed::{Layout, STRIP};
use crate::portable::Gpu;
use crate::ptx::{F32x2, U32x4};
use crate::target::block_index;
use cubecl::prelude::*;
use half::f16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub tile: Tile,
    /// Each has blocks, and a copy of the main loop, of its own.
    pub members: [Option<Part>; MAX_MEMBERS],
    /// Whether the records say which matrix a slot meets and where its results go. Otherwise it is a row's number.
    pub is_listed: bool,
    /// Of an inline tile.
    pub prologue: Prologue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    pub layout: Layout,
    pub epilogue: Epilogue,
}

arguments! {
    pub struct Deal {
        pub slots: u32,
        pub chunks: u32,
        pub jobs: Divisor,
        /// Whether a table lists the jobs. If not, each matrix has as many slots and jobs.
        pub is_sorted: u32,
        pub matrix_slots: u32,
        pub matrix_jobs: Divisor,
    }
}

arguments! {
    pub struct Extent {
        pub first_block: u32,
        pub blocks: u32,
        pub rows: u32,
    }
}

/// A block's shared memory.
#[derive(CubeType)]
pub(super) struct Room<C: Scalar, N: Size> {
    pub weights: Shared<[Vector<C, N>]>,
    pub tokens: Shared<[Vector<C, N>]>,
    pub sums: Shared<[f32]>,
}

/// A thread's part of a job.
#[derive(CubeType)]
pub(super) struct Work {
    pub matrix: u32,
    pub first_slot: u32,
    pub slots: u32,
    /// The block's.
    pub first_row: u32,
    pub rows: u32,
    /// None, where the job has no matrix.
    pub chunks: u32,
    pub slice: u32,
    /// Its crew's place among those with other rows.
    pub place: u32,
    /// The first of its team's strips, within the crew's.
    pub strip: u32,
    #[cube(comptime)]
    pub tile: Tile,
    #[cube(comptime)]
    pub part: Part,
    #[cube(comptime)]
    pub is_listed: bool,
    #[cube(comptime)]
    pub target: Target,
}

impl Kernel {
    /// Buffers: the runs, the records and the table of jobs, and then each member's [`Packed`] and [`Output`].
    ///
    /// An inline tile has its [`Source`] in the place of the first two.
    pub(crate) fn define(self, b: &mut KernelBuilder, target: Target) {
        let is_typed = matches!(target, Target::Portable(Gpu { matrices: Some(it), .. }) if it.are_typed);
        if is_typed && self.tile.side().is_some() {
            self.define_on::<f16, Const<8>>(b, target)
        } else {
            self.define_on::<u32, Const<4>>(b, target)
        }
    }

    fn define_on<C: Scalar, N: Size>(self, b: &mut KernelBuilder, target: Target) {
        let [first, second] = if self.tile.is_inline() {
            [(); 2].map(|()| slice::<F32x2>(b).expand)
        } else {
            [slice::<Vector<C, N>>(b).expand, slice::<U32x4>(b).expand]
        };
        let (records, table, (deal, place)) = (second.into(), slice(b), <(Deal, Inline)>::declare(b));
        let source = SourceExpand { x: first.into(), other: second.into(), place, prologue: self.prologue };
        let declare = |part: Part| (part, Packed::declare(b), Output::declare(b, part.epilogue), Extent::declare(b));
        let members: Vec<_> = self.members.into_iter().flatten().map(declare).collect();
        let mut room = room::expand::<C, N>(&b.scope, self.tile);
        let staged = super::tokens::StagedExpand { runs: first.into(), slots: deal.slots };
        for (part, packed, mut output, extent) in members {
            let (scope, room, y) = (&b.scope, &mut room, &mut output);
            member::expand::<C, N>(
                scope, &staged, &source, &records, &table, &packed, y, room, &deal, &extent, self, part, target,
            );
        }
    }
}

#[cube]
fn room<C: Scalar, N: Size>(#[comptime] tile: Tile) -> Room<C, N> {
    Room::<C, N> {
        weights: Shared::<[Vector<C, N>]>::new_aligned_slice(comptime![tile.weight_cells() as usize], 16usize),
        tokens: Shared::<[Vector<C, N>]>::new_aligned_slice(comptime![tile.token_cells() as usize], 16usize),
        sums: Shared::<[f32]>::new_aligned_slice(comptime![tile.sum_floats() as usize], 16usize),
    }
}

/// Neighbouring blocks have the same rows, so that a prompt reads each weight from memory once.
#[cube]
#[allow(clippy::too_many_arguments)]
fn member<C: Scalar, N: Size>(
    staged: &Staged<C, N>,
    source: &Source,
    records: &[U32x4],
    table: &[u32],
    packed: &Packed,
    output: &mut Output,
    room: &mut Room<C, N>,
    deal: &Deal,
    extent: &Extent,
    #[comptime] kernel: Kernel,
    #[comptime] part: Part,
    #[comptime] target: Target,
) {
    let (block, tile) = (block_index(target) - extent.first_block, comptime![kernel.tile]);
    if block < extent.blocks {
        let row_tile = deal.jobs.quotient(block);
        let job = block - row_tile * deal.jobs.value;
        let group = deal.matrix_jobs.quotient(job);
        let skipped = (job - group * deal.matrix_jobs.value) * comptime![tile.tokens];
        let mut first_slot = group * deal.matrix_slots + skipped;
        let mut slots = min(deal.matrix_slots - skipped, comptime![tile.tokens]);
        let mut matrix = 0u32;
        if comptime![kernel.is_listed] {
            if deal.is_sorted != 0 {
                first_slot = table[2 * job as usize];
                slots = table[2 * job as usize + 1];
            }
            matrix = records[first_slot as usize].extract(MATRIX);
        }
        if slots > 0 {
            let crew = UNIT_POS / comptime![tile.width];
            let work = Work {
                matrix: select(matrix == NO_MATRIX, 0u32, matrix),
                first_slot,
                slots,
                first_row: row_tile * comptime![tile.rows()],
                rows: extent.rows,
                chunks: select(matrix == NO_MATRIX, 0u32, deal.chunks),
                slice: crew / comptime![tile.across],
                place: crew % comptime![tile.across],
                strip: UNIT_POS % comptime![tile.width] / TEAM * comptime![tile.team_strips()],
                tile,
                part,
                is_listed: comptime![kernel.is_listed],
                target,
            };
            if comptime![tile.side().is_some()] {
                matrices::multiply::<C, N>(staged, records, packed, output, room, &work);
            } else if comptime![tile.is_inline()] {
                inline::multiply::<C, N>(source, records, packed, output, room, &work);
            } else {
                lanes::multiply::<C, N>(staged, records, packed, output, room, &work);
            }
        }
    }
}

#[cube]
pub(super) fn sync_crew(#[comptime] tile: Tile) {
    if comptime![tile.keeps_step] {
        sync_cube();
    } else {
        sync_plane();
    }
}

#[cube]
impl Work {
    /// Where one of the team's strips has its tile of a chunk, in tiles. Strips past the edge repeat the last.
    pub fn tile_at(&self, chunk: u32, #[comptime] strip: u32) -> u32 {
        let own = self.first_row / STRIP + self.place * comptime![self.tile.strips] + self.strip + strip;
        let strips = self.rows.div_ceil(STRIP);
        (self.matrix * self.chunks + chunk) * strips + min(own, strips - 1)
    }

    /// Where its crew's sums for one token start in [`Room::sums`].
    pub fn first_sum(&self, token: u32) -> u32 {
        let tile = comptime![self.tile];
        (self.slice * comptime![tile.piece()] + token) * comptime![tile.rows()]
            + self.place * comptime![tile.strips * STRIP]
    }
}
