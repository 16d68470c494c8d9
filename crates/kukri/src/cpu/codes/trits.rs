//! Digits in base 3, several to a byte. The four bytes of a quad share a word, which later quads read again.

use super::{ChunkWords, Codes};
use crate::cpu::layout::{Builder, QUADS};
use crate::cpu::simd::Simd;
use std::{array::from_fn, collections::HashMap};

pub struct Trits {
    place: fn(u32) -> u32,
    /// The words placed so far, by their first bit in the file.
    words: HashMap<u32, usize>,
    chunks: Vec<[Digits; QUADS]>,
}

/// Where a quad's digits lie.
struct Digits {
    word: usize,
    /// In both halves, the power of 3 that brings them right behind the point.
    powers: u32,
}

impl Trits {
    pub fn new(place: fn(u32) -> u32) -> Trits {
        Trits { place, words: HashMap::new(), chunks: Vec::new() }
    }

    fn place_quad(&mut self, builder: &mut Builder, first_column: usize) -> Digits {
        let (description, columns) = (builder.description, first_column..first_column + 4);
        let place = |column: usize| (self.place)(column as u32 % description.block_len);
        assert!(columns.clone().all(|column| place(column) == place(first_column)), "a quad's digits have one place");
        let powers = 3u32.pow(place(first_column)) * 0x0001_0001;
        let bits: Vec<_> = columns.flat_map(|column| builder.bits(description.code, column)).collect();
        let word = *self.words.entry(bits[0].0).or_insert_with(|| {
            let word = builder.pair.reserve(1);
            builder.pair.place(&bits, word, 0);
            word
        });
        Digits { word, powers }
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
        let quads = from_fn(|quad| self.place_quad(builder, first_column + 4 * quad));
        self.chunks.push(quads);
    }

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, chunk: ChunkWords<S>) -> [S::Ints; QUADS] {
        let (mut codes, threes) = ([simd.splat_int(0); QUADS], simd.splat_int(0x0003_0003));
        for (code, digits) in codes.iter_mut().zip(&self.chunks[chunk.index]) {
            let (bytes, powers) = (simd.stream(&chunk.pair[digits.word]), simd.splat_int(digits.powers));
            // At the top of a half a byte is a fraction: earlier digits fall off it, and three times it carries one out.
            let [even, odd] = [simd.shift_left(bytes, 8), bytes];
            let even = simd.mul_halves(simd.and(even, simd.splat_int(0xff00_ff00)), powers);
            let odd = simd.mul_halves(simd.and(odd, simd.splat_int(0xff00_ff00)), powers);
            *code = simd.or(simd.carries(even, threes), simd.shift_left(simd.carries(odd, threes), 8));
        }
        codes
    }
}
