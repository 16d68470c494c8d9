//! The main loop for one token or a few, with no launch before it: each crew stages its own chunks.
//!
//! A quarter of a token becomes f16 with a power of two of its own. A lane multiplies pairs of halves, eight to a sum,
//! which takes half the instructions that f32 would. The quarters add up in f32.

use super::finish::Output;
use super::kernel::{Room, Work, sync_crew};
use super::lanes::finish_lanes;
use super::plan::TEAM;
use super::stage::magnitude;
use super::weights::{Packed, hold};
use crate::arguments::arguments;
use crate::functions::zeros;
use crate::layer::combine::{Combine, across, floats_across};
use crate::linear::Prologue;
use crate::linear::fragment::Factors;
use crate::linear::gain::power_of_two;
use crate::linear::prologue::apply;
use crate::packed::CHUNK;
use crate::packed::lookup::lane_column;
use crate::portable::values::cell;
use crate::ptx::{F32x2, U32x4};
use crate::target::halves::{fma_pairs, half_of, mul_pairs, pair_of};
use crate::target::math::inverse_root;
use cubecl::prelude::*;
use kukri_formats::DType;

/// The lanes that stage a quarter, a cell each. Every plane has as many.
const STAGERS: u32 = 8;
/// The biased exponent that a quarter's largest half gets. Eight products with any finite weights are then finite.
const TOP: i32 = 122;

arguments! {
    /// In pairs of f32.
    pub struct Inline {
        pub first: u32,
        pub stride: u32,
        pub other_first: u32,
        pub other_stride: u32,
        pub pairs: u32,
        pub epsilon: f32,
    }
}

#[derive(CubeType)]
pub(super) struct Source {
    pub x: Box<[F32x2]>,
    pub other: Box<[F32x2]>,
    pub place: Inline,
    #[cube(comptime)]
    pub prologue: Prologue,
}

/// A lane's four pairs of each token's next chunk.
#[derive(CubeType)]
struct Ahead {
    x: Array<F32x2>,
    other: Array<F32x2>,
}

#[cube]
pub(super) fn multiply<C: Scalar, N: Size>(
    source: &Source,
    records: &[U32x4],
    packed: &Packed,
    output: &mut Output,
    room: &mut Room<C, N>,
    work: &Work,
) {
    let (tile, rows, tokens) = comptime![(work.tile, 2 * work.tile.strips as usize, work.tile.tokens as usize)];
    let (mut sums, mut squares) = (zeros(comptime![rows * tokens]), zeros(tokens));
    let mut ahead = Ahead { x: Array::new(comptime![4 * tokens]), other: Array::new(comptime![4 * tokens]) };
    ahead.load(source, work.slice, work);
    let mut held = hold(packed, work);
    for chunk in range_stepped(work.slice, work.chunks, comptime![tile.slices]) {
        sync_crew(tile);
        #[unroll]
        for token in 0..tokens {
            squares[token] += stage::<C, N>(room, &ahead, source, chunk, work, token);
        }
        if chunk + comptime![tile.slices] < work.chunks {
            ahead.load(source, chunk + comptime![tile.slices], work);
        }
        let mut factors = Sequence::<Factors>::new();
        #[unroll]
        for strip in 0..held.len() {
            factors.push(held.index_mut(strip).factors(packed, chunk, work, true));
        }
        sync_crew(tile);
        #[unroll]
        for quarter in 0..4u32 {
            let mut strips = Sequence::<Sequence<u32>>::new();
            #[unroll]
            for strip in 0..factors.len() {
                strips.push(held.index_mut(strip).quarter(packed, &factors[strip], chunk, work, quarter));
            }
            add_quarter::<C, N>(&mut sums, &strips, &*room, work, quarter);
        }
    }

    if comptime![source.prologue.is_norm()] {
        // The crews that have other rows have counted the same values.
        let count = f32::cast_from(source.place.pairs) * comptime![2.0 * tile.across as f32];
        #[unroll]
        for token in 0..tokens {
            let all =
                floats_across(squares[token], Combine::FloatSum, comptime![tile.threads()], comptime![work.target]);
            let scale = inverse_root(all / count + source.place.epsilon, comptime![work.target]);
            #[unroll]
            for row in 0..rows {
                sums[comptime![token * rows + row]] *= scale;
            }
        }
    }
    // The quarters' scales lay where the sums go.
    sync_cube();
    finish_lanes::<C, N>(&sums, records, packed, output, room, work);
}

/// Which of a token's pairs a lane stages. A place in the quad has two cells of a quarter: its even pairs, and its odd.
#[cube]
fn own_pair(chunk: u32, work: &Work, #[comptime] word: u32) -> u32 {
    let index = UNIT_POS % TEAM / STAGERS * 8 + UNIT_POS % 2 + comptime![2 * word];
    (chunk * CHUNK + lane_column(UNIT_POS % STAGERS / 2, 2 * index, comptime![work.part.layout.order()])) / 2
}

/// Among all the quarters that the block holds.
#[cube]
fn first_quarter(work: &Work, #[comptime] token: usize) -> u32 {
    UNIT_POS / TEAM * comptime![4 * work.tile.tokens] + comptime![4 * token as u32]
}

#[cube]
impl Ahead {
    /// Tokens and pairs past the last repeat it.
    fn load(&mut self, source: &Source, chunk: u32, work: &Work) {
        #[unroll]
        for index in 0..comptime![4 * work.tile.tokens] {
            let (place, token) = (&source.place, work.first_slot + min(comptime![index / 4].runtime(), work.slots - 1));
            let pair = min(own_pair(chunk, work, comptime![index % 4]), place.pairs - 1);
            self.x[comptime![index as usize]] = source.x[(place.first + token * place.stride + pair) as usize];
            if comptime![source.prologue != Prologue::None] {
                let at = place.other_first + token * place.other_stride + pair;
                self.other[comptime![index as usize]] = source.other[at as usize];
            }
        }
    }
}

/// Gives the sum of the lane's squares.
#[cube]
fn stage<C: Scalar, N: Size>(
    room: &mut Room<C, N>,
    ahead: &Ahead,
    source: &Source,
    chunk: u32,
    work: &Work,
    #[comptime] token: usize,
) -> f32 {
    let (prologue, target) = comptime![(source.prologue, work.target)];
    let (mut results, mut squares, mut largest) = (Sequence::<f32>::new(), 0f32.runtime(), 0u32.runtime());
    #[unroll]
    for index in 0..8usize {
        let (at, half) = comptime![(4 * token + index / 2, index % 2)];
        let exists = own_pair(chunk, work, comptime![index as u32 / 2]) < source.place.pairs;
        let value = select(exists, ahead.x[at].extract(half), 0f32);
        let result = if comptime![prologue == Prologue::None] {
            value
        } else {
            select(exists, apply(value, ahead.other[at].extract(half), prologue, target), 0f32)
        };
        squares = fma(value, value, squares);
        largest = max(largest, magnitude(result));
        results.push(result);
    }
    let exponent = clamp(TOP - (across(largest, Combine::Max, STAGERS, target) >> 23) as i32, -126, 126);
    let (gain, mut words) = (power_of_two(exponent), U32x4::empty());
    #[unroll]
    for word in 0..4usize {
        let (low, high) = (results[comptime![2 * word]], results[comptime![2 * word + 1]]);
        words.insert(word, pair_of(low * gain, high * gain, DType::F16, target));
    }
    let first = first_quarter(work, token);
    room.tokens[(first * STAGERS + UNIT_POS % TEAM) as usize] = cell::<C, N>(words);
    room.sums[(first + UNIT_POS % TEAM / STAGERS) as usize] = power_of_two(-exponent);
    squares
}

/// Each of `strips` has the lane's 16 pairs, which are of its two rows by turns.
#[cube]
fn add_quarter<C: Scalar, N: Size>(
    sums: &mut Array<f32>,
    strips: &Sequence<Sequence<u32>>,
    room: &Room<C, N>,
    work: &Work,
    #[comptime] quarter: u32,
) {
    let rows = comptime![2 * work.tile.strips as usize];
    #[unroll]
    for token in 0..comptime![work.tile.tokens as usize] {
        let own = first_quarter(work, token) + quarter;
        let (first, scale) = ((own * STAGERS + UNIT_POS % 4 * 2) as usize, room.sums[own as usize]);
        let (even, odd) = (U32x4::reinterpret(room.tokens[first]), U32x4::reinterpret(room.tokens[first + 1]));
        let mut values = Sequence::<u32>::new();
        #[unroll]
        for word in 0..4usize {
            values.push(even.extract(word));
            values.push(odd.extract(word));
        }
        #[unroll]
        for row in 0..rows {
            let pair = dot(&strips[comptime![row / 2]], &values, work, comptime![row % 2], 7usize);
            let at = comptime![token * rows + row];
            sums[at] = fma(half_of(pair, 0usize) + half_of(pair, 1usize), scale, sums[at]);
        }
    }
}

/// Of one row, up to its `last` pair. It recurses, since a variable would be slow to compile.
#[cube]
fn dot(
    weights: &Sequence<u32>,
    values: &Sequence<u32>,
    work: &Work,
    #[comptime] row: usize,
    #[comptime] last: usize,
) -> u32 {
    let (weight, value, target) = (weights[comptime![2 * last + row]], values[last], comptime![work.target]);
    if comptime![last == 0] {
        mul_pairs(weight, value, DType::F16, target)
    } else {
        fma_pairs(weight, value, dot(weights, values, work, row, comptime![last - 1]), DType::F16, target)
    }
}
