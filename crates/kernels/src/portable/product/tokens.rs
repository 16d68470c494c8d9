//! The staged tokens, and their way into shared memory a quarter ahead of its use.

use super::kernel::Work;
use super::plan::Tile;
use cubecl::prelude::*;

/// A job's last tile may read past its slots, and so past the last run. Those tokens' sums are dropped.
#[derive(CubeType)]
pub(super) struct Staged<C: Scalar, N: Size> {
    pub runs: Box<[Vector<C, N>]>,
    pub slots: u32,
}

#[cube]
impl<C: Scalar, N: Size> Staged<C, N> {
    /// Where one `cell` of a token's `quarter` of K lies.
    pub fn at(&self, quarter: u32, token: u32, cell: u32, work: &Work) -> usize {
        let run_cells = comptime![work.tile.quarter_cells() / 4];
        (((quarter * 4 + cell / run_cells) * self.slots + work.first_slot + token) * run_cells + cell % run_cells)
            as usize
    }
}

fn turns(tile: Tile) -> u32 {
    if tile.shares_tokens { (tile.tokens * tile.quarter_cells()).div_ceil(tile.threads()) } else { 0 }
}

/// A thread's cells of the next quarter. It has none unless the tile shares its tokens.
#[derive(CubeType)]
pub(super) struct Ahead<C: Scalar, N: Size> {
    cells: Array<Vector<C, N>>,
}

#[cube]
impl<C: Scalar, N: Size> Ahead<C, N> {
    pub fn new(staged: &Staged<C, N>, work: &Work) -> Ahead<C, N> {
        let mut ahead = Ahead::<C, N> { cells: Array::new(comptime![turns(work.tile).max(1) as usize]) };
        ahead.load(staged, 0u32, work);
        ahead
    }

    /// Brings a quarter into a buffer that starts at cell `first`, and asks for the next. Barriers are the caller's.
    pub fn pass(
        &mut self,
        shared: &mut Shared<[Vector<C, N>]>,
        staged: &Staged<C, N>,
        quarter: u32,
        work: &Work,
        #[comptime] first: u32,
    ) {
        let (tile, cells) = comptime![(work.tile, work.tile.quarter_cells())];
        #[unroll]
        for turn in 0..comptime![turns(tile)] {
            let index = own_cell(turn, tile);
            shared[(index / cells * comptime![tile.pitch()] + index % cells + first) as usize] =
                self.cells[comptime![turn as usize]];
        }
        self.load(staged, min(quarter + 1, 4 * work.chunks - 1), work);
    }

    fn load(&mut self, staged: &Staged<C, N>, quarter: u32, work: &Work) {
        let (tile, cells) = comptime![(work.tile, work.tile.quarter_cells())];
        #[unroll]
        for turn in 0..comptime![turns(tile)] {
            let index = own_cell(turn, tile);
            self.cells[comptime![turn as usize]] = staged.runs[staged.at(quarter, index / cells, index % cells, work)];
        }
    }
}

/// Where there are more threads than cells, some move the same one.
#[cube]
fn own_cell(#[comptime] turn: u32, #[comptime] tile: Tile) -> u32 {
    UNIT_POS % comptime![tile.threads().min(tile.tokens * tile.quarter_cells())] + comptime![turn * tile.threads()]
}
