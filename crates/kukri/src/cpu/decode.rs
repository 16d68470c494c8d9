//! Walks a panel and hands each chunk's codes, scales and offsets to a kernel.

use super::codes::{ChunkWords, Codes};
use super::layout::{CHUNK, FactorLayout, Integers, Layout, MAX_GROUPS_PER_CHUNK, QUADS, SPAN, Span};
use super::simd::{Simd, Word, vectorized};
use crate::DType;
use kukri_formats::description::{FloatKind, Home};

/// In words. On Zen 3, 2 KiB read 13% faster than 512 bytes.
const PREFETCH_DISTANCE: usize = 64;
const WORDS_PER_CACHE_LINE: usize = 64 / size_of::<Word>();
const MAX_GROUPS_PER_SPAN: usize = MAX_GROUPS_PER_CHUNK * SPAN / CHUNK;

/// [`LANES`](super::simd::LANES) packed rows. A matrix's last panel is padded with rows whose results are dropped.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    pub layout: &'a Layout,
    pub words: &'a [Word],
    pub columns: usize,
}

/// 32 columns of a panel. A weight is `(code - zero) * scale + offset`, with those of its group.
pub struct Chunk<S: Simd, const GROUPS: usize> {
    /// See [`Codes::read`].
    pub codes: [S::Ints; QUADS],
    pub zeros: [S::Floats; GROUPS],
    pub scales: [S::Floats; GROUPS],
    pub offsets: [S::Floats; GROUPS],
}

/// What becomes of a format's zero points.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ZeroPoints {
    Kept,
    /// They become offsets, which rounds differently, and leaves [`Codes::zero`] as every group's zero.
    Folded,
}

/// The numbers of each group of a span.
struct Factors<S: Simd> {
    zeros: [S::Floats; MAX_GROUPS_PER_SPAN],
    scales: [S::Floats; MAX_GROUPS_PER_SPAN],
    offsets: [S::Floats; MAX_GROUPS_PER_SPAN],
}

/// Calls `visit` on each chunk from left to right. `GROUPS` is that of the panel's layout.
#[inline(always)]
pub fn for_each_chunk<S: Simd, C: Codes, const GROUPS: usize>(
    simd: S,
    codes: &C,
    panel: Panel,
    zero_points: ZeroPoints,
    mut visit: impl FnMut(Chunk<S, GROUPS>),
) {
    let (layout, code_zero) = (panel.layout, simd.splat(codes.zero() as f32));
    // These stand in a format that lacks one. Adding -0.0 changes no value, not even the sign of a zero.
    let mut factors = Factors::<S> {
        zeros: [simd.splat(0.0); MAX_GROUPS_PER_SPAN],
        scales: [simd.splat(1.0); MAX_GROUPS_PER_SPAN],
        offsets: [simd.splat(-0.0); MAX_GROUPS_PER_SPAN],
    };
    let (header, pairs) = panel.words.split_at(layout.header.packed_words());
    let mut chunks_left = panel.columns / CHUNK;
    for pair in pairs.chunks(layout.pair.packed_words()) {
        for (half, span) in layout.spans.iter().enumerate().take(chunks_left.div_ceil(SPAN / CHUNK)) {
            let count = chunks_left.min(SPAN / CHUNK);
            chunks_left -= count;
            factors.read(simd, span, [header, pair], count * GROUPS, zero_points);
            for chunk in 0..count {
                let own = &pair[span.chunks[chunk]..][..C::WORDS];
                // A short chunk may have a word or two more behind its own.
                prefetch_beyond(simd, own.as_ptr(), C::WORDS.max(3));
                let mut zeros = factors.zeros.as_chunks().0[chunk];
                for zero in &mut zeros {
                    *zero = if zero_points == ZeroPoints::Kept { simd.add(*zero, code_zero) } else { code_zero };
                }
                visit(Chunk {
                    codes: codes.read(simd, ChunkWords { own, pair, index: half * SPAN / CHUNK + chunk }),
                    zeros,
                    scales: factors.scales.as_chunks().0[chunk],
                    offsets: factors.offsets.as_chunks().0[chunk],
                });
            }
        }
    }
}

/// Asks for the `len` words that lie some way after `start`.
#[inline(always)]
pub fn prefetch_beyond<S: Simd>(simd: S, start: *const Word, len: usize) {
    for line in 0..len.div_ceil(WORDS_PER_CACHE_LINE) {
        simd.prefetch(start.wrapping_add(PREFETCH_DISTANCE + line * WORDS_PER_CACHE_LINE));
    }
}

/// A panel's header, and one of its pairs.
type Homes<'a> = [&'a [Word]; 2];

#[inline(always)]
fn words_in<'a>([header, pair]: Homes<'a>, home: Home) -> &'a [Word] {
    if home == Home::Block { pair } else { header }
}

impl<S: Simd> Factors<S> {
    /// Fills in the first `groups` groups. It is all data, so one copy serves every family.
    #[inline(never)]
    fn read(&mut self, simd: S, span: &Span, homes: Homes, groups: usize, zero_points: ZeroPoints) {
        vectorized!(simd, {
            let start = homes[1].as_ptr().wrapping_add(span.first_word);
            prefetch_beyond(simd, start, span.chunks[0] - span.first_word);
            if let Some(scale) = &span.scale {
                read_factor(simd, scale, homes, &mut self.scales[..groups]);
            }
            if let Some(offset) = &span.offset {
                read_factor(simd, offset, homes, &mut self.offsets[..groups]);
            }
            if let Some(zero) = &span.zero {
                for group in 0..groups {
                    self.zeros[group] = integer(simd, zero, homes, group);
                    if zero_points == ZeroPoints::Folded {
                        self.offsets[group] =
                            simd.sub(simd.splat(0.0), simd.mul(self.zeros[group], self.scales[group]));
                    }
                }
            }
        })
    }
}

#[inline(always)]
fn read_factor<S: Simd>(simd: S, factor: &FactorLayout, homes: Homes, groups: &mut [S::Floats]) {
    // Each arm is a loop for its own kind.
    match factor.kind {
        FloatKind::Ieee(DType::F16) => read_floats(simd, FloatKind::Ieee(DType::F16), factor, homes, groups),
        FloatKind::Exponent => read_floats(simd, FloatKind::Exponent, factor, homes, groups),
        FloatKind::UnsignedE4m3 => read_floats(simd, FloatKind::UnsignedE4m3, factor, homes, groups),
        kind @ FloatKind::Ieee(_) => read_floats(simd, kind, factor, homes, groups),
    }
}

#[inline(always)]
fn read_floats<S: Simd>(simd: S, kind: FloatKind, factor: &FactorLayout, homes: Homes, groups: &mut [S::Floats]) {
    let (words, constant) = (words_in(homes, factor.home), simd.splat(factor.constant));
    if factor.groups_per_float == 1 && factor.multipliers.is_none() {
        for (group, field) in groups.iter_mut().zip(&factor.floats) {
            *group = simd.mul(float(simd, kind, field.read(simd, words)), constant);
        }
        return;
    }
    for (index, field) in factor.floats.iter().enumerate() {
        let shared = simd.mul(float(simd, kind, field.read(simd, words)), constant);
        for group in index * factor.groups_per_float..groups.len().min((index + 1) * factor.groups_per_float) {
            groups[group] = match &factor.multipliers {
                Some(multipliers) => simd.mul(shared, integer(simd, multipliers, homes, group)),
                None => shared,
            };
        }
    }
}

#[inline(always)]
fn integer<S: Simd>(simd: S, integers: &Integers, homes: Homes, group: usize) -> S::Floats {
    let bits = integers.fields[group].read(simd, words_in(homes, integers.home));
    let number = simd.to_floats(simd.and(bits, simd.splat_int(integers.mask)));
    simd.mul_add(number, simd.splat(integers.step), simd.splat(-integers.bias))
}

/// [`FloatKind::decode`] of each lane's low bits.
#[inline(always)]
fn float<S: Simd>(simd: S, kind: FloatKind, bits: S::Ints) -> S::Floats {
    let byte = simd.and(bits, simd.splat_int(0xff));
    match kind {
        FloatKind::Ieee(dtype) => ieee(simd, dtype, bits),
        FloatKind::Exponent => {
            // 2^(e - 128) may be subnormal, but 2^(h - 64) is not for either half h of e.
            let (half, bias) = (simd.shift_right(byte, 1), simd.splat_int((64 - 127i32) as u32));
            let [low, high] = [simd.sub_ints(half, bias), simd.sub_ints(simd.sub_ints(byte, half), bias)];
            simd.mul(simd.f32_bits(simd.shift_left(low, 23)), simd.f32_bits(simd.shift_left(high, 23)))
        }
        FloatKind::UnsignedE4m3 => {
            // Negating any byte but zero sets the high half, so this keeps the magnitude unless the byte is 0x7f.
            let negated = simd.sub_ints(simd.splat_int(0), simd.xor(byte, simd.splat_int(0x7f)));
            let magnitude = simd.and(byte, simd.shift_right(negated, 25));
            simd.mul(simd.f16_bits(simd.shift_left(magnitude, 7)), simd.splat(256.0))
        }
    }
}

/// The float in each lane's low bits.
#[inline(always)]
pub fn ieee<S: Simd>(simd: S, dtype: DType, bits: S::Ints) -> S::Floats {
    match dtype {
        DType::F16 => simd.f16_bits(bits),
        DType::Bf16 => simd.f32_bits(simd.shift_left(bits, 16)),
        DType::F32 => simd.f32_bits(bits),
    }
}
