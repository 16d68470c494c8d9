//! From a tile's words to codes, scales and offsets: the one decoder of every format, on every backend.

use super::{Field, Layout, Stream};
use crate::target::{Target, widen};
use cubecl::prelude::*;

/// `bits` bits from `start` on, at the low end of the result; higher bits are left as they come.
#[cube]
fn bits_at(words: &Sequence<u32>, #[comptime] start: u32, #[comptime] bits: u32) -> u32 {
    let (word, shift) = comptime![(start as usize / 32, start % 32)];
    let low = words[word] >> shift;
    if comptime![shift + bits > 32] { low | (words[comptime![word + 1]] << comptime![32 - shift]) } else { low }
}

/// The exact scale, or offset, of one of a quad's two rows in one group of the header's quarter.
///
/// It is 1 where the format has no such factor.
#[cube]
pub fn factor(
    header: &Sequence<u32>,
    #[comptime] of_offset: bool,
    #[comptime] row: u32,
    #[comptime] group: u32,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) -> f32 {
    let mut result = 1f32;
    if comptime![layout.factor(of_offset).is_some()] {
        let factor = comptime![layout.factor(of_offset).unwrap()];
        let start = comptime![layout.header_bit(Field { of_offset, multiplier: false }, row, group)];
        let dtype = comptime![match factor.float.kind {
            kukri_formats::description::FloatKind::Ieee(dtype) => dtype,
            _ => todo!(),
        }];
        result = widen(bits_at(header, start, comptime![dtype.size() as u32 * 8]), dtype, target);
        if comptime![factor.multiplier.is_some()] {
            let integer = comptime![factor.multiplier.unwrap()];
            let start = comptime![layout.header_bit(Field { of_offset, multiplier: true }, row, group)];
            let stored = bits_at(header, start, comptime![integer.bits()]) & comptime![(1u32 << integer.bits()) - 1];
            result *= unbias(stored, comptime![integer.bias() as u32]);
        }
        if comptime![factor.constant < 0.0] {
            result = f32::reinterpret(u32::reinterpret(result) ^ 0x8000_0000u32);
        }
    }
    result
}

/// `stored - zero` for small integers, through a float's mantissa: converters run at a quarter of the rate.
#[cube]
fn unbias(stored: u32, #[comptime] zero: u32) -> f32 {
    let base = comptime![2f32.powi(23)];
    f32::reinterpret(stored | comptime![base.to_bits()]) - comptime![base + zero as f32]
}

/// Two neighbouring codes, biased, one in each half of the result, `lift` bits up.
#[cube]
pub fn code_pair(
    codes: &Sequence<u32>,
    #[comptime] pair: u32,
    #[comptime] lift: u32,
    #[comptime] layout: Layout,
) -> u32 {
    let mut result = 0u32;
    #[unroll]
    for index in 0..comptime![layout.planes().len()] {
        let (lowest, width) = comptime![layout.planes()[index]];
        let (word, from) = comptime![layout.plane_position((lowest, width), pair)];
        let to = comptime![lowest + lift];
        let word = codes[comptime![word as usize]];
        let moved = if comptime![from >= to] { word >> comptime![from - to] } else { word << comptime![to - from] };
        result |= moved & comptime![(((1u32 << width) - 1) << to) * 0x1_0001];
    }
    result
}

/// Which holder of a stream serves a quad's `lane`.
#[cube]
pub fn holder(lane: u32, #[comptime] stream: Stream) -> u32 {
    lane / comptime![4 / stream.holders]
}

#[cube]
fn read_stream(words: &mut Sequence<u32>, tiles: &[u32], start: usize, lane: u32, #[comptime] stream: Stream) {
    #[unroll]
    for load in 0..comptime![stream.loads().len()] {
        let (offset, bytes) = comptime![stream.loads()[load]];
        let byte = holder(lane, stream) * bytes + offset;
        #[unroll]
        for word in 0..comptime![bytes.div_ceil(4) as usize] {
            words.push(tiles[start + (byte / 4) as usize + word] >> (byte % 4 * 8));
        }
    }
}

/// A lane's 32 exact weights in one quarter of a tile: pair after pair, as [`Layout::plane_position`] counts them.
#[cube]
pub fn exact_weights(
    tiles: &[u32],
    tile: usize,
    quarter: u32,
    lane: u32,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) -> Sequence<f32> {
    let start = tile * comptime![layout.tile_bytes() as usize / 4];
    let mut codes = Sequence::<u32>::new();
    let codes_start = start + (quarter * comptime![layout.quarter_bytes() / 4]) as usize;
    read_stream(&mut codes, tiles, codes_start, lane, comptime![layout.code_stream()]);
    let mut header = Sequence::<u32>::new();
    #[unroll]
    for stream in 0..comptime![layout.header_streams().len()] {
        read_stream(&mut header, tiles, start, lane / 4 * 4 + quarter, comptime![layout.header_streams()[stream]]);
    }

    let mut weights = Sequence::<f32>::new();
    #[unroll]
    for pair in 0..16u32 {
        let (row, group) = comptime![(pair % 2, pair * layout.groups_per_quarter() / 16)];
        let scale = factor(&header, false, row, group, layout, target);
        let both = code_pair(&codes, pair, 0u32, layout);
        #[unroll]
        for half in 0..2u32 {
            let mut weight =
                unbias((both >> (16 * half)) & 0xffff, comptime![layout.description().code.bias() as u32]) * scale;
            if comptime![layout.description().offset.is_some()] {
                weight += factor(&header, true, row, group, layout, target);
            }
            weights.push(weight);
        }
    }
    weights
}
