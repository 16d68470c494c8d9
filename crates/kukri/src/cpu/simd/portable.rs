//! Plain arrays, for the compiler to vectorize as the target allows.

use super::{LANES, Lanes, Quad, Simd, Word, steps_in_16_bits};
use bytemuck::cast;
use half::f16;
use std::array::from_fn;

#[derive(Clone, Copy)]
pub struct Portable;

type Floats = [f32; LANES];

/// Methods given by their value in one lane.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $lane:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn($lane)
        }
    )*};
}

impl Simd for Portable {
    const NAME: &'static str = "portable";

    type Ints = Word;
    type Floats = Floats;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn prefetch(self, _address: *const Word) {}

    #[inline(always)]
    fn store(self, a: Floats) -> Lanes {
        Lanes(a)
    }

    lanewise! {
        fn ints(word: &Word) -> Word = |i| word[i];
        fn splat_int(value: u32) -> Word = |_| value;
        fn and(a: Word, b: Word) -> Word = |i| a[i] & b[i];
        fn xor(a: Word, b: Word) -> Word = |i| a[i] ^ b[i];
        fn sub_ints(a: Word, b: Word) -> Word = |i| a[i].wrapping_sub(b[i]);
        fn shift_left(a: Word, bits: u32) -> Word = |i| a[i] << bits;
        fn shift_right(a: Word, bits: u32) -> Word = |i| a[i] >> bits;

        fn to_floats(a: Word) -> Floats = |i| a[i] as i32 as f32;
        fn f32_bits(a: Word) -> Floats = |i| f32::from_bits(a[i]);
        fn f16_bits(a: Word) -> Floats = |i| f16::from_bits(a[i] as u16).to_f32();

        fn load(lanes: &Lanes) -> Floats = |i| lanes.0[i];
        fn splat(value: f32) -> Floats = |_| value;
        fn add(a: Floats, b: Floats) -> Floats = |i| a[i] + b[i];
        fn sub(a: Floats, b: Floats) -> Floats = |i| a[i] - b[i];
        fn mul(a: Floats, b: Floats) -> Floats = |i| a[i] * b[i];
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = |i| a[i] * b[i] + c[i];
    }

    /// Works on the halves of a lane, since 16-bit multiplies are the widest that every vector unit has.
    #[inline(always)]
    fn dot<const BITS: usize>(self, codes: &[Word], x: &[Quad]) -> Word {
        let mut sums = [0i32; LANES];
        for (codes, x) in codes.chunks(steps_in_16_bits(BITS)).zip(x.chunks(steps_in_16_bits(BITS))) {
            let mut pairs = [0i16; 2 * LANES];
            for (&codes, &x) in codes.iter().zip(x) {
                let [codes, x]: [[i16; 2 * LANES]; 2] = [cast(codes), cast([x; LANES])];
                for i in 0..2 * LANES {
                    pairs[i] += (codes[i] << 8 >> 8) * (x[i] << 8 >> 8) + (codes[i] >> 8) * (x[i] >> 8);
                }
            }
            let pairs: [i32; LANES] = cast(pairs);
            sums = from_fn(|i| sums[i] + (pairs[i] << 16 >> 16) + (pairs[i] >> 16));
        }
        cast(sums)
    }
}
