//! AVX2 with BMI2, FMA and F16C: Intel since Haswell, AMD since Excavator.
//!
//! With AVX-512 and VNNI, as on Ice Lake and Zen 4, the same vectors have twice the registers and a dot product of bytes.

use super::{GATHER_LEN, LANES, Lanes, Quad, Run, Simd, Word, steps_in_16_bits};
use bytemuck::cast;
use std::arch::x86_64::*;

#[derive(Clone, Copy)]
pub struct X86<const VNNI: bool>(());

pub type Avx2 = X86<false>;
pub type Vnni = X86<true>;

impl<const VNNI: bool> X86<VNNI> {
    pub fn detect() -> Option<Self> {
        use std::is_x86_feature_detected as has;
        let has_vnni = has!("avx512vl") && has!("avx512bw") && has!("avx512dq") && has!("avx512vnni");
        (has!("avx2") && has!("fma") && has!("bmi2") && has!("f16c") && (has_vnni || !VNNI)).then_some(X86(()))
    }
}

/// Calls `kernel` from a function that is compiled for the instruction set.
macro_rules! with_features {
    ($(#[$inlining:meta])? $kernel:ident) => {{
        $(#[$inlining])?
        #[target_feature(enable = "avx2,bmi2,fma,f16c")]
        fn avx2<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        $(#[$inlining])?
        #[target_feature(enable = "avx2,bmi2,fma,f16c,avx512vl,avx512bw,avx512dq,avx512vnni")]
        fn vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` exists, so `X86::detect` found these instructions.
        unsafe { if VNNI { vnni($kernel) } else { avx2($kernel) } }
    }};
}

/// Methods whose bodies may use the instruction set, and nothing else that is unsafe.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` exists, so `X86::detect` found these instructions.
            unsafe { $body }
        }
    )*};
}

impl<const VNNI: bool> Simd for X86<VNNI> {
    const NAME: &'static str = if VNNI { "avx512-vnni" } else { "avx2" };
    const IS_NATIVE: bool = true;

    type Ints = __m256i;
    type Floats = __m256;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        with_features!(kernel)
    }

    #[inline(always)]
    fn run_apart(self, kernel: impl FnOnce()) {
        with_features!(
            #[inline(never)]
            kernel
        )
    }

    #[inline(always)]
    fn ints(self, word: &Word) -> __m256i {
        cast(*word)
    }

    #[inline(always)]
    fn word(self, a: __m256i) -> Word {
        cast(a)
    }

    #[inline(always)]
    fn gather(self, table: &[u32; GATHER_LEN], indices: __m256i) -> __m256i {
        let indices = self.and(indices, self.splat_int(GATHER_LEN as u32 - 1));
        // SAFETY: `self` exists, so `X86::detect` found the instruction, and the mask keeps it within the table.
        unsafe { _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), indices) }
    }

    #[inline(always)]
    fn load(self, lanes: &Lanes) -> __m256 {
        cast(lanes.0)
    }

    #[inline(always)]
    fn store(self, a: __m256) -> Lanes {
        Lanes(cast(a))
    }

    intrinsics! {
        fn prefetch(address: *const Word) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }

        fn splat_int(value: u32) -> __m256i { _mm256_set1_epi32(value as i32) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn sub_ints(a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi32(a, b) }
        fn shift_left(a: __m256i, bits: u32) -> __m256i { _mm256_sllv_epi32(a, _mm256_set1_epi32(bits as i32)) }
        fn shift_right(a: __m256i, bits: u32) -> __m256i { _mm256_srlv_epi32(a, _mm256_set1_epi32(bits as i32)) }

        fn mul_halves(a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi16(a, b) }
        fn carries(a: __m256i, b: __m256i) -> __m256i { _mm256_mulhi_epu16(a, b) }
        fn shuffle(table: &[u8; 16], bytes: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*table)), bytes)
        }
        fn transpose(runs: [&Run; LANES]) -> [Word; LANES] {
            // Rows i and i + 4 share a register, and then each half of four registers is a square of its own.
            let mut words = [_mm256_setzero_si256(); LANES];
            for half in 0..2 {
                let mut rows = [_mm256_setzero_si256(); 4];
                for row in 0..4 {
                    let (low, high) = (runs[row].as_chunks::<16>().0, runs[row + 4].as_chunks::<16>().0);
                    rows[row] = _mm256_set_m128i(cast(high[half]), cast(low[half]));
                }
                let [a, b, c, d] = rows;
                let low = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
                let high = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
                words[4 * half] = _mm256_unpacklo_epi64(low[0], low[1]);
                words[4 * half + 1] = _mm256_unpackhi_epi64(low[0], low[1]);
                words[4 * half + 2] = _mm256_unpacklo_epi64(high[0], high[1]);
                words[4 * half + 3] = _mm256_unpackhi_epi64(high[0], high[1]);
            }
            cast(words)
        }

        fn to_floats(a: __m256i) -> __m256 { _mm256_cvtepi32_ps(a) }
        fn f32_bits(a: __m256i) -> __m256 { _mm256_castsi256_ps(a) }
        fn f16_bits(a: __m256i) -> __m256 {
            let low = _mm256_and_si256(a, _mm256_set1_epi32(0xffff));
            _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low)))
        }
        fn to_bits(a: __m256) -> __m256i { _mm256_castps_si256(a) }

        fn i8s(bytes: &[u8; LANES]) -> __m256i { _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(cast(*bytes))) }
        fn f16s(bytes: &[u8; 2 * LANES]) -> __m256 { _mm256_cvtph_ps(cast(*bytes)) }
        fn bf16s(bytes: &[u8; 2 * LANES]) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(cast(*bytes))))
        }

        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }

        fn dot(bits: usize, codes: &[__m256i], x: &[Quad]) -> __m256i {
            // Widening takes a multiplier's turn, so pairs of products stay in 16 bits for as long as they must fit.
            let (mut wide, mut narrow) = (_mm256_setzero_si256(), _mm256_setzero_si256());
            for step in 0..codes.len() {
                let (code, x) = (codes[step], _mm256_set1_epi32(cast(x[step])));
                // The instructions take one side as unsigned, and one would saturate on 255: x takes the code's sign.
                let (code, x) = if bits == 8 { (_mm256_abs_epi8(code), _mm256_sign_epi8(x, code)) } else { (code, x) };
                if VNNI {
                    // Two sums take turns, since each instruction waits for the one before.
                    (wide, narrow) = (narrow, _mm256_dpbusd_epi32(wide, code, x));
                    continue;
                }
                narrow = _mm256_add_epi16(narrow, _mm256_maddubs_epi16(code, x));
                if (step + 1) % steps_in_16_bits(bits) == 0 || step + 1 == codes.len() {
                    wide = _mm256_add_epi32(wide, _mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
                    narrow = _mm256_setzero_si256();
                }
            }
            _mm256_add_epi32(wide, narrow)
        }
    }
}
