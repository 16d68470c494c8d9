//! The formats with parameters, whose groups are their factors and then a stream of codes.

use super::fields::{float, stream, unscaled, unsigned};
use crate::description::{Coding, Description, Home};
use crate::{DType, Error, Result};

/// Signed 4-bit codes, two to a byte, the low nibble first.
///
/// A group is its scale, then its zero, where the mode has them, then its codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Int4 {
    /// What each group stores beside its codes.
    pub mode: Int4Mode,
    /// The weights that share those.
    pub group: Group,
    /// The type of the scales and zeros.
    pub scales: DType,
}

/// How an [`Int4`] code `q` becomes a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Int4Mode {
    /// Mode 0: `q`.
    Plain,
    /// Mode 1: `q * scale`.
    Scaled,
    /// Mode 2: `q * scale + zero`.
    Affine,
}

/// What GPTQ, AWQ, compressed-tensors and MLX weights load into: unsigned codes in one stream, the lowest bits first.
///
/// A group is its scale, then its zero point or its bias, if it has one, then its codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Affine {
    /// The width of a code.
    pub bits: Bits,
    /// The weights that share a scale.
    pub group: Group,
    /// The type of the scales and biases.
    pub scales: DType,
    /// What moves the codes off zero.
    pub shift: Shift,
}

/// The width of an [`Affine`] code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Bits {
    Two = 2,
    Three = 3,
    Four = 4,
    Five = 5,
    Six = 6,
    Eight = 8,
}

/// How an [`Affine`] group places its codes about zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shift {
    /// `(q - 2^(bits - 1)) * scale`.
    Symmetric,
    /// `(q - zero) * scale`. The zero point takes a byte.
    ZeroPoint,
    /// `q * scale + bias`.
    Bias,
}

/// The weights that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Group {
    Of32,
    Of64,
    Of128,
    /// A whole row, whose length is a multiple of 32.
    Row,
}

impl Int4Mode {
    /// Every mode, in the order of their numbers.
    pub const ALL: [Int4Mode; 3] = [Int4Mode::Plain, Int4Mode::Scaled, Int4Mode::Affine];
}

impl Bits {
    /// Every width, the narrowest first.
    pub const ALL: [Bits; 6] = [Bits::Two, Bits::Three, Bits::Four, Bits::Five, Bits::Six, Bits::Eight];

    /// Fails for a width that is not among [`Bits::ALL`].
    pub fn new(bits: u32) -> Result<Bits> {
        let unknown =
            || Error::UnknownName { what: "width of code", name: bits.to_string(), known: "2, 3, 4, 5, 6, 8".into() };
        Bits::ALL.into_iter().find(|&known| known as u32 == bits).ok_or_else(unknown)
    }
}

impl Shift {
    /// Every kind of shift.
    pub const ALL: [Shift; 3] = [Shift::Symmetric, Shift::ZeroPoint, Shift::Bias];
}

impl Group {
    /// Every size, the smallest first.
    pub const ALL: [Group; 4] = [Group::Of32, Group::Of64, Group::Of128, Group::Row];

    /// The weights in a block, and where its factors are.
    const fn block(self) -> (u32, Home) {
        match self {
            Group::Of32 => (32, Home::Block),
            Group::Of64 => (64, Home::Block),
            Group::Of128 => (128, Home::Block),
            Group::Row => (32, Home::RowHeader),
        }
    }

    /// Unscaled codes of `bits` bits, after `factor_bytes` in their home.
    const fn codes(self, bits: u32, coding: Coding, factor_bytes: u32) -> Description {
        let (block_len, home) = self.block();
        let (row_header_bytes, start) = if matches!(home, Home::Block) { (0, factor_bytes) } else { (factor_bytes, 0) };
        let code = unsigned(1, start, stream(bits)).coded(coding);
        Description { row_header_bytes, ..unscaled(block_len, start + block_len * bits / 8, code) }
    }
}

/// Mode 1 in groups of 128, with f16 scales.
impl Default for Int4 {
    fn default() -> Int4 {
        Int4 { mode: Int4Mode::Scaled, group: Group::Of128, scales: DType::F16 }
    }
}

/// As AWQ usually is: 4 bits with zero points, in groups of 128, with f16 scales.
impl Default for Affine {
    fn default() -> Affine {
        Affine { bits: Bits::Four, group: Group::Of128, scales: DType::F16, shift: Shift::ZeroPoint }
    }
}

impl Int4 {
    pub(super) const fn description(self) -> Description {
        let ((len, home), size) = (self.group.block(), self.scales.size() as u32);
        let (scale, zero) = (float(self.scales, home, len, 0), float(self.scales, home, len, size));
        let (scale, offset, factor_bytes) = match self.mode {
            Int4Mode::Plain => (None, None, 0),
            Int4Mode::Scaled => (Some(scale), None, size),
            Int4Mode::Affine => (Some(scale), Some(zero), 2 * size),
        };
        Description { scale, offset, ..self.group.codes(4, Coding::TwosComplement, factor_bytes) }
    }
}

impl Affine {
    pub(super) const fn description(self) -> Description {
        let ((len, home), size, bits) = (self.group.block(), self.scales.size() as u32, self.bits as u32);
        let (bias, zero, offset, factor_bytes) = match self.shift {
            Shift::Symmetric => (1 << (bits - 1), None, None, size),
            Shift::ZeroPoint => (0, Some(unsigned(len, size, stream(8)).kept_in(home)), None, size + 1),
            Shift::Bias => (0, None, Some(float(self.scales, home, len, size)), 2 * size),
        };
        let scale = Some(float(self.scales, home, len, 0));
        Description { zero, scale, offset, ..self.group.codes(bits, Coding::Biased(bias), factor_bytes) }
    }
}
