//! From a quantized cache to a tile of halves, by the format's description.
//!
//! Rows start at any byte, so a warp copies the aligned granules that hold its rows to shared memory. Later each of
//! its lanes decodes whole blocks from there. A row that nobody sees arrives as zeros, and so decodes to zeros.

use super::halves::{CHUNK, Share, Spread, fresh_lane, is_among};
use super::variant::Operand;
use super::walk::Walk;
use crate::Target;
use crate::packed::decode::{bits_at, field_at, level_quad};
use crate::ptx::unaligned::GRANULE_BYTES;
use crate::ptx::*;
use cubecl::prelude::*;
use kukri_formats::DType::F16;
use kukri_formats::description::{Integer, Meaning};

/// Under this byte, another is an f16 of [`BASE`] plus its value.
const BASE_BYTES: u32 = 0x6464_6464;
const BASE: f32 = 1024.0;

impl Operand {
    fn granules(self) -> u32 {
        (self.row_bytes() + GRANULE_BYTES - 1).div_ceil(GRANULE_BYTES)
    }

    /// Decoding reads up to a word on either side of a block, so a row has a spare granule before it and room after it.
    /// An odd count spreads rows over the banks.
    pub(super) fn raw_pitch(self) -> u32 {
        ((1 + (self.row_bytes() + GRANULE_BYTES - 1 + 4).div_ceil(GRANULE_BYTES)) | 1) * GRANULE_BYTES
    }

    /// The bytes to read ahead of a block, so that its first code starts a word.
    fn lead(self) -> u32 {
        let code = self.format.description().code;
        let first_byte = (code.start + (code.parts[0].at)(0)) / 8;
        first_byte.next_multiple_of(4) - first_byte
    }

    /// Where one part of the integer for a `weight` lies in a block's words.
    fn position(self, integer: Integer, part: usize, weight: u32) -> u32 {
        8 * self.lead() + integer.start + (integer.parts[part].at)(weight / integer.every)
    }

    fn pair_of(value: f32) -> u32 {
        let mut bytes = [0; 2];
        F16.write(value, &mut bytes);
        u32::from(u16::from_le_bytes(bytes)) * 0x1_0001
    }
}

/// Starts to copy the share of the walk's tile to `raw`.
#[cube]
pub fn fetch(raw: u32, cache: u64, stride: u64, walk: &Walk, share: &Share, #[comptime] operand: Operand) {
    let spread = comptime![Spread { rows: share.rows, pieces: operand.granules(), fewest_lanes: 4 }];
    let lane = fresh_lane();
    let (lanes, pitch) = comptime![(spread.lanes(), operand.raw_pitch())];
    #[unroll]
    for row_pass in 0..comptime![spread.row_passes()] {
        let row = share.row(lane / lanes, row_pass, spread);
        let start = cache + u64::cast_from(walk.first_key() + row) * stride;
        let skipped = u32::cast_from(start) % GRANULE_BYTES;
        let (is_seen, own) = (walk.sees(share.nearest(row, spread)), lane % lanes * GRANULE_BYTES);
        let (to, from) =
            (raw + GRANULE_BYTES + row * pitch + own, start - u64::cast_from(skipped) + u64::cast_from(own));
        #[unroll]
        for pass in 0..comptime![spread.piece_passes()] {
            let (offset, bytes) = comptime![(pass * lanes * GRANULE_BYTES, operand.row_bytes())];
            let is_in_row = comptime![offset + (lanes - 1) * GRANULE_BYTES < bytes] || own + offset < skipped + bytes;
            copy_async(
                share.holds(row, spread) && is_in_row,
                to + offset,
                from + comptime![u64::from(offset)],
                is_seen,
            );
        }
    }
}

/// Decodes what this warp fetched, once it has arrived. The halves are the values times [`Operand::gain`].
#[cube]
pub fn decode(tile: u32, raw: u32, cache: u64, stride: u64, walk: &Walk, share: &Share, #[comptime] operand: Operand) {
    let description = comptime![operand.format.description()];
    let (block_len, block_bytes) = comptime![(description.block_len, description.block_bytes)];
    let spread = comptime![Spread { rows: share.rows, pieces: operand.size / block_len, fewest_lanes: 4 }];
    let (lane, rows_at_once, passes) =
        (fresh_lane(), comptime![spread.rows_at_once()], comptime![spread.piece_passes()]);
    let count = comptime![spread.row_passes() * passes];
    sync_warp();
    // Each block loads while the one before is decoded.
    let mut loaded = Sequence::<Loaded>::new();
    #[unroll]
    for turn in 0..comptime![count + 1] {
        if comptime![turn < count] {
            // Neighbouring lanes take neighbouring rows, whose chunks the swizzle sends to different banks.
            let row = share.row(lane % rows_at_once, comptime![turn / passes], spread);
            let block = lane / rows_at_once + comptime![turn % passes * spread.lanes()];
            let exists =
                share.holds(row, spread) && is_among(block, comptime![spread.pieces], comptime![turn % passes], spread);
            let skipped = (u32::cast_from(cache) + (walk.first_key() + row) * u32::cast_from(stride)) % GRANULE_BYTES;
            let start = raw
                + GRANULE_BYTES
                + select(exists, row * comptime![operand.raw_pitch()] + skipped + block * block_bytes, 0u32);
            loaded.push(Loaded::new(
                start,
                share.chunk(tile, row, block * comptime![block_len / CHUNK]),
                exists,
                operand,
            ));
        }
        if comptime![turn > 0] {
            loaded[comptime![turn as usize - 1]].store(operand);
        }
    }
    sync_warp();
}

/// A block on its way.
#[derive(CubeType)]
struct Loaded {
    /// The aligned words that hold it, from [`Operand::lead`] bytes before.
    words: Sequence<u32>,
    misalignment: u32,
    first_chunk: u32,
    exists: bool,
}

#[cube]
impl Loaded {
    fn new(start: u32, first_chunk: u32, exists: bool, #[comptime] operand: Operand) -> Loaded {
        let (first, mut words) = (start - comptime![operand.lead()], Sequence::<u32>::new());
        #[unroll]
        for index in 0..comptime![(operand.lead() + operand.format.description().block_bytes).div_ceil(4) + 1] {
            words.push(load::<u32, u32>(first / 4 * 4 + comptime![4 * index], 4u32));
        }
        Loaded { words, misalignment: first % 4, first_chunk, exists }
    }

    fn store(&self, #[comptime] operand: Operand) {
        let (selectors, count, mut words) =
            (self.misalignment * 0x1111 + 0x3210, self.words.len(), Sequence::<u32>::new());
        #[unroll]
        for index in 1..count {
            words.push(permute_bytes(self.words[comptime![index - 1]], self.words[index], selectors));
        }
        #[unroll]
        for chunk in 0..comptime![operand.format.description().block_len / CHUNK] {
            let mut halves = U32x4::empty();
            #[unroll]
            for pair in 0..4usize {
                halves.insert(pair, value_pair(&words, comptime![chunk * CHUNK + 2 * pair as u32], operand));
            }
            store_if::<u32, U32x4>(self.exists, self.first_chunk ^ comptime![16 * chunk], halves, 16u32);
        }
    }
}

/// The block's weights number `weight` and the next. Taking the base away is exact, so each is rounded once.
#[cube]
fn value_pair(words: &Sequence<u32>, #[comptime] weight: u32, #[comptime] operand: Operand) -> u32 {
    let (description, gain) = comptime![(operand.format.description(), operand.gain())];
    let (gains, centre) = comptime![(Operand::pair_of(gain), BASE + operand.layout().value_bias() as f32)];
    let centred =
        fma_pairs(based_pair(words, weight, operand), gains, comptime![Operand::pair_of(-centre * gain)], F16);
    let scale = float_pair(words, comptime![operand.position(description.scale.unwrap().float.bits, 0, weight)]);
    if comptime![description.offset.is_some()] {
        let offset = float_pair(words, comptime![operand.position(description.offset.unwrap().float.bits, 0, weight)]);
        fma_pairs(centred, scale, mul_pairs(offset, gains, F16), F16)
    } else {
        mul_pairs(centred, scale, F16)
    }
}

#[cube]
fn float_pair(words: &Sequence<u32>, #[comptime] position: u32) -> u32 {
    splat(words[comptime![position as usize / 32]], comptime![position / 16 % 2])
}

/// Two weights' unsigned values, each over [`BASE`]. Values are found four at a time; the compiler merges the repeats.
#[cube]
fn based_pair(words: &Sequence<u32>, #[comptime] weight: u32, #[comptime] operand: Operand) -> u32 {
    let description = comptime![operand.format.description()];
    if comptime![matches!(description.meaning, Meaning::Levels(_))] {
        let [first, second] = comptime![[weight, weight + 1].map(|at| operand.position(description.code, 0, at) / 4)];
        let levels = level_quad(words, comptime![first / 4], comptime![operand.layout()], Target::Cuda);
        permute_bytes(levels, BASE_BYTES, comptime![0x4040 | (first % 4) | (second % 4) << 8])
    } else {
        let codes = code_quad(words, comptime![weight / 4 * 4], operand);
        permute_bytes(codes, BASE_BYTES, comptime![0x4140 + weight % 4 * 0x101])
    }
}

/// The unsigned codes of four weights from `weight` on, a byte each.
#[cube]
fn code_quad(words: &Sequence<u32>, #[comptime] weight: u32, #[comptime] operand: Operand) -> u32 {
    let code = comptime![operand.format.description().code];
    let mut quad = 0u32;
    #[unroll]
    for part in 0..comptime![code.parts.len()] {
        let (bits, below) =
            comptime![(code.parts[part].bits, code.parts[..part].iter().map(|it| it.bits).sum::<u32>())];
        let position = comptime![operand.position(code, part, weight)];
        let runs = if comptime![operand.position(code, part, weight + 1) == position + 8] {
            bits_at(words, position, comptime![24 + bits]) << below
        } else {
            // Four neighbouring bits go to four bytes.
            field_at(words, position, 4u32) * comptime![0x0020_4081u32 << below]
        };
        quad |= runs & comptime![(((1u32 << bits) - 1) << below) * 0x0101_0101];
    }
    quad ^ comptime![code.flip() * 0x0101_0101]
}

#[cfg(test)]
mod tests {
    use super::*;
    use kukri_formats::description::FloatKind;
    use kukri_ops::QuantizeOp;

    /// A format that breaks one of these needs another case in the decoder before it may be a cache's.
    #[test]
    fn every_cache_format_has_the_fields_that_the_decoder_assumes() {
        for format in QuantizeOp::FORMATS {
            let (operand, description) = (Operand { format, size: 64, aligned: false }, format.description());
            let code = description.code;
            assert!(description.zero.is_none() && description.scale.is_some() && code.step() == 1, "{format}");
            for factor in description.factors() {
                let is_plain = factor.multiplier.is_none() && factor.constant == 1.0;
                let is_aligned = operand.position(factor.float.bits, 0, 0).is_multiple_of(16);
                assert!(factor.float.kind == FloatKind::Ieee(F16) && is_plain && is_aligned, "{format}");
            }
            for (part, weight) in (0..code.parts.len()).flat_map(|part| (0..32).map(move |weight| (part, weight))) {
                let distance = operand.position(code, part, weight) - operand.position(code, part, weight / 4 * 4);
                assert_eq!(distance, weight % 4 * if code.parts[part].bits == 1 { 1 } else { 8 }, "{format}");
            }
        }
    }
}
