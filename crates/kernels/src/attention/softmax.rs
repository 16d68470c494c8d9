//! The online softmax of a warp's rows, on scores as the tensor cores leave them.
//!
//! Scores come in pieces of 16 rows by 8 keys. A lane holds two neighbouring keys of its quad's first row, then the
//! same of the row 8 further on. They stay unscaled, so that one multiply-add both scales and shifts them.

use super::Arguments;
use super::halves::STRIP;
use super::item::{Item, Row, Span};
use super::survey::{hides, mask_address, mask_value};
use super::variant::Variant;
use super::walk::Walk;
use crate::ptx::*;
use crate::{Target, functions::unary};
use cubecl::prelude::*;
use kukri_ops::layer::Unary;
use std::f32::consts::LOG2_E;

/// Keys in a piece.
pub const PIECE: u32 = 8;
/// The base of a row that has seen nothing. Being finite, it needs no case of its own.
pub const LOWEST_BASE: f32 = -3e38;
/// Beyond this, rounding a scaled score could move its exponential by any factor.
const STEEP: f32 = 4_194_304.0;
/// A base stays until it is this far under the largest score, so that the sums seldom need correcting.
const SLACK: f32 = 8.0;
/// The most that a lane's weights for one tile may add up to, which keeps each within f16.
const HEAVIEST: f32 = 32768.0;

/// Each array has an entry for each of a lane's rows.
#[derive(CubeType)]
pub struct Softmax {
    /// What brings a score to the argument of the soft cap, or else to the exponent of 2.
    factors: Array<f32>,
    largest: Array<f32>,
    /// A weight is 2 to the power of the scaled score less this.
    pub bases: Array<f32>,
    /// Of the lane's own weights.
    totals: Array<f32>,
    /// The warp's first, within the item.
    first_row: u32,
    common_reach: Span,
    #[cube(comptime)]
    rows: usize,
    #[cube(comptime)]
    pieces: usize,
    #[cube(comptime)]
    variant: Variant,
}

/// Where a lane keeps the score of one of its rows and keys.
fn slot(row: usize, key: usize, pieces: usize) -> usize {
    (row / 2 * pieces + key / 2) * 4 + row % 2 * 2 + key % 2
}

/// How far one of a lane's keys lies from its first.
fn key_offset(key: usize) -> u32 {
    key as u32 / 2 * PIECE + key as u32 % 2
}

/// One of a lane's rows, from the warp's first.
#[cube]
pub fn own_row(#[comptime] row: usize) -> u32 {
    lane_index() / 4 + comptime![row as u32 * STRIP / 2]
}

#[cube]
impl Softmax {
    /// `query_factors` is where the queries' conversion left what undoes its scaling.
    pub fn new(
        item: &Item,
        first_row: u32,
        query_factors: u32,
        arguments: &Arguments,
        #[comptime] strips: u32,
        #[comptime] keys: u32,
        #[comptime] variant: Variant,
    ) -> Softmax {
        let (rows, pieces) = comptime![(2 * strips as usize, (keys / PIECE) as usize)];
        let mut factors = Array::<f32>::new(rows);
        let mut largest = Array::<f32>::new(rows);
        let mut bases = Array::<f32>::new(rows);
        let mut totals = Array::<f32>::new(rows);
        #[unroll]
        for row in 0..rows {
            factors[row] = arguments.factor;
            if comptime![variant.q.is_scaled_for(variant.k.half())] {
                factors[row] *= load::<u32, f32>(query_factors + (first_row + own_row(row)) * 4, 4u32);
            }
            largest[row] = hidden();
            bases[row] = LOWEST_BASE;
            totals[row] = 0f32;
        }
        let common_reach = item.common_reach(arguments);
        Softmax { factors, largest, bases, totals, first_row, common_reach, rows, pieces, variant }
    }

    /// Multiplies each score by its key's word of `factors`.
    pub fn unscale_keys(&self, scores: &mut Array<f32>, factors: u32) {
        #[unroll]
        for key in 0..comptime![2 * self.pieces] {
            let factor = key_factor(factors, key);
            #[unroll]
            for row in 0..comptime![self.rows] {
                scores[comptime![slot(row, key, self.pieces)]] *= factor;
            }
        }
    }

    /// Caps, biases and hides the scores of the walk's tile.
    pub fn adjust(&self, scores: &mut Array<f32>, walk: &Walk, item: &Item, arguments: &Arguments) {
        let (variant, pieces) = comptime![(self.variant, self.pieces)];
        #[unroll]
        for index in 0..comptime![if variant.capped { 2 * pieces * self.rows } else { 0 }] {
            let (row, key) = comptime![(index / (2 * pieces), index % (2 * pieces))];
            let slot = comptime![slot(row, key, pieces)];
            scores[slot] = unary(scores[slot] * self.factors[row], Unary::Tanh, Target::Cuda);
        }
        if comptime![variant.sloped_distance] || walk.is_biased(&self.common_reach) {
            #[unroll]
            for row in 0..comptime![self.rows] {
                self.bias(scores, walk.first_key() + lane_index() % 4 * 2, item, arguments, row);
            }
        }
    }

    /// Turns a tile's scores into weights, and returns what each row's earlier sums must be multiplied by.
    ///
    /// Values that were scaled have what undoes that in `value_factors`. It joins their weights, which stay within
    /// f16 because it counts towards the largest score.
    pub fn absorb(&mut self, scores: &mut Array<f32>, value_factors: u32, arguments: &Arguments) -> Sequence<f32> {
        let mut corrections = Sequence::<f32>::new();
        #[unroll]
        for row in 0..comptime![self.rows] {
            corrections.push(self.exponentiate(scores, value_factors, arguments, row));
        }
        corrections
    }

    /// Makes one strip's fragments with the bases as they are, which needs neither the largest score nor a correction.
    ///
    /// Where a weight of the warp's would be too heavy it returns false, and the scores are still to be absorbed.
    pub fn try_old_bases(&mut self, scores: &Array<f32>, fragments: &mut Array<U32x4>, arguments: &Arguments) -> bool {
        let mut factors = Array::<f32>::new(2usize);
        let mut added = Array::<f32>::new(2usize);
        #[unroll]
        for row in 0..2usize {
            factors[row] = steady(self.factor(arguments, row), self.largest[row]);
        }
        #[unroll]
        for step in 0..comptime![self.pieces / 2] {
            let mut fragment = U32x4::empty();
            #[unroll]
            for register in 0..4usize {
                let (row, slot) = comptime![(register % 2, 8 * step + 2 * register)];
                let first = exponential(fma(scores[slot], factors[row], -self.bases[row]));
                let second = exponential(fma(scores[comptime![slot + 1]], factors[row], -self.bases[row]));
                added[row] = if comptime![slot < 4] { first + second } else { added[row] + first + second };
                fragment.insert(register, narrow_pair(first, second, comptime![self.variant.v.half()]));
            }
            fragments[step] = fragment;
        }
        let fits = ballot(max(added[0usize], added[1usize]) > HEAVIEST) == 0;
        #[unroll]
        for row in 0..2usize {
            self.totals[row] += select(fits, added[row], 0f32);
        }
        fits
    }

    /// The sum of a row's weights.
    pub fn total(&self, #[comptime] row: usize) -> f32 {
        let pair = self.totals[row] + exchange(self.totals[row], 1u32);
        pair + exchange(pair, 2u32)
    }

    fn factor(&self, arguments: &Arguments, #[comptime] row: usize) -> f32 {
        if comptime![self.variant.capped] { arguments.cap } else { self.factors[row] }
    }

    /// A hidden score is replaced, since it may be NaN. Adding a bias of zero changes no bit.
    fn bias(
        &self,
        scores: &mut Array<f32>,
        first_key: u32,
        item: &Item,
        arguments: &Arguments,
        #[comptime] row: usize,
    ) {
        let variant = comptime![self.variant];
        // Few tiles come here, so what they need is found again rather than kept in registers.
        let own = item.row(unaligned::settled::<u32>(self.first_row) + own_row(row), arguments);
        let query = min(own.query, item.end_query - 1);
        let visible = item.visible(query, arguments);
        let mask = mask_address(&Row { entry: own.entry, head: own.head, query }, first_key, arguments);
        let unit = reciprocal(self.factor(arguments, row)) * LOG2_E;
        let sloped = if comptime![variant.sloped_distance || variant.sloped_mask] {
            unit * slope(own.head, arguments)
        } else {
            unit
        };
        let ahead = i32::reinterpret(first_key + item.queries - item.keys - query);
        #[unroll]
        for key in 0..comptime![2 * self.pieces] {
            let (slot, offset) = comptime![(slot(row, key, self.pieces), key_offset(key))];
            let mut score = scores[slot];
            if comptime![variant.sloped_distance] {
                score = fma(f32::abs(f32::cast_from(ahead + comptime![offset as i32])), -sloped, score);
            }
            let mut is_visible = visible.holds(first_key + offset);
            if comptime![variant.mask.is_some()] {
                let bias = mask_value(mask, is_visible, offset, comptime![variant.mask.unwrap().dtype]);
                score = fma(bias, if comptime![variant.sloped_mask] { sloped } else { unit }, score);
                is_visible = !hides(bias);
            }
            scores[slot] = select(is_visible, score, hidden());
        }
    }

    fn exponentiate(
        &mut self,
        scores: &mut Array<f32>,
        value_factors: u32,
        arguments: &Arguments,
        #[comptime] row: usize,
    ) -> f32 {
        let (pieces, is_scaled) = comptime![(self.pieces, self.variant.v.is_scaled())];
        let factor = self.factor(arguments, row);
        // In a long tile, two chains halve the wait before the first exponential.
        let count = comptime![if pieces > 4 { 2usize } else { 1 }];
        let mut chains = Array::<f32>::new(2usize);
        chains[0usize] = self.largest[row];
        chains[1usize] = self.largest[row];
        #[unroll]
        for key in 0..comptime![2 * pieces] {
            let slot = comptime![slot(row, key, pieces)];
            if comptime![is_scaled] {
                let exponent = i32::reinterpret(key_factor(value_factors, key)) >> 23;
                scores[slot] = fma(f32::cast_from(exponent - 127), reciprocal(factor), scores[slot]);
            }
            chains[comptime![key % count]] = max(chains[comptime![key % count]], scores[slot]);
        }
        let mut largest = max(chains[0usize], chains[comptime![count - 1]]);
        largest = max(largest, exchange(largest, 1u32));
        largest = max(largest, exchange(largest, 2u32));

        let factor = steady(factor, largest);
        let scaled = rounded_product(largest, factor);
        let base = select(scaled - self.bases[row] > SLACK, scaled, self.bases[row]);
        let correction = exponential(self.bases[row] - base);
        let mut total = rounded_product(self.totals[row], correction);
        #[unroll]
        for key in 0..comptime![2 * pieces] {
            let slot = comptime![slot(row, key, pieces)];
            let weight = exponential(fma(scores[slot], factor, -base));
            scores[slot] = weight;
            total += if comptime![is_scaled] { weight * reciprocal(key_factor(value_factors, key)) } else { weight };
        }
        self.largest[row] = largest;
        self.bases[row] = base;
        self.totals[row] = total;
        correction
    }

    /// One strip's weights for 16 keys, as a tensor core's first operand.
    pub fn fragment(&self, weights: &Array<f32>, #[comptime] strip: usize, #[comptime] step: usize) -> U32x4 {
        let mut fragment = U32x4::empty();
        #[unroll]
        for register in 0..4usize {
            let first = comptime![(strip * self.pieces + 2 * step) * 4 + 2 * register];
            let pair = narrow_pair(weights[first], weights[comptime![first + 1]], comptime![self.variant.v.half()]);
            fragment.insert(register, pair);
        }
        fragment
    }
}

/// Whether any of a warp's corrections is not one.
#[cube]
pub fn changes_sums(corrections: &Sequence<f32>) -> bool {
    let mut least = 1f32;
    #[unroll]
    for row in 0..corrections.len() {
        least = min(least, corrections[row]);
    }
    ballot(least < 1.0) != 0
}

/// A steep softmax picks the largest score whatever the factor, and with a power of two nothing is rounded.
#[cube]
fn steady(factor: f32, largest: f32) -> f32 {
    let is_steep = f32::abs(rounded_product(largest, factor)) > STEEP;
    select(is_steep, f32::reinterpret((u32::reinterpret(factor) | 0x7f_ffff) + 1), factor)
}

#[cube]
fn hidden() -> f32 {
    f32::reinterpret(comptime![f32::NEG_INFINITY.to_bits()].runtime())
}

#[cube]
fn key_factor(factors: u32, #[comptime] key: usize) -> f32 {
    load::<u32, f32>(factors + lane_index() % 4 * 8 + comptime![key_offset(key) * 4], 4u32)
}

/// As [`kukri_ops::Alibi::slope`].
#[cube]
fn slope(head: u32, arguments: &Arguments) -> f32 {
    let whole = arguments.whole_heads;
    let steps = select(head < whole, f32::cast_from(head + 1), f32::cast_from(head - whole) + 0.5);
    exponential(steps * arguments.slope_step)
}
