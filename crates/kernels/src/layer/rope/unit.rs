//! The steps of one thread, which the fused kernel takes too.

use super::frequency::frequencies;
use super::{Double, FACTORS, Kernel, POSITIONS, Settings};
use crate::layer::operands::{Form, Input, Operands, Output};
use crate::layer::share::{Pattern, Share};
use crate::target::math::{cosine, sine};
use cubecl::prelude::*;
use kukri_ops::layer::Sections;

/// What a thread knows before it reads. Its values are a piece in each of its heads, and then any partners of those.
#[derive(CubeType)]
pub struct Unit {
    pub share: Share,
    pub first: Share,
    pub second: Share,
    /// Its part of the factors.
    pairs: Share,
    turns: bool,
    frequencies: Sequence<Double>,
    #[cube(comptime)]
    kernel: Kernel,
}

/// For each pair of a unit, times the magnitude.
#[derive(CubeType)]
pub struct Angles {
    cosines: Sequence<f32>,
    sines: Sequence<f32>,
}

#[cube]
impl Unit {
    pub fn new(share: Share, settings: &Settings, powers: &Sequence<Double>, #[comptime] kernel: Kernel) -> Unit {
        let (pieces, pairs) = comptime![(kernel.pieces, kernel.pairs())];
        // The units that turn come first.
        let pair = share.first as u32 * comptime![pairs.len];
        let turns = pair < settings.pairs;
        let copied = (share.first as u32 - settings.pairs / comptime![pairs.len]) * comptime![pieces.len];
        let copied = select(copied < settings.offset, copied, copied + 2 * settings.pairs);
        let column = select(turns, settings.offset + share.first as u32 * comptime![pieces.len], copied);
        let head = share.at_0 * comptime![pieces.turns];
        let heads = select(share.left > 0, settings.heads - head, 0u32);
        let first = share.moved(head, column as usize, heads, pieces);
        let second = share.moved(head, (column + settings.pairs) as usize, select(turns, heads, 0u32), pieces);
        let frequencies = frequencies(settings, powers, pair, comptime![pairs.len], comptime![share.target]);
        let pairs = share.moved(0u32, pair as usize, select(turns, share.left, 0u32), pairs);
        Unit { share, first, second, pairs, turns, frequencies, kernel }
    }

    /// In as many of its heads as `pattern` has turns.
    pub fn read(&self, input: &Input, #[comptime] pattern: Pattern, #[comptime] form: Form) -> Sequence<f32> {
        let mut values =
            input.read(&self.first.moved(self.first.at_0, self.first.first, self.first.left, pattern), form);
        if comptime![self.kernel.is_neox()] {
            let partners =
                input.read(&self.second.moved(self.second.at_0, self.second.first, self.second.left, pattern), form);
            #[unroll]
            for index in 0..partners.len() {
                values.push(partners[index]);
            }
        }
        values
    }

    /// Asks for what [`Unit::angles`] reads.
    pub fn prefetch(&self, operands: &Operands) {
        operands.inputs[POSITIONS].prefetch_one(&self.share);
        if comptime![self.kernel.factors.is_some()] {
            operands.inputs[FACTORS].prefetch(&self.pairs, comptime![self.kernel.factors.unwrap()]);
        }
    }

    pub fn angles(&self, operands: &Operands, settings: &Settings) -> Angles {
        let (kernel, target) = comptime![(self.kernel, self.share.target)];
        let mut coordinates = Sequence::<u32>::new();
        #[unroll]
        for coordinate in 0..comptime![if kernel.sections.is_some() { 4usize } else { 1 }] {
            let skip = coordinate * settings.coordinate_stride.get(target);
            coordinates.push(operands.inputs[POSITIONS].read_integer(&self.share, skip));
        }
        let factors = if comptime![kernel.factors.is_some()] {
            operands.inputs[FACTORS].read(&self.pairs, comptime![kernel.factors.unwrap()])
        } else {
            Sequence::<f32>::new()
        };
        let mut cosines = Sequence::<f32>::new();
        let mut sines = Sequence::<f32>::new();
        #[unroll]
        for i in 0..comptime![kernel.pairs().len as usize] {
            let position =
                position(&coordinates, self.pairs.first as u32 + comptime![i as u32], comptime![kernel.sections]);
            let angle = if comptime![kernel.factors.is_some()] {
                self.frequencies[i].over(factors[i], target).angle(position, target)
            } else {
                self.frequencies[i].angle(position, target)
            };
            cosines.push(cosine(angle, target) * settings.magnitude);
            sines.push(sine(angle, target) * settings.magnitude);
        }
        Angles { cosines, sines }
    }

    pub fn turned(&self, x: &Sequence<f32>, angles: &Angles) -> Sequence<f32> {
        let (kernel, count) = comptime![(self.kernel, self.kernel.pieces.values())];
        let mut results = Sequence::<f32>::new();
        #[unroll]
        for i in 0..x.len() {
            let (pair, partner, leads) = comptime![if kernel.is_neox() {
                (i, (i + count) % (2 * count), i < count)
            } else {
                (i / 2, i ^ 1, i % 2 == 0)
            }];
            let own = comptime![pair % kernel.pairs().len as usize];
            let across = x[partner] * angles.sines[own];
            let turned = fma(x[i], angles.cosines[own], if leads { -across } else { across });
            results.push(if comptime![i < count] { select(self.turns, turned, x[i]) } else { turned });
        }
        results
    }

    /// To rows that lie `skip` bytes past their places.
    pub fn write(&self, y: &mut Output, skip: usize, wanted: bool, values: &Sequence<f32>) {
        let (form, count) = comptime![(self.kernel.y, self.kernel.pieces.values())];
        let row = y.place.row(&self.first) + skip;
        y.write_at(row, &self.first.only_if(wanted), values, form);
        if comptime![self.kernel.is_neox()] {
            let mut partners = Sequence::<f32>::new();
            #[unroll]
            for index in count..values.len() {
                partners.push(values[index]);
            }
            y.write_at(row, &self.second.only_if(wanted), &partners, form);
        }
    }
}

/// The coordinate that a pair turns by: [`Sections::coordinate`], with no branch.
#[cube]
fn position(coordinates: &Sequence<u32>, pair: u32, #[comptime] sections: Option<Sections>) -> f32 {
    let count = coordinates.len();
    let mut bits = coordinates[comptime![count - 1]];
    if comptime![sections.is_some()] {
        let sections = comptime![sections.unwrap()];
        let place = pair % comptime![sections.period() as u32];
        #[unroll]
        for step in 0..3usize {
            let own = comptime![2 - step];
            let is_own = if comptime![sections.interleaved] {
                place % 3 == comptime![own as u32] && place < comptime![3 * u32::from(sections.pairs[own])]
            } else {
                place < comptime![sections.pairs[..=own].iter().copied().map(u32::from).sum::<u32>()]
            };
            bits = select(is_own, coordinates[own], bits);
        }
    }
    f32::cast_from(i32::reinterpret(bits))
}
