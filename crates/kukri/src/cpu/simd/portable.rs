//! Plain arrays, for the compiler to vectorize as the target allows.

use super::{GATHER_LEN, LANES, Lanes, Quad, Run, Simd, Word, steps_in_16_bits};
use bytemuck::cast;
use half::{bf16, f16};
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

#[inline(always)]
fn halfwise(a: Word, b: Word, operation: impl Fn(u16, u16) -> u16) -> Word {
    let [a, b]: [[u16; 2 * LANES]; 2] = [cast(a), cast(b)];
    cast::<[u16; 2 * LANES], _>(from_fn(|i| operation(a[i], b[i])))
}

impl Simd for Portable {
    const NAME: &'static str = "portable";
    const IS_NATIVE: bool = false;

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
    fn prefetch(self, _address: *const Word) {}

    #[inline(always)]
    fn store(self, a: Floats) -> Lanes {
        Lanes(a)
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
    fn shuffle(self, table: &[u8; 16], bytes: Word) -> Word {
        cast(cast::<_, [u8; 4 * LANES]>(bytes).map(|byte| table[usize::from(byte % 16)]))
    }

    lanewise! {
        fn ints(word: &Word) -> Word = |i| word[i];
        fn word(a: Word) -> Word = |i| a[i];
        fn splat_int(value: u32) -> Word = |_| value;
        fn and(a: Word, b: Word) -> Word = |i| a[i] & b[i];
        fn or(a: Word, b: Word) -> Word = |i| a[i] | b[i];
        fn xor(a: Word, b: Word) -> Word = |i| a[i] ^ b[i];
        fn sub_ints(a: Word, b: Word) -> Word = |i| a[i].wrapping_sub(b[i]);
        fn shift_left(a: Word, bits: u32) -> Word = |i| a[i] << bits;
        fn shift_right(a: Word, bits: u32) -> Word = |i| a[i] >> bits;

        fn gather(table: &[u32; GATHER_LEN], indices: Word) -> Word = |i| table[indices[i] as usize % GATHER_LEN];
        fn transpose(runs: [&Run; LANES]) -> [Word; LANES] =
            |i| runs.map(|run| u32::from_le_bytes(run.as_chunks().0[i]));

        fn to_floats(a: Word) -> Floats = |i| a[i] as i32 as f32;
        fn f32_bits(a: Word) -> Floats = |i| f32::from_bits(a[i]);
        fn f16_bits(a: Word) -> Floats = |i| f16::from_bits(a[i] as u16).to_f32();
        fn to_bits(a: Floats) -> Word = |i| a[i].to_bits();

        fn i8s(bytes: &[u8; LANES]) -> Word = |i| bytes[i] as i8 as u32;
        fn f16s(bytes: &[u8; 2 * LANES]) -> Floats = |i| f16::from_le_bytes(bytes.as_chunks().0[i]).to_f32();
        fn bf16s(bytes: &[u8; 2 * LANES]) -> Floats = |i| bf16::from_le_bytes(bytes.as_chunks().0[i]).to_f32();

        fn load(lanes: &Lanes) -> Floats = |i| lanes.0[i];
        fn splat(value: f32) -> Floats = |_| value;
        fn add(a: Floats, b: Floats) -> Floats = |i| a[i] + b[i];
        fn sub(a: Floats, b: Floats) -> Floats = |i| a[i] - b[i];
        fn mul(a: Floats, b: Floats) -> Floats = |i| a[i] * b[i];
        fn div(a: Floats, b: Floats) -> Floats = |i| a[i] / b[i];
        fn max(a: Floats, b: Floats) -> Floats = |i| if a[i] > b[i] { a[i] } else { b[i] };
        fn min(a: Floats, b: Floats) -> Floats = |i| if a[i] < b[i] { a[i] } else { b[i] };
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = |i| a[i] * b[i] + c[i];
    }

    /// Works on the halves of a lane, since 16-bit multiplies are the widest that every vector unit has.
    #[inline(always)]
    fn dot(self, bits: usize, codes: &[Word], x: &[Quad]) -> Word {
        let mut sums = [0i32; LANES];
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
        cast(sums)
    }
}
