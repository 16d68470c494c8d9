//! The power of two that brings a matrix's weights to the top of f16's range, whatever their size.

use super::decoder::Decoder;
use crate::Target;
use crate::packed::decode::{bits_at, dense_weight, float_from};
use crate::packed::gather::Share;
use crate::packed::{Field, Layout};
use cubecl::prelude::*;

/// The biased exponent that a gain gives the reach.
const TOP: i32 = 140;

/// Where a product finds its weights' *reach*: the bits of an f32 that bounds their offsets, their dense values,
/// and their scales times [`Layout::scale_reach`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gain {
    /// `least` is the lowest reach of any tile that is not all zeros.
    Known { reach: u32, least: u32 },
    /// The kernels ahead of the product write the weights, and their reach at this address.
    Surveyed(u64),
}

impl Gain {
    /// One.
    pub fn unit(even_scales: bool) -> Gain {
        const REACH: u32 = (TOP as u32) << 23;
        Gain::Known { reach: REACH, least: if even_scales { REACH } else { 0 } }
    }

    /// From the two words that packing raises.
    pub fn packed([reach, inverted_least]: [u32; 2]) -> Gain {
        Gain::Known { reach, least: !inverted_least }
    }

    /// Whether no tile's scales lie so far below the largest that a single step would leave f16 too few bits.
    ///
    /// The smallest tile's weights are then rounded by about 1e-4 of their size.
    pub(super) fn has_even_scales(self, layout: Layout) -> bool {
        let (Gain::Known { reach, least }, Some(magnitude)) = (self, layout.description().magnitude()) else {
            return false;
        };
        let is_at_the_top = gain_exponent(reach) == TOP - (reach >> 23) as i32;
        is_at_the_top && f32::from_bits(reach) <= f32::from_bits(least) * 2.0 * magnitude as f32 / layout.unit()
    }

    /// What the kernel multiplies scales and offsets by, and what it multiplies the sums by to undo that.
    /// A surveyed gain comes on top, with each job.
    pub(super) fn factors(self, decoder: Decoder) -> (f32, f32) {
        let exponent = match self {
            Gain::Known { reach, .. } if decoder.takes_gain() => gain_exponent(reach),
            _ => 0,
        };
        (2f32.powi(exponent), 2f32.powi(decoder.lost_exponent() - exponent))
    }
}

impl Layout {
    /// A scale is stored 2⁹ times larger, and must stay under 2¹⁵.
    pub fn scale_reach(self) -> f32 {
        256.0 * self.unit()
    }

    /// Whether the share holds floats.
    pub(crate) fn sets_reach(self, share: Share) -> bool {
        (share == Share::Header) == self.description().dense().is_none()
    }
}

/// The reach of a lane's words of a share that [`Layout::sets_reach`]. Floats that are not finite do not count.
#[cube]
pub fn reach_of(words: &Sequence<u32>, #[comptime] layout: Layout, #[comptime] target: Target) -> u32 {
    let mut reach = 0u32;
    if comptime![layout.description().dense().is_some()] {
        #[unroll]
        for index in 0..32u32 {
            let weight = dense_weight(words, comptime![index / 2], comptime![index % 2], layout, target);
            reach = max(reach, finite_magnitude(weight));
        }
    } else {
        reach = u32::reinterpret(factor_bound(words, false, layout, target) * comptime![layout.scale_reach()]);
        if comptime![layout.description().offset.is_some()] {
            reach = max(reach, u32::reinterpret(factor_bound(words, true, layout, target)));
        }
    }
    reach
}

/// A bound on the header's scales, or on its offsets, from their floats alone.
#[cube]
fn factor_bound(
    header: &Sequence<u32>,
    #[comptime] of_offset: bool,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) -> f32 {
    let mut bound = 1f32;
    if comptime![layout.factor(of_offset).is_some()] {
        let (factor, place) = comptime![(layout.factor(of_offset).unwrap(), layout.place(Field::Float { of_offset }))];
        let mut largest = 0u32;
        #[unroll]
        for index in 0..comptime![2 * place.entries] {
            let bits = bits_at(header, comptime![place.start(index % 2, index / 2)], comptime![place.integer.bits()]);
            largest = max(largest, finite_magnitude(float_from(bits, comptime![factor.float.kind], target)));
        }
        bound = f32::reinterpret(largest) * comptime![factor.reach()];
    }
    bound
}

/// As bits, which order as the magnitudes do.
#[cube]
fn finite_magnitude(value: f32) -> u32 {
    let bits = u32::reinterpret(value) & 0x7fff_ffff;
    select(bits < 0x7f80_0000, bits, 0u32)
}

/// Brings a reach to just under 2¹⁴, within limits that keep every factor a normal f32.
#[cube]
pub fn gain_exponent(reach: u32) -> i32 {
    clamp(TOP - (reach >> 23) as i32, -70, 40)
}

#[cube]
pub fn power_of_two(exponent: i32) -> f32 {
    f32::reinterpret((127 + exponent) << 23)
}
