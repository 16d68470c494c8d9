//! A block's shared memory, and each thread's place in it.

use crate::portable::attention::plan::MatrixTile;
use crate::ptx::F32x4;
use cubecl::prelude::*;

/// A block's shared memory.
#[derive(CubeType)]
pub(super) struct Room<C: Scalar, N: Size> {
    /// The queries, and then keys and values by turns.
    pub rows: Shared<[Vector<C, N>]>,
    pub weights: Shared<[Vector<C, N>]>,
    /// Scores, or some of the sums.
    pub floats: Shared<[F32x4]>,
    /// What turns a row's products into scores.
    pub factors: Shared<[f32]>,
    /// The last tile, by its end, in which a row saw this key. Then the same for any key, and for a base that moved.
    pub marks: Shared<[u32]>,
}

#[cube]
pub(super) fn crew_row(#[comptime] tile: MatrixTile) -> u32 {
    UNIT_POS / comptime![tile.width] * comptime![tile.side]
}

#[cube]
pub(super) fn own_row(#[comptime] tile: MatrixTile) -> u32 {
    UNIT_POS / comptime![tile.lanes()]
}

#[cube]
pub(super) fn own_lane(#[comptime] tile: MatrixTile) -> u32 {
    UNIT_POS % comptime![tile.lanes()]
}

/// One of the lane's chunks of its row's scores.
#[cube]
pub(super) fn own_chunk(#[comptime] turn: u32, #[comptime] tile: MatrixTile) -> u32 {
    own_lane(tile) + comptime![turn * tile.lanes()]
}

#[cube]
pub(super) fn own_float(cell: u32, #[comptime] tile: MatrixTile) -> usize {
    (own_row(tile) * comptime![tile.float_pitch()] + cell) as usize
}
