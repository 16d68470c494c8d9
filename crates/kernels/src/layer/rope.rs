//! RoPE. A thread takes one *unit*, which is a few pairs or a piece that is only copied, in a few heads of one token.
//!
//! An f32 angle of 100,000 radians is off by 0.004. So frequencies are sums of two floats, in whole turns, and the
//! whole turns of their product with the position are dropped exactly.

use super::Call;
use super::operands::{Form, Input, Operands, Output};
use super::share::{Deal, FEW_VALUES, PLANE, Pattern, Share, TURNS, Walk};
use crate::arguments::{List, arguments};
use crate::target::math::{cosine, reciprocal, sine};
use crate::target::memory::{Count, take_turn};
use crate::target::rounded_product;
use crate::{Launch, Target};
use cubecl::prelude::*;
use kukri_ops::layer::{INPUTS, LayerOp, Pairing, Rotation, Sections};

pub const POSITIONS: usize = 1;
pub const FACTORS: usize = 2;
const PAIR_BITS: usize = Rotation::MAX_PAIRS.ilog2() as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pairing: Pairing,
    sections: Option<Sections>,
    pub(super) x: Form,
    factors: Option<Form>,
    pub(super) y: Form,
    pub(super) units: Pattern,
    /// A piece in each of the thread's heads. With NeoX pairs it has two such.
    pub(super) pieces: Pattern,
}

arguments! {
    /// About 46 bits of a number, as a sum.
    pub struct Double {
        pub high: f32,
        pub low: f32,
    }
}

arguments! {
    pub struct Settings {
        pub heads: u32,
        pub offset: u32,
        pub pairs: u32,
        pub ramp_start: Double,
        pub ramp_slope: Double,
        pub ramp_first: u32,
        pub ramp_len: u32,
        pub magnitude: f32,
        pub coordinate_stride: Count,
    }
}

/// With the ratio of frequencies to the power of 1, 2, 4 and so on.
pub type Arguments = (Settings, List<Double, PAIR_BITS>);

impl From<f64> for Double {
    fn from(value: f64) -> Double {
        Double { high: value as f32, low: (value - f64::from(value as f32)) as f32 }
    }
}

impl Kernel {
    pub fn is_neox(self) -> bool {
        self.pairing == Pairing::Neox
    }

    /// The pairs of a unit, as a share of the factors.
    fn pairs(self) -> Pattern {
        let len = if self.is_neox() { self.pieces.len } else { self.pieces.len / 2 };
        Pattern { walk: Walk::Pieces, len, turns: 1, lanes: 1 }
    }
}

pub fn launch(call: &Call, rotation: &Rotation) -> Launch {
    let (kernel, deal, arguments) = plan(call, rotation, heads_at_once(&call.op), 1);
    call.launch(super::Kernel::Rope(kernel), deal, deal.blocks(kernel.units, kernel.units.threads()), 0, arguments)
}

pub fn heads_at_once(op: &LayerOp) -> u32 {
    if op.rows() * op.columns < FEW_VALUES { 1 } else { TURNS }
}

/// For threads that take `turns` heads each, in groups of at least `least_lanes`.
pub fn plan(call: &Call, rotation: &Rotation, turns: u32, least_lanes: u32) -> (Kernel, Deal, Arguments) {
    let (op, &Rotation { pairing, sections, offset, pairs, ratio, ramp, magnitude, coordinate_stride }) =
        (&call.op, rotation);
    let (run, least_len) = if pairing == Pairing::Neox { (pairs, 1) } else { (2 * pairs, 2) };
    let divides = |len: &u32| [run, offset, op.columns].iter().all(|count| count.is_multiple_of(*len as usize));
    let len = Some(call.piece_len(&[0, INPUTS])).filter(divides).unwrap_or(least_len);
    let pieces = Pattern { walk: Walk::Down, len, turns, lanes: 1 };
    let unit_count = (op.columns - 2 * pairs + run) / len as usize;
    let units = Pattern::single((1 << unit_count.trailing_zeros()).clamp(least_lanes.max(4), PLANE));

    let (x, y) = (call.own_form(0, pieces), call.own_form(INPUTS, pieces));
    let mut kernel = Kernel { pairing, sections, x, factors: None, y, units, pieces };
    kernel.factors = call.form(FACTORS, kernel.pairs());
    let mut lens = op.lens;
    lens[0] = lens[0].div_ceil(turns as usize);
    let deal = Deal::new(lens, unit_count, units);
    let settings = Settings {
        heads: op.lens[0] as u32,
        offset: offset as u32,
        pairs: pairs as u32,
        ramp_start: ramp.start.into(),
        ramp_slope: ramp.slope.into(),
        ramp_first: ramp.first as u32,
        ramp_len: ramp.len as u32,
        magnitude,
        coordinate_stride: (coordinate_stride * size_of::<i32>()).into(),
    };
    let powers = List(std::array::from_fn(|bit| Double::from(ratio.powf((1 << bit).into()))));
    (kernel, deal, (settings, powers))
}

#[cube]
pub fn rope(
    operands: &Operands,
    y: &mut Output,
    arguments: &(Settings, Sequence<Double>),
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    let share = operands.deal.own(comptime![kernel.units], comptime![kernel.units.threads()], target);
    let unit = Unit::new(share, &arguments.0, &arguments.1, kernel);
    take_turn(target);
    let x = unit.read(&operands.inputs[0usize], comptime![kernel.pieces], comptime![kernel.x]);
    let results = unit.turned(&x, &unit.angles(operands, &arguments.0));
    unit.write(y, 0usize, true, &results);
}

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

/// Those of `count` pairs from `first` on, which is a multiple of it. A pair has the same bits for any `count`.
#[cube]
fn frequencies(
    settings: &Settings,
    powers: &Sequence<Double>,
    first: u32,
    #[comptime] count: u32,
    #[comptime] target: Target,
) -> Sequence<Double> {
    let low_bits = comptime![count.ilog2() as usize];
    let mut high = 1f32;
    let mut low = 0f32;
    #[unroll]
    for step in 0..comptime![PAIR_BITS - low_bits] {
        let bit = comptime![PAIR_BITS - 1 - step];
        let product = powers[bit].times(high, low, target);
        let is_set = first & comptime![1u32 << bit] != 0;
        high = select(is_set, product.high, high);
        low = select(is_set, product.low, low);
    }
    let mut frequencies = Sequence::<Double>::new();
    #[unroll]
    for i in 0..count {
        let mut own_high = high;
        let mut own_low = low;
        #[unroll]
        for step in 0..low_bits {
            let bit = comptime![low_bits - 1 - step];
            if comptime![(i >> bit) & 1 == 1] {
                let product = powers[bit].times(own_high, own_low, target);
                own_high = product.high;
                own_low = product.low;
            }
        }
        let steps = min(max(first + i, settings.ramp_first) - settings.ramp_first, settings.ramp_len);
        let ramp = settings.ramp_start.plus(&settings.ramp_slope.times(f32::cast_from(steps), 0f32, target));
        frequencies.push(ramp.times(own_high, own_low, target));
    }
    frequencies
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

#[cube]
impl Double {
    fn times(&self, high: f32, low: f32, #[comptime] target: Target) -> Double {
        let product = rounded_product(self.high, high, target);
        Double { high: product, low: fma(self.low, high, fma(self.high, low, fma(self.high, high, -product))) }
    }

    fn plus(&self, other: &Double) -> Double {
        let sum = self.high + other.high;
        let taken = sum - self.high;
        let lost = (self.high - (sum - taken)) + (other.high - taken);
        Double { high: sum, low: lost + self.low + other.low }
    }

    fn over(&self, divisor: f32, #[comptime] target: Target) -> Double {
        let inverse = reciprocal(divisor, target);
        let high = rounded_product(self.high, inverse, target);
        Double { high, low: rounded_product(fma(-high, divisor, self.high) + self.low, inverse, target) }
    }

    /// What is left of the turns at `position` once the whole ones are dropped.
    fn angle(&self, position: f32, #[comptime] target: Target) -> f32 {
        let turns = self.times(position, 0f32, target);
        turns.high - f32::round(turns.high) + turns.low
    }
}
