//! Where each bit of a format lies once packed, derived from its description.
//!
//! A row becomes a string of 32-bit words, and a panel interleaves the words of a row for each lane:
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
    /// The base-2 logarithm of the chunks that share a group, where a group is that long.
    pub sharing: u32,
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
    pub constant: f32,
    /// One for the span where there are multipliers, and otherwise one for each group.
    pub floats: Numbers,
    pub multipliers: Option<Integers>,
}

/// An integer of up to 8 bits for each group of a span, worth `number * step - bias`.
pub struct Integers {
    pub numbers: Numbers,
    pub bits: u32,
    pub step: f32,
    pub bias: f32,
}

/// Numbers of one width, [`per_field`] to a field, since finding a field costs more than shifting one.
pub struct Numbers {
    pub home: Home,
    pub fields: Vec<Field>,
}

pub const fn per_field(bits: u32) -> usize {
    if bits > 8 { 32 / bits as usize } else { 4 }
}

/// The columns of a span that share their zero, scale and offset.
fn group_len(description: &Description) -> usize {
    let varies = description.factors().any(|factor| factor.float.bits.home == Home::Block);
    if varies { description.group_len() as usize } else { SPAN }
}

/// How many scales a row has in each chunk.
pub fn groups_per_chunk(description: &Description) -> usize {
    let groups = CHUNK.div_ceil(group_len(description));
    assert!(groups <= MAX_GROUPS_PER_CHUNK, "groups of {} weights are too short", group_len(description));
    groups
}

impl Layout {
    /// `place_codes` lays out the chunk that starts at a column, from the builder's next word on.
    pub fn new(description: &Description, place_codes: &mut dyn FnMut(&mut Builder, usize)) -> Layout {
        let mut builder =
            Builder { description, header: Moves::default(), pair: Moves::default(), fields: HashMap::new() };
        let spans = [0, SPAN].map(|column| builder.span(column, place_codes));
        let pair_bytes = PAIR / description.block_len as usize * description.block_bytes as usize;
        let header = builder.header.finish(description.row_header_bytes as usize);
        let sharing = group_len(description).div_ceil(CHUNK).ilog2();
        Layout { header, pair: builder.pair.finish(pair_bytes), spans, sharing }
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
    /// The fields placed so far, by their first bit in the file, since spans share those of the header.
    fields: HashMap<(Home, u32), Field>,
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
        let float_len = if multiplier.is_some() { SPAN } else { group_len(self.description) };
        let floats = self.numbers(float.bits, first_column, float_len);
        let multipliers = multiplier.map(|integer| self.integers(integer, first_column));
        FactorLayout { kind: float.kind, constant, floats, multipliers }
    }

    fn integers(&mut self, integer: Integer, first_column: usize) -> Integers {
        let numbers = self.numbers(integer, first_column, group_len(self.description));
        Integers { numbers, bits: integer.bits(), step: integer.step() as f32, bias: integer.bias() as f32 }
    }

    /// Places the `integer` of every `step`-th column of a span.
    fn numbers(&mut self, integer: Integer, first_column: usize, step: usize) -> Numbers {
        let columns: Vec<_> = (first_column..first_column + SPAN).step_by(step).collect();
        let field = |columns: &[usize]| {
            let bits: Vec<_> = columns.iter().flat_map(|&column| self.bits(integer, column)).collect();
            let moves = if integer.home == Home::Block { &mut self.pair } else { &mut self.header };
            *self.fields.entry((integer.home, bits[0].0)).or_insert_with(|| moves.append(&bits))
        };
        Numbers { home: integer.home, fields: columns.chunks(per_field(integer.bits())).map(field).collect() }
    }
}
