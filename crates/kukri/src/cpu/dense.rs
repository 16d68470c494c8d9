//! Weights that are not quantized. They keep the order of the file, and a row is padded with zeros to a whole chunk.

use super::decode::{Panel, ieee};
use super::exact::{self, CHAINS, CHUNKS_PER_VISIT, STEPS, Visitor};
use super::layout::{Builder, CHUNK};
use super::simd::{CACHE_LINE, STREAM_DISTANCE, Simd};
use crate::DType;
use bytemuck::{bytes_of, cast_slice};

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

/// [`exact::accumulate`] on a panel of 16-bit weights where it lies, so that memory streams while the tokens meet it.
///
/// Only f16 may be `PAIRED`.
#[inline(always)]
pub fn accumulate<S: Simd, const PAIRED: bool>(
    simd: S,
    dtype: DType,
    panel: Panel,
    x: &[[f32; CHUNK]],
    sums: &mut [f32],
    compensations: &mut [f32],
) {
    let (tokens, word_bytes) = (sums.len() / S::LANES, size_of::<S::Ints>());
    let (visits, stride) = (cast_slice(panel.words).as_chunks::<STEPS>().0, word_bytes.div_ceil(exact::passes(tokens)));
    for (chunks, x) in visits.chunks(CHUNKS_PER_VISIT).zip(x.chunks(CHUNKS_PER_VISIT * tokens)) {
        // Each pass over these words asks for its share of those to come.
        let mut ahead = chunks.as_ptr().cast::<u8>().wrapping_add(STREAM_DISTANCE);
        exact::accumulate::<S, S::Ints, PAIRED>(
            simd,
            chunks,
            #[inline(always)]
            |word| -> [_; CHAINS] {
                for line in 0..word_bytes.div_ceil(CACHE_LINE) {
                    simd.prefetch(ahead.wrapping_add(line * CACHE_LINE));
                }
                ahead = ahead.wrapping_add(stride);
                if PAIRED {
                    return [simd.f16s(bytes_of(word)), simd.f16s(&bytes_of(word)[word_bytes / 2..])];
                }
                [ieee(simd, dtype, *word), ieee(simd, dtype, simd.shift_right(*word, 16))]
            },
            x,
            sums,
            compensations,
        );
    }
}
