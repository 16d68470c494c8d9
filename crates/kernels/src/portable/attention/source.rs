//! Rows of any type and alignment, a *chunk* of eight values at a time. Blocks are decoded by their description.

use super::Place;
use crate::arguments::Argument;
use crate::attention::Operand;
use crate::compile::slice;
use crate::packed::gather::of_lane;
use crate::packed::rows::Span;
use crate::portable::values::{CELL_BYTES, four, halves_of, read};
use crate::ptx::{F32x4, U32x2, U32x4};
use crate::target::halves::half_of;
use crate::target::{Target, widen};
use cubecl::prelude::*;
use half::f16;
use kukri_formats::DType;
use kukri_formats::description::{Factor, Integer, Meaning};

pub(super) const CHUNK: u32 = 8;
/// In a block of every format that a cache may have.
const BLOCK_CHUNKS: u32 = 4;
/// A small integer in the mantissa of this is a float, without a converter's quarter of the rate.
const BASE: f32 = 8_388_608.0;

/// One buffer under two names, of which only `cells` is used if the operand is aligned, and otherwise only `words`.
#[derive(CubeType)]
pub(super) struct Source {
    words: Box<[u32]>,
    cells: Box<[U32x4]>,
    pub place: Place,
    #[cube(comptime)]
    operand: Operand,
    #[cube(comptime)]
    target: Target,
}

/// A cell of halves, two of floats, or one with two words of codes, the scale and the offset.
#[derive(CubeType)]
pub(super) struct Chunk {
    cells: Sequence<U32x4>,
    #[cube(comptime)]
    operand: Operand,
    #[cube(comptime)]
    target: Target,
}

impl Source {
    pub fn declare(b: &mut KernelBuilder, operand: Operand, target: Target) -> SourceExpand {
        let buffer = if operand.aligned { slice::<U32x4>(b).expand } else { slice::<u32>(b).expand };
        SourceExpand { words: buffer.into(), cells: buffer.into(), place: Place::declare(b), operand, target }
    }
}

#[cube]
impl Source {
    /// Of the row that starts at a `byte`. Past its end the last chunk, or the last value, is read again.
    pub fn chunk(&self, byte: u32, index: u32) -> Chunk {
        let (operand, target) = comptime![(self.operand, self.target)];
        let (index, mut cells) = (min(index, (self.place.columns - 1) / CHUNK), Sequence::<U32x4>::new());
        if comptime![operand.aligned] {
            let count = comptime![CHUNK * operand.dense().unwrap().size() as u32 / CELL_BYTES];
            #[unroll]
            for cell in 0..count {
                cells.push(self.cells[(byte / CELL_BYTES + index * count + cell) as usize]);
            }
        } else if comptime![operand.dense().is_some()] {
            cells.push(self.gather(byte, index * CHUNK));
            cells.push(self.gather(byte, index * CHUNK + 4));
        } else {
            let description = comptime![operand.format.description()];
            let block = byte + index / BLOCK_CHUNKS * comptime![description.block_bytes];
            cells.push(four::<u32>(
                self.codes(block, index % BLOCK_CHUNKS, 0u32),
                self.codes(block, index % BLOCK_CHUNKS, 1u32),
                self.factor(block, comptime![description.scale.map(float_byte)]),
                self.factor(block, comptime![description.offset.map(float_byte)]),
            ));
        }
        Chunk { cells, operand, target }
    }

    /// Of a tensor that is not taken to be aligned.
    pub fn value(&self, byte: u32, column: u32) -> f32 {
        let dtype = comptime![self.operand.dense().unwrap()];
        read(&self.words, byte / comptime![dtype.size() as u32] + column, dtype, comptime![self.target])
    }

    /// Four dense values, each at any byte, as floats.
    fn gather(&self, byte: u32, first: u32) -> U32x4 {
        let (dtype, mut cell) = (comptime![self.operand.dense().unwrap()], U32x4::new(0u32));
        #[unroll]
        for index in 0..4u32 {
            let start = byte + min(first + index, self.place.columns - 1) * self.place.step;
            let value = widen(self.word(start, comptime![dtype.size() as u32], 0u32), dtype, comptime![self.target]);
            cell.insert(comptime![index as usize], u32::reinterpret(value));
        }
        cell
    }

    /// One of the words of some `bytes`.
    fn word(&self, start: u32, #[comptime] bytes: u32, #[comptime] index: u32) -> u32 {
        let span = Span { start: start as usize, bytes: bytes.runtime() };
        span.reader().word(&self.words, index.runtime())
    }

    /// Zero, where the format has none.
    fn factor(&self, block: u32, #[comptime] byte: Option<u32>) -> u32 {
        if comptime![byte.is_some()] { self.word(block + comptime![byte.unwrap()], 2u32, 0u32) } else { 0u32.runtime() }
    }

    /// The unsigned codes of one `half` of a block's `chunk`, a byte each.
    fn codes(&self, block: u32, chunk: u32, #[comptime] half: u32) -> u32 {
        let code = comptime![self.operand.format.description().code];
        let mut quad = 0u32;
        #[unroll]
        for part in 0..comptime![code.parts.len()] {
            let (bits, below) =
                comptime![(code.parts[part].bits, code.parts[..part].iter().map(|it| it.bits).sum::<u32>())];
            let position = of_lane(chunk, comptime![positions(code, part)]);
            let runs = if comptime![bits > 1] {
                self.word(block + position / 8, CHUNK, half) >> (position % 8)
            } else {
                // Four neighbouring bits go to four bytes.
                ((self.word(block + position / 8, 1u32, 0u32) >> comptime![4 * half]) & 15) * 0x0020_4081u32
            };
            quad |= (runs & comptime![((1u32 << bits) - 1) * 0x0101_0101]) << below;
        }
        quad ^ comptime![code.flip() * 0x0101_0101]
    }
}

/// The bit at which one part of a block's codes starts, for each chunk.
fn positions(code: Integer, part: usize) -> [u32; BLOCK_CHUNKS as usize] {
    std::array::from_fn(|chunk| code.start + (code.parts[part].at)(chunk as u32 * CHUNK))
}

fn float_byte(factor: Factor) -> u32 {
    positions(factor.float.bits, 0)[0] / 8
}

/// The format's 16 levels plus 128, a byte each.
fn levels(operand: Operand) -> Option<[u32; 4]> {
    let Meaning::Levels(levels) = operand.format.description().meaning else { return None };
    Some(std::array::from_fn(|word| u32::from_le_bytes(std::array::from_fn(|i| levels[4 * word + i] as u8 ^ 128))))
}

fn has_halves(target: Target) -> bool {
    matches!(target, Target::Portable(gpu) if gpu.has_halves)
}

#[cube]
impl Chunk {
    /// Zeros, unless it `is_seen`: a weight of zero would not hide NaN.
    pub fn kept(&self, is_seen: bool) -> Chunk {
        let mut cells = Sequence::<U32x4>::new();
        #[unroll]
        for index in 0..self.cells.len() {
            cells.push(select(is_seen, self.cells[index], U32x4::new(0u32)));
        }
        Chunk { cells, operand: comptime![self.operand], target: comptime![self.target] }
    }

    /// Its first or its last four values.
    pub fn floats(&self, #[comptime] half: usize) -> F32x4 {
        let (dtype, target) = comptime![(self.operand.dense(), self.target)];
        if comptime![dtype.is_none()] {
            self.decode(half)
        } else if comptime![!self.operand.aligned || dtype == Some(DType::F32)] {
            F32x4::reinterpret(self.cells[half])
        } else {
            let (cell, dtype) = (self.cells[0usize], comptime![dtype.unwrap()]);
            let (low, high) = (cell.extract(comptime![2 * half]), cell.extract(comptime![2 * half + 1]));
            if comptime![dtype == DType::F16 && has_halves(target)] {
                let mut pairs = U32x2::new(low);
                pairs.insert(1usize, high);
                F32x4::cast_from(Vector::<f16, Const<4>>::reinterpret(pairs))
            } else {
                four::<f32>(
                    widen(low, dtype, target),
                    widen(low >> 16, dtype, target),
                    widen(high, dtype, target),
                    widen(high >> 16, dtype, target),
                )
            }
        }
    }

    /// As f16, times a power of two.
    pub fn scaled_halves(&self, factor: f32) -> U32x4 {
        halves_of(self.floats(0usize) * F32x4::new(factor), self.floats(1usize) * F32x4::new(factor))
    }

    /// Of f16 or of blocks, times [`Operand::gain`].
    pub fn halves(&self) -> U32x4 {
        if comptime![self.operand.aligned] {
            self.cells[0usize]
        } else {
            self.scaled_halves(comptime![self.operand.gain()].runtime())
        }
    }

    fn decode(&self, #[comptime] half: usize) -> F32x4 {
        let (operand, cell) = (comptime![self.operand], self.cells[0usize]);
        let shifts = four::<u32>(0u32, 8u32, 16u32, 24u32);
        let mut codes = (U32x4::new(cell.extract(half)) >> shifts) & U32x4::new(0xffu32);
        if comptime![levels(operand).is_some()] {
            #[unroll]
            for index in 0..4usize {
                let code = codes.extract(index);
                codes.insert(index, (of_lane(code / 4, comptime![levels(operand).unwrap()]) >> (code % 4 * 8)) & 0xff);
            }
        }
        let based = F32x4::reinterpret(codes | U32x4::new(comptime![BASE.to_bits()]));
        let values = based - F32x4::new(comptime![BASE + operand.layout().value_bias() as f32]);
        fma(values, self.factor(2usize), self.factor(3usize))
    }

    fn factor(&self, #[comptime] word: usize) -> F32x4 {
        let (bits, target) = (self.cells[0usize].extract(word), comptime![self.target]);
        F32x4::new(if comptime![has_halves(target)] { half_of(bits, 0usize) } else { widen(bits, DType::F16, target) })
    }
}
