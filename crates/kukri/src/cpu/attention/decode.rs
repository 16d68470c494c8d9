//! Turns rows of a cache into strips of f32. A decoder is compiled for each family of codes; the rest is data.

use super::{STRIP, Strip, VECTORS};
use crate::cpu::simd::{LANES, Lanes, Run, Simd, vectorized};
use crate::{DType, Format};
use bytemuck::{cast, cast_ref};
use kukri_formats::description::{Coding, Description, Factor, FloatKind, Meaning};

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
            let mut runs = [[Lanes::default(); LANES]; VECTORS];
            for (place, rows) in rows.as_chunks::<LANES>().0.iter().enumerate() {
                for (block, out) in out.as_chunks_mut::<STRIP>().0.iter_mut().enumerate() {
                    for (lane, row) in rows.iter().enumerate() {
                        ahead.prefetch(simd, place * LANES + lane, block);
                        for (runs, values) in runs.iter_mut().zip(family.read(simd, row, block)) {
                            runs[lane] = simd.store(values);
                        }
                    }
                    for (runs, out) in runs.iter().zip(out.as_chunks_mut::<LANES>().0) {
                        for (strip, column) in out.iter_mut().zip(simd.transpose(runs.each_ref().map(cast_ref))) {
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
        dense(
            simd,
            row,
            block,
            #[inline(always)]
            |bytes| if BF16 { simd.bf16s(bytes) } else { simd.f16s(bytes) },
        )
    }
}

#[derive(Clone, Copy)]
struct Singles;

impl Family for Singles {
    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, row: &[u8], block: usize) -> [S::Floats; VECTORS] {
        dense(
            simd,
            row,
            block,
            #[inline(always)]
            |bytes: &Run| simd.load(&cast(*bytes)),
        )
    }
}

#[inline(always)]
fn dense<S: Simd, const BYTES: usize>(
    simd: S,
    row: &[u8],
    block: usize,
    convert: impl Fn(&[u8; BYTES]) -> S::Floats,
) -> [S::Floats; VECTORS] {
    let (whole, rest) = row.as_chunks().0.as_chunks::<VECTORS>();
    if let Some([a, b, c, d]) = whole.get(block) {
        return [convert(a), convert(b), convert(c), convert(d)];
    }
    let mut values = [simd.splat(0.0); VECTORS];
    for (index, value) in values.iter_mut().enumerate() {
        if let Some(bytes) = rest.get(index) {
            *value = convert(bytes);
        }
    }
    values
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
        let bytes = row[block * self.block_bytes..(block + 1) * self.block_bytes].as_ptr();
        // SAFETY: `new` found each field within a block. Checking them again takes a third of the time.
        let (scale, offset, codes, fifth_bits) = unsafe {
            let len = if BITS == 8 { VECTORS } else { VECTORS / 2 };
            (
                bytes.add(self.scale).cast::<u16>().read_unaligned(),
                self.offset.map(|offset| bytes.add(offset).cast::<u16>().read_unaligned()),
                std::slice::from_raw_parts(bytes.add(self.codes).cast::<[u8; LANES]>(), len),
                bytes.add(self.fifth_bits).cast::<[u8; VECTORS]>().read(),
            )
        };
        let scale = simd.f16s(&cast([scale; LANES]));
        // Folding the shift in loses nothing: the product of a code and an f16 is exact in f32.
        let shift = simd.mul(scale, simd.splat(self.shift));
        let offset = match offset {
            Some(offset) => simd.add(shift, simd.f16s(&cast([offset; LANES]))),
            None => shift,
        };
        let scale = if LEVELS { simd.mul(scale, simd.splat(1.0 / (1 << 24) as f32)) } else { scale };

        let mut values = [offset; VECTORS];
        for (vector, value) in values.iter_mut().enumerate() {
            let mut code = simd.i8s(&codes[vector % codes.len()]);
            if BITS < 8 {
                code = simd.and(simd.shift_right(code, 4 * (vector / codes.len()) as u32), simd.splat_int(15));
            }
            if BITS == 5 {
                code = simd.or(code, simd.i8s(&FIFTH_BITS[usize::from(fifth_bits[vector])]));
            }
            if LEVELS {
                // In a lane's top byte a level has its sign.
                code = simd.shift_left(simd.shuffle(&self.levels, code), 24);
            }
            *value = simd.mul_add(simd.to_floats(code), scale, offset);
        }
        values
    }
}
