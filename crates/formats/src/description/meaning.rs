//! From a code to a weight's value before scaling. Each meaning is a family of formats, with its own decoders.

use super::{Block, Description, FloatKind, Integer};
use crate::DType;

/// What a code stands for. Except for `Float`, the value is an integer that fits an `i8` or a `u8`.
#[derive(Clone, Copy, Debug)]
pub enum Meaning {
    /// The code's own value.
    Integer,
    /// One of 16 levels. The first eight have one sign and the last eight the other, apart from zeros.
    Levels(&'static [i8; 16]),
    /// An entry of a codebook, which gives the values of all the weights that share the code.
    Grid(Grid),
    /// A digit in base 3, less one. The code is a byte that several weights share, read as a fraction of 256,
    /// and this gives a weight's place after the point, from 0.
    Trit(fn(u32) -> u32),
    /// The bits of a dense weight.
    Float(DType),
}

/// A codebook, each of whose entries stands for several weights.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// For each code, a number below 64 for each of its 4 or 8 weights.
    pub entries: &'static [u8],
    /// Where the sign bits lie.
    pub signs: Integer,
    /// What they do.
    pub signing: Signing,
}

/// How a grid's sign bits act on an entry's number `e`. A set bit is a minus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signing {
    /// Eight bits for eight weights, the first lowest: `±e`.
    Each,
    /// Seven such bits. The eighth makes the count of minus signs even.
    Even,
    /// One bit for all the weights that share it: `8 (e - 1) ± 1`.
    Nudge,
}

impl Description {
    /// The value of the block's weight number `weight`.
    #[inline]
    pub fn value(&self, block: Block, weight: u32) -> f32 {
        let bits = || self.code.read_bits(block, weight);
        match self.meaning {
            Meaning::Integer => self.code.read(block, weight) as f32,
            Meaning::Levels(levels) => levels[bits() as usize].into(),
            Meaning::Grid(grid) => {
                let number = grid.entries[(bits() * self.code.every + weight % self.code.every) as usize];
                grid.signing.apply(number, grid.signs.read_bits(block, weight), weight).into()
            }
            Meaning::Trit(place) => (bits() * 3u32.pow(place(weight)) % 256 * 3 / 256) as f32 - 1.0,
            Meaning::Float(dtype) => FloatKind::Ieee(dtype).decode(bits()),
        }
    }

    /// The largest magnitude of a value less its zero. Dense weights have no such bound.
    pub fn magnitude(&self) -> Option<u32> {
        match self.meaning {
            Meaning::Integer => Some(self.code.magnitude()),
            Meaning::Levels(levels) => levels.iter().map(|level| level.unsigned_abs().into()).max(),
            Meaning::Grid(Grid { signing: Signing::Nudge, .. }) => Some(9),
            Meaning::Grid(grid) => grid.entries.iter().map(|&number| number.into()).max(),
            Meaning::Trit(_) => Some(1),
            Meaning::Float(_) => None,
        }
    }
}

impl Signing {
    /// The value of the block's weight number `weight`, whose entry holds `number`.
    #[inline]
    pub fn apply(self, number: u8, signs: u32, weight: u32) -> i8 {
        let sign = |signs: u32| 1 - 2 * (signs & 1) as i8;
        match self {
            Signing::Each => number as i8 * sign(signs >> (weight % 8)),
            Signing::Even => Signing::Each.apply(number, signs | signs.count_ones() << 7, weight),
            Signing::Nudge => 8 * (number as i8 - 1) + sign(signs),
        }
    }
}
