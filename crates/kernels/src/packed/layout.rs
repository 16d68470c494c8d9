//! Where each bit of a format goes in a tile, derived from the format's description.
//!
//! A matrix is cut into chunks of 256 columns, and a chunk into tiles, one for each strip of 16 rows, stored in
//! that order. Blocks that go along K together then read one stretch of memory, which keeps DRAM's pages open.
//!
//! One warp decodes a tile. Quad `g` of its lanes has rows `2g` and `2g + 1`; of every 16 columns, lane
//! `t` of the quad has `2t`, `2t + 1`, `2t + 8` and `2t + 9`, which is a tensor core's A fragment.
//!
//! A tile holds its codes, a quarter of 64 columns at a time, and then its header of scales and offsets.
//! Lane `t` holds the header of quarter `t` alone, so that a quad decodes each scale once.

use kukri_formats::Format;
use kukri_formats::description::{Description, Factor, Home, Integer};

/// Rows in a tile.
pub const STRIP: u32 = 16;
/// Columns in a tile; every format's block divides it.
pub const CHUNK: u32 = 256;
pub const QUARTER: u32 = CHUNK / 4;

/// The packed layout of one format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub format: Format,
}

/// Equal shares of bits, one for each holder, laid out for the widest loads without bank conflicts.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    /// Bytes from the start of the tile.
    offset: u32,
    /// Holders in a quad: 4, or fewer where its lanes need the same bits.
    pub holders: u32,
    share_bytes: u32,
}

/// One of a header's four kinds of number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub of_offset: bool,
    pub multiplier: bool,
}

/// One of a format's bits, relative to a tile's rows and columns.
#[derive(Clone, Copy, Debug)]
pub(super) struct SourceBit {
    pub row: u32,
    /// From the start of the row's header or of the chunk's blocks.
    pub bit: u32,
    pub home: Home,
    /// Sign bits are stored inverted, so that every integer in a tile is a biased one.
    pub inverted: bool,
}

impl Stream {
    /// The loads that fetch a share, as `(offset, bytes)`. Holder `h` reads at `offset + h * bytes`.
    pub fn loads(self) -> Vec<(u32, u32)> {
        let (mut loads, mut done) = (Vec::new(), 0);
        while done < self.share_bytes {
            let bytes = 1 << (self.share_bytes - done).min(16).ilog2();
            loads.push((self.offset + done * 8 * self.holders, bytes));
            done += bytes;
        }
        loads
    }

    fn end(self) -> u32 {
        self.offset + self.share_bytes * 8 * self.holders
    }

    /// The tile's bit that is `bit` of a holder's share.
    fn tile_bit(self, holder: u32, mut bit: u32) -> u32 {
        for (offset, bytes) in self.loads() {
            if bit < bytes * 8 {
                return (offset + holder * bytes) * 8 + bit;
            }
            bit -= bytes * 8;
        }
        unreachable!("the bit lies in the share")
    }
}

impl Layout {
    pub fn new(format: Format) -> Layout {
        Layout { format }
    }

    pub fn tile_bytes(self) -> u32 {
        self.header_streams().last().map_or(4 * self.quarter_bytes(), |stream| stream.end())
    }

    /// The size of a packed matrix, with its edge tiles padded.
    pub fn packed_bytes(self, rows: usize, columns: usize) -> usize {
        rows.div_ceil(STRIP as usize) * columns.div_ceil(CHUNK as usize) * self.tile_bytes() as usize
    }

    pub(crate) fn description(self) -> Description {
        self.format.description()
    }

    /// The bytes that a row of a tile takes in the file, without the row's header.
    pub(crate) fn chunk_file_bytes(self) -> u32 {
        CHUNK / self.description().block_len * self.description().block_bytes
    }

    // Codes.

    pub(crate) fn quarter_bytes(self) -> u32 {
        STRIP * QUARTER * self.description().code.bits() / 8
    }

    /// A code is split into planes whose widths are powers of two: `(lowest bit, width)`.
    pub(crate) fn planes(self) -> Vec<(u32, u32)> {
        let bits = self.description().code.bits();
        let widths = [8, 4, 2, 1].into_iter().filter(|width| bits & width != 0);
        widths.map(|width| (bits & !(2 * width - 1), width)).collect()
    }

    /// A lane's 32 codes of the first quarter: as many words as a code has bits, plane after plane.
    pub(crate) fn code_stream(self) -> Stream {
        Stream { offset: 0, holders: 4, share_bytes: 4 * self.description().code.bits() }
    }

    /// The word of the code stream, and the bit in each of its halves, where a plane of a pair starts.
    ///
    /// Pair `4f + r` is register `r` of fragment `f`, so odd pairs are of the quad's second row. They sit
    /// four bits above their even neighbours, and one shift brings both rows into a float's mantissa.
    pub(crate) fn plane_position(self, (lowest, width): (u32, u32), pair: u32) -> (u32, u32) {
        let pairs_per_word = 16 / width;
        let (row, taken) = (pair % 2, pair % pairs_per_word / 2 * width);
        (lowest + pair / pairs_per_word, row * width.max(4) + taken % 4 + taken / 4 * 8)
    }

    /// The column of a pair's first code, from the start of the quarter, in lane 0 of a quad.
    pub(crate) fn pair_column(pair: u32) -> u32 {
        pair / 2 * 8
    }

    // The header.

    pub(crate) fn factor(self, of_offset: bool) -> Option<Factor> {
        if of_offset { self.description().offset } else { self.description().scale }
    }

    /// Runs of columns in a quarter that share a scale and an offset.
    pub(crate) fn groups_per_quarter(self) -> u32 {
        self.fields().iter().map(|&(_, count, _)| count / 4).fold(1, u32::max)
    }

    /// The fields that the format has, each with its count in a row of a tile and its bits.
    fn fields(self) -> Vec<(Field, u32, u32)> {
        let mut fields = Vec::new();
        for of_offset in [false, true] {
            let Some(Factor { float, multiplier, .. }) = self.factor(of_offset) else { continue };
            let count = if float.bits.home == Home::Block { CHUNK / self.description().block_len } else { 1 };
            fields.push((Field { of_offset, multiplier: false }, count, float.bits.bits()));
            fields.extend(multiplier.map(|m| (Field { of_offset, multiplier: true }, CHUNK / m.every, m.bits())));
        }
        fields
    }

    /// Each field's stream, and the bit of a share at which the field starts.
    fn header(self) -> (Vec<Stream>, Vec<(Field, usize, u32)>) {
        let (mut streams, mut places) = (Vec::<Stream>::new(), Vec::new());
        for holders in [4, 2, 1] {
            let mut share_bits = 0;
            for (field, count, bits) in self.fields().into_iter().filter(|field| field.1.min(4) == holders) {
                places.push((field, streams.len(), share_bits));
                share_bits += count / holders * 2 * bits;
            }
            if share_bits > 0 {
                let offset = streams.last().map_or(4 * self.quarter_bytes(), |stream| stream.end());
                streams.push(Stream { offset, holders, share_bytes: share_bits.div_ceil(16) * 2 });
            }
        }
        (streams, places)
    }

    pub(crate) fn header_streams(self) -> Vec<Stream> {
        self.header().0
    }

    /// Where a field starts, for one row and group of a quarter, in the words of all header streams.
    pub(crate) fn header_bit(self, field: Field, row: u32, group: u32) -> u32 {
        let (streams, places) = self.header();
        let mut fields = self.fields().into_iter();
        let (_, count, bits) = fields.find(|other| other.0 == field).expect("the format has the field");
        let (_, stream, start) = places.into_iter().find(|place| place.0 == field).expect("it has a place");
        let earlier_words: u32 = streams[..stream].iter().map(|stream| stream.share_bytes.div_ceil(4)).sum();
        let entry = group * count.div_ceil(4) / self.groups_per_quarter();
        earlier_words * 32 + start + (entry * 2 + row) * bits
    }

    // The permutation.

    /// What each bit of a tile holds; `None` is padding.
    pub(super) fn sources(self) -> Vec<Option<SourceBit>> {
        let mut sources = vec![None; self.tile_bytes() as usize * 8];
        for (lane, quarter, pair, half) in grid([32, 4, 16, 2]) {
            let column = quarter * QUARTER + Layout::pair_column(pair) + lane % 4 * 2 + half;
            let bits = self.integer_bits(self.description().code, lane / 4 * 2 + pair % 2, column);
            for (lowest, width) in self.planes() {
                let (word, position) = self.plane_position((lowest, width), pair);
                let start = self.code_stream().tile_bit(lane, word * 32 + half * 16 + position);
                for i in 0..width {
                    sources[(quarter * self.quarter_bytes() * 8 + start + i) as usize] =
                        Some(bits[(lowest + i) as usize]);
                }
            }
        }
        let (streams, places) = self.header();
        for (field, count, bits) in self.fields() {
            let &(_, stream, start) = places.iter().find(|place| place.0 == field).expect("it has a place");
            let (stream, entries) = (streams[stream], count.div_ceil(4));
            for (quad, holder, entry, row) in grid([8, stream.holders, entries, 2]) {
                let column = (holder * entries + entry) * (CHUNK / count);
                for (i, source) in (0..).zip(self.field_bits(field, quad * 2 + row, column)) {
                    let bit = stream.tile_bit(quad * stream.holders + holder, start + (entry * 2 + row) * bits + i);
                    sources[bit as usize] = Some(source);
                }
            }
        }
        sources
    }

    fn integer_bits(self, integer: Integer, row: u32, column: u32) -> Vec<SourceBit> {
        let source = |(bit, inverted)| SourceBit { row, bit, home: integer.home, inverted };
        self.description().integer_bits(integer, column).map(source).collect()
    }

    fn field_bits(self, field: Field, row: u32, column: u32) -> Vec<SourceBit> {
        let Factor { float, multiplier, .. } = self.factor(field.of_offset).expect("the format has the field");
        if let Some(integer) = multiplier.filter(|_| field.multiplier) {
            return self.integer_bits(integer, row, column);
        }
        self.integer_bits(float.bits, row, column)
    }
}

/// Every index of a four-dimensional array.
fn grid([a, b, c, d]: [u32; 4]) -> impl Iterator<Item = (u32, u32, u32, u32)> {
    (0..a * b * c * d).map(move |i| (i / (b * c * d), i / (c * d) % b, i / d % c, i % d))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    #[test]
    fn a_tile_holds_each_bit_of_its_rows_once_and_nothing_else() {
        for format in Format::all() {
            let layout = Layout::new(format);
            let bits = |source: Option<SourceBit>| source.map(|s| (s.row, s.bit, s.home == Home::Block));
            let distinct: HashSet<_> = layout.sources().into_iter().filter_map(bits).collect();
            let file_bytes = STRIP as usize * format.row_bytes(CHUNK as usize).unwrap();
            assert_eq!(distinct.len(), file_bytes * 8, "{format:?}");
            assert_eq!(layout.tile_bytes() as usize, file_bytes, "{format:?}");
            assert_eq!(layout.tile_bytes() % 16, 0, "{format:?} cannot be copied in bulk");
        }
    }
}
