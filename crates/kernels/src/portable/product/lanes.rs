//! The main loop without matrices. A lane decodes each of its weights once, and multiplies it by every token in f32.

use super::finish::{Output, finish};
use super::kernel::{Room, Work};
use super::plan::{Arithmetic, TEAM};
use super::tokens::{Ahead, Staged};
use super::weights::{Held, Packed, hold};
use crate::functions::zeros;
use crate::layer::combine::{Combine, floats_across};
use crate::linear::fragment::Factors;
use crate::packed::STRIP;
use crate::packed::exact::exact_weights;
use crate::ptx::{F32x4, U32x4};
use crate::target::halves::half_of;
use cubecl::prelude::*;

#[cube]
pub(super) fn multiply<C: Scalar, N: Size>(
    staged: &Staged<C, N>,
    records: &[U32x4],
    packed: &Packed,
    output: &mut Output,
    room: &mut Room<C, N>,
    work: &Work,
) {
    let (tile, rows) = comptime![(work.tile, 2 * work.tile.strips)];
    let mut sums = zeros(comptime![(rows * tile.tokens) as usize]);
    let mut ahead = Ahead::<C, N>::new(staged, work);
    if comptime![tile.arithmetic == Arithmetic::Floats] {
        for chunk in range_stepped(work.slice, work.chunks, comptime![tile.slices]) {
            for quarter in 0..4u32 {
                let weights = exactly(packed, chunk, quarter, work);
                add_quarter::<C, N>(&mut sums, &weights, staged, &mut ahead, room, 4 * chunk + quarter, work);
            }
        }
    } else {
        let mut held = hold(packed, work);
        for chunk in range_stepped(work.slice, work.chunks, comptime![tile.slices]) {
            let mut factors = Sequence::<Factors>::new();
            #[unroll]
            for strip in 0..held.len() {
                factors.push(held.index_mut(strip).factors(packed, chunk, work, true));
            }
            #[unroll]
            for quarter in 0..4u32 {
                let weights = by_halves(&mut held, packed, &factors, chunk, work, quarter);
                add_quarter::<C, N>(&mut sums, &weights, staged, &mut ahead, room, 4 * chunk + quarter, work);
            }
        }
    }
    finish_lanes::<C, N>(&sums, records, packed, output, room, work);
}

/// `sums` has a lane's share of each token's rows.
#[cube]
pub(super) fn finish_lanes<C: Scalar, N: Size>(
    sums: &Array<f32>,
    records: &[U32x4],
    packed: &Packed,
    output: &mut Output,
    room: &mut Room<C, N>,
    work: &Work,
) {
    let (tile, rows) = comptime![(work.tile, 2 * work.tile.strips)];
    #[unroll]
    for index in 0..comptime![rows * tile.tokens] {
        let (token, row) = comptime![(index / rows, index % rows)];
        let total = floats_across(sums[comptime![index as usize]], Combine::FloatSum, 4u32, comptime![work.target]);
        if UNIT_POS % 4 == comptime![index % 4] {
            room.sums[(work.first_sum(token) + comptime![row * STRIP / 2] + UNIT_POS % TEAM / 4) as usize] = total;
        }
    }
    finish(&room.sums, records, output, packed.exponent(work), 0u32, work);
}

/// The lane's 32 weights of each strip, in pairs that are of its two rows by turns.
#[cube]
fn exactly(packed: &Packed, chunk: u32, quarter: u32, work: &Work) -> Sequence<f32> {
    let (layout, target) = comptime![(work.part.layout, work.target)];
    let mut weights = Sequence::<f32>::new();
    #[unroll]
    for strip in 0..comptime![work.tile.strips] {
        let tile = work.tile_at(chunk, strip) as usize;
        let own = exact_weights(&packed.words, &packed.codebook, tile, quarter, UNIT_POS % TEAM, layout, target);
        #[unroll]
        for index in 0..32usize {
            weights.push(own[index]);
        }
    }
    weights
}

#[cube]
fn by_halves(
    held: &mut Sequence<Held>,
    packed: &Packed,
    factors: &Sequence<Factors>,
    chunk: u32,
    work: &Work,
    #[comptime] quarter: u32,
) -> Sequence<f32> {
    let mut weights = Sequence::<f32>::new();
    #[unroll]
    for strip in 0..factors.len() {
        let pairs = held.index_mut(strip).quarter(packed, &factors[strip], chunk, work, quarter);
        #[unroll]
        for index in 0..32usize {
            weights.push(half_of(pairs[comptime![index / 2]], comptime![index % 2]));
        }
    }
    weights
}

/// Sums the quarter apart first, which keeps the rounding error low on long rows, and the chains short.
#[cube]
fn add_quarter<C: Scalar, N: Size>(
    sums: &mut Array<f32>,
    weights: &Sequence<f32>,
    staged: &Staged<C, N>,
    ahead: &mut Ahead<C, N>,
    room: &mut Room<C, N>,
    quarter: u32,
    work: &Work,
) {
    let (tile, rows) = comptime![(work.tile, 2 * work.tile.strips as usize)];
    if comptime![tile.shares_tokens] {
        sync_cube();
        ahead.pass(&mut room.tokens, staged, quarter, work, 0u32);
        sync_cube();
    }
    let first = if comptime![tile.shares_tokens] {
        (UNIT_POS % 4 * 4) as usize
    } else {
        staged.at(quarter, 0u32, UNIT_POS % 4 * 4, work)
    };
    #[unroll]
    for token in 0..comptime![tile.tokens as usize] {
        let mut values = Sequence::<f32>::new();
        #[unroll]
        for cell in 0..4usize {
            let floats = F32x4::reinterpret(if comptime![tile.shares_tokens] {
                room.tokens[first + comptime![token * tile.pitch() as usize + cell]]
            } else {
                staged.runs[first + comptime![token * 4 + cell]]
            });
            #[unroll]
            for index in 0..4usize {
                values.push(floats.extract(index));
            }
        }
        #[unroll]
        for row in 0..rows {
            let weight = comptime![row / 2 * 32 + row % 2 * 2];
            sums[comptime![token * rows + row]] += dot(weights, &values, weight, 15usize);
        }
    }
}

/// Of one row's weights from `first` on, up to value `last`. It recurses, since a variable would be slow to compile.
#[cube]
fn dot(weights: &Sequence<f32>, values: &Sequence<f32>, #[comptime] first: usize, #[comptime] last: usize) -> f32 {
    let (weight, value) = (weights[comptime![first + last / 2 * 4 + last % 2]], values[last]);
    if comptime![last == 0] {
        weight * value
    } else {
        fma(weight, value, dot(weights, values, first, comptime![last - 1]))
    }
}
