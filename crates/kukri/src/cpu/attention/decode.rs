//! Turns rows of a cache into strips of f32. A decoder is compiled for each family of codes; the rest is data.

use super::{STRIP, Strip};
use crate::cpu::simd::{RUN_WORDS, Simd, vectorized};
use crate::{DType, Format};
use bytemuck::{bytes_of, cast};
use kukri_formats::description::{Coding, Description, Factor, FloatKind, Meaning};
use std::{array::from_fn, slice::from_mut};

pub trait Decoder: Sync {
    /// Gives each column a strip, with a lane for each row. `out` has room for whole blocks of columns.
    fn transposed(&self, rows: &[&[u8]; STRIP], ahead: Ahead, out: &mut [Strip]);
    /// Gives each row a strip, which holds one block of its columns.
    fn block(&self, rows: &[&[u8]], block: usize, ahead: Ahead, out: &mut [Strip]);
}

/// The rows that will be decoded next. Each block that is read asks for the same block of these.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub first: *const u8,
    pub row_stride: usize,
    pub block_bytes: usize,
}

impl Ahead {
    pub fn skip(self, rows: usize) -> Ahead {
        Ahead { first: self.first.wrapping_add(rows * self.row_stride), ..self }
    }

    #[inline(always)]
    fn prefetch<S: Simd>(self, simd: S, row: usize, block: usize) {
        let start = self.first.wrapping_add(row * self.row_stride + block * self.block_bytes);
        simd.prefetch(start.cast());
        simd.prefetch(start.wrapping_add(self.block_bytes - 1).cast());
    }
}

pub fn decoder<S: Simd>(simd: S, format: Format) -> Box<dyn Decoder> {
    let description = format.description();
    match (description.meaning, description.code.bits()) {
        (Meaning::Float(DType::F16), _) => Box::new((simd, Dense::<2, false>)),
        (Meaning::Float(DType::Bf16), _) => Box::new((simd, Dense::<2, true>)),
        (Meaning::Float(DType::F32), _) => Box::new((simd, Dense::<4, false>)),
        (Meaning::Integer, 8) => Box::new((simd, Codes::<8, false>::new(&description))),
        (Meaning::Integer, 5) => Box::new((simd, Codes::<5, false>::new(&description))),
        (Meaning::Integer, 4) => Box::new((simd, Codes::<4, false>::new(&description))),
        (Meaning::Levels(_), 4) => Box::new((simd, Codes::<4, true>::new(&description))),
        _ => unreachable!("no cache holds {format}"),
    }
}

/// A way to read [`STRIP`] columns of a row.
trait Family: Copy + Sync {
    /// Columns past the row's end are zeros.
    fn read<S: Simd>(&self, simd: S, row: &[u8], block: usize, out: &mut Strip);
}

impl<S: Simd, F: Family> Decoder for (S, F) {
    fn transposed(&self, rows: &[&[u8]; STRIP], ahead: Ahead, out: &mut [Strip]) {
        let (simd, family) = *self;
        vectorized!(simd, {
            let mut runs = [Strip::default(); STRIP];
            for (block, out) in out.as_chunks_mut::<STRIP>().0.iter_mut().enumerate() {
                for (index, (row, strip)) in rows.iter().zip(&mut runs).enumerate() {
                    ahead.prefetch(simd, index, block);
                    family.read(simd, row, block, strip);
                }
                for (place, runs) in runs.chunks_exact(S::LANES).enumerate() {
                    for (part, out) in out.as_chunks_mut::<RUN_WORDS>().0.iter_mut().enumerate() {
                        let columns = simd.transpose(|lane| &bytes_of(&runs[lane]).as_chunks().0[part]);
                        for (strip, column) in out.iter_mut().zip(columns) {
                            simd.vectors_mut(from_mut(strip))[place] = simd.f32_bits(column);
                        }
                    }
                }
            }
        })
    }

    fn block(&self, rows: &[&[u8]], block: usize, ahead: Ahead, out: &mut [Strip]) {
        let (simd, family) = *self;
        vectorized!(simd, {
            for (index, (row, strip)) in rows.iter().zip(out).enumerate() {
                ahead.prefetch(simd, index, block);
                family.read(simd, row, block, strip);
            }
        })
    }
}

/// Floats of `BYTES` bytes.
#[derive(Clone, Copy)]
struct Dense<const BYTES: usize, const BF16: bool>;

impl<const BYTES: usize, const BF16: bool> Family for Dense<BYTES, BF16> {
    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, row: &[u8], block: usize, out: &mut Strip) {
        let (whole, rest) = row.as_chunks::<BYTES>().0.as_chunks::<STRIP>();
        let mut padded;
        let values = match whole.get(block) {
            Some(values) => values,
            None => {
                padded = [[0; BYTES]; STRIP];
                // A head's size is a multiple of 8, and copies of a fixed length take no call.
                padded.as_chunks_mut::<8>().0.iter_mut().zip(rest.as_chunks().0).for_each(|(to, from)| *to = *from);
                &padded
            }
        };
        for (out, bytes) in simd.vectors_mut(from_mut(out)).iter_mut().zip(values.chunks_exact(S::LANES)) {
            *out = match (BYTES, BF16) {
                (2, false) => simd.f16s(bytes.as_flattened()),
                (2, true) => simd.f32_bits(simd.shift_left(simd.u16s(bytes.as_flattened()), 16)),
                _ => simd.f32s(bytes.as_flattened()),
            };
        }
    }
}

/// Blocks of [`STRIP`] codes of `BITS` bits, which are integers or choose `LEVELS`, with an f16 scale and offset.
///
/// Codes are bytes, or the low and then the high nibbles of 16 bytes, perhaps with a word of fifth bits.
#[derive(Clone, Copy)]
struct Codes<const BITS: u32, const LEVELS: bool> {
    block_bytes: usize,
    /// The first byte of each field, which lies wholly within the block.
    codes: usize,
    fifth_bits: usize,
    scale: usize,
    offset: Option<usize>,
    levels: [u8; 16],
    /// What is added to a code before it is scaled.
    shift: f32,
}

impl<const BITS: u32, const LEVELS: bool> Codes<BITS, LEVELS> {
    fn new(description: &Description) -> Self {
        let (code, block_bytes) = (description.code, description.block_bytes as usize);
        let within = |first_bit: u32, bits: u32| {
            assert!(first_bit.is_multiple_of(8) && first_bit + bits <= 8 * description.block_bytes);
            first_bit as usize / 8
        };
        let start = |part: usize, expected: fn(u32) -> u32| {
            let at = code.parts[part].at;
            assert!((0..STRIP as u32).all(|column| at(column) == at(0) + expected(column)));
            within(code.start + at(0), code.parts[part].bits * STRIP as u32)
        };
        let float = |factor: Factor| {
            assert!(factor.float.kind == FloatKind::Ieee(DType::F16) && factor.reach() == 1.0);
            within(factor.float.bits.start, 16)
        };
        assert!(description.block_len as usize == STRIP && code.step() == 1);
        assert!((code.coding == Coding::TwosComplement) == (BITS == 8));
        let codes = start(0, if BITS == 8 { |column| 8 * column } else { |column| column % 16 * 8 + column / 16 * 4 });
        Codes {
            block_bytes,
            codes,
            fifth_bits: if BITS == 5 { start(1, |column| column) } else { 0 },
            scale: float(description.scale.expect("a cache's blocks have scales")),
            offset: description.offset.map(float),
            levels: if let Meaning::Levels(levels) = description.meaning { cast(*levels) } else { [0; 16] },
            shift: (code.flip() as i32 - code.bias()) as f32,
        }
    }
}

/// For each byte, its bits as the fifth bit of eight bytes.
static FIFTH_BITS: [[u8; 8]; 256] = {
    let (mut table, mut index) = ([[0; 8]; 256], 0);
    while index < 256 * 8 {
        table[index / 8][index % 8] = ((index / 8) as u8 >> (index % 8) & 1) << 4;
        index += 1;
    }
    table
};

impl<const BITS: u32, const LEVELS: bool> Family for Codes<BITS, LEVELS> {
    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, row: &[u8], block: usize, out: &mut Strip) {
        let bytes = row[block * self.block_bytes..(block + 1) * self.block_bytes].as_ptr();
        // SAFETY: `new` found each field within a block. Checking them again takes a third of the time.
        let (scale, offset, stored, fifth_bits) = unsafe {
            (
                bytes.add(self.scale).cast::<u16>().read_unaligned(),
                self.offset.map(|offset| bytes.add(offset).cast::<u16>().read_unaligned()),
                std::slice::from_raw_parts(bytes.add(self.codes), if BITS == 8 { STRIP } else { STRIP / 2 }),
                bytes.add(self.fifth_bits).cast::<[u8; STRIP / 8]>().read(),
            )
        };
        let scale = simd.f16s(bytes_of(&[scale; STRIP]));
        // Folding the shift in loses nothing: the product of a code and an f16 is exact in f32.
        let shift = simd.mul(scale, simd.splat(self.shift));
        let offset = match offset {
            Some(offset) => simd.add(shift, simd.f16s(bytes_of(&[offset; STRIP]))),
            None => shift,
        };
        let scale = if LEVELS { simd.mul(scale, simd.splat(1.0 / (1 << 24) as f32)) } else { scale };

        let fifth_bits = fifth_bits.map(|byte| FIFTH_BITS[usize::from(byte)]);
        // Whole registers of bytes, which the compiler keeps in one.
        let nibbles: [[u8; STRIP / 2]; 2] = [from_fn(|at| stored[at] & 15), from_fn(|at| stored[at] >> 4)];
        let codes = if BITS == 8 { stored } else { nibbles.as_flattened() };
        for (vector, out) in simd.vectors_mut(from_mut(out)).iter_mut().enumerate() {
            let mut code = simd.i8s(&codes[vector * S::LANES..]);
            if BITS == 5 {
                code = simd.or(code, simd.i8s(&fifth_bits.as_flattened()[vector * S::LANES..]));
            }
            if LEVELS {
                // In a lane's top byte a level has its sign.
                code = simd.shift_left(simd.shuffle(code, &self.levels), 24);
            }
            *out = simd.mul_add(simd.to_floats(code), scale, offset);
        }
    }
}
