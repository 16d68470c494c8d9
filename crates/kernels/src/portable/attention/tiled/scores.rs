//! What the lanes that own a row do: its mask, scores and weights.

use super::room::{own_chunk, own_float, own_row};
use crate::layer::combine::{Combine, floats_across};
use crate::portable::attention::Inputs;
use crate::portable::attention::item::{HIDDEN, Row};
use crate::portable::attention::plan::MatrixTile;
use crate::portable::attention::source::{CHUNK, Chunk};
use crate::portable::values::{cell, four, halves_of};
use crate::ptx::F32x4;
use cubecl::prelude::*;

/// Loads the lane's chunks of the mask, and marks the keys that its row sees.
#[cube]
pub(super) fn survey(
    marks: &mut Shared<[u32]>,
    masks: &mut Sequence<Chunk>,
    row: &Row,
    first: u32,
    inputs: &Inputs,
    #[comptime] tile: MatrixTile,
) {
    #[unroll]
    for turn in 0..comptime![tile.turns()] {
        masks.push(inputs.mask.chunk(row.mask_byte, first / CHUNK + own_chunk(turn, tile)));
    }
    let (keys, spare) = comptime![(tile.keys, tile.marks() - 1)];
    let mut sees_any = false;
    #[unroll]
    for index in 0..comptime![2 * tile.turns()] {
        let mask = masks.index(comptime![index as usize / 2]).floats(comptime![index as usize % 2]);
        #[unroll]
        for value in 0..4u32 {
            let key = own_chunk(comptime![index / 2], tile) * CHUNK + comptime![index % 2 * 4 + value];
            let sees = row.sees(first + key, mask.extract(comptime![value as usize]));
            marks[select(sees, key, spare) as usize] = first + keys;
            sees_any |= sees;
        }
    }
    marks[select(sees_any, keys, spare) as usize] = first + keys;
}

/// The lane's scores, and the highest of its row's.
#[cube]
pub(super) fn score(
    floats: &Shared<[F32x4]>,
    masks: &Sequence<Chunk>,
    row: &Row,
    factor: f32,
    first: u32,
    inputs: &Inputs,
    #[comptime] tile: MatrixTile,
) -> (Sequence<F32x4>, f32) {
    let (mut scores, mut highest) = (Sequence::<F32x4>::new(), Sequence::<F32x4>::new());
    highest.push(F32x4::new(HIDDEN));
    #[unroll]
    for index in 0..comptime![2 * tile.turns() as usize] {
        let cell = 2 * own_chunk(comptime![index as u32 / 2], tile) + comptime![index as u32 % 2];
        let (products, key) = (floats[own_float(cell, tile)] * F32x4::new(factor), first + 4 * cell);
        let mask = if comptime![inputs.variant.mask.is_some()] {
            masks.index(comptime![index / 2]).floats(comptime![index % 2])
        } else {
            F32x4::new(0f32)
        };
        let own = four::<f32>(
            row.score(products.extract(0usize), key, mask.extract(0usize), inputs),
            row.score(products.extract(1usize), key + 1, mask.extract(1usize), inputs),
            row.score(products.extract(2usize), key + 2, mask.extract(2usize), inputs),
            row.score(products.extract(3usize), key + 3, mask.extract(3usize), inputs),
        );
        highest.push(max(highest[index], own));
        scores.push(own);
    }
    let own = highest_of(highest[comptime![2 * tile.turns() as usize]]);
    (scores, floats_across(own, Combine::FloatMax, comptime![tile.lanes()], comptime![inputs.target]))
}

/// Stores the lane's weights, and gives their sum.
#[cube]
pub(super) fn weigh<C: Scalar, N: Size>(
    weights: &mut Shared<[Vector<C, N>]>,
    scores: &Sequence<F32x4>,
    base: f32,
    #[comptime] tile: MatrixTile,
) -> f32 {
    let mut sum = F32x4::new(0f32);
    #[unroll]
    for turn in 0..comptime![tile.turns()] {
        let low = F32x4::exp(scores[comptime![2 * turn as usize]] - F32x4::new(base));
        let high = F32x4::exp(scores[comptime![2 * turn as usize + 1]] - F32x4::new(base));
        let place = own_row(tile) * comptime![MatrixTile::pitch(tile.keys)] + own_chunk(turn, tile);
        weights[place as usize] = cell::<C, N>(halves_of(low, high));
        sum += low + high;
    }
    (sum.extract(0usize) + sum.extract(1usize)) + (sum.extract(2usize) + sum.extract(3usize))
}

#[cube]
pub(super) fn highest_of(values: F32x4) -> f32 {
    max(max(values.extract(0usize), values.extract(1usize)), max(values.extract(2usize), values.extract(3usize)))
}
