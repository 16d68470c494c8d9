//! Where each bit of a format lies once packed, derived from its description.
//!
//! A row becomes a string of 32-bit words, and a panel interleaves the words of [`LANES`] rows:
//!
//! ```text
//! panel:  row header | span | span | ...          the last span may have fewer chunks
//! span:   scales and offsets | chunk | ...        256 columns
//! chunk:  a word for each bit of a code           32 columns
//! ```
//!
//! A chunk splits its codes into [`planes`] of 8, 4, 2 or 1 bits, so that a shift and a mask of one word give that
//! plane of four consecutive columns, a byte each: the operand of an int8 dot product.

use super::simd::{LANES, Word};
use crate::DType;
use kukri_formats::description::{Description, Factor, FloatKind, Home, Integer};
use std::collections::BTreeMap;

/// Columns in a span. Every format's block divides it.
pub const SPAN: usize = 256;
/// Columns in a chunk, which share the scale of their int8 activations.
pub const CHUNK: usize = 32;
/// Runs of four columns in a chunk.
pub const QUADS: usize = CHUNK / 4;
/// The most scales that a row has in one chunk.
pub const MAX_GROUPS_PER_CHUNK: usize = 2;
const MAX_GROUPS_PER_SPAN: usize = MAX_GROUPS_PER_CHUNK * SPAN / CHUNK;

pub struct Layout {
    pub header: Permutation,
    pub span: Permutation,
    /// The words of a span before its first chunk.
    pub factor_words: usize,
    pub code_bits: usize,
    /// Codes are packed as unsigned numbers, of which this one means zero.
    pub code_zero: u32,
    /// See [`Description::centre`]. Without an offset it is `code_zero`.
    pub pivot: u32,
    /// How many scales a row has for each chunk; a scale that covers more is repeated when read.
    pub groups_per_chunk: usize,
    pub scale: Option<FactorLayout>,
    pub offset: Option<FactorLayout>,
}

/// Where to find a scale or an offset for each group of a span.
pub struct FactorLayout {
    pub dtype: DType,
    pub home: Home,
    pub negated: bool,
    /// `None` where a group has the float of the one before.
    pub floats: [Option<Field>; MAX_GROUPS_PER_SPAN],
    pub multipliers: Option<Multipliers>,
}

pub struct Multipliers {
    pub fields: [Field; MAX_GROUPS_PER_SPAN],
    pub mask: u32,
    pub zero: u32,
}

/// The start of a run of bits that lies within one word.
#[derive(Clone, Copy)]
pub struct Field {
    pub word: u32,
    pub shift: u32,
}

/// Some consecutive bits of every code in a chunk.
#[derive(Clone, Copy)]
pub struct Plane {
    /// The code's bits below this plane, which are also the chunk's words before it.
    pub first_bit: u32,
    pub bits: u32,
}

/// The planes of a code, one for each power of two in its width; the others have no bits.
pub const fn planes(code_bits: usize) -> [Plane; 4] {
    const fn plane(code_bits: u32, bits: u32) -> Plane {
        Plane { first_bit: code_bits & !(2 * bits - 1), bits: code_bits & bits }
    }
    let code_bits = code_bits as u32;
    [plane(code_bits, 8), plane(code_bits, 4), plane(code_bits, 2), plane(code_bits, 1)]
}

impl Plane {
    /// Where in its chunk this plane of a quad's first column lies. The other three follow at steps of a byte.
    #[inline(always)]
    pub fn field(self, quad: usize) -> Field {
        let bit = quad as u32 * self.bits;
        Field { word: self.first_bit + bit / 8, shift: bit % 8 }
    }
}

impl Layout {
    pub fn new(description: &Description) -> Layout {
        let group_len = CHUNK.min(description.group_len() as usize);
        assert!(CHUNK / group_len <= MAX_GROUPS_PER_CHUNK, "groups of {group_len} weights are too short");
        let mut builder = Builder { description, group_len, header: Moves::default(), span: Moves::default() };
        let [scale, offset] = [description.scale, description.offset].map(|factor| Some(builder.factor(factor?)));
        let factor_words = builder.span.words();
        builder.codes(factor_words as u32);
        let span_bytes = SPAN / description.block_len as usize * description.block_bytes as usize;
        Layout {
            header: builder.header.finish(description.row_header_bytes as usize),
            span: builder.span.finish(span_bytes),
            factor_words,
            code_bits: description.code.bits() as usize,
            code_zero: description.code.bias() as u32,
            pivot: description.centre() as u32,
            groups_per_chunk: CHUNK / group_len,
            scale,
            offset,
        }
    }

    /// The words in a panel of `columns` columns.
    pub fn panel_words(&self, columns: usize) -> usize {
        self.header.packed_words() + columns.div_ceil(SPAN) * self.factor_words + columns / CHUNK * self.code_bits
    }
}

struct Builder<'a> {
    description: &'a Description,
    group_len: usize,
    header: Moves,
    span: Moves,
}

impl Builder<'_> {
    fn factor(&mut self, Factor { float, multiplier, constant }: Factor) -> FactorLayout {
        let FloatKind::Ieee(dtype) = float.kind else { todo!() };
        let negated = constant < 0.0;
        let (moves, float_len) = match float.bits.home {
            Home::RowHeader => (&mut self.header, SPAN),
            Home::Block => (&mut self.span, self.description.block_len as usize),
        };
        let bits = 8 * dtype.size() as u32;
        let mut floats = [None; MAX_GROUPS_PER_SPAN];
        for column in (0..SPAN).step_by(float_len) {
            floats[column / self.group_len] =
                Some(moves.append(self.description.integer_bits(float.bits, column as u32), bits));
        }
        let multipliers = multiplier.map(|integer| self.multipliers(integer));
        FactorLayout { dtype, home: float.bits.home, negated, floats, multipliers }
    }

    fn multipliers(&mut self, integer: Integer) -> Multipliers {
        let mut fields = [Field { word: 0, shift: 0 }; MAX_GROUPS_PER_SPAN];
        for column in (0..SPAN).step_by(integer.every as usize) {
            let field = self.span.append(self.description.integer_bits(integer, column as u32), integer.bits());
            fields[column / self.group_len..].fill(field);
        }
        Multipliers { fields, mask: (1 << integer.bits()) - 1, zero: integer.bias() as u32 }
    }

    fn codes(&mut self, first_word: u32) {
        let code = self.description.code;
        for column in 0..SPAN {
            let chunk_word = first_word + (column / CHUNK) as u32 * code.bits();
            let mut bits = self.description.integer_bits(code, column as u32);
            for plane in planes(code.bits() as usize) {
                let Field { word, shift } = plane.field(column % CHUNK / 4);
                let field = Field { word: chunk_word + word, shift: shift + 8 * (column % 4) as u32 };
                self.span.place(bits.by_ref().take(plane.bits as usize), field);
            }
        }
    }
}

/// A [`Permutation`] under construction.
#[derive(Default)]
struct Moves {
    /// The packed bits of each packed word, file word and rotation: such bits move together.
    masks: BTreeMap<(usize, usize, u32), u32>,
    flips: Vec<u32>,
    appended_bits: u32,
}

impl Moves {
    fn words(&self) -> usize {
        self.flips.len()
    }

    /// Places `len` bits after those appended so far, in a new word if they would straddle two.
    fn append(&mut self, bits: impl Iterator<Item = (u32, bool)>, len: u32) -> Field {
        let fits = self.appended_bits % 32 + len <= 32;
        let start = if fits { self.appended_bits } else { self.appended_bits.next_multiple_of(32) };
        self.appended_bits = start + len;
        let field = Field { word: start / 32, shift: start % 32 };
        self.place(bits, field);
        field
    }

    fn place(&mut self, bits: impl Iterator<Item = (u32, bool)>, field: Field) {
        let word = field.word as usize;
        for (shift, (position, flipped)) in (field.shift..).zip(bits) {
            *self.masks.entry((word, position as usize / 32, shift.wrapping_sub(position) % 32)).or_default() |=
                1 << shift;
            self.flips.resize(self.words().max(word + 1), 0);
            self.flips[word] |= u32::from(flipped) << shift;
        }
    }

    fn finish(self, file_bytes: usize) -> Permutation {
        let moved_bits: u32 = self.masks.values().map(|mask| mask.count_ones()).sum();
        assert_eq!(moved_bits as usize, 8 * file_bytes, "a description accounts for every bit of its format");
        let moves =
            self.masks.into_iter().map(|((packed, file, rotation), mask)| Move { packed, file, rotation, mask });
        Permutation { file_bytes, moves: moves.collect(), flips: self.flips }
    }
}

/// An invertible rearrangement of some of a row's bits, applied to a panel's rows at once.
pub struct Permutation {
    pub file_bytes: usize,
    moves: Vec<Move>,
    /// The bits to invert in each packed word.
    flips: Vec<u32>,
}

/// Rotating a file word left brings these bits of a packed word into place.
struct Move {
    packed: usize,
    file: usize,
    rotation: u32,
    mask: u32,
}

impl Permutation {
    pub fn packed_words(&self) -> usize {
        self.flips.len()
    }

    /// `packed` may be cut short, as a row's last span is.
    #[inline(always)]
    pub fn pack(&self, file: &[Word], packed: &mut [Word]) {
        packed.iter_mut().zip(&self.flips).for_each(|(word, &flip)| *word = [flip; LANES]);
        for step in &self.moves {
            let Some(to) = packed.get_mut(step.packed) else { break };
            let from = file[step.file];
            *to = std::array::from_fn(|lane| to[lane] ^ from[lane].rotate_left(step.rotation) & step.mask);
        }
    }

    pub fn unpack(&self, packed: &[Word], file: &mut [Word]) {
        file.fill([0; LANES]);
        for step in &self.moves {
            let Some(from) = packed.get(step.packed) else { break };
            let bits = from.map(|from| ((from ^ self.flips[step.packed]) & step.mask).rotate_right(step.rotation));
            file[step.file] = std::array::from_fn(|lane| file[step.file][lane] | bits[lane]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Format;

    #[test]
    fn packing_adds_under_three_percent() {
        const COLUMNS: usize = 4096;
        for format in Format::all() {
            let packed = 4 * Layout::new(&format.description()).panel_words(COLUMNS);
            let file = format.row_bytes(COLUMNS).unwrap();
            assert!(packed * 100 < file * 103, "{format:?} grows from {file} to {packed} bytes");
        }
    }
}
