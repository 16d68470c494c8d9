//! An f32 angle of 100,000 radians is off by 0.004. So frequencies are sums of two floats, in whole turns, and the
//! whole turns of their product with the position are dropped exactly.

use super::{PAIR_BITS, Settings};
use crate::arguments::arguments;
use crate::target::math::reciprocal;
use crate::target::{Target, as_computed, product_less, rounded_product};
use cubecl::prelude::*;

arguments! {
    /// About 46 bits of a number, as a sum.
    pub struct Double {
        pub high: f32,
        pub low: f32,
    }
}

impl From<f64> for Double {
    fn from(value: f64) -> Double {
        Double { high: value as f32, low: (value - f64::from(value as f32)) as f32 }
    }
}

/// Those of `count` pairs from `first` on, which is a multiple of it. A pair has the same bits for any `count`.
#[cube]
pub fn frequencies(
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
        let ramp = settings.ramp_start.plus(&settings.ramp_slope.times(f32::cast_from(steps), 0f32, target), target);
        frequencies.push(ramp.times(own_high, own_low, target));
    }
    frequencies
}

#[cube]
impl Double {
    fn times(&self, high: f32, low: f32, #[comptime] target: Target) -> Double {
        let product = rounded_product(self.high, high, target);
        Double {
            high: product,
            low: fma(self.low, high, fma(self.high, low, product_less(self.high, high, product, target))),
        }
    }

    fn plus(&self, other: &Double, #[comptime] target: Target) -> Double {
        let sum = as_computed(self.high + other.high, target);
        let taken = as_computed(sum - self.high, target);
        let own = as_computed(self.high - as_computed(sum - taken, target), target);
        let lost = own + as_computed(other.high - taken, target);
        Double { high: sum, low: lost + self.low + other.low }
    }

    pub fn over(&self, divisor: f32, #[comptime] target: Target) -> Double {
        let inverse = reciprocal(divisor, target);
        let high = rounded_product(self.high, inverse, target);
        Double {
            high,
            low: rounded_product(product_less(-high, divisor, -self.high, target) + self.low, inverse, target),
        }
    }

    /// What is left of the turns at `position` once the whole ones are dropped.
    pub fn angle(&self, position: f32, #[comptime] target: Target) -> f32 {
        let turns = self.times(position, 0f32, target);
        as_computed(turns.high - f32::round(turns.high), target) + turns.low
    }
}
