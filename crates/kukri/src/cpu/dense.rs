//! Weights that are not quantized. They keep the order of the file, and a row is padded with zeros to a whole chunk.

use super::decode::{Panel, ieee};
use super::exact::{CHUNKS_PER_VISIT, Visitor};
use super::layout::{Builder, CHUNK};
use super::simd::Simd;
use crate::DType;
use bytemuck::cast_slice;

pub fn place(builder: &mut Builder, first_column: usize) {
    for column in first_column..first_column + CHUNK {
        builder.pair.append(&builder.bits(builder.description.code, column));
    }
}

/// Calls `visit` on the chunks from left to right.
#[inline(always)]
pub fn expand<S: Simd>(simd: S, dtype: DType, panel: Panel, visit: &mut Visitor) {
    let (per_word, mut chunks) = (size_of::<u32>() / dtype.size(), [[simd.splat(0.0); CHUNK]; CHUNKS_PER_VISIT]);
    for words in cast_slice(panel.words).chunks(CHUNKS_PER_VISIT * CHUNK / per_word) {
        for (words, weights) in words.chunks_exact(CHUNK / per_word).zip(&mut chunks) {
            for (index, (word, weights)) in words.iter().zip(weights.chunks_exact_mut(per_word)).enumerate() {
                let word = simd.stream_nth(word, index);
                for (half, weight) in weights.iter_mut().enumerate() {
                    *weight = ieee(simd, dtype, simd.shift_right(word, 16 * half as u32));
                }
            }
        }
        visit(cast_slice(chunks[..words.len() * per_word / CHUNK].as_flattened()));
    }
}
