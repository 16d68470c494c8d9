//! Digits in base 3, several to a byte. The four bytes of a quad share a word, whose later digits are other quads'.

use super::{Codes, Own, SpanWords};
use crate::cpu::layout::{Builder, CHUNK, QUADS, SPAN};
use crate::cpu::simd::Simd;

/// In a byte.
const MOST_DIGITS: usize = 5;
const POWERS: [u32; MOST_DIGITS] = [3, 9, 27, 81, 243];

pub struct Trits {
    place: fn(u32) -> u32,
    /// Each span is whole blocks, and has these words in a row. The first span's are here.
    words: Vec<Word>,
}

struct Word {
    /// Where it starts in the file.
    first_bit: u32,
    /// For each of its digits, from the most significant, the quad of the span that has it. The rest repeat the first.
    quads: [usize; MOST_DIGITS],
    digits: usize,
}

impl Trits {
    pub fn new(place: fn(u32) -> u32) -> Trits {
        Trits { place, words: Vec::new() }
    }
}

impl Codes for Trits {
    const WORDS: usize = 0;
    const IS_REGULAR: bool = false;
    const BITS: usize = 2;

    fn zero(&self) -> i32 {
        1
    }

    fn place(&mut self, builder: &mut Builder, first_column: usize) {
        let description = builder.description;
        assert!(description.block_len as usize == SPAN, "a span has a whole block's words");
        for column in (first_column..first_column + CHUNK).step_by(4) {
            let (place, columns) = (|column: usize| (self.place)((column % SPAN) as u32), column..column + 4);
            assert!(columns.clone().all(|other| place(other) == place(column)), "a quad's digits have one place");
            let bits: Vec<_> = columns.flat_map(|column| builder.bits(description.code, column)).collect();
            if place(column) == 0 {
                let word = builder.pair.reserve(1);
                builder.pair.place(&bits, word, 0);
            }
            if column < SPAN {
                if place(column) == 0 {
                    self.words.push(Word { first_bit: bits[0].0, quads: [column / 4; _], digits: 0 });
                }
                let word = self.words.iter_mut().find(|word| word.first_bit == bits[0].0);
                let word = word.filter(|word| word.digits == place(column) as usize).expect("digits come in order");
                word.quads[word.digits] = column / 4;
                word.digits += 1;
            }
        }
    }

    /// Leaves a chunk its codes.
    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, span: SpanWords<S>, own: &mut [Own<S>; SPAN / CHUNK]) {
        let (codes, tops) = (own.as_flattened_mut(), simd.splat_int(0xff00_ff00));
        for (index, (bytes, word)) in span.pair[span.chunks[0]..].iter().zip(&self.words).enumerate() {
            // At the top of a half a byte is a fraction, from which a power of 3 carries that many digits out.
            let bytes = simd.stream_nth(bytes, index);
            let (even, odd) = (simd.and(simd.shift_left(bytes, 8), tops), simd.and(bytes, tops));
            let mut leading = [simd.splat_int(0); MOST_DIGITS + 1];
            for (leading, power) in leading[1..].iter_mut().zip(POWERS) {
                let powers = simd.splat_int(power * 0x0001_0001);
                *leading = simd.or(simd.carries(even, powers), simd.shift_left(simd.carries(odd, powers), 8));
            }
            // Backwards, so that the first digit overwrites one that the word lacks.
            for place in (0..MOST_DIGITS).rev() {
                let earlier = simd.mul_halves(leading[place], simd.splat_int(0x0003_0003));
                codes[word.quads[place] % (SPAN / 4)] = simd.sub_ints(leading[place + 1], earlier);
            }
        }
    }

    #[inline(always)]
    fn read<S: Simd>(&self, _: S, own: &Own<S>) -> [S::Ints; QUADS] {
        *own
    }
}
