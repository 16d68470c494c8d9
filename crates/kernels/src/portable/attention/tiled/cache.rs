//! A tile of keys or values on its way to shared memory.

use super::room::Room;
use crate::portable::attention::Inputs;
use crate::portable::attention::item::Item;
use crate::portable::attention::plan::MatrixTile;
use crate::portable::attention::source::{CHUNK, Chunk, Source};
use crate::portable::values::cell;
use cubecl::prelude::*;

/// The key and the chunk that a thread moves in one turn. Where there are more threads than chunks, some move the same.
#[cube]
fn moved(#[comptime] turn: u32, #[comptime] size: u32, #[comptime] tile: MatrixTile) -> (u32, u32) {
    let (chunks, all) = comptime![(size / CHUNK, tile.keys * size / CHUNK)];
    let index = UNIT_POS + comptime![turn * tile.threads()];
    if comptime![(turn + 1) * tile.threads() > all] {
        (index % all / chunks, index % chunks)
    } else if comptime![tile.threads().is_multiple_of(chunks)] {
        (UNIT_POS / chunks + comptime![turn * tile.threads() / chunks], UNIT_POS % chunks)
    } else {
        (index / chunks, index % chunks)
    }
}

#[cube]
pub(super) fn fetch(
    source: &Source,
    item: &Item,
    first: u32,
    inputs: &Inputs,
    #[comptime] tile: MatrixTile,
    #[comptime] of_values: bool,
) -> Sequence<Chunk> {
    let size = comptime![if of_values { inputs.variant.v.size } else { inputs.variant.k.size }];
    let mut chunks = Sequence::<Chunk>::new();
    #[unroll]
    for turn in 0..comptime![(tile.keys * size / CHUNK).div_ceil(tile.threads())] {
        let (key, chunk) = moved(turn, size, tile);
        let (key_byte, value_byte) = item.slot(first + key, inputs);
        chunks.push(source.chunk(if comptime![of_values] { value_byte } else { key_byte }, chunk));
    }
    chunks
}

/// If it `hides` them, the rows that have no `mark` become zeros.
#[cube]
pub(super) fn put<C: Scalar, N: Size>(
    room: &mut Room<C, N>,
    chunks: &Sequence<Chunk>,
    mark: u32,
    #[comptime] size: u32,
    #[comptime] tile: MatrixTile,
    #[comptime] hides: bool,
) {
    #[unroll]
    for turn in 0..chunks.len() {
        let ((key, index), chunk) = (moved(comptime![turn as u32], size, tile), chunks.index(turn));
        let halves =
            if comptime![hides] { chunk.kept(room.marks[key as usize] == mark).halves() } else { chunk.halves() };
        room.rows[(key * comptime![MatrixTile::pitch(size)] + index) as usize] = cell::<C, N>(halves);
    }
}
