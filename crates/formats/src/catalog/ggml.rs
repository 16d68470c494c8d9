//! ggml's quantized types. Their layouts, levels and codebooks are the ggml authors' design.

use super::fields::{bit, f16_at, halved, plain, scaled, stream, unsigned};
use crate::DType;
use crate::description::{Coding, Description, Factor, FloatKind, Grid, Integer, Meaning, Part, Signing};

// Blocks of 32 to 128 plain integers.

const NIBBLES: &[Part] = &[halved::<32>()];
/// Four bytes of fifth bits come before the nibbles.
const FIVE_BITS: &[Part] = &[Part { bits: 4, at: |i| bit(4 + i % 16, i / 16 * 4) }, Part { bits: 1, at: |i| i }];

pub const Q1_0: Description = scaled(128, 18, unsigned(1, 2, stream(1)).coded(Coding::Doubled(1)), f16_at(128, 0));
pub const Q2_0: Description = scaled(64, 18, unsigned(1, 2, stream(2)).less(1), f16_at(64, 0));
pub const Q4_0: Description = scaled(32, 18, unsigned(1, 2, NIBBLES).less(8), f16_at(32, 0));
pub const Q4_1: Description = scaled(32, 20, unsigned(1, 4, NIBBLES), f16_at(32, 0)).plus(f16_at(32, 2));
pub const Q5_0: Description = scaled(32, 22, unsigned(1, 2, FIVE_BITS).less(16), f16_at(32, 0));
pub const Q5_1: Description = scaled(32, 24, unsigned(1, 4, FIVE_BITS), f16_at(32, 0)).plus(f16_at(32, 2));
pub const Q8_0: Description = scaled(32, 34, unsigned(1, 2, stream(8)).coded(Coding::TwosComplement), f16_at(32, 0));

// K types: blocks of 256, whose groups multiply the block's floats by small integers.

/// The `d` of a block of 256.
const fn d(byte: u32) -> Factor {
    f16_at(256, byte)
}

/// Runs of 32 bytes hold two bits each of 128 weights, from byte `START` on.
const fn crumbs<const START: u32>() -> Part {
    Part { bits: 2, at: |i| bit(START + i / 128 * 32 + i % 32, i / 32 % 4 * 2) }
}

/// The first 32 bytes hold one bit each of all the weights.
const TOP_BITS: Part = Part { bits: 1, at: |i| bit(i % 32, i / 32) };

pub const Q2_K: Description = scaled(
    256,
    84,
    unsigned(1, 0, &[crumbs::<16>()]),
    d(80).times(unsigned(16, 0, &[Part { bits: 4, at: |j| 8 * j }])),
)
.plus(d(82).times(unsigned(16, 0, &[Part { bits: 4, at: |j| 8 * j + 4 }])).and(-1.0));

const Q3_SCALES: &[Part] = &[halved::<16>(), Part { bits: 2, at: |j| bit(8 + j % 4, j / 4 * 2) }];

pub const Q3_K: Description = scaled(
    256,
    110,
    unsigned(1, 0, &[crumbs::<32>(), TOP_BITS]).less(4),
    d(108).times(unsigned(16, 96, Q3_SCALES).less(32)),
);

/// Of eight 6-bit scales and eight mins, the last four borrow the top bits of the first four's bytes.
const K_SCALES: &[Part] = &[
    Part { bits: 4, at: |j| if j < 4 { bit(j, 0) } else { bit(4 + j, 0) } },
    Part { bits: 2, at: |j| if j < 4 { bit(j, 4) } else { bit(j - 4, 6) } },
];
const K_MINS: &[Part] = &[
    Part { bits: 4, at: |j| bit(4 + j, if j < 4 { 0 } else { 4 }) },
    Part { bits: 2, at: |j| if j < 4 { bit(4 + j, 4) } else { bit(j, 6) } },
];

const fn with_mins(block_bytes: u32, code: &'static [Part]) -> Description {
    scaled(256, block_bytes, unsigned(1, 16, code), d(0).times(unsigned(32, 4, K_SCALES)))
        .plus(d(2).times(unsigned(32, 4, K_MINS)).and(-1.0))
}

pub const Q4_K: Description = with_mins(144, &[halved::<64>()]);
pub const Q5_K: Description =
    with_mins(176, &[Part { bits: 4, at: |i| bit(32 + i / 64 * 32 + i % 32, i / 32 % 2 * 4) }, TOP_BITS]);

pub const Q6_K: Description = scaled(
    256,
    210,
    unsigned(1, 0, &[halved::<128>(), crumbs::<128>()]).less(32),
    d(208).times(unsigned(16, 192, stream(8)).coded(Coding::TwosComplement)),
);

// Ternary types.

/// The byte that holds a weight, and its place there. Runs of 32, 16 and 4 bytes hold 5, 5 and 4 weights a byte.
const fn trit(i: u32) -> (u32, u32) {
    match i {
        ..160 => (i % 32, i / 32),
        160..240 => (32 + i % 16, (i - 160) / 16),
        _ => (48 + i % 4, (i - 240) / 4),
    }
}

pub const TQ1_0: Description = scaled(256, 54, unsigned(1, 0, &[Part { bits: 8, at: |i| bit(trit(i).0, 0) }]), d(52))
    .read_as(Meaning::Trit(|i| trit(i).1));
pub const TQ2_0: Description = scaled(256, 66, unsigned(1, 0, &[crumbs::<0>()]).less(1), d(64));

// Tables of 16 levels.

const NON_LINEAR: Meaning =
    Meaning::Levels(&[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
/// Twice the values of E2M1, so the scales are halved.
const FP4: Meaning = Meaning::Levels(&[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

pub const IQ4_NL: Description = scaled(32, 18, unsigned(1, 2, NIBBLES), f16_at(32, 0)).read_as(NON_LINEAR);

const IQ4_SCALES: &[Part] = &[Part { bits: 4, at: |j| bit(2, 4 * j) }, Part { bits: 2, at: |j| 2 * j }];

pub const IQ4_XS: Description =
    scaled(256, 136, unsigned(1, 8, NIBBLES), d(0).times(unsigned(32, 2, IQ4_SCALES).less(32))).read_as(NON_LINEAR);

pub const MXFP4: Description =
    scaled(32, 17, unsigned(1, 1, NIBBLES), plain(FloatKind::Exponent, unsigned(32, 0, stream(8)))).read_as(FP4);

pub const NVFP4: Description = scaled(
    64,
    36,
    unsigned(1, 4, &[halved::<16>()]),
    plain(FloatKind::UnsignedE4m3, unsigned(16, 0, stream(8))).and(0.5),
)
.read_as(FP4);

// Grids. Their scales' multipliers are odd numbers.

const fn odd(every: u32, start: u32, parts: &'static [Part]) -> Integer {
    unsigned(every, start, parts).coded(Coding::Doubled(-1))
}

const fn grid(entries: &'static [u8], signing: Signing, signs: Integer) -> Meaning {
    Meaning::Grid(Grid { entries, signs, signing })
}

/// Every `STRIDE` bytes, a word serves 32 weights: four sets of seven signs, then the scale.
const fn word_signs<const STRIDE: u32>(start: u32) -> Integer {
    unsigned(8, start, &[Part { bits: 7, at: |e| bit(e / 4 * STRIDE, e % 4 * 7) }])
}

const fn word_scales<const STRIDE: u32>(start: u32) -> Integer {
    odd(32, start, &[Part { bits: 4, at: |j| bit(j * STRIDE, 28) }])
}

const LOW_BYTE: Part = stream(8)[0];

pub const IQ2_XXS: Description = scaled(
    256,
    66,
    unsigned(8, 2, &[Part { bits: 8, at: |e| bit(e / 4 * 8 + e % 4, 0) }]),
    d(0).times(word_scales::<8>(6)).and(0.125),
)
.read_as(grid(include_bytes!("grids/iq2_xxs.bin"), Signing::Even, word_signs::<8>(6)));

pub const IQ2_XS: Description =
    scaled(256, 74, unsigned(8, 2, &[Part { bits: 9, at: |e| 16 * e }]), d(0).times(odd(16, 66, stream(4))).and(0.125))
        .read_as(grid(
            include_bytes!("grids/iq2_xs.bin"),
            Signing::Even,
            unsigned(8, 2, &[Part { bits: 7, at: |e| 16 * e + 9 }]),
        ));

pub const IQ2_S: Description = scaled(
    256,
    82,
    unsigned(8, 2, &[LOW_BYTE, Part { bits: 2, at: |e| bit(64, 2 * e) }]),
    d(0).times(odd(16, 74, stream(4))).and(0.125),
)
.read_as(grid(include_bytes!("grids/iq2_s.bin"), Signing::Each, unsigned(8, 34, stream(8))));

pub const IQ3_XXS: Description = scaled(256, 98, unsigned(4, 2, stream(8)), d(0).times(word_scales::<4>(66)).and(0.25))
    .read_as(grid(include_bytes!("grids/iq3_xxs.bin"), Signing::Even, word_signs::<4>(66)));

pub const IQ3_S: Description = scaled(
    256,
    110,
    unsigned(4, 2, &[LOW_BYTE, Part { bits: 1, at: |e| bit(64, e) }]),
    d(0).times(odd(32, 106, stream(4))),
)
.read_as(grid(include_bytes!("grids/iq3_s.bin"), Signing::Each, unsigned(8, 74, stream(8))));

const IQ1_ENTRIES: &[u8] = include_bytes!("grids/iq1_s.bin");

pub const IQ1_S: Description = scaled(
    256,
    50,
    unsigned(8, 2, &[LOW_BYTE, Part { bits: 3, at: |e| bit(32 + e / 4 * 2, e % 4 * 3) }]),
    d(0).times(odd(32, 34, &[Part { bits: 3, at: |j| 16 * j + 12 }])).and(0.125),
)
.read_as(grid(IQ1_ENTRIES, Signing::Nudge, unsigned(32, 34, &[Part { bits: 1, at: |j| 16 * j + 15 }])));

/// The top nibbles of the four 16-bit words that hold the multipliers.
const SCATTERED_D: &[Part] = &[
    Part { bits: 4, at: |_| 12 },
    Part { bits: 4, at: |_| 28 },
    Part { bits: 4, at: |_| 44 },
    Part { bits: 4, at: |_| 60 },
];

pub const IQ1_M: Description = scaled(
    256,
    56,
    unsigned(8, 0, &[LOW_BYTE, Part { bits: 3, at: |e| bit(32, 4 * e) }]),
    plain(FloatKind::Ieee(DType::F16), unsigned(256, 48, SCATTERED_D))
        .times(odd(16, 48, &[Part { bits: 3, at: |j| j / 4 * 16 + j % 4 * 3 }]))
        .and(0.125),
)
.read_as(grid(IQ1_ENTRIES, Signing::Nudge, unsigned(8, 32, &[Part { bits: 1, at: |e| 4 * e + 3 }])));
