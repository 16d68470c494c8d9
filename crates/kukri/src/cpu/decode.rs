//! Walks a panel and hands each chunk's codes, scales and offsets to a kernel. Only this file reads packed words.

use super::layout::{CHUNK, FactorLayout, Field, Multipliers, Plane, QUADS, SPAN, planes};
use super::packed::Panel;
use super::simd::{Simd, Word};
use crate::DType;
use kukri_formats::description::Home;

/// In words. On Zen 3, 2 KiB read 13% faster than 512 bytes.
const PREFETCH_DISTANCE: usize = 64;
const WORDS_PER_CACHE_LINE: usize = 64 / size_of::<Word>();

/// 32 columns of a panel. A weight is `(code - zero) * scale + offset`, with those of its group.
pub struct Chunk<S: Simd, const GROUPS: usize> {
    /// Four columns in each lane, a byte each, unsigned.
    pub codes: [S::Ints; QUADS],
    pub scales: [S::Floats; GROUPS],
    pub offsets: [S::Floats; GROUPS],
}

/// Calls `visit` on each chunk from left to right. `BITS` and `GROUPS` are those of the panel's layout.
#[inline(always)]
pub fn for_each_chunk<S: Simd, const BITS: usize, const GROUPS: usize>(
    simd: S,
    panel: Panel,
    mut visit: impl FnMut(Chunk<S, GROUPS>),
) {
    let layout = panel.layout;
    // These stand in a format that lacks one. Adding -0.0 changes no value, not even the sign of a zero.
    let mut scales = [[simd.splat(1.0); GROUPS]; SPAN / CHUNK];
    let mut offsets = [[simd.splat(-0.0); GROUPS]; SPAN / CHUNK];
    for span in panel.spans.chunks(layout.span.packed_words()) {
        let (factors, codes) = span.split_at(layout.factor_words);
        prefetch_beyond(simd, factors);
        if let Some(scale) = &layout.scale {
            read_factors(simd, scale, panel.header, factors, scales.as_flattened_mut());
        }
        if let Some(offset) = &layout.offset {
            read_factors(simd, offset, panel.header, factors, offsets.as_flattened_mut());
        }
        for (words, (&scales, &offsets)) in codes.as_chunks::<BITS>().0.iter().zip(scales.iter().zip(&offsets)) {
            prefetch_beyond(simd, words);
            visit(Chunk { codes: read_codes(simd, words), scales, offsets });
        }
    }
}

impl<S: Simd, const GROUPS: usize> Chunk<S, GROUPS> {
    /// The exact weights of each column.
    #[inline(always)]
    pub fn dequantize(&self, simd: S, zero: u32) -> [S::Floats; CHUNK] {
        let mut weights = [simd.splat(0.0); CHUNK];
        for (quad, weights) in weights.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            let group = quad * GROUPS / QUADS;
            for (byte, weight) in weights.iter_mut().enumerate() {
                let code = integer(simd, simd.shift_right(self.codes[quad], 8 * byte as u32), 0xff, zero);
                // Rounded twice, as the formats' own libraries do.
                *weight = simd.add(simd.mul(code, self.scales[group]), self.offsets[group]);
            }
        }
        weights
    }
}

#[inline(always)]
pub fn prefetch_beyond<S: Simd>(simd: S, words: &[Word]) {
    for line in 0..words.len().div_ceil(WORDS_PER_CACHE_LINE) {
        simd.prefetch(words.as_ptr().wrapping_add(PREFETCH_DISTANCE + line * WORDS_PER_CACHE_LINE));
    }
}

#[inline(always)]
fn read_codes<S: Simd, const BITS: usize>(simd: S, words: &[Word; BITS]) -> [S::Ints; QUADS] {
    let mut codes = [simd.splat_int(0); QUADS];
    // Spelled out, since the compiler would keep a loop and work out every shift at run time.
    let [eight, four, two, one] = const { planes(BITS) };
    add_plane(simd, words, eight, &mut codes);
    add_plane(simd, words, four, &mut codes);
    add_plane(simd, words, two, &mut codes);
    add_plane(simd, words, one, &mut codes);
    codes
}

#[inline(always)]
fn add_plane<S: Simd>(simd: S, words: &[Word], plane: Plane, codes: &mut [S::Ints; QUADS]) {
    if plane.bits == 0 {
        return;
    }
    let mask = simd.splat_int((((1 << plane.bits) - 1) << plane.first_bit) * 0x0101_0101);
    for (quad, code) in codes.iter_mut().enumerate() {
        let Field { word, shift } = plane.field(quad);
        let word = simd.ints(&words[word as usize]);
        let aligned = match shift.checked_sub(plane.first_bit) {
            Some(down) => simd.shift_right(word, down),
            None => simd.shift_left(word, plane.first_bit - shift),
        };
        *code = simd.xor(*code, simd.and(aligned, mask));
    }
}

/// Fills in a scale, or an offset, for each group of a span.
#[inline(always)]
fn read_factors<S: Simd>(simd: S, factor: &FactorLayout, header: &[Word], span: &[Word], groups: &mut [S::Floats]) {
    let home = match factor.home {
        Home::RowHeader => header,
        Home::Block => span,
    };
    let (dtype, sign) = (factor.dtype, simd.splat(if factor.negated { -1.0 } else { 1.0 }));
    let mut float = sign;
    for (group, &at) in groups.iter_mut().zip(&factor.floats) {
        if let Some(at) = at {
            let bits = field(simd, home, at);
            let stored = match dtype {
                DType::F16 => simd.f16_bits(bits),
                DType::Bf16 => simd.f32_bits(simd.shift_left(bits, 16)),
                DType::F32 => simd.f32_bits(bits),
            };
            float = simd.mul(stored, sign);
        }
        *group = float;
    }
    if let Some(Multipliers { ref fields, mask, zero }) = factor.multipliers {
        for (group, &at) in groups.iter_mut().zip(fields) {
            *group = simd.mul(*group, integer(simd, field(simd, span, at), mask, zero));
        }
    }
}

/// A field in the low bits of each lane, under whatever follows it in its word.
#[inline(always)]
fn field<S: Simd>(simd: S, words: &[Word], at: Field) -> S::Ints {
    simd.shift_right(simd.ints(&words[at.word as usize]), at.shift)
}

#[inline(always)]
fn integer<S: Simd>(simd: S, bits: S::Ints, mask: u32, zero: u32) -> S::Floats {
    simd.to_floats(simd.sub_ints(simd.and(bits, simd.splat_int(mask)), simd.splat_int(zero)))
}
