//! Plain arrays, for the compiler to vectorize as the target allows.

use super::{Quad, RUN_WORDS, Run, Simd, first, steps_in_16_bits};
use bytemuck::cast;
use half::f16;
use std::array::from_fn;

#[derive(Clone, Copy)]
pub struct Portable;

const LANES: usize = 8;
type Word = [u32; LANES];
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

#[inline(always)]
fn halfwise(a: Word, b: Word, operation: impl Fn(u16, u16) -> u16) -> Word {
    let [a, b]: [[u16; 2 * LANES]; 2] = [cast(a), cast(b)];
    cast::<[u16; 2 * LANES], _>(from_fn(|i| operation(a[i], b[i])))
}

impl Simd for Portable {
    const NAME: &'static str = "portable";
    const IS_NATIVE: bool = false;
    // So that AVX-512's way through a codebook is tested on every processor.
    const LOADS_ENTRIES: bool = false;
    const LANES: usize = LANES;

    type Ints = Word;
    type Floats = Floats;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(never)]
    fn run_apart(self, kernel: impl FnOnce()) {
        kernel()
    }

    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    #[inline(always)]
    fn transpose<'a>(self, run: impl Fn(usize) -> &'a Run) -> [Word; RUN_WORDS] {
        from_fn(|word| from_fn(|lane| first(&run(lane)[4 * word..])))
    }

    #[inline(always)]
    fn largest(self, a: Floats) -> f32 {
        a.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn mul_halves(self, a: Word, b: Word) -> Word {
        halfwise(a, b, u16::wrapping_mul)
    }

    #[inline(always)]
    fn carries(self, a: Word, b: Word) -> Word {
        halfwise(a, b, |a, b| ((u32::from(a) * u32::from(b)) >> 16) as u16)
    }

    /// It is a loop over bytes, which is not worth a copy at every use.
    #[inline(never)]
    fn shuffle(self, bytes: Word, table: &[u8; 16]) -> Word {
        cast(cast::<_, [u8; 4 * LANES]>(bytes).map(|byte| table[usize::from(byte % 16)]))
    }

    lanewise! {
        fn splat_int(value: u32) -> Word = |_| value;
        fn and(a: Word, b: Word) -> Word = |i| a[i] & b[i];
        fn or(a: Word, b: Word) -> Word = |i| a[i] | b[i];
        fn xor(a: Word, b: Word) -> Word = |i| a[i] ^ b[i];
        fn sub_ints(a: Word, b: Word) -> Word = |i| a[i].wrapping_sub(b[i]);
        fn max_ints(a: Word, b: Word) -> Word = |i| (a[i] as i32).max(b[i] as i32) as u32;
        fn shift_left(a: Word, bits: u32) -> Word = |i| a[i] << bits;
        fn shift_right(a: Word, bits: u32) -> Word = |i| a[i] >> bits;

        fn to_floats(a: Word) -> Floats = |i| a[i] as i32 as f32;
        fn f16_bits(a: Word) -> Floats = |i| f16::from_bits(a[i] as u16).to_f32();

        fn i8s(bytes: &[u8]) -> Word = |i| bytes[..LANES][i] as i8 as u32;
        fn u16s(bytes: &[u8]) -> Word = |i| first::<[u16; LANES]>(bytes)[i].into();
        fn f16s(bytes: &[u8]) -> Floats = |i| first::<[f16; LANES]>(bytes)[i].to_f32();

        fn splat(value: f32) -> Floats = |_| value;
        fn add(a: Floats, b: Floats) -> Floats = |i| a[i] + b[i];
        fn sub(a: Floats, b: Floats) -> Floats = |i| a[i] - b[i];
        fn mul(a: Floats, b: Floats) -> Floats = |i| a[i] * b[i];
        fn div(a: Floats, b: Floats) -> Floats = |i| a[i] / b[i];
        fn max(a: Floats, b: Floats) -> Floats = |i| if a[i] > b[i] { a[i] } else { b[i] };
        fn min(a: Floats, b: Floats) -> Floats = |i| if a[i] < b[i] { a[i] } else { b[i] };
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = |i| a[i] * b[i] + c[i];
    }

    #[inline(always)]
    fn dot<const TOKENS: usize>(self, bits: usize, codes: &[Word], x: [&[Quad]; TOKENS], sums: &mut [Word; TOKENS]) {
        for (x, sum) in x.into_iter().zip(sums) {
            *sum = cast(dot(bits, codes, x, cast(*sum)));
        }
    }
}

/// Works on the halves of a lane, since 16-bit multiplies are the widest that every vector unit has.
#[inline(always)]
fn dot(bits: usize, codes: &[Word], x: &[Quad], mut sums: [i32; LANES]) -> [i32; LANES] {
    for (codes, x) in codes.chunks(steps_in_16_bits(bits)).zip(x.chunks(steps_in_16_bits(bits))) {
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
    sums
}
