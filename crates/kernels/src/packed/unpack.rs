//! Tiles back to a file's rows, a bit at a time: slow for a kernel, but faster than the bus that takes them away.

use super::rows::Rows;
use super::{Layout, STRIP, THREADS};
use cubecl::prelude::*;
use kukri_formats::description::Home;

/// The flag of a table's entry; the rest is a bit's place in the tile.
const INVERTED_SHIFT: u32 = 31;
const PLACE_MASK: u32 = (1 << INVERTED_SHIFT) - 1;

impl Layout {
    /// For each row of a strip and each bit of its header and then of one chunk: where it lies in the tile.
    pub fn unpack_table(self) -> Vec<u32> {
        let header_bits = self.description().row_header_bytes * 8;
        let row_bits = header_bits + self.chunk_file_bytes() * 8;
        let mut table = vec![0; (STRIP * row_bits) as usize];
        for (tile_bit, source) in (0..).zip(self.sources()) {
            let Some(source) = source else { continue };
            let bit = source.bit + if source.home == Home::Block { header_bits } else { 0 };
            table[(source.row * row_bits + bit) as usize] = tile_bit | u32::from(source.inverted) << INVERTED_SHIFT;
        }
        table
    }
}

/// The rows follow one another with no gap.
#[cube]
pub fn unpack(tiles: &[u32], table: &[u32], file: &mut [u32], rows: &Rows, #[comptime] layout: Layout) {
    let bytes = rows.matrices as usize * rows.rows as usize * rows.row_stride.get();
    let first = (CUBE_POS_X * THREADS + UNIT_POS) as usize;
    for word in range_stepped(first, bytes.div_ceil(4), (CUBE_COUNT_X * THREADS) as usize) {
        let mut gathered = 0u32;
        for byte in 0..4u32 {
            let at = word * 4 + byte as usize;
            if at < bytes {
                gathered |= file_byte(tiles, table, rows, at, layout) << (byte * 8);
            }
        }
        file[word] = gathered;
    }
}

#[cube]
fn file_byte(tiles: &[u32], table: &[u32], rows: &Rows, at: usize, #[comptime] layout: Layout) -> u32 {
    let header_bytes = comptime![layout.description().row_header_bytes];
    let chunk_bytes = comptime![layout.chunk_file_bytes()];
    let (counted, byte) = ((at / rows.row_stride.get()) as u32, (at % rows.row_stride.get()) as u32);
    let (matrix, row) = (counted / rows.rows, counted % rows.rows);
    // Every tile has a copy of the row's header; the first one serves.
    let chunk = select(byte < header_bytes, 0u32, (byte - header_bytes) / chunk_bytes);
    let start = rows.tile(matrix, row, chunk) * comptime![layout.tile_bytes() as usize / 4];
    let entries = (row % STRIP * (header_bytes + chunk_bytes) + byte - chunk * chunk_bytes) * 8;
    let mut gathered = 0u32;
    for bit in 0..8u32 {
        let entry = table[(entries + bit) as usize];
        let word = tiles[start + ((entry & PLACE_MASK) / 32) as usize];
        gathered |= (((word >> (entry % 32)) ^ (entry >> INVERTED_SHIFT)) & 1) << bit;
    }
    gathered
}
