//! AVX-512 with VNNI: Intel since Cascade Lake, AMD since Zen 4.

use super::{
    Avx2, CODEBOOK_LEN, Codebook, Pair, Quad, RUN_WORDS, Run, STREAM_DISTANCE, Simd, entries, first, intrinsics,
    is_allowed, paired, pairs,
};
use crate::cpu::layout::QUADS;
use bytemuck::cast;
use std::arch::{asm, x86_64::*};

#[derive(Clone, Copy)]
pub struct Avx512 {
    /// The longest codebook that is quicker to permute than to gather from.
    most_permuted: usize,
}

pairs!(Ints of __m512i, Floats of __m512);

impl Avx512 {
    pub fn detect() -> Option<Avx512> {
        use std::is_x86_feature_detected as has;
        let has_all = has!("avx512vl") && has!("avx512bw") && has!("avx512dq") && has!("avx512vnni");
        // AMD's gathers take several times as long as Intel's, and its permutations less.
        let is_amd = __cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
        Avx2::detect()
            .filter(|_| has_all && is_allowed("KUKRI_AVX512"))
            .map(|_| Avx512 { most_permuted: if is_amd { 1024 } else { 256 } })
    }

    /// Of eight rows. The quarters of the `n`-th result are words `n` and `n + 4` of rows 0 to 3, then of rows 4 to 7.
    #[inline(always)]
    fn squares<'a>(self, run: &impl Fn(usize) -> &'a Run, first_row: usize) -> [__m512i; 4] {
        // SAFETY: `self` exists, so `detect` found these instructions.
        unsafe {
            let mut rows = [_mm512_setzero_si512(); 4];
            for (row, both) in (first_row..).zip(&mut rows) {
                *both = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(cast(*run(row))), cast(*run(row + 4)));
            }
            let [a, b, c, d] = rows;
            let low = [_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d)];
            let high = [_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d)];
            [
                _mm512_unpacklo_epi64(low[0], low[1]),
                _mm512_unpackhi_epi64(low[0], low[1]),
                _mm512_unpacklo_epi64(high[0], high[1]),
                _mm512_unpackhi_epi64(high[0], high[1]),
            ]
        }
    }
}

/// The compiler would put a chunk's prefetches together, and in such bursts Zen 5 reads a quarter slower. Asking for
/// each line again halfway gains 2%, presumably because a busy core drops some requests.
#[inline]
#[target_feature(enable = "avx512f")]
fn stream(word: &Ints) -> Ints {
    let (low, high);
    // SAFETY: it reads the word, and a prefetch cannot fault.
    unsafe {
        asm!(
            "prefetcht0 [{word} + {distance}]",
            "prefetcht0 [{word} + {distance} / 2]",
            "vmovdqa64 {low}, [{word}]",
            "prefetcht0 [{word} + {distance} + 64]",
            "prefetcht0 [{word} + {distance} / 2 + 64]",
            "vmovdqa64 {high}, [{word} + 64]",
            word = in(reg) word,
            distance = const STREAM_DISTANCE,
            low = out(zmm_reg) low,
            high = out(zmm_reg) high,
            options(readonly, nostack, preserves_flags),
        )
    }
    Pair([low, high])
}

/// The compiler would take one token after another, so that each step waits, and spill to load their activations early.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dot_in_order([mut low, mut high]: [__m512i; 2], codes: [__m512i; 2], x: __m512i) -> [__m512i; 2] {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "vpdpbusd {low}, {low_codes}, {x}",
            "vpdpbusd {high}, {high_codes}, {x}",
            low = inout(zmm_reg) low,
            high = inout(zmm_reg) high,
            low_codes = in(zmm_reg) codes[0],
            high_codes = in(zmm_reg) codes[1],
            x = in(zmm_reg) x,
            options(nomem, nostack, preserves_flags),
        )
    }
    [low, high]
}

impl Avx512 {
    /// In each lane's low half, the entry that its low bits choose. The high half may be anything.
    #[inline(always)]
    fn gather(self, indices: Ints, book: &Codebook) -> Ints {
        let (Pair([a, b]), table) = (self.and(indices, self.splat_int(CODEBOOK_LEN as u32 - 1)), book.entries.as_ptr());
        // SAFETY: `self` exists, so `detect` found the instruction, and the mask keeps it within the table.
        unsafe { Pair([_mm512_i32gather_epi32::<2>(a, table.cast()), _mm512_i32gather_epi32::<2>(b, table.cast())]) }
    }
}

impl Simd for Avx512 {
    const NAME: &'static str = "avx512-vnni";
    const LANES: usize = 32;
    const SIGNED_BYTES: bool = false;
    const CHAINS_PRODUCTS: bool = true;
    const LOADS_ENTRIES: bool = false;
    const DOTS_HALVES: bool = true;

    type Ints = Ints;
    type Floats = Floats;

    entries!("avx2,bmi2,fma,f16c,avx512vl,avx512bw,avx512dq,avx512vnni");

    intrinsics! {
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn stream(word: &Ints) -> Ints { stream(word) }
        fn splat_int(value: u32) -> Ints { Pair([_mm512_set1_epi32(value as i32); 2]) }
        fn splat(value: f32) -> Floats { Pair([_mm512_set1_ps(value); 2]) }
        fn largest(a: Floats) -> f32 { _mm512_reduce_max_ps(_mm512_max_ps(a.0[0], a.0[1])) }

        fn i8s(bytes: &[u8]) -> Ints { Pair([_mm512_cvtepi8_epi32(first(bytes)), _mm512_cvtepi8_epi32(first(&bytes[16..]))]) }
        fn u16s(bytes: &[u8]) -> Ints {
            Pair([_mm512_cvtepu16_epi32(first(bytes)), _mm512_cvtepu16_epi32(first(&bytes[32..]))])
        }
        fn f16s(bytes: &[u8]) -> Floats { Pair([_mm512_cvtph_ps(first(bytes)), _mm512_cvtph_ps(first(&bytes[32..]))]) }
    }

    paired! {
        fn and(a: Ints, b: Ints) -> Ints { _mm512_and_si512(a, b) }
        fn or(a: Ints, b: Ints) -> Ints { _mm512_or_si512(a, b) }
        fn xor(a: Ints, b: Ints) -> Ints { _mm512_xor_si512(a, b) }
        fn sub_ints(a: Ints, b: Ints) -> Ints { _mm512_sub_epi32(a, b) }
        fn max_ints(a: Ints, b: Ints) -> Ints { _mm512_max_epi32(a, b) }
        fn shift_left(a: Ints; bits: u32) -> Ints { _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32)) }
        fn shift_right(a: Ints; bits: u32) -> Ints { _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32)) }

        fn mul_halves(a: Ints, b: Ints) -> Ints { _mm512_mullo_epi16(a, b) }
        fn carries(a: Ints, b: Ints) -> Ints { _mm512_mulhi_epu16(a, b) }
        fn dot_halves(a: Ints, b: Ints, sums: Ints) -> Ints { _mm512_dpwssd_epi32(sums, a, b) }
        fn shuffle(bytes: Ints; table: &[u8; 16]) -> Ints {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), bytes)
        }
        fn to_floats(a: Ints) -> Floats { _mm512_cvtepi32_ps(a) }
        fn f16_bits(a: Ints) -> Floats { _mm512_cvtph_ps(_mm512_cvtepi32_epi16(a)) }

        fn add(a: Floats, b: Floats) -> Floats { _mm512_add_ps(a, b) }
        fn sub(a: Floats, b: Floats) -> Floats { _mm512_sub_ps(a, b) }
        fn mul(a: Floats, b: Floats) -> Floats { _mm512_mul_ps(a, b) }
        fn div(a: Floats, b: Floats) -> Floats { _mm512_div_ps(a, b) }
        fn max(a: Floats, b: Floats) -> Floats { _mm512_max_ps(a, b) }
        fn min(a: Floats, b: Floats) -> Floats { _mm512_min_ps(a, b) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { _mm512_fmadd_ps(a, b, c) }
    }

    #[cfg(target_os = "linux")]
    fn matrix_unit(self) -> Option<&'static dyn crate::cpu::bf16::Unit> {
        super::amx::Amx::detect().map(|amx| amx as _)
    }

    #[inline(always)]
    fn look_up<const N: usize>(self, indices: &mut [Ints; N], book: &Codebook) {
        if book.len > self.most_permuted {
            for both in indices {
                let (low, high) = (self.gather(*both, book), self.gather(self.shift_right(*both, 16), book));
                *both = self.or(self.and(low, self.splat_int(0xffff)), self.shift_left(high, 16));
            }
            return;
        }
        let (wanted, mut start) = (*indices, self.splat_int(0).0[0]);
        // Two registers hold 64 entries. Each page of them answers every index that is not before it.
        for page in book.entries[..book.len].as_chunks::<64>().0 {
            let Pair([low, high]): Ints = cast(*page);
            // SAFETY: `self` exists, so `detect` found these instructions.
            unsafe {
                for (found, wanted) in indices.iter_mut().zip(wanted) {
                    for (found, wanted) in found.0.iter_mut().zip(wanted.0) {
                        let entries = _mm512_permutex2var_epi16(low, wanted, high);
                        *found = _mm512_mask_mov_epi16(*found, _mm512_cmpge_epi16_mask(wanted, start), entries);
                    }
                }
                start = _mm512_add_epi16(start, _mm512_set1_epi16(64));
            }
        }
    }

    #[inline(always)]
    fn transpose<'a>(self, run: impl Fn(usize) -> &'a Run) -> [Ints; RUN_WORDS] {
        let mut words = [self.splat_int(0); RUN_WORDS];
        let squares =
            [[self.squares(&run, 0), self.squares(&run, 8)], [self.squares(&run, 16), self.squares(&run, 24)]];
        for (half, [top, bottom]) in squares.into_iter().enumerate() {
            for word in 0..4 {
                // SAFETY: `self` exists, so `detect` found the instruction.
                unsafe {
                    words[word].0[half] = _mm512_shuffle_i32x4::<0b10_00_10_00>(top[word], bottom[word]);
                    words[word + 4].0[half] = _mm512_shuffle_i32x4::<0b11_01_11_01>(top[word], bottom[word]);
                }
            }
        }
        words
    }

    #[inline(always)]
    fn dot<const TOKENS: usize>(self, _bits: usize, codes: &[Ints], x: [&[Quad]; TOKENS], sums: &mut [Ints; TOKENS]) {
        // Between two halves of a chunk, tokens that take turns would hold too many registers.
        let is_whole_chunk = codes.len() == QUADS;
        for (step, Pair(codes)) in codes.iter().enumerate() {
            for token in 0..TOKENS {
                let ([low, high], [x, _]) = (sums[token].0, self.splat_int(cast(x[token][step])).0);
                // SAFETY: `self` exists, so `detect` found the instruction.
                sums[token].0 = unsafe {
                    match is_whole_chunk {
                        true => dot_in_order([low, high], *codes, x),
                        false => [_mm512_dpbusd_epi32(low, codes[0], x), _mm512_dpbusd_epi32(high, codes[1], x)],
                    }
                };
            }
        }
    }
}
