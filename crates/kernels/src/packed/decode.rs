//! From a tile's words to codes, scales and offsets: the decoders that every backend shares.

use super::{Field, Layout, Stream};
use crate::target::{Target, pinned, select_bytes, widen};
use cubecl::prelude::*;
use kukri_formats::DType;
use kukri_formats::description::{FloatKind, Integer, Meaning};

/// `bits` bits from `start` on, at the low end of the result; higher bits are left as they come.
#[cube]
pub fn bits_at(words: &Sequence<u32>, #[comptime] start: u32, #[comptime] bits: u32) -> u32 {
    let (word, shift) = comptime![(start as usize / 32, start % 32)];
    let low = words[word] >> shift;
    if comptime![shift + bits > 32] { low | (words[comptime![word + 1]] << comptime![32 - shift]) } else { low }
}

#[cube]
pub fn field_at(words: &Sequence<u32>, #[comptime] start: u32, #[comptime] bits: u32) -> u32 {
    bits_at(words, start, bits) & comptime![(1u32 << bits) - 1]
}

/// The value of a small integer, through a float's mantissa: converters run at a quarter of the rate.
#[cube]
pub fn to_float(stored: u32, #[comptime] step: i32, #[comptime] bias: i32) -> f32 {
    let base = comptime![2f32.powi(23)];
    let spread = stored * comptime![step as u32];
    f32::reinterpret(spread | comptime![base.to_bits()]) - comptime![base + bias as f32]
}

#[cube]
fn integer_at(header: &Sequence<u32>, #[comptime] start: u32, #[comptime] integer: Integer) -> f32 {
    to_float(field_at(header, start, comptime![integer.bits()]), comptime![integer.step()], comptime![integer.bias()])
}

/// As [`FloatKind::decode`]. Higher bits are ignored.
#[cube]
pub fn float_from(bits: u32, #[comptime] kind: FloatKind, #[comptime] target: Target) -> f32 {
    match kind {
        FloatKind::Ieee(dtype) => widen(bits, dtype, target),
        FloatKind::Exponent => {
            let exponent = bits & 0xff;
            f32::reinterpret(select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23))
        }
        FloatKind::UnsignedE4m3 => {
            widen(select((bits & 0xff) == 0x7f, 0u32, (bits & 0x7f) << 7), DType::F16, target) * 256f32
        }
    }
}

/// `times` the scale, or the offset, of one of a quad's two rows in one of a holder's groups.
///
/// It is exact if `times` is a power of two, and `times` where the format has no such factor.
#[cube]
pub fn factor(
    header: &Sequence<u32>,
    times: f32,
    #[comptime] of_offset: bool,
    #[comptime] row: u32,
    #[comptime] group: u32,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) -> f32 {
    let mut result = times;
    if comptime![layout.factor(of_offset).is_some()] {
        let factor = comptime![layout.factor(of_offset).unwrap()];
        let start = comptime![layout.group_start(Field::Float { of_offset }, row, group)];
        let float = float_from(
            bits_at(header, start, comptime![factor.float.bits.bits()]),
            comptime![factor.float.kind],
            target,
        );
        // In this order the groups that share a float share one multiplication.
        result = float * (times * comptime![factor.constant]);
        if comptime![factor.multiplier.is_some()] {
            let start = comptime![layout.group_start(Field::Multiplier { of_offset }, row, group)];
            result *= integer_at(header, start, comptime![factor.multiplier.unwrap()]);
        }
    }
    result
}

/// The zero point of one of a quad's two rows in one of a holder's groups.
#[cube]
pub fn zero_point(
    header: &Sequence<u32>,
    #[comptime] row: u32,
    #[comptime] group: u32,
    #[comptime] layout: Layout,
) -> f32 {
    integer_at(
        header,
        comptime![layout.group_start(Field::Zero, row, group)],
        comptime![layout.description().zero.unwrap()],
    )
}

impl Layout {
    /// The bits of what [`code_pair`] gives.
    pub(crate) fn value_bits(self) -> u32 {
        match self.description().meaning {
            Meaning::Integer | Meaning::Float(_) => self.description().code.bits(),
            Meaning::Trit(_) => 2,
            Meaning::Levels(_) | Meaning::Grid(_) => 8,
        }
    }

    /// What [`code_pair`] gives is a weight's value plus this, over the code's step.
    pub(crate) fn value_bias(self) -> i32 {
        match self.description().meaning {
            Meaning::Integer => self.description().code.bias(),
            Meaning::Levels(_) => 128,
            Meaning::Trit(_) => 1,
            Meaning::Grid(_) | Meaning::Float(_) => 0,
        }
    }

    /// The magnitudes of four levels from `first` on, a byte each.
    fn level_bytes(self, first: usize) -> u32 {
        let Meaning::Levels(levels) = self.description().meaning else { unreachable!("the format has levels") };
        u32::from_le_bytes(std::array::from_fn(|i| levels[first + i].unsigned_abs()))
    }

    fn first_levels_are_negative(self) -> bool {
        matches!(self.description().meaning, Meaning::Levels(levels) if levels[1] < 0)
    }

    /// What brings a lane's trit number `index` to just after the point.
    fn trit_shift(self, index: u32) -> u32 {
        let Meaning::Trit(place) = self.description().meaning else { unreachable!("the format has trits") };
        3u32.pow(place(self.order().column(0, index)))
    }
}

/// The unsigned values of two neighbouring weights, one in each half of the result, `lift` bits up.
///
/// It serves plain integers and levels, whose `codes` are one quarter's. Only the former can be lifted.
#[cube]
pub fn code_pair(
    codes: &Sequence<u32>,
    #[comptime] pair: u32,
    #[comptime] lift: u32,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) -> u32 {
    let mut result = 0u32;
    if comptime![matches!(layout.description().meaning, Meaning::Levels(_))] {
        result = alternate_bytes(level_quad(codes, comptime![pair / 2], layout, target), comptime![pair % 2], target);
    } else {
        #[unroll]
        for index in 0..comptime![layout.planes().len()] {
            let (lowest, width) = comptime![layout.planes()[index]];
            let (word, from) = comptime![layout.plane_position((lowest, width), pair, 0)];
            let to = comptime![lowest + lift];
            let word = codes[comptime![word as usize]];
            let moved = if comptime![from >= to] { word >> comptime![from - to] } else { word << comptime![to - from] };
            result |= moved & comptime![(((1u32 << width) - 1) << to) * 0x1_0001];
        }
    }
    result
}

/// The even or the odd bytes of a word, one in each half of the result.
#[cube]
pub fn alternate_bytes(word: u32, #[comptime] odd: u32, #[comptime] target: Target) -> u32 {
    if comptime![odd == 1] { select_bytes(word, 0u32, 0x4341u32, target) } else { word & 0x00ff_00ff }
}

/// The levels of pairs `2 * quad` and `2 * quad + 1`, plus 128, in the even and the odd bytes.
///
/// A nibble with its top bit set selects zero, so each half of the table answers for its own codes alone.
#[cube]
pub fn level_quad(
    codes: &Sequence<u32>,
    #[comptime] quad: u32,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) -> u32 {
    let (word, shift) = (codes[comptime![quad as usize / 2]], comptime![quad % 2 * 16]);
    let [a, b, c, d] = comptime![[0, 4, 8, 12].map(|first| layout.level_bytes(first))];
    let first = select_bytes(pinned(a, target), b.runtime(), word >> shift, target);
    let last = select_bytes(pinned(c, target), d.runtime(), (word ^ 0x8888_8888u32) >> shift, target);
    if comptime![layout.first_levels_are_negative()] {
        0x8080_8080u32 + last - first
    } else {
        0x8080_8080u32 + first - last
    }
}

/// As [`code_pair`], for trits.
#[cube]
pub fn trit_pair(
    header: &Sequence<u32>,
    #[comptime] quarter: u32,
    #[comptime] pair: u32,
    #[comptime] layout: Layout,
) -> u32 {
    let mut fractions = 0u32;
    #[unroll]
    for half in 0..2u32 {
        let index = comptime![Layout::pair_index(quarter, pair) + half];
        let byte =
            field_at(header, comptime![layout.place(Field::Code).start(pair % 2, layout.code_entry(index))], 8u32);
        fractions += byte * comptime![layout.trit_shift(index) << (16 * half)];
    }
    (((fractions & 0x00ff_00ff) * 3) >> 8) & 0x0003_0003
}

/// One of a pair of dense weights.
#[cube]
pub fn dense_weight(
    codes: &Sequence<u32>,
    #[comptime] pair: u32,
    #[comptime] half: u32,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) -> f32 {
    let (word, shift) = comptime![layout.plane_position(layout.planes()[0], pair, half)];
    float_from(codes[comptime![word as usize]] >> shift, comptime![layout.description().dense().unwrap().kind], target)
}

/// Which holder of a stream serves a quad's `lane`.
#[cube]
pub fn holder(lane: u32, #[comptime] stream: Stream) -> u32 {
    lane / comptime![4 / stream.holders]
}
