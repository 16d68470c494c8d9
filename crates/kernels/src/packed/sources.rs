//! The permutation between a file's rows and a tile, bit by bit.

use super::Layout;
use kukri_formats::description::{Home, Integer};

/// One of a format's bits, relative to a tile's rows and columns.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SourceBit {
    pub row: u32,
    /// From the start of the row's header or of the chunk's blocks.
    pub bit: u32,
    pub home: Home,
    /// Sign bits are stored inverted, so that every integer in a tile is a biased one.
    pub inverted: bool,
}

impl Layout {
    /// What each bit of a tile holds; `None` is padding.
    pub(crate) fn sources(self) -> Vec<Option<SourceBit>> {
        let mut sources = vec![None; self.tile_bytes() as usize * 8];
        let (code, stream, planes) = (self.description().code, self.code_stream(), self.planes());
        for (lane, quarter, pair, half) in grid([32, 4, 16, 2]) {
            let column = self.order().column(lane % 4, Layout::pair_index(quarter, pair) + half);
            let bits = self.integer_bits(code, lane / 4 * 2 + pair % 2, column);
            for &(lowest, width) in &planes {
                let (word, position) = self.plane_position((lowest, width), pair, half);
                let start = quarter * self.quarter_bytes() * 8 + stream.tile_bit(lane, word * 32 + position);
                for i in 0..width {
                    sources[(start + i) as usize] = Some(bits[(lowest + i) as usize]);
                }
            }
        }
        for place in self.places() {
            let holders = place.stream.holders;
            for (quad, holder, entry, row) in grid([8, holders, place.entries, 2]) {
                let bits = self.integer_bits(place.integer, quad * 2 + row, self.entry_column(&place, holder, entry));
                for (i, source) in (0..).zip(bits) {
                    let bit = place.stream.tile_bit(quad * holders + holder, place.share_bit(row, entry, i));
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
}

/// Every index of a four-dimensional array.
fn grid([a, b, c, d]: [u32; 4]) -> impl Iterator<Item = (u32, u32, u32, u32)> {
    (0..a * b * c * d).map(move |i| (i / (b * c * d), i / (c * d) % b, i / d % c, i % d))
}

#[cfg(test)]
mod tests {
    use super::super::{CHUNK, STRIP};
    use super::*;
    use kukri_formats::Format;
    use std::collections::HashSet;

    #[test]
    fn a_tile_holds_each_bit_of_its_rows_once_and_little_else() {
        for format in Format::all() {
            let layout = Layout::new(format);
            let bits = |source: Option<SourceBit>| source.map(|s| (s.row, s.bit, s.home));
            let distinct: HashSet<_> = layout.sources().into_iter().filter_map(bits).collect();
            let file_bytes = STRIP as usize * format.row_bytes(CHUNK as usize).unwrap();
            assert_eq!(distinct.len(), file_bytes * 8, "{format:?}");
            // A lane's share of the header is rounded up to two bytes.
            let padding = if matches!(format, Format::IQ4_XS | Format::IQ1_M) { 32 } else { 0 };
            assert_eq!(layout.tile_bytes() as usize, file_bytes + padding, "{format:?}");
            assert_eq!(layout.tile_bytes() % 16, 0, "{format:?} cannot be copied in bulk");
        }
    }
}
