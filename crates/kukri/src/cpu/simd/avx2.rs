//! AVX2 with BMI2, FMA and F16C: Intel since Haswell, AMD since Excavator.

use super::{Quad, RUN_WORDS, Run, Simd, entries, first, intrinsics, steps_in_16_bits};
use bytemuck::cast;
use std::arch::x86_64::*;

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Avx2> {
        use std::is_x86_feature_detected as has;
        (has!("avx2") && has!("fma") && has!("bmi2") && has!("f16c")).then_some(Avx2(()))
    }
}

impl Simd for Avx2 {
    const NAME: &'static str = "avx2";
    const LANES: usize = 8;
    const SATURATES_PAIRS: bool = true;
    const PAIRS_F16: bool = true;
    const DOTS_HALVES: bool = true;

    type Ints = __m256i;
    type Floats = __m256;

    entries!("avx2,bmi2,fma,f16c");

    intrinsics! {
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }

        fn splat_int(value: u32) -> __m256i { _mm256_set1_epi32(value as i32) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn sub_ints(a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi32(a, b) }
        fn max_ints(a: __m256i, b: __m256i) -> __m256i { _mm256_max_epi32(a, b) }
        fn shift_left(a: __m256i, bits: u32) -> __m256i { _mm256_sllv_epi32(a, _mm256_set1_epi32(bits as i32)) }
        fn shift_right(a: __m256i, bits: u32) -> __m256i { _mm256_srlv_epi32(a, _mm256_set1_epi32(bits as i32)) }

        fn mul_halves(a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi16(a, b) }
        fn carries(a: __m256i, b: __m256i) -> __m256i { _mm256_mulhi_epu16(a, b) }
        fn dot_halves(a: __m256i, b: __m256i, sums: __m256i) -> __m256i { _mm256_add_epi32(sums, _mm256_madd_epi16(a, b)) }
        fn shuffle(bytes: __m256i, table: &[u8; 16]) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*table)), bytes)
        }

        fn to_floats(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn f16_bits(a: __m256i) -> __m256 {
            let low = _mm256_and_si256(a, _mm256_set1_epi32(0xffff));
            _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low)))
        }

        fn i8s(bytes: &[u8]) -> __m256i { _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(first(bytes))) }
        fn u16s(bytes: &[u8]) -> __m256i { _mm256_cvtepu16_epi32(first(bytes)) }
        fn f16s(bytes: &[u8]) -> __m256 { _mm256_cvtph_ps(first(bytes)) }

        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn largest(a: __m256) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn transpose<'a>(self, run: impl Fn(usize) -> &'a Run) -> [__m256i; RUN_WORDS] {
        let mut words = [self.splat_int(0); RUN_WORDS];
        // Rows i and i + 4 share a register, and then each half of four registers is a square of its own.
        for (half, words) in words.as_chunks_mut().0.iter_mut().enumerate() {
            let mut rows = [self.splat_int(0); 4];
            // SAFETY: `self` exists, so `detect` found these instructions.
            unsafe {
                for (row, both) in rows.iter_mut().enumerate() {
                    *both = _mm256_set_m128i(first(&run(row + 4)[16 * half..]), first(&run(row)[16 * half..]));
                }
                let [a, b, c, d] = rows;
                let low = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
                let high = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
                *words = [
                    _mm256_unpacklo_epi64(low[0], low[1]),
                    _mm256_unpackhi_epi64(low[0], low[1]),
                    _mm256_unpacklo_epi64(high[0], high[1]),
                    _mm256_unpackhi_epi64(high[0], high[1]),
                ];
            }
        }
        words
    }

    #[inline(always)]
    fn dot<const TOKENS: usize>(
        self,
        bits: usize,
        codes: &[__m256i],
        x: [&[Quad]; TOKENS],
        sums: &mut [__m256i; TOKENS],
    ) {
        for (x, sum) in x.into_iter().zip(sums) {
            // Widening takes a multiplier's turn, so pairs of products stay in 16 bits for as long as they must fit.
            let mut narrow = self.splat_int(0);
            for step in 0..codes.len() {
                let (code, x) = (codes[step], self.splat_int(cast(x[step])));
                // SAFETY: `self` exists, so `detect` found these instructions.
                unsafe {
                    // The instruction takes one side as unsigned, and would saturate on 255: x takes the code's sign.
                    let (code, x) =
                        if bits == 8 { (_mm256_abs_epi8(code), _mm256_sign_epi8(x, code)) } else { (code, x) };
                    narrow = _mm256_add_epi16(narrow, _mm256_maddubs_epi16(code, x));
                    if (step + 1) % steps_in_16_bits(bits) == 0 || step + 1 == codes.len() {
                        *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
                        narrow = _mm256_setzero_si256();
                    }
                }
            }
        }
    }
}
