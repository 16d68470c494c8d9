//! Walks a panel and hands each chunk's codes, scales and offsets to a kernel.

use super::codes::{Codes, SpanWords};
use super::layout::{CHUNK, FactorLayout, Integers, Layout, Numbers, PAIR, QUADS, SPAN, Span, per_field};
use super::simd::Simd;
use crate::DType;
use kukri_formats::description::{FloatKind, Home};

/// A packed row for each lane. A matrix's last panel is padded with rows whose results are dropped.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    pub layout: &'a Layout,
    pub header: &'a [u32],
    /// Of the pairs of spans.
    pub words: &'a [u32],
    pub columns: usize,
}

impl Panel<'_> {
    /// Only the columns of its `index`-th pair of spans.
    pub fn pair(self, index: usize, lanes: usize) -> Self {
        let words = self.words.chunks(self.layout.pair.packed_words() * lanes).nth(index).expect("it has that pair");
        Panel { words, columns: PAIR.min(self.columns - index * PAIR), ..self }
    }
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
    /// It has none, and no offsets.
    Absent,
}

/// A float for each group of a span.
struct Factors<S: Simd, const GROUPS: usize> {
    zeros: [[S::Floats; GROUPS]; SPAN / CHUNK],
    scales: [[S::Floats; GROUPS]; SPAN / CHUNK],
    offsets: [[S::Floats; GROUPS]; SPAN / CHUNK],
}

/// Calls `visit` on each chunk from left to right. `GROUPS` is that of the panel's layout.
///
/// Scales and offsets are all data, so kernels share one copy of their reader. Those that are `BRIEF`, with little to
/// do for a chunk, have their own, since the call would cost them a twentieth of their time.
#[inline(always)]
pub fn for_each_chunk<S: Simd, C: Codes, const GROUPS: usize, const BRIEF: bool>(
    simd: S,
    codes: &C,
    panel: Panel,
    zero_points: ZeroPoints,
    mut visit: impl FnMut(Chunk<S, GROUPS>),
) {
    let (layout, sharing, code_zero) = (panel.layout, panel.layout.sharing, simd.splat(codes.zero() as f32));
    // These stand in a format that lacks one. Adding -0.0 changes no value, not even the sign of a zero.
    let mut factors = Factors::<S, GROUPS> {
        zeros: [[simd.splat(0.0); _]; _],
        scales: [[simd.splat(1.0); _]; _],
        offsets: [[simd.splat(-0.0); _]; _],
    };
    let [header, pairs] = [panel.header, panel.words].map(bytemuck::cast_slice::<_, S::Ints>);
    let (mut chunks_left, mut prepared) = (panel.columns / CHUNK, [[simd.splat_int(0); _]; _]);
    for pair in pairs.chunks(layout.pair.packed_words()) {
        for (half, span) in layout.spans.iter().enumerate().take(chunks_left.div_ceil(SPAN / CHUNK)) {
            let count = chunks_left.min(SPAN / CHUNK);
            chunks_left -= count;
            let homes = Homes { header, pair };
            if BRIEF {
                factors.read(simd, span, homes, zero_points);
            } else {
                factors.read_apart(simd, span, homes, zero_points);
            }
            let (first, mut rest) = (half * SPAN / CHUNK, &pair[span.chunks[0]..]);
            if !C::IS_REGULAR {
                codes.prepare(simd, SpanWords { pair, chunks: &span.chunks[..count], first }, &mut prepared);
            }
            for (chunk, prepared) in prepared.iter().enumerate().take(count) {
                let mut words = [simd.splat_int(0); _];
                if C::IS_REGULAR {
                    let next = rest.split_off(..C::WORDS).expect("a panel has whole chunks");
                    for (index, word) in next.iter().enumerate() {
                        words[index] = simd.stream_nth(word, index);
                    }
                }
                let groups = if GROUPS == 1 { (chunk >> sharing) % (SPAN / CHUNK) } else { chunk };
                let mut zeros = factors.zeros[groups];
                for zero in &mut zeros {
                    *zero = if zero_points == ZeroPoints::Kept { simd.add(*zero, code_zero) } else { code_zero };
                }
                visit(Chunk {
                    codes: codes.read(simd, if C::IS_REGULAR { &words } else { prepared }),
                    zeros,
                    scales: factors.scales[groups],
                    offsets: factors.offsets[groups],
                });
            }
        }
    }
}

/// The words in which a span's numbers lie.
#[derive(Clone, Copy)]
struct Homes<'a, S: Simd> {
    header: &'a [S::Ints],
    pair: &'a [S::Ints],
}

impl<S: Simd> Homes<'_, S> {
    /// Gives each group its number, converted from the low bits of a word. A few more groups may get any value.
    #[inline(always)]
    fn read(
        self,
        simd: S,
        numbers: &Numbers,
        (bits, per_field): (u32, usize),
        groups: &mut [S::Floats],
        convert: impl Fn(S::Ints) -> S::Floats,
    ) {
        let words = self.of(numbers);
        for (field, groups) in numbers.fields.iter().zip(groups.chunks_exact_mut(per_field)) {
            let mut number = field.read(simd, words);
            for group in groups {
                *group = convert(number);
                number = simd.shift_right(number, bits % 32);
            }
        }
    }

    #[inline(always)]
    fn of(&self, numbers: &Numbers) -> &[S::Ints] {
        if numbers.home == Home::Block { self.pair } else { self.header }
    }
}

impl<S: Simd, const GROUPS: usize> Factors<S, GROUPS> {
    #[inline(always)]
    fn read_apart(&mut self, simd: S, span: &Span, homes: Homes<S>, zero_points: ZeroPoints) {
        simd.run_apart(
            #[inline(always)]
            move || self.read(simd, span, homes, zero_points),
        )
    }

    #[inline(always)]
    fn read(&mut self, simd: S, span: &Span, homes: Homes<S>, zero_points: ZeroPoints) {
        let [zeros, scales, offsets] =
            [self.zeros.as_flattened_mut(), self.scales.as_flattened_mut(), self.offsets.as_flattened_mut()];
        if let Some(scale) = &span.scale {
            read_factor(simd, scale, homes, scales);
        }
        if zero_points == ZeroPoints::Absent {
            return;
        }
        if let Some(offset) = &span.offset {
            read_factor(simd, offset, homes, offsets);
        }
        if let Some(zero) = &span.zero {
            read_integers(simd, zero, simd.splat(1.0), homes, zeros);
            if zero_points == ZeroPoints::Folded {
                let pairs = zeros.iter().zip(&*scales).take(zero.numbers.fields.len() * per_field(8));
                for (offset, (&zero, &scale)) in offsets.iter_mut().zip(pairs) {
                    *offset = simd.sub(simd.splat(0.0), simd.mul(zero, scale));
                }
            }
        }
    }
}

#[inline(always)]
fn read_factor<S: Simd>(simd: S, factor: &FactorLayout, homes: Homes<S>, groups: &mut [S::Floats]) {
    if let Some(multipliers) = &factor.multipliers {
        let shared = float(simd, factor.kind, factor.floats.fields[0].read(simd, homes.of(&factor.floats)));
        return read_integers(simd, multipliers, simd.mul(shared, simd.splat(factor.constant)), homes, groups);
    }
    // Each arm is a loop for its own kind.
    match factor.kind {
        FloatKind::Ieee(DType::F16) => read_floats(simd, FloatKind::Ieee(DType::F16), factor, homes, groups),
        FloatKind::Ieee(DType::Bf16) => read_floats(simd, FloatKind::Ieee(DType::Bf16), factor, homes, groups),
        FloatKind::Ieee(DType::F32) => read_floats(simd, FloatKind::Ieee(DType::F32), factor, homes, groups),
        FloatKind::Exponent => read_floats(simd, FloatKind::Exponent, factor, homes, groups),
        FloatKind::UnsignedE4m3 => read_floats(simd, FloatKind::UnsignedE4m3, factor, homes, groups),
    }
}

#[inline(always)]
fn read_floats<S: Simd>(simd: S, kind: FloatKind, factor: &FactorLayout, homes: Homes<S>, groups: &mut [S::Floats]) {
    let bits = if let FloatKind::Ieee(dtype) = kind { 8 * dtype.size() as u32 } else { 8 };
    let constant = simd.splat(factor.constant);
    homes.read(
        simd,
        &factor.floats,
        (bits, per_field(bits)),
        groups,
        #[inline(always)]
        |number| simd.mul(float(simd, kind, number), constant),
    );
}

/// Each group's integer, `times` a float.
#[inline(always)]
fn read_integers<S: Simd>(simd: S, integers: &Integers, times: S::Floats, homes: Homes<S>, groups: &mut [S::Floats]) {
    let Integers { ref numbers, bits, step, bias } = *integers;
    let mask = simd.splat_int((1 << bits) - 1);
    if step == 1.0 && bias == 0.0 {
        return homes.read(
            simd,
            numbers,
            (bits, per_field(8)),
            groups,
            #[inline(always)]
            |number| simd.mul(times, simd.to_floats(simd.and(number, mask))),
        );
    }
    let (step, bias) = (simd.splat(step), simd.splat(-bias));
    homes.read(
        simd,
        numbers,
        (bits, per_field(8)),
        groups,
        #[inline(always)]
        |number| simd.mul(times, simd.mul_add(simd.to_floats(simd.and(number, mask)), step, bias)),
    );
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
