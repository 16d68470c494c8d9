//! Where each bit of a format lies once packed, derived from its description.
//!
//! A row becomes a string of 32-bit words, and a panel interleaves the words of [`LANES`](super::simd::LANES) rows:
//!
//! ```text
//! panel:  row header | pair | pair | ...          the last pair may have fewer chunks
//! pair:   span | span                             they may share a word, so that no bit is wasted
//! span:   scales and offsets | chunk | ...        256 columns
//! chunk:  codes, as their family lays them out    32 columns
//! ```

use super::permutation::{Bit, Field, Moves, Permutation};
use kukri_formats::description::{Description, Factor, FloatKind, Home, Integer};
use std::collections::HashMap;

/// Columns in a span. Every format's block divides it.
pub const SPAN: usize = 256;
/// Columns in a pair of spans.
pub const PAIR: usize = 2 * SPAN;
/// Columns in a chunk, which share the scale of their int8 activations.
pub const CHUNK: usize = 32;
/// Runs of four columns in a chunk.
pub const QUADS: usize = CHUNK / 4;
/// The most scales that a row has in one chunk.
pub const MAX_GROUPS_PER_CHUNK: usize = 2;

pub struct Layout {
    pub header: Permutation,
    pub pair: Permutation,
    pub spans: [Span; PAIR / SPAN],
}

/// Its words count from the start of the pair.
pub struct Span {
    pub first_word: usize,
    pub scale: Option<FactorLayout>,
    pub offset: Option<FactorLayout>,
    pub zero: Option<Integers>,
    /// The first word of each chunk.
    pub chunks: [usize; SPAN / CHUNK],
}

/// Where to find a scale or an offset for each group of a span.
pub struct FactorLayout {
    pub kind: FloatKind,
    pub home: Home,
    pub constant: f32,
    /// A field for each `groups_per_float` groups.
    pub floats: Vec<Field>,
    pub groups_per_float: usize,
    pub multipliers: Option<Integers>,
}

/// An integer for each group of a span, worth `field * step - bias`.
pub struct Integers {
    pub home: Home,
    pub fields: Vec<Field>,
    pub mask: u32,
    pub step: f32,
    pub bias: f32,
}

/// How many scales a row has for each chunk; a scale that covers more is repeated when read.
pub fn groups_per_chunk(description: &Description) -> usize {
    let groups = if description.scale.is_some() { CHUNK.div_ceil(description.group_len() as usize) } else { 1 };
    assert!(groups <= MAX_GROUPS_PER_CHUNK, "groups of {} weights are too short", description.group_len());
    groups
}

impl Layout {
    /// `place_codes` lays out the chunk that starts at a column, from the builder's next word on.
    pub fn new(description: &Description, place_codes: &mut dyn FnMut(&mut Builder, usize)) -> Layout {
        let mut builder = Builder {
            description,
            group_len: CHUNK / groups_per_chunk(description),
            header: Moves::default(),
            pair: Moves::default(),
            numbers: HashMap::new(),
        };
        let spans = [0, SPAN].map(|column| builder.span(column, place_codes));
        let pair_bytes = PAIR / description.block_len as usize * description.block_bytes as usize;
        let header = builder.header.finish(description.row_header_bytes as usize);
        Layout { header, pair: builder.pair.finish(pair_bytes), spans }
    }

    /// The words in a panel of `columns` columns.
    pub fn panel_words(&self, columns: usize) -> usize {
        let chunks = columns.div_ceil(CHUNK);
        let span = &self.spans[chunks % (PAIR / CHUNK) / (SPAN / CHUNK)];
        let rest = match chunks % (SPAN / CHUNK) {
            0 => span.first_word,
            chunk => span.chunks[chunk],
        };
        self.header.packed_words() + chunks / (PAIR / CHUNK) * self.pair.packed_words() + rest
    }
}

pub struct Builder<'a> {
    pub description: &'a Description,
    pub pair: Moves,
    header: Moves,
    group_len: usize,
    /// The numbers placed so far, by their first bit in the file, since groups share them.
    numbers: HashMap<(Home, u32), Field>,
}

impl Builder<'_> {
    /// The bits of the `integer` that applies to a column of the pair, least significant first.
    pub fn bits(&self, integer: Integer, column: usize) -> Vec<Bit> {
        self.description.integer_bits(integer, column as u32).collect()
    }

    fn span(&mut self, first_column: usize, place_codes: &mut dyn FnMut(&mut Builder, usize)) -> Span {
        let (first_word, Description { scale, offset, zero, .. }) = (self.pair.words(), *self.description);
        let [scale, offset] = [scale, offset].map(|factor| Some(self.factor(factor?, first_column)));
        let zero = zero.map(|zero| self.integers(zero, first_column));
        let chunks = std::array::from_fn(|chunk| {
            let first_word = self.pair.words();
            place_codes(self, first_column + chunk * CHUNK);
            first_word
        });
        Span { first_word, scale, offset, zero, chunks }
    }

    fn factor(&mut self, Factor { float, multiplier, constant }: Factor, first_column: usize) -> FactorLayout {
        let float_len = if float.bits.home == Home::Block { float.bits.every as usize } else { SPAN };
        FactorLayout {
            kind: float.kind,
            home: float.bits.home,
            constant,
            floats: self.fields(float.bits, first_column, float_len),
            groups_per_float: float_len / self.group_len,
            multipliers: multiplier.map(|integer| self.integers(integer, first_column)),
        }
    }

    fn integers(&mut self, integer: Integer, first_column: usize) -> Integers {
        Integers {
            home: integer.home,
            fields: self.fields(integer, first_column, self.group_len),
            mask: (1 << integer.bits()) - 1,
            step: integer.step() as f32,
            bias: integer.bias() as f32,
        }
    }

    /// Where the `integer` of every `step`-th column of a span lies.
    fn fields(&mut self, integer: Integer, first_column: usize, step: usize) -> Vec<Field> {
        let field = |column| {
            let bits = self.bits(integer, column);
            let moves = if integer.home == Home::Block { &mut self.pair } else { &mut self.header };
            *self.numbers.entry((integer.home, bits[0].0)).or_insert_with(|| moves.append(&bits))
        };
        (first_column..first_column + SPAN).step_by(step).map(field).collect()
    }
}
