//! Rounds activations to int8, each quarter with a scale of its own.
//!
//! A chunk becomes four planes with a line for each token and then, for weights that lean to one side, a plane of
//! the tokens' true sums. So a block copies each as one run. A line is a quarter's 64 codes and then its scale, four
//! times over: an odd length in units of 16 bytes keeps `ldmatrix` free of bank conflicts.

use crate::Shape;
use crate::arguments::arguments;
use crate::linear::epilogue::load_values;
use crate::linear::stage::Input;
use crate::packed::{CHUNK, Layout, QUARTER};
use crate::ptx::*;
use cubecl::prelude::*;
use kukri_formats::DType;

/// Floats this large count in ones, so a small integer added to the bits is added to the value.
pub(super) const MAGIC: f32 = 12_582_912.0;
pub(super) const QUANTIZED_LINE_BYTES: u32 = QUARTER + 16;
/// Columns of one thread, which is one fragment's.
const STEP: u32 = 16;
const THREADS: u32 = 128;
pub(super) const BLOCK_TOKENS: u32 = THREADS * STEP / CHUNK;

/// The sums of a quarter: one for each group of the weights, and two at least.
pub(super) fn quarter_sums(layout: Layout) -> u32 {
    if layout.description().is_asymmetric() { layout.groups_per_quarter().max(2) } else { 0 }
}

pub(super) fn sums_bytes(layout: Layout) -> u32 {
    4 * quarter_sums(layout) * 4
}

pub(super) fn quantized_chunk_bytes(layout: Layout) -> u32 {
    4 * QUANTIZED_LINE_BYTES + sums_bytes(layout)
}

/// Reads rows whose runs of four values are contiguous and aligned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quantizing {
    pub from: DType,
    quarter_sums: u32,
    chunk_bytes: u32,
}

impl Quantizing {
    pub(super) fn new(from: DType, layout: Layout) -> Quantizing {
        Quantizing { from, quarter_sums: quarter_sums(layout), chunk_bytes: quantized_chunk_bytes(layout) }
    }

    pub(super) fn shape() -> Shape {
        Shape::new("kukri_quantize_activations", THREADS, 8)
    }
}

arguments! {
    pub struct Arguments {
        pub input: Input,
        pub chunks: u32,
        pub tokens: u32,
        pub to: u64,
    }
}

/// A block takes one chunk of [`BLOCK_TOKENS`].
#[cube]
pub fn quantize(arguments: &Arguments, #[comptime] kernel: Quantizing) {
    launch_dependents();
    let (input, chunk, step) = (&arguments.input, CUBE_POS_X % arguments.chunks, UNIT_POS % (CHUNK / STEP));
    let token = CUBE_POS_X / arguments.chunks * BLOCK_TOKENS + UNIT_POS / (CHUNK / STEP);
    let (wanted, column) = (token < arguments.tokens, chunk * CHUNK + step * STEP);
    wait_for_previous_kernel();
    let mut values = Sequence::<f32>::new();
    #[unroll]
    for run in 0..comptime![STEP / 4] {
        load_values(
            &mut values,
            input.x.at(min(token, arguments.tokens - 1), min(column, input.k - STEP) + run * 4),
            4u32,
            comptime![kernel.from],
        );
    }

    // Compared as integers NaN is the largest, so it reaches the output. The floor keeps the reciprocal finite.
    let mut largest = comptime![(128.0 * f32::MIN_POSITIVE).to_bits()].runtime();
    let mut sum = 0f32;
    #[unroll]
    for i in 0..values.len() {
        largest = max(largest, u32::reinterpret(values[i]) & 0x7fff_ffff);
        sum += values[i];
    }
    largest = max(largest, layer::shuffle_xor(largest, 1u32));
    largest = max(largest, layer::shuffle_xor(largest, 2u32));
    let scale = f32::reinterpret(largest) * comptime![1.0f32 / 127.0];
    let reciprocal = 1.0 / scale;

    // Word `t` has the columns that lane `t` of a quad has of the weights.
    let exists = column < input.k;
    let mut codes = U32x4::empty();
    #[unroll]
    for lane in 0..4usize {
        let mut word = 0u32;
        #[unroll]
        for byte in 0..4usize {
            let rounded = fma(values[comptime![2 * lane + byte / 2 + byte % 2 * 8]], reciprocal, MAGIC);
            word |= (u32::reinterpret(rounded) & 0xff) << comptime![8 * byte as u32];
        }
        codes.insert(lane, select(exists, word, 0u32));
    }

    let (tokens, token) = (u64::cast_from(arguments.tokens), u64::cast_from(token));
    let to = arguments.to + u64::cast_from(chunk) * tokens * comptime![u64::from(kernel.chunk_bytes)];
    let line = to + (u64::cast_from(step / 4) * tokens + token) * comptime![u64::from(QUANTIZED_LINE_BYTES)];
    let scale_address = line + u64::cast_from(QUARTER + step % 4 * 4);
    store_if::<u64, U32x4>(wanted, line + u64::cast_from(step % 4 * STEP), codes, 16u32);
    store_if::<u64, f32>(wanted, scale_address, select(exists, scale, 0f32), 4u32);
    if comptime![kernel.quarter_sums > 0] {
        let steps = comptime![4 / kernel.quarter_sums];
        if comptime![steps == 2] {
            sum += f32::reinterpret(layer::shuffle_xor(u32::reinterpret(sum), 1u32));
        }
        let plane = to + tokens * comptime![u64::from(4 * QUANTIZED_LINE_BYTES)];
        let address = plane + token * comptime![u64::from(16 * kernel.quarter_sums)] + u64::cast_from(step / steps * 4);
        store_if::<u64, u32>(wanted && step % steps == 0, address, select(exists, round_tf32(sum), 0u32), 4u32);
    }
}
