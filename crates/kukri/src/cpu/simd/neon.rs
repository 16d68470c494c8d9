//! NEON with dot products: Apple's M1, Cortex-A55 and A75, Neoverse N1, and all that came later.

use super::{Pair, Quad, RUN_WORDS, Run, Simd, entries, first, intrinsics, paired, pairs};
use bytemuck::cast;
use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

#[derive(Clone, Copy)]
pub struct Neon(());

pairs!(Ints of uint32x4_t, Floats of float32x4_t);

impl Neon {
    pub fn detect() -> Option<Neon> {
        is_aarch64_feature_detected!("dotprod").then_some(Neon(()))
    }
}

// Stable Rust has no intrinsics for the next two.

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    // SAFETY: it touches only its operands.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    };
    sums
}

#[inline(always)]
fn widen_f16(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: it touches only its operands.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

impl Simd for Neon {
    const NAME: &'static str = "neon-dotprod";
    const LANES: usize = 8;
    const CHAINS_PRODUCTS: bool = true;

    type Ints = Ints;
    type Floats = Floats;

    entries!("dotprod");

    intrinsics! {
        fn prefetch(address: *const u8) {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
        fn splat_int(value: u32) -> Ints { Pair([vdupq_n_u32(value); 2]) }
        fn splat(value: f32) -> Floats { Pair([vdupq_n_f32(value); 2]) }
        fn largest(a: Floats) -> f32 { vmaxvq_f32(vmaxq_f32(a.0[0], a.0[1])) }

        fn i8s(bytes: &[u8]) -> Ints {
            let halves = vmovl_s8(first(bytes));
            cast([vmovl_s16(vget_low_s16(halves)), vmovl_high_s16(halves)])
        }
        fn u16s(bytes: &[u8]) -> Ints { Pair([vmovl_u16(first(bytes)), vmovl_u16(first(&bytes[8..]))]) }
    }

    paired! {
        fn and(a: Ints, b: Ints) -> Ints { vandq_u32(a, b) }
        fn or(a: Ints, b: Ints) -> Ints { vorrq_u32(a, b) }
        fn xor(a: Ints, b: Ints) -> Ints { veorq_u32(a, b) }
        fn sub_ints(a: Ints, b: Ints) -> Ints { vsubq_u32(a, b) }
        fn max_ints(a: Ints, b: Ints) -> Ints { cast(vmaxq_s32(cast(a), cast(b))) }
        fn shift_left(a: Ints; bits: u32) -> Ints { vshlq_u32(a, vdupq_n_s32(bits as i32)) }
        fn shift_right(a: Ints; bits: u32) -> Ints { vshlq_u32(a, vdupq_n_s32(-(bits as i32))) }

        fn mul_halves(a: Ints, b: Ints) -> Ints { cast(vmulq_u16(cast(a), cast(b))) }
        fn carries(a: Ints, b: Ints) -> Ints {
            let (a, b) = (cast(a), cast(b));
            cast(vuzp2q_u16(cast(vmull_u16(vget_low_u16(a), vget_low_u16(b))), cast(vmull_high_u16(a, b))))
        }
        fn shuffle(bytes: Ints; table: &[u8; 16]) -> Ints { cast(vqtbl1q_u8(cast(*table), cast(bytes))) }

        fn to_floats(a: Ints) -> Floats { vcvtq_f32_s32(cast(a)) }
        fn f16_bits(a: Ints) -> Floats { widen_f16(vmovn_u32(a)) }

        fn add(a: Floats, b: Floats) -> Floats { vaddq_f32(a, b) }
        fn sub(a: Floats, b: Floats) -> Floats { vsubq_f32(a, b) }
        fn mul(a: Floats, b: Floats) -> Floats { vmulq_f32(a, b) }
        fn div(a: Floats, b: Floats) -> Floats { vdivq_f32(a, b) }
        fn max(a: Floats, b: Floats) -> Floats { vmaxq_f32(a, b) }
        fn min(a: Floats, b: Floats) -> Floats { vminq_f32(a, b) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { vfmaq_f32(c, a, b) }
    }

    #[inline(always)]
    fn f16s(self, bytes: &[u8]) -> Floats {
        Pair([widen_f16(first(bytes)), widen_f16(first(&bytes[8..]))])
    }

    #[inline(always)]
    fn transpose<'a>(self, run: impl Fn(usize) -> &'a Run) -> [Ints; RUN_WORDS] {
        let mut words = [self.splat_int(0); RUN_WORDS];
        for (part, words) in words.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            for half in 0..2 {
                let [a, b, c, d] = [0, 1, 2, 3].map(|row| first(&run(4 * half + row)[16 * part..]));
                // SAFETY: every AArch64 processor has these instructions.
                unsafe {
                    let (even, odd) = (vzipq_u32(a, c), vzipq_u32(b, d));
                    let (low, high) = (vzipq_u32(even.0, odd.0), vzipq_u32(even.1, odd.1));
                    [words[0].0[half], words[1].0[half], words[2].0[half], words[3].0[half]] =
                        [low.0, low.1, high.0, high.1];
                }
            }
        }
        words
    }

    #[inline(always)]
    fn dot<const TOKENS: usize>(self, _bits: usize, codes: &[Ints], x: [&[Quad]; TOKENS], sums: &mut [Ints; TOKENS]) {
        for (step, Pair(codes)) in codes.iter().enumerate() {
            for token in 0..TOKENS {
                let ([low, high], [x, _]) = (sums[token].0, self.splat_int(cast(x[token][step])).0);
                // SAFETY: `self` exists, so `detect` found the instruction.
                sums[token].0 = unsafe { [sdot(low, codes[0], x), sdot(high, codes[1], x)] };
            }
        }
    }
}
