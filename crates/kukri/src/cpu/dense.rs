//! Weights that are not quantized. They keep the order of the file, and a row is padded with zeros to a whole chunk.

use super::decode::{Panel, ieee, prefetch_beyond};
use super::exact::{CHUNKS_PER_VISIT, Visitor};
use super::layout::{Builder, CHUNK};
use super::simd::{Lanes, Simd};
use crate::DType;

pub fn place(builder: &mut Builder, first_column: usize) {
    for column in first_column..first_column + CHUNK {
        builder.pair.append(&builder.bits(builder.description.code, column));
    }
}

/// Calls `visit` on the chunks from left to right.
#[inline(always)]
pub fn expand<S: Simd>(simd: S, dtype: DType, panel: Panel, visit: &mut Visitor) {
    let (per_word, mut chunks) = (size_of::<u32>() / dtype.size(), [[Lanes::default(); CHUNK]; CHUNKS_PER_VISIT]);
    for words in panel.words.chunks(CHUNKS_PER_VISIT * CHUNK / per_word) {
        for (words, weights) in words.chunks_exact(CHUNK / per_word).zip(&mut chunks) {
            prefetch_beyond(simd, words.as_ptr(), words.len());
            for (word, weights) in words.iter().zip(weights.chunks_exact_mut(per_word)) {
                for (half, weight) in weights.iter_mut().enumerate() {
                    *weight = simd.store(ieee(simd, dtype, simd.shift_right(simd.ints(word), 16 * half as u32)));
                }
            }
        }
        visit(&chunks[..words.len() * per_word / CHUNK]);
    }
}
