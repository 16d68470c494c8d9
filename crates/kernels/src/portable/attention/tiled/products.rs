//! The two products, and their results' way through shared memory.

use super::room::{Room, crew_row, own_float, own_lane};
use crate::portable::attention::plan::MatrixTile;
use crate::portable::attention::source::CHUNK;
use crate::portable::values::{load_matrix, matrix_stride, zero_matrix};
use crate::ptx::F32x4;
use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

#[cube]
pub(super) fn multiply_keys<C: Scalar, N: Size>(
    room: &mut Room<C, N>,
    queries: &Sequence<Matrix<f16>>,
    #[comptime] size: u32,
    #[comptime] tile: MatrixTile,
) {
    let (side, pitch) = comptime![(tile.side, MatrixTile::pitch(size))];
    // Small matrices would make too long a program.
    #[unroll(comptime![side == 16])]
    for piece in 0..comptime![tile.keys / side] {
        let products = zero_matrix(side);
        #[unroll]
        for step in 0..queries.len() {
            let first = piece * comptime![side * pitch] + comptime![step as u32 * side / CHUNK];
            let keys = load_matrix::<C, N>(&room.rows, first, pitch, MatrixIdent::B, false, side);
            cmma::execute(queries.index(step), &keys, &products, &products);
        }
        store(&mut room.floats, &products, piece, tile);
    }
}

#[cube]
pub(super) fn multiply_values<C: Scalar, N: Size>(
    sums: &Sequence<Matrix<f32>>,
    room: &Room<C, N>,
    #[comptime] size: u32,
    #[comptime] tile: MatrixTile,
) {
    let (side, pitch, weight_pitch) = comptime![(tile.side, MatrixTile::pitch(size), MatrixTile::pitch(tile.keys))];
    #[unroll(comptime![side == 16])]
    for piece in 0..comptime![tile.keys / side] {
        let first = crew_row(tile) * weight_pitch + piece * comptime![side / CHUNK];
        let weights = load_matrix::<C, N>(&room.weights, first, weight_pitch, MatrixIdent::A, true, side);
        #[unroll]
        for step in 0..sums.len() {
            let first = piece * comptime![side * pitch] + comptime![step as u32 * side / CHUNK];
            let values = load_matrix::<C, N>(&room.rows, first, pitch, MatrixIdent::B, true, side);
            cmma::execute(&weights, &values, sums.index(step), sums.index(step));
        }
    }
}

/// Multiplies the sums of each thread's row.
#[cube]
pub(super) fn correct(
    sums: &mut Sequence<Matrix<f32>>,
    floats: &mut Shared<[F32x4]>,
    factor: f32,
    #[comptime] tile: MatrixTile,
) {
    let (count, pieces) = (sums.len(), comptime![(tile.keys / tile.side) as usize]);
    #[unroll]
    for run in 0..comptime![count.div_ceil(pieces)] {
        spill(&*sums, floats, comptime![run as u32], tile);
        for cell in range_stepped(own_lane(tile), comptime![tile.keys / 4].runtime(), comptime![tile.lanes()]) {
            floats[own_float(cell, tile)] *= F32x4::new(factor);
        }
        sync_cube();
        #[unroll]
        for piece in 0..comptime![pieces.min(count - run * pieces)] {
            let (first, stride) = matrix_place(comptime![piece as u32].runtime(), tile);
            let cells = floats.slice(first, comptime![tile.float_cells() as usize].runtime());
            cmma::load_with_layout(
                sums.index_mut(comptime![run * pieces + piece]),
                cells,
                stride,
                MatrixLayout::RowMajor,
            );
        }
    }
}

/// Puts one `run` of the sums, which is as wide as a tile of scores, in their place.
#[cube]
pub(super) fn spill(
    sums: &Sequence<Matrix<f32>>,
    floats: &mut Shared<[F32x4]>,
    #[comptime] run: u32,
    #[comptime] tile: MatrixTile,
) {
    let (count, pieces) = (sums.len(), comptime![tile.keys / tile.side]);
    sync_cube();
    #[unroll]
    for piece in 0..comptime![pieces.min(count as u32 - run * pieces)] {
        store(floats, sums.index(comptime![(run * pieces + piece) as usize]), piece, tile);
    }
    sync_cube();
}

/// The first cell of one of the crew's matrices of floats, and its stride.
#[cube]
fn matrix_place(piece: u32, #[comptime] tile: MatrixTile) -> (usize, u32) {
    let pitch = comptime![tile.float_pitch()];
    ((crew_row(tile) * pitch + piece * comptime![tile.side / 4]) as usize, matrix_stride::<Const<4>>(pitch))
}

#[cube]
fn store(floats: &mut Shared<[F32x4]>, matrix: &Matrix<f32>, piece: u32, #[comptime] tile: MatrixTile) {
    let (first, stride) = matrix_place(piece, tile);
    let cells = floats.slice_mut(first, comptime![tile.float_cells() as usize].runtime());
    cmma::store(cells, matrix, stride, MatrixLayout::RowMajor);
}
