//! From a tile in shared memory to the tensor cores' A fragments, for `mma.sync` and wgmma alike.
//!
//! A code masked in place is already a half-precision subnormal, worth the code times a power of two,
//! so it needs no conversion. One fused multiply-add centres it, exactly, and another scales it.
//! bf16 has the range to do both in one, where the format has no offset.

use crate::Target;
use crate::packed::decode::{code_pair, factor, holder};
use crate::packed::{Layout, Stream};
use crate::ptx::*;
use cubecl::prelude::*;
use kukri_formats::{DType, Matrix};

/// How one format becomes one half-precision type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Decoder {
    pub layout: Layout,
    pub half: DType,
}

/// A power of two that brings a matrix's weights to the top of f16's range, whatever their size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gain(i32);

impl Gain {
    /// The gain of a matrix whose scales are near 1.
    pub const UNIT: Gain = Gain(0);

    pub fn of(matrix: &Matrix) -> Gain {
        let description = matrix.format().description();
        let scale = description.scale.map_or(1.0, |factor| matrix.factor_bound(factor));
        let offset = description.offset.map_or(0.0, |factor| matrix.factor_bound(factor));
        // A scale is stored 2⁹ times larger, and an offset must leave room for the codes.
        let room = (2f32.powi(6) / scale).min(2f32.powi(14) / offset);
        // Within these limits every factor below is a normal f32.
        Gain(room.log2().floor().clamp(-70.0, 40.0) as i32)
    }
}

/// In a single step a scale is stored 2⁸⁰ times larger, so that its product with a subnormal is normal.
const SINGLE_STEP_BOOST: i32 = 80;

impl Decoder {
    /// For activations of type `x`; f32 is staged as f16.
    pub fn new(layout: Layout, x: DType) -> Decoder {
        Decoder { layout, half: if x == DType::Bf16 { DType::Bf16 } else { DType::F16 } }
    }

    /// The registers of a tile's [`Factors`].
    pub fn factor_registers(self) -> u32 {
        self.layout.groups_per_quarter() * (1 + u32::from(self.has_offset()))
    }

    /// The registers of a [`Quarter`].
    pub fn quarter_registers(self) -> u32 {
        self.layout.description().code.bits() + self.factor_registers()
    }

    /// About how many instructions a warp takes to decode a tile.
    pub fn instructions(self) -> u32 {
        let planes = self.layout.planes().len() as u32;
        let shifts = if self.lift(1) > 0 { 1 } else { 2 };
        let per_fragment = planes * (4 + shifts) + if self.is_single_step() { 4 } else { 8 };
        let multipliers = self.layout.description().factors().any(|factor| factor.multiplier.is_some());
        16 * per_fragment + self.factor_registers() * if multipliers { 18 } else { 12 }
    }

    /// What the kernel multiplies scales and offsets by, and what it multiplies the sums by to undo that.
    pub fn gains(self, gain: Gain) -> (f32, f32) {
        let lost = if self.is_single_step() { -self.subnormal_exponent() - SINGLE_STEP_BOOST } else { 0 };
        (2f32.powi(gain.0), 2f32.powi(lost - gain.0))
    }

    fn mantissa_bits(self) -> u32 {
        if self.half == DType::F16 { 10 } else { 7 }
    }

    fn max_exponent(self) -> i32 {
        if self.half == DType::F16 { 15 } else { 127 }
    }

    /// The smallest subnormal is 2 to this power.
    fn subnormal_exponent(self) -> i32 {
        1 - self.max_exponent() - self.mantissa_bits() as i32
    }

    /// How far up a row's codes stay. Floats count evenly through the mantissa and the exponent's lowest bit.
    fn lift(self, row: u32) -> u32 {
        if self.layout.description().code.bits() + 3 <= self.mantissa_bits() { 4 * row } else { 0 }
    }

    fn has_offset(self) -> bool {
        self.layout.description().offset.is_some()
    }

    /// The stored code that decodes to the rounded offset. Mid-range keeps that offset, and so its error, small.
    fn centre(self) -> u32 {
        self.layout.description().centre() as u32
    }

    /// One step is exact only if the scale times the centre is.
    fn is_single_step(self) -> bool {
        self.half == DType::Bf16 && !self.has_offset() && self.centre().is_power_of_two()
    }

    /// What a row's scale is multiplied by before rounding, to make up for the size of what it meets.
    fn scale_boost(self, row: u32) -> f32 {
        let single_step = SINGLE_STEP_BOOST - self.lift(row) as i32;
        2f32.powi(if self.is_single_step() { single_step } else { self.mantissa_bits() as i32 - 1 })
    }

    /// The factor and the term, as pairs, that turn a row's masked codes into small centred floats.
    fn centring(self, row: u32) -> (u32, u32) {
        let factor = 2f32.powi(self.max_exponent() - self.lift(row) as i32);
        let term = -(self.centre() as f32) / self.scale_boost(row);
        (self.pair([factor; 2]), self.pair([term; 2]))
    }

    /// Minus the centre, as each row's masked codes would read.
    fn negated_centres(self) -> u32 {
        self.centre() << self.lift(0) | self.centre() << (16 + self.lift(1)) | 0x8000_8000
    }

    fn pair(self, values: [f32; 2]) -> u32 {
        let mut bytes = [0; 4];
        self.half.write(values[0], &mut bytes);
        self.half.write(values[1], &mut bytes[2..]);
        u32::from_le_bytes(bytes)
    }
}

/// The scales and offsets of this lane's quarter of a tile: for each group, a pair for the quad's two rows.
#[derive(CubeType)]
pub struct Factors {
    scales: Sequence<u32>,
    offsets: Sequence<u32>,
}

#[cube]
fn load_stream(words: &mut Sequence<u32>, start: u32, #[comptime] stream: Stream) {
    #[unroll]
    for index in 0..comptime![stream.loads().len()] {
        let (offset, bytes) = comptime![stream.loads()[index]];
        load_words::<u32>(words, start + holder(lane_index(), stream) * bytes + offset, bytes);
    }
}

/// Computes the factors in f32, so that each is rounded once.
#[cube]
pub fn load_factors(tile: u32, gain: f32, #[comptime] decoder: Decoder) -> Factors {
    let (layout, half) = comptime![(decoder.layout, decoder.half)];
    let mut header = Sequence::<u32>::new();
    #[unroll]
    for stream in 0..comptime![layout.header_streams().len()] {
        load_stream(&mut header, tile, comptime![layout.header_streams()[stream]]);
    }
    let mut factors = Factors { scales: Sequence::new(), offsets: Sequence::new() };
    #[unroll]
    for group in 0..comptime![layout.groups_per_quarter()] {
        let mut scales = Sequence::<f32>::new();
        let mut offsets = Sequence::<f32>::new();
        #[unroll]
        for row in 0..2u32 {
            let scale = factor(&header, false, row, group, layout, Target::Cuda);
            scales.push(scale * (gain * comptime![decoder.scale_boost(row)]));
            if comptime![decoder.has_offset()] {
                let mut offset = factor(&header, true, row, group, layout, Target::Cuda);
                let recentring = comptime![decoder.centre() as f32 - layout.description().code.bias() as f32];
                if comptime![recentring != 0.0] {
                    offset = fma(scale, recentring.runtime(), offset);
                }
                offsets.push(offset * gain);
            }
        }
        factors.scales.push(narrow_pair(scales[0usize], scales[1usize], half));
        if comptime![decoder.has_offset()] {
            factors.offsets.push(narrow_pair(offsets[0usize], offsets[1usize], half));
        }
    }
    factors
}

/// What a lane needs for one quarter of a tile. Loading it apart from decoding lets a kernel load ahead.
#[derive(CubeType)]
pub struct Quarter {
    codes: Sequence<u32>,
    factors: Factors,
}

#[cube]
pub fn load_quarter(tile: u32, factors: &Factors, #[comptime] quarter: u32, #[comptime] decoder: Decoder) -> Quarter {
    let layout = comptime![decoder.layout];
    let mut codes = Sequence::<u32>::new();
    load_stream(&mut codes, tile + comptime![quarter * layout.quarter_bytes()], comptime![layout.code_stream()]);
    let mut own = Factors { scales: Sequence::new(), offsets: Sequence::new() };
    #[unroll]
    for group in 0..comptime![layout.groups_per_quarter() as usize] {
        own.scales.push(shuffle(factors.scales[group], quarter, 4u32));
        if comptime![decoder.has_offset()] {
            own.offsets.push(shuffle(factors.offsets[group], quarter, 4u32));
        }
    }
    Quarter { codes, factors: own }
}

/// A quarter's four fragments.
#[cube]
pub fn decode(quarter: &Quarter, #[comptime] decoder: Decoder) -> Sequence<U32x4> {
    let (layout, half) = comptime![(decoder.layout, decoder.half)];
    let groups = comptime![layout.groups_per_quarter() as usize];
    let mut fragments = Sequence::<U32x4>::new();
    #[unroll]
    for group in 0..groups {
        let scales = quarter.factors.scales[group];
        let mut offsets = 0u32;
        if comptime![decoder.has_offset()] {
            offsets = quarter.factors.offsets[group];
        } else if comptime![decoder.is_single_step()] {
            offsets = mul_pairs(scales, comptime![decoder.negated_centres()], half);
        }
        #[unroll]
        for step in comptime![group * 4 / groups]..comptime![(group + 1) * 4 / groups] {
            let mut fragment = U32x4::empty();
            #[unroll]
            for register in 0..4usize {
                let (pair, row) = comptime![((step * 4 + register) as u32, register as u32 % 2)];
                let masked = code_pair(&quarter.codes, pair, comptime![decoder.lift(row)], layout);
                fragment.insert(register, to_weights(masked, splat(scales, row), splat(offsets, row), row, decoder));
            }
            fragments.push(fragment);
        }
    }
    fragments
}

#[cube]
fn to_weights(masked: u32, scale: u32, offset: u32, #[comptime] row: u32, #[comptime] decoder: Decoder) -> u32 {
    let half = comptime![decoder.half];
    if comptime![decoder.is_single_step()] {
        fma_pairs(masked, scale, offset, half)
    } else {
        let (factor, term) = comptime![decoder.centring(row)];
        let centred = fma_pairs(masked, factor, term, half);
        if comptime![decoder.has_offset()] {
            fma_pairs(centred, scale, offset, half)
        } else {
            mul_pairs(centred, scale, half)
        }
    }
}
