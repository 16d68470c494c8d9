//! Codes that are their own values.
//!
//! A chunk splits them into planes of 8, 4, 2 or 1 bits, so that a shift and a mask of one word give that plane of
//! four consecutive columns.

use super::{Codes, Own, each_byte};
use crate::cpu::layout::{Builder, CHUNK, QUADS};
use crate::cpu::simd::Simd;
use kukri_formats::description::Integer;

/// Codes of `STORED` bits, which are read `DOUBLED` or as they are.
pub struct Integers<const STORED: usize, const DOUBLED: bool = false> {
    zero: i32,
}

impl<const STORED: usize, const DOUBLED: bool> Integers<STORED, DOUBLED> {
    pub fn new(code: Integer) -> Self {
        Integers { zero: code.bias() - if STORED == 8 { 128 } else { 0 } }
    }
}

impl<const STORED: usize, const DOUBLED: bool> Codes for Integers<STORED, DOUBLED> {
    const WORDS: usize = STORED;
    const BITS: usize = STORED + DOUBLED as usize;

    fn zero(&self) -> i32 {
        self.zero
    }

    fn place(&mut self, builder: &mut Builder, first_column: usize) {
        let first_word = builder.pair.reserve(STORED);
        for column in 0..CHUNK {
            let mut bits = builder.bits(builder.description.code, first_column + column);
            // Whole bytes are kept signed.
            bits[STORED - 1].1 ^= STORED == 8;
            for plane in planes(STORED).into_iter().filter(|plane| plane.bits > 0) {
                let (word, shift) = plane.start(column / 4);
                let bits = &bits[plane.first_bit as usize..][..plane.bits as usize];
                builder.pair.place(bits, first_word + word, shift + 8 * (column % 4) as u32);
            }
        }
    }

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, own: &Own<S>) -> [S::Ints; QUADS] {
        let mut codes = [simd.splat_int(0); QUADS];
        // Spelled out, since the compiler would keep a loop and work out every shift at run time.
        let [eight, four, two, one] = const { planes(STORED) };
        eight.add(simd, own, DOUBLED, &mut codes);
        four.add(simd, own, DOUBLED, &mut codes);
        two.add(simd, own, DOUBLED, &mut codes);
        one.add(simd, own, DOUBLED, &mut codes);
        codes
    }
}

/// Some consecutive bits of every code in a chunk.
#[derive(Clone, Copy)]
struct Plane {
    /// The code's bits below this plane, which are also the chunk's words before it.
    first_bit: u32,
    bits: u32,
}

/// The planes of a code, one for each power of two in its width; the others have no bits.
const fn planes(code_bits: usize) -> [Plane; 4] {
    const fn plane(code_bits: u32, bits: u32) -> Plane {
        Plane { first_bit: code_bits & !(2 * bits - 1), bits: code_bits & bits }
    }
    let code_bits = code_bits as u32;
    [plane(code_bits, 8), plane(code_bits, 4), plane(code_bits, 2), plane(code_bits, 1)]
}

impl Plane {
    /// The word of its chunk, and the bit, where this plane of a quad's first column lies. The other three follow at
    /// steps of a byte.
    #[inline(always)]
    fn start(self, quad: usize) -> (usize, u32) {
        let bit = quad as u32 * self.bits;
        ((self.first_bit + bit / 8) as usize, bit % 8)
    }

    #[inline(always)]
    fn add<S: Simd>(self, simd: S, words: &[S::Ints], doubled: bool, codes: &mut [S::Ints; QUADS]) {
        if self.bits == 0 {
            return;
        }
        let lowest = self.first_bit + u32::from(doubled);
        let mask = simd.splat_int(each_byte(((1 << self.bits) - 1) << lowest));
        for (quad, code) in codes.iter_mut().enumerate() {
            let (word, shift) = self.start(quad);
            let word = words[word];
            let aligned = match shift.checked_sub(lowest) {
                Some(down) => simd.shift_right(word, down),
                None => simd.shift_left(word, lowest - shift),
            };
            *code = simd.xor(*code, simd.and(aligned, mask));
        }
    }
}
