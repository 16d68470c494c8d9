//! The power of two that brings a matrix's weights to the top of f16's range, whatever their size.

use super::decoder::Decoder;
use crate::packed::Layout;
use cubecl::prelude::*;
use kukri_formats::Matrix;

/// Where a product finds its weights' *reach*: the bits of an f32 that bounds their offsets, their dense values,
/// and their scales times [`Layout::scale_reach`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gain {
    Known(u32),
    /// The kernels ahead of the product write the weights, and their reach at this address.
    Surveyed(u64),
}

impl Gain {
    /// One.
    pub const UNIT: Gain = Gain::Known(140 << 23);

    pub fn of(matrix: &Matrix) -> Gain {
        let description = matrix.format().description();
        let scale = description.scale.map_or(1.0, |factor| matrix.factor_bound(factor));
        let offset = description.offset.map_or(0.0, |factor| matrix.factor_bound(factor));
        let reach = match description.dense() {
            Some(weight) => matrix.largest(weight),
            None => (scale * Layout::new(matrix.format()).scale_reach()).max(offset),
        };
        Gain::Known(reach.to_bits())
    }

    /// What the kernel multiplies scales and offsets by, and what it multiplies the sums by to undo that.
    /// A surveyed gain comes on top, with each job.
    pub(super) fn factors(self, decoder: Decoder) -> (f32, f32) {
        let exponent = match self {
            Gain::Known(reach) if decoder.takes_gain() => gain_exponent(reach),
            _ => 0,
        };
        (2f32.powi(exponent), 2f32.powi(decoder.lost_exponent() - exponent))
    }
}

impl Layout {
    /// A scale is stored 2⁹ times larger, and must stay under 2¹⁵.
    pub(crate) fn scale_reach(self) -> f32 {
        256.0 * self.unit()
    }
}

/// Brings a reach to just under 2¹⁴, within limits that keep every factor a normal f32.
#[cube]
pub fn gain_exponent(reach: u32) -> i32 {
    clamp(140 - (reach >> 23) as i32, -70, 40)
}

#[cube]
pub fn power_of_two(exponent: i32) -> f32 {
    f32::reinterpret((127 + exponent) << 23)
}
