//! One block of a quantized cache in a lane's registers, decoded by the format's description.

use super::variant::Operand;
use crate::Target;
use crate::packed::decode::{bits_at, field_at, level_quad};
use crate::ptx::*;
use cubecl::prelude::*;
use kukri_formats::DType::F16;
use kukri_formats::description::{Integer, Meaning};

/// Values in a block of every format that a cache may have.
pub const BLOCK: u32 = 32;
/// Under this byte, another is an f16 of [`BASE`] plus its value.
const BASE_BYTES: u32 = 0x6464_6464;
const BASE: f32 = 1024.0;

impl Operand {
    /// The bytes to read ahead of a block, so that its first code starts a word.
    fn lead(self) -> u32 {
        let code = self.format.description().code;
        let first_byte = (code.start + (code.parts[0].at)(0)) / 8;
        first_byte.next_multiple_of(4) - first_byte
    }

    /// That hold a block and its lead.
    pub(super) fn block_words(self) -> u32 {
        (self.lead() + self.format.description().block_bytes).div_ceil(4)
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

#[derive(CubeType)]
pub struct Block {
    /// From [`Operand::lead`] bytes before it.
    words: Sequence<u32>,
    #[cube(comptime)]
    operand: Operand,
}

/// The scales of two values, and their offsets if the format has any.
#[derive(CubeType)]
pub struct Factors {
    scales: u32,
    offsets: u32,
    #[cube(comptime)]
    operand: Operand,
}

#[cube]
impl Block {
    /// From any byte of shared memory. It reads up to a word on either side.
    pub fn load(start: u32, #[comptime] operand: Operand) -> Block {
        let (first, mut words) = (start - comptime![operand.lead()], Sequence::<u32>::new());
        let (mut aligned, selectors) = (Sequence::<u32>::new(), first % 4 * 0x1111 + 0x3210);
        #[unroll]
        for index in 0..comptime![operand.block_words() + 1] {
            aligned.push(load::<u32, u32>(first / 4 * 4 + comptime![4 * index], 4u32));
        }
        #[unroll]
        for index in 0..comptime![operand.block_words() as usize] {
            words.push(permute_bytes(aligned[index], aligned[comptime![index + 1]], selectors));
        }
        Block { words, operand }
    }

    pub fn factors(&self) -> Factors {
        let (operand, description) = comptime![(self.operand, self.operand.format.description())];
        let scales = self.float_pair(comptime![description.scale.unwrap().float.bits]);
        let offsets = if comptime![description.offset.is_some()] {
            let offsets = self.float_pair(comptime![description.offset.unwrap().float.bits]);
            mul_pairs(offsets, comptime![Operand::pair_of(operand.gain())], F16)
        } else {
            0u32.runtime()
        };
        Factors { scales, offsets, operand }
    }

    /// The eight values from `first` on, as halves.
    pub fn chunk(&self, #[comptime] first: u32) -> U32x4 {
        let (factors, mut halves) = (self.factors(), U32x4::empty());
        #[unroll]
        for index in 0..2usize {
            let quad = self.quad(comptime![first + 4 * index as u32]);
            halves.insert(comptime![2 * index], factors.apply(quad, 0u32, 1u32));
            halves.insert(comptime![2 * index + 1], factors.apply(quad, 2u32, 3u32));
        }
        halves
    }

    /// The four values from `first` on, before their factors, as unsigned bytes.
    pub fn quad(&self, #[comptime] first: u32) -> u32 {
        let (operand, description) = comptime![(self.operand, self.operand.format.description())];
        if comptime![matches!(description.meaning, Meaning::Levels(_))] {
            // Levels are found for four neighbouring nibbles, and every other one is wanted.
            let nibble = comptime![operand.position(description.code, 0, first) / 4];
            let low = level_quad(&self.words, comptime![nibble / 4], comptime![operand.layout()], Target::Cuda);
            let high = level_quad(&self.words, comptime![nibble / 4 + 1], comptime![operand.layout()], Target::Cuda);
            permute_bytes(low, high, comptime![0x6420 + nibble % 2 * 0x1111])
        } else {
            code_quad(&self.words, first, operand)
        }
    }

    fn float_pair(&self, #[comptime] bits: Integer) -> u32 {
        let position = comptime![self.operand.position(bits, 0, 0)];
        splat(self.words[comptime![position as usize / 32]], comptime![position / 16 % 2])
    }
}

#[cube]
impl Factors {
    /// For a [`Block::quad`] that the warp has transposed.
    pub fn transposed(&self) -> Factors {
        let has_offsets = comptime![self.operand.format.description().offset.is_some()];
        let offsets = if comptime![has_offsets] { transpose(self.offsets) } else { self.offsets };
        Factors { scales: transpose(self.scales), offsets, operand: comptime![self.operand] }
    }

    /// Two of a quad's bytes as halves, times [`Operand::gain`]. Taking the base away is exact, so each is rounded once.
    pub fn apply(&self, quad: u32, #[comptime] first: u32, #[comptime] second: u32) -> u32 {
        let (operand, gain) = comptime![(self.operand, self.operand.gain())];
        let (gains, centre) = comptime![(Operand::pair_of(gain), BASE + operand.layout().value_bias() as f32)];
        let based = permute_bytes(quad, BASE_BYTES, comptime![0x4040 | first | second << 8]);
        let centred = fma_pairs(based, gains, comptime![Operand::pair_of(-centre * gain)], F16);
        if comptime![operand.format.description().offset.is_some()] {
            fma_pairs(centred, self.scales, self.offsets, F16)
        } else {
            mul_pairs(centred, self.scales, F16)
        }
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
            assert_eq!(description.block_len, BLOCK, "{format}");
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
