//! From a tile to the tensor cores' A fragments, for `mma.sync`, wgmma and the portable kernels alike.
//!
//! A code masked in place is already a half-precision subnormal, worth the code times a power of two,
//! so it needs no conversion. One fused multiply-add centres it, exactly, and another scales it.
//! Many formats can do both in one; see [`Steps`].

pub use super::decoder::Decoder;

use super::decoder::{Steps, UNITY_BYTES};
use crate::packed::decode::{code_pair, dense_weight, factor, holder, level_quad, trit_pair, zero_point};
use crate::packed::grid::{entry_word, grid_pair, nudge, sign_pair};
use crate::packed::{Order, Stream};
use crate::ptx::{U32x4, lane_index, load_words};
use crate::target::halves::{fma_pairs, mul_pairs, pair_of, splat};
use crate::target::{select_bytes, shuffle};
use cubecl::prelude::*;

/// What a lane holds for a whole tile.
#[derive(CubeType)]
pub struct Factors {
    /// For each group of the lane's share of the header, a pair for the quad's two rows.
    scales: Sequence<u32>,
    /// The offsets, or the terms that take the zero points away.
    shifts: Sequence<u32>,
    pub header: Sequence<u32>,
    codebook: u32,
    gain: f32,
}

/// Appends a lane's share of a stream of the tile at `start`.
#[cube]
pub fn load_stream(words: &mut Sequence<u32>, start: u32, #[comptime] stream: Stream) {
    #[unroll]
    for index in 0..comptime![stream.loads().len()] {
        let (offset, bytes) = comptime![stream.loads()[index]];
        load_words::<u32>(words, start + holder(lane_index(), stream) * bytes + offset, bytes);
    }
}

/// `codebook` is in shared memory too.
#[cube]
pub fn load_factors(tile: u32, codebook: u32, gain: f32, #[comptime] decoder: Decoder) -> Factors {
    let mut header = Sequence::<u32>::new();
    #[unroll]
    for stream in 0..comptime![decoder.layout.header_streams().len()] {
        load_stream(&mut header, tile, comptime![decoder.layout.header_streams()[stream]]);
    }
    factors_of(header, codebook, gain, decoder)
}

/// Computes the factors in f32, so that each is rounded once.
#[cube]
pub fn factors_of(header: Sequence<u32>, codebook: u32, gain: f32, #[comptime] decoder: Decoder) -> Factors {
    let (layout, half, description) = comptime![(decoder.layout, decoder.half, decoder.layout.description())];
    let target = comptime![decoder.target];
    let (mut scale_pairs, mut shift_pairs) = (Sequence::<u32>::new(), Sequence::<u32>::new());
    #[unroll]
    for group in 0..comptime![decoder.groups()] {
        let (mut scales, mut shifts) = (Sequence::<f32>::new(), Sequence::<f32>::new());
        #[unroll]
        for row in 0..2u32 {
            let boost = comptime![decoder.scale_boost(row)];
            let scale = factor(&header, gain * boost, false, row, group, layout, target);
            scales.push(scale);
            if comptime![description.offset.is_some()] {
                let shrinkage = comptime![decoder.offset_shrinkage()];
                let offset = factor(&header, gain * shrinkage, true, row, group, layout, target);
                let recentring = comptime![(description.centre() - description.code.bias()) as f32 * shrinkage / boost];
                shifts.push(if comptime![recentring != 0.0] {
                    fma(scale, recentring.runtime(), offset)
                } else {
                    offset
                });
            } else if comptime![description.zero.is_some()] {
                shifts.push(zero_point(&header, row, group, layout) * comptime![-1.0 / boost]);
            }
        }
        let scale_pair = pair_of(scales[0usize], scales[1usize], half, target);
        scale_pairs.push(scale_pair);
        if comptime![description.is_asymmetric()] {
            let mut shift_pair = pair_of(shifts[0usize], shifts[1usize], half, target);
            // Back from the centre by the rounded scale, so that its error meets only a code's distance from there.
            if comptime![decoder.steps() == Steps::One] {
                shift_pair = fma_pairs(scale_pair, comptime![decoder.negated_centres()], shift_pair, half, target);
            }
            shift_pairs.push(shift_pair);
        }
    }
    Factors { scales: scale_pairs, shifts: shift_pairs, header, codebook, gain }
}

/// What a lane needs for one quarter of a tile. Loading it apart from decoding lets a kernel load ahead.
#[derive(CubeType)]
pub struct Quarter {
    /// The codes, or a grid's entries.
    codes: Sequence<u32>,
    /// With the scales and shifts of the lane's weights in this quarter.
    factors: Factors,
    #[cube(comptime)]
    index: u32,
}

#[cube]
pub fn load_quarter(tile: u32, factors: &Factors, #[comptime] quarter: u32, #[comptime] decoder: Decoder) -> Quarter {
    let layout = comptime![decoder.layout];
    let mut codes = Sequence::<u32>::new();
    load_stream(&mut codes, tile + comptime![quarter * layout.quarter_bytes()], comptime![layout.code_stream()]);
    quarter_of(codes, factors, quarter, decoder)
}

/// From the lane's words of the quarter's code stream.
#[cube]
pub fn quarter_of(
    words: Sequence<u32>,
    factors: &Factors,
    #[comptime] quarter: u32,
    #[comptime] decoder: Decoder,
) -> Quarter {
    let (layout, mut codes) = (comptime![decoder.layout], words);
    #[unroll]
    for entry in 0..comptime![layout.grid().map_or(0, |_| layout.quarter_entries())] {
        let address = factors.codebook + entry_word(&factors.header, quarter, entry, layout) * 4;
        load_words::<u32>(&mut codes, address, comptime![layout.entry_words() * 4]);
    }
    with_factors(codes, factors, quarter, decoder)
}

/// From the quarter's codes, or its entries of a grid.
#[cube]
pub fn with_factors(
    codes: Sequence<u32>,
    factors: &Factors,
    #[comptime] quarter: u32,
    #[comptime] decoder: Decoder,
) -> Quarter {
    let own = Factors {
        scales: hand_out(&factors.scales, quarter, decoder),
        shifts: hand_out(&factors.shifts, quarter, decoder),
        header: factors.header.clone(),
        codebook: factors.codebook,
        gain: factors.gain,
    };
    Quarter { codes, factors: own, index: quarter }
}

/// In the natural order a quarter's factors come from the lane that holds them.
#[cube]
fn hand_out(pairs: &Sequence<u32>, #[comptime] quarter: u32, #[comptime] decoder: Decoder) -> Sequence<u32> {
    let mut own = Sequence::<u32>::new();
    #[unroll]
    for group in 0..pairs.len() {
        let (pair, target) = (pairs[group], comptime![decoder.target]);
        own.push(if comptime![decoder.shuffles()] { shuffle(pair, quarter, 4u32, target) } else { pair });
    }
    own
}

/// A quarter's four fragments.
#[cube]
pub fn decode(quarter: &Quarter, #[comptime] decoder: Decoder) -> Sequence<U32x4> {
    let mut fragments = Sequence::<U32x4>::new();
    #[unroll]
    for step in 0..4usize {
        let mut fragment = U32x4::empty();
        #[unroll]
        for register in 0..4usize {
            let pair = comptime![(step * 4 + register) as u32];
            if comptime![decoder.is_dense()] {
                fragment.insert(register, dense_pair(quarter, pair, decoder));
            } else {
                fragment.insert(register, quantized_pair(quarter, pair, decoder));
            }
        }
        fragments.push(fragment);
    }
    fragments
}

#[cube]
fn dense_pair(quarter: &Quarter, #[comptime] pair: u32, #[comptime] decoder: Decoder) -> u32 {
    if comptime![decoder.is_ready()] {
        quarter.codes[comptime![pair as usize]]
    } else {
        let (mut weights, target) = (Sequence::<f32>::new(), comptime![decoder.target]);
        #[unroll]
        for half in 0..2u32 {
            let weight = dense_weight(&quarter.codes, pair, half, comptime![decoder.layout], target);
            weights.push(if comptime![decoder.takes_gain()] { weight * quarter.factors.gain } else { weight });
        }
        pair_of(weights[0usize], weights[1usize], comptime![decoder.half], target)
    }
}

#[cube]
fn quantized_pair(quarter: &Quarter, #[comptime] pair: u32, #[comptime] decoder: Decoder) -> u32 {
    let (layout, half, target, index) = comptime![(decoder.layout, decoder.half, decoder.target, quarter.index)];
    let (row, group, description) = comptime![(pair % 2, layout.group(index, pair) as usize, layout.description())];
    let (header, scales) = (&quarter.factors.header, quarter.factors.scales[group]);
    let is_single_step = comptime![decoder.steps() != Steps::Two];
    let masked = if comptime![decoder.steps() == Steps::OneOverUnity] {
        let levels = level_quad(&quarter.codes, comptime![pair / 2], layout, target);
        select_bytes(levels, UNITY_BYTES, comptime![0x4240 + pair % 2 * 0x101], target)
    } else if comptime![layout.order() == Order::Natural] {
        code_pair(&quarter.codes, pair, comptime![decoder.lift(pair)], layout, target)
    } else if comptime![layout.grid().is_some()] {
        grid_pair(&quarter.codes, pair, layout, target)
    } else {
        trit_pair(header, index, pair, layout)
    };
    let (scale, widening) = (splat(scales, row, target), comptime![decoder.widening(pair)]);
    if comptime![decoder.is_signed()] {
        let magnitudes = if comptime![is_single_step] { masked } else { mul_pairs(masked, widening, half, target) };
        mul_pairs(magnitudes, scale ^ sign_pair(header, index, pair, layout), half, target)
    } else if comptime![is_single_step && description.offset.is_some()] {
        fma_pairs(masked, scale, splat(quarter.factors.shifts[group], row, target), half, target)
    } else if comptime![is_single_step] {
        fma_pairs(
            masked,
            scale,
            splat(mul_pairs(scales, comptime![decoder.negated_centres()], half, target), row, target),
            half,
            target,
        )
    } else if comptime![description.offset.is_some()] {
        let centred = fma_pairs(masked, widening, comptime![decoder.centring(0.0)], half, target);
        fma_pairs(centred, scale, splat(quarter.factors.shifts[group], row, target), half, target)
    } else {
        let term = if comptime![description.zero.is_some()] {
            splat(quarter.factors.shifts[group], row, target)
        } else if comptime![layout.is_nudged()] {
            let (up, down) = comptime![(decoder.centring(0.125), decoder.centring(-0.125))];
            nudge(header, index, pair, layout) * comptime![down - up] + up
        } else {
            comptime![decoder.centring(0.0)].runtime()
        };
        mul_pairs(fma_pairs(masked, widening, term, half, target), scale, half, target)
    }
}
