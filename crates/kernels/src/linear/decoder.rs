//! The constants and the costs of turning one format into one half-precision type. `fragment` has the code.

use crate::Target;
use crate::packed::{Layout, Order};
use kukri_formats::description::{Factor, FloatKind, Meaning};
use kukri_formats::{DType, Format};

/// How one format becomes one half-precision type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Decoder {
    pub layout: Layout,
    pub half: DType,
    steps: Steps,
    pub(super) target: Target,
}

/// How a masked code becomes a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Steps {
    /// One multiply-add centres it and another scales it.
    Two,
    /// One does both to the code as a subnormal. That is exact if the scale times the centre is. With an offset
    /// a rounding as large as the offset's moves the whole group, which only f16 can afford.
    One,
    /// One does both to a level in the mantissa of 1.0, which is exact for scales of few bits.
    OneOverUnity,
}

impl Layout {
    /// What one step of a masked code is worth, in the format's values.
    pub(crate) fn unit(self) -> f32 {
        if self.is_nudged() { 8.0 } else { self.description().code.step() as f32 }
    }
}

/// In a single step a bf16 scale is stored 2⁸⁰ times larger, so that its product with a subnormal is normal.
const BF16_BOOST: i32 = 80;
/// The high byte of 1.0 as an f16, for [`Steps::OneOverUnity`].
pub(super) const UNITY_BYTES: u32 = 0x3c3c_3c3c;

impl Decoder {
    /// For activations of type `x`; f32 is staged as f16. f16 has the range for one step only with `even_scales`.
    pub fn new(layout: Layout, x: DType, even_scales: bool) -> Decoder {
        let (description, half) = (layout.description(), if x == DType::Bf16 { DType::Bf16 } else { DType::F16 });
        let two_steps = Decoder { layout, half, steps: Steps::Two, target: Target::Cuda };
        let is_plain = !description.is_asymmetric() && !layout.is_nudged();
        let is_exact = two_steps.is_signed() || (is_plain && (two_steps.centre() as u32).is_power_of_two());
        let is_short = |scale: Factor| scale.multiplier.is_none() && !matches!(scale.float.kind, FloatKind::Ieee(_));
        let steps = match description.meaning {
            Meaning::Levels(_) if half == DType::F16 && description.scale.is_some_and(is_short) => Steps::OneOverUnity,
            _ if is_exact && (half == DType::Bf16 || even_scales) => Steps::One,
            _ if description.offset.is_some() && half == DType::F16 && even_scales => Steps::One,
            _ => Steps::Two,
        };
        Decoder { steps, ..two_steps }
    }

    /// To f16, whatever the scales.
    pub(crate) fn portable(layout: Layout, target: Target) -> Decoder {
        Decoder { target, ..Decoder::new(layout, DType::F16, false) }
    }

    pub(super) fn steps(self) -> Steps {
        self.steps
    }

    /// The registers that last for a tile.
    pub fn factor_registers(self) -> u32 {
        let header = self.layout.header_streams();
        self.factor_pairs() + if self.layout.order() == Order::Natural { 0 } else { header[0].words() }
    }

    /// The registers that are loaded for a quarter.
    pub fn quarter_registers(self) -> u32 {
        let entries = self.layout.grid().map_or(0, |_| self.layout.quarter_entries() * self.layout.entry_words());
        self.layout.code_words() + entries + if self.shuffles() { self.factor_pairs() } else { 0 }
    }

    /// About how many instructions a warp takes to decode a tile, or as long a wait for shared memory.
    pub fn instructions(self) -> u32 {
        let (description, arithmetic) = (self.layout.description(), if self.steps == Steps::Two { 8 } else { 4 });
        let per_fragment = match description.meaning {
            Meaning::Integer => self.layout.planes().len() as u32 * if self.lift(1) > 0 { 5 } else { 6 } + arithmetic,
            Meaning::Levels(_) => 13 + arithmetic,
            Meaning::Grid(_) if self.layout.is_nudged() => 9 + arithmetic,
            Meaning::Grid(_) => 12 + 3 * self.layout.quarter_entries() / 4 + arithmetic,
            Meaning::Trit(_) => 28 + arithmetic,
            Meaning::Float(dtype) => dtype.size() as u32 * 2 + if self.is_ready() { 0 } else { 12 },
        };
        let multipliers = description.factors().any(|factor| factor.multiplier.is_some());
        16 * per_fragment + self.factor_pairs() * if multipliers { 18 } else { 12 }
    }

    /// The sums come out 2 to this power too small, apart from the gain.
    pub(crate) fn lost_exponent(self) -> i32 {
        match self.steps {
            Steps::Two => 0,
            Steps::One => -self.subnormal_exponent() - self.single_step_boost(),
            Steps::OneOverUnity => 1,
        }
    }

    pub(super) fn is_dense(self) -> bool {
        self.layout.description().dense().is_some()
    }

    /// Whether the weights are fragments as they stand.
    pub(super) fn is_ready(self) -> bool {
        self.layout.format == Format::Dense(self.half)
    }

    /// Dense weights need no gain if they fit the type's range as they are.
    pub(crate) fn takes_gain(self) -> bool {
        !self.is_dense() || (self.half == DType::F16 && !self.is_ready())
    }

    /// Whether the codes are magnitudes, with signs of their own.
    pub(super) fn is_signed(self) -> bool {
        self.layout.grid().is_some() && !self.layout.is_nudged()
    }

    /// The groups whose factors a lane computes.
    pub(super) fn groups(self) -> u32 {
        if self.is_dense() { 0 } else { self.layout.groups_per_quarter() }
    }

    /// Whether a lane needs factors that another holds.
    pub(super) fn shuffles(self) -> bool {
        self.layout.order() == Order::Natural && self.layout.header_streams().iter().any(|stream| stream.holders > 1)
    }

    fn factor_pairs(self) -> u32 {
        self.groups() * (1 + u32::from(self.layout.description().is_asymmetric()))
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

    /// How far up a pair's codes stay. Floats count evenly through the mantissa and the exponent's lowest bit.
    pub(super) fn lift(self, pair: u32) -> u32 {
        match self.layout.description().meaning {
            Meaning::Integer if self.layout.value_bits() + 3 <= self.mantissa_bits() => 4 * (pair % 2),
            Meaning::Grid(_) => self.layout.grid_lift(pair),
            _ => 0,
        }
    }

    /// The masked code that decodes to the rounded offset, or to zero.
    fn centre(self) -> f32 {
        let description = self.layout.description();
        match description.meaning {
            Meaning::Integer => description.centre() as f32 / self.layout.unit(),
            _ if self.layout.is_nudged() => 1.0,
            _ => self.layout.value_bias() as f32,
        }
    }

    /// The exponent of [`Decoder::scale_boost`]. f16 has room for no more than two steps take.
    fn single_step_boost(self) -> i32 {
        if self.half == DType::Bf16 { BF16_BOOST } else { self.mantissa_bits() as i32 - 1 }
    }

    /// A centred code is this many times too small.
    fn shrinkage(self) -> f32 {
        2f32.powi(self.mantissa_bits() as i32 - 1)
    }

    /// What a row's scale is multiplied by before rounding, to make up for the size of what it meets.
    pub(super) fn scale_boost(self, row: u32) -> f32 {
        let single_step = 2f32.powi(self.single_step_boost() - self.lift(row) as i32);
        self.layout.unit() * if self.steps == Steps::One { single_step } else { self.shrinkage() }
    }

    /// What an offset is multiplied by.
    pub(super) fn offset_shrinkage(self) -> f32 {
        2f32.powi(-self.lost_exponent())
    }

    /// The factor, as a pair, that turns masked codes into small floats.
    pub(super) fn widening(self, pair: u32) -> u32 {
        self.pair(2f32.powi(self.max_exponent() - self.lift(pair) as i32))
    }

    /// The term, as a pair, that centres those floats and moves them by `steps`.
    pub(super) fn centring(self, steps: f32) -> u32 {
        self.pair((steps - self.centre()) / self.shrinkage())
    }

    /// Minus the centre, as each row's masked codes would read.
    pub(super) fn negated_centres(self) -> u32 {
        let unity = if self.steps == Steps::OneOverUnity { UNITY_BYTES & 0xff00 } else { 0 };
        let centre = self.centre() as u32 | unity;
        centre << self.lift(0) | centre << (16 + self.lift(1)) | 0x8000_8000
    }

    fn pair(self, value: f32) -> u32 {
        let mut bytes = [0; 2];
        self.half.write(value, &mut bytes);
        u32::from(u16::from_le_bytes(bytes)) * 0x1_0001
    }
}
