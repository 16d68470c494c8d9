//! Turns rows of a cache into strips of f32. A decoder is compiled for each family of codes; the rest is data.

use super::{STRIP, Strip, VECTORS};
use crate::cpu::simd::{LANES, Lanes, Run, Simd, vectorized};
use crate::{DType, Format};
use bytemuck::cast;
use kukri_formats::description::{Coding, Description, Factor, FloatKind, Meaning};
use std::array::from_fn;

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
        (Meaning::Float(DType::F16), _) => Box::new((simd, Halves::<false>)),
        (Meaning::Float(DType::Bf16), _) => Box::new((simd, Halves::<true>)),
        (Meaning::Float(DType::F32), _) => Box::new((simd, Singles)),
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
    fn read<S: Simd>(&self, simd: S, row: &[u8], block: usize) -> [S::Floats; VECTORS];
}

impl<S: Simd, F: Family> Decoder for (S, F) {
    fn transposed(&self, rows: &[&[u8]; STRIP], ahead: Ahead, out: &mut [Strip]) {
        let (simd, family) = *self;
        vectorized!(simd, {
            let mut runs: [[Run; LANES]; VECTORS] = Default::default();
            for (place, rows) in rows.as_chunks::<LANES>().0.iter().enumerate() {
                for (block, out) in out.as_chunks_mut::<STRIP>().0.iter_mut().enumerate() {
                    for (lane, row) in rows.iter().enumerate() {
                        ahead.prefetch(simd, place * LANES + lane, block);
                        for (runs, values) in runs.iter_mut().zip(family.read(simd, row, block)) {
                            runs[lane] = cast(simd.store(values));
                        }
                    }
                    for (runs, out) in runs.iter().zip(out.as_chunks_mut::<LANES>().0) {
                        for (strip, column) in out.iter_mut().zip(simd.transpose(runs.each_ref())) {
                            strip[place] = cast(column);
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
                for (lanes, values) in strip.iter_mut().zip(family.read(simd, row, block)) {
                    *lanes = simd.store(values);
                }
            }
        })
    }
}

#[derive(Clone, Copy)]
struct Halves<const BF16: bool>;

impl<const BF16: bool> Family for Halves<BF16> {
    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, row: &[u8], block: usize) -> [S::Floats; VECTORS] {
        let mut values = [simd.splat(0.0); VECTORS];
        for (index, value) in values.iter_mut().enumerate() {
            if let Some(bytes) = row.as_chunks().0.get(block * VECTORS + index) {
                *value = if BF16 { simd.bf16s(bytes) } else { simd.f16s(bytes) };
            }
        }
        values
    }
}

#[derive(Clone, Copy)]
struct Singles;

impl Family for Singles {
    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, row: &[u8], block: usize) -> [S::Floats; VECTORS] {
        let mut values = [simd.splat(0.0); VECTORS];
        for (index, value) in values.iter_mut().enumerate() {
            if let Some(&bytes) = row.as_chunks().0.get(block * VECTORS + index) {
                *value = simd.load(&cast::<Run, Lanes>(bytes));
            }
        }
        values
    }
}

/// Blocks of [`STRIP`] codes of `BITS` bits, which are integers or choose `LEVELS`, with an f16 scale and offset.
///
/// Neighbouring codes lie in neighbouring bytes, except for a fifth bit, which lies in the next bit.
#[derive(Clone, Copy)]
struct Codes<const BITS: u32, const LEVELS: bool> {
    block_bytes: usize,
    /// For each vector, the byte of its first code and the bit in that byte.
    starts: [(usize, u32); VECTORS],
    /// For each vector, the byte of its fifth bits.
    fifth_bits: [usize; VECTORS],
    levels: [u8; 16],
    /// What is added to a code before it is scaled.
    shift: f32,
    scale: usize,
    offset: Option<usize>,
}

impl<const BITS: u32, const LEVELS: bool> Codes<BITS, LEVELS> {
    fn new(description: &Description) -> Self {
        let code = description.code;
        let position = |part: usize, column: usize| (code.start + (code.parts[part].at)(column as u32)) as usize;
        let is_spaced = |part: usize, step: usize| {
            (0..STRIP)
                .all(|column| position(part, column) == position(part, column & !(LANES - 1)) + column % LANES * step)
        };
        assert!(description.block_len as usize == STRIP && is_spaced(0, 8) && (BITS != 5 || is_spaced(1, 1)));
        assert!((code.coding == Coding::TwosComplement) == (BITS == 8) && code.step() == 1);
        let byte = |factor: Factor| {
            assert!(factor.float.kind == FloatKind::Ieee(DType::F16) && factor.reach() == 1.0);
            factor.float.bits.start as usize / 8
        };
        Codes {
            block_bytes: description.block_bytes as usize,
            starts: from_fn(|vector| position(0, vector * LANES)).map(|bit| (bit / 8, bit as u32 % 8)),
            fifth_bits: from_fn(|vector| position(code.parts.len() - 1, vector * LANES) / 8),
            levels: if let Meaning::Levels(levels) = description.meaning { cast(*levels) } else { [0; 16] },
            shift: (code.flip() as i32 - code.bias()) as f32,
            scale: byte(description.scale.expect("a cache's blocks have scales")),
            offset: description.offset.map(byte),
        }
    }
}

/// For each byte, its bits as the fifth bit of eight bytes.
static FIFTH_BITS: [[u8; LANES]; 256] = {
    let (mut table, mut index) = ([[0; LANES]; 256], 0);
    while index < 256 * LANES {
        table[index / LANES][index % LANES] = ((index / LANES) as u8 >> (index % LANES) & 1) << 4;
        index += 1;
    }
    table
};

impl<const BITS: u32, const LEVELS: bool> Family for Codes<BITS, LEVELS> {
    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, row: &[u8], block: usize) -> [S::Floats; VECTORS] {
        let bytes = &row[block * self.block_bytes..][..self.block_bytes];
        let mut scale = f16_at(simd, bytes, self.scale);
        // Folding the shift in loses nothing: the product of a code and an f16 is exact in f32.
        let mut offset = simd.mul(scale, simd.splat(self.shift));
        if let Some(byte) = self.offset {
            offset = simd.add(offset, f16_at(simd, bytes, byte));
        }
        if LEVELS {
            scale = simd.mul(scale, simd.splat(1.0 / (1 << 24) as f32));
        }
        let mut values = [offset; VECTORS];
        for (vector, value) in values.iter_mut().enumerate() {
            let (byte, bit) = self.starts[vector];
            let mut codes = simd.i8s(bytes[byte..].first_chunk().expect("codes lie within their block"));
            if BITS < 8 {
                codes = simd.and(simd.shift_right(codes, bit), simd.splat_int(15));
            }
            if BITS == 5 {
                codes = simd.or(codes, simd.i8s(&FIFTH_BITS[usize::from(bytes[self.fifth_bits[vector]])]));
            }
            if LEVELS {
                // In a lane's top byte a level has its sign.
                codes = simd.shift_left(simd.shuffle(&self.levels, codes), 24);
            }
            *value = simd.mul_add(simd.to_floats(codes), scale, offset);
        }
        values
    }
}

#[inline(always)]
fn f16_at<S: Simd>(simd: S, bytes: &[u8], start: usize) -> S::Floats {
    let bits = u16::from_ne_bytes(*bytes[start..].first_chunk().expect("a scale lies within its block"));
    simd.f16s(&cast([bits; LANES]))
}
