//! The queries' way into a crew's matrices.

use super::room::{Room, crew_row};
use super::scores::highest_of;
use crate::layer::combine::{Combine, floats_across};
use crate::portable::attention::Inputs;
use crate::portable::attention::item::Item;
use crate::portable::attention::output::Output;
use crate::portable::attention::plan::MatrixTile;
use crate::portable::attention::source::{CHUNK, Chunk};
use crate::portable::values::{cell, load_matrix};
use crate::ptx::F32x4;
use cubecl::cmma::{Matrix, MatrixIdent};
use cubecl::prelude::*;
use half::f16;

/// The lanes that share a query while it is staged, which every plane has.
const QUERY_LANES: u32 = 8;
/// The biased exponent of a query's largest value, once scaled: the top of f16's range, less a bit for rounding.
const SCALED_EXPONENT: u32 = 127 + 14;
/// Smaller queries are scaled no further, so that what undoes it stays within f32.
const LOWEST_EXPONENT: u32 = 127 - 64;

/// Each query becomes f16 with a power of two of its own. Gives the crew's.
#[cube]
pub(super) fn stage_queries<C: Scalar, N: Size>(
    room: &mut Room<C, N>,
    item: &Item,
    inputs: &Inputs,
    output: &Output,
    #[comptime] tile: MatrixTile,
) -> Sequence<Matrix<f16>> {
    let (size, at_once) = comptime![(inputs.variant.k.size, tile.threads() / QUERY_LANES)];
    let (pitch, turns) = comptime![(MatrixTile::pitch(size), size.div_ceil(CHUNK * QUERY_LANES))];
    let mut chunks = Sequence::<Chunk>::new();
    #[unroll]
    for pass in 0..comptime![tile.rows() / at_once] {
        let byte = item.row(UNIT_POS / QUERY_LANES + comptime![pass * at_once], inputs, output).query_byte;
        #[unroll]
        for turn in 0..turns {
            chunks.push(inputs.q.chunk(byte, UNIT_POS % QUERY_LANES + comptime![turn * QUERY_LANES]));
        }
    }
    #[unroll]
    for pass in 0..comptime![tile.rows() / at_once] {
        let (row, mut largest) = (UNIT_POS / QUERY_LANES + comptime![pass * at_once], Sequence::<F32x4>::new());
        largest.push(F32x4::new(0f32));
        #[unroll]
        for turn in 0..comptime![turns as usize] {
            let chunk = chunks.index(comptime![(pass * turns) as usize + turn]);
            let both = max(F32x4::abs(chunk.floats(0usize)), F32x4::abs(chunk.floats(1usize)));
            largest.push(max(largest[turn], both));
        }
        let own = highest_of(largest[comptime![turns as usize]]);
        let bits = u32::reinterpret(floats_across(own, Combine::FloatMax, QUERY_LANES, comptime![inputs.target]));
        let exponent = clamp(bits >> 23, LOWEST_EXPONENT, 254u32);
        let scale = f32::reinterpret((comptime![SCALED_EXPONENT + 127].runtime() - exponent) << 23);
        let undoing = f32::reinterpret((exponent - comptime![SCALED_EXPONENT - 127]) << 23);
        room.factors[row as usize] = undoing * inputs.arguments.factor * comptime![inputs.variant.k.gain().recip()];
        #[unroll]
        for turn in 0..turns {
            let index = UNIT_POS % QUERY_LANES + comptime![turn * QUERY_LANES];
            let kept = select(index * CHUNK < inputs.q.place.columns, scale, 0f32);
            let halves = chunks.index(comptime![(pass * turns + turn) as usize]).scaled_halves(kept);
            // The pitch has one cell to spare.
            room.rows[(row * pitch + min(index, comptime![pitch - 1])) as usize] = cell::<C, N>(halves);
        }
    }
    sync_cube();
    let mut queries = Sequence::<Matrix<f16>>::new();
    #[unroll]
    for step in 0..comptime![size / tile.side] {
        let first = crew_row(tile) * pitch + comptime![step * tile.side / CHUNK];
        queries.push(load_matrix::<C, N>(&room.rows, first, pitch, MatrixIdent::A, true, comptime![tile.side]));
    }
    queries
}
