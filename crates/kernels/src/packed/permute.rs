//! Packing and its inverse: one table-driven gather of bits each, for every format.
//!
//! A bit at a time is slow for a kernel, but still far faster than the bus that brings the weights.

use super::{Extent, Layout, STRIP, THREADS};
use cubecl::prelude::*;
use kukri_formats::description::Home;

// A table's entry: a bit's position, its row in the strip, and flags.
const POSITION_MASK: u32 = (1 << ROW_SHIFT) - 1;
const ROW_SHIFT: u32 = 20;
const IN_BLOCKS: u32 = 1 << 29;
const PRESENT: u32 = 1 << 30;
const INVERTED_SHIFT: u32 = 31;

impl Layout {
    /// For bit `b` of a tile's word `w`, at `[b][w]`: where it lies in the file.
    pub fn pack_table(self) -> Vec<u32> {
        let words = self.tile_bytes() as usize / 4;
        let mut table = vec![0; words * 32];
        for (tile_bit, source) in self.sources().into_iter().enumerate() {
            let Some(source) = source else { continue };
            let in_blocks = if source.home == Home::Block { IN_BLOCKS } else { 0 };
            let flags = PRESENT | in_blocks | u32::from(source.inverted) << INVERTED_SHIFT;
            table[tile_bit % 32 * words + tile_bit / 32] = source.bit | source.row << ROW_SHIFT | flags;
        }
        table
    }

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

/// Rows and blocks past the matrix's edge become zero bits, and so finite weights.
#[cube]
pub fn pack(rows: &[u32], table: &[u32], tiles: &mut [u32], extent: &Extent, #[comptime] layout: Layout) {
    let tile_words = comptime![layout.tile_bytes() as usize / 4];
    let header_bytes = comptime![layout.description().row_header_bytes];
    let chunk_bytes = comptime![layout.chunk_file_bytes()];
    for turn in range_stepped(CUBE_POS_X as usize, extent.tiles(), CUBE_COUNT_X as usize) {
        let (first_row, chunk) = ((turn / extent.chunks()) as u32 * STRIP, (turn % extent.chunks()) as u32);
        let blocks_start = header_bytes + chunk * chunk_bytes;
        for word in range_stepped(UNIT_POS as usize, tile_words, THREADS as usize) {
            let mut gathered = 0u32;
            for bit in 0..32u32 {
                let entry = table[bit as usize * tile_words + word];
                let row = first_row + (entry >> ROW_SHIFT) % STRIP;
                let byte = select((entry & IN_BLOCKS) != 0, blocks_start, 0u32) + (entry & POSITION_MASK) / 8;
                if (entry & PRESENT) != 0 && row < extent.rows && byte < extent.row_bytes {
                    let at = row as usize * extent.row_bytes as usize + byte as usize;
                    let source = rows[at / 4] >> ((at % 4) as u32 * 8 + entry % 8);
                    gathered |= ((source ^ (entry >> INVERTED_SHIFT)) & 1) << bit;
                }
            }
            tiles[extent.tile(first_row, chunk) * tile_words + word] = gathered;
        }
    }
}

#[cube]
pub fn unpack(tiles: &[u32], table: &[u32], rows: &mut [u32], extent: &Extent, #[comptime] layout: Layout) {
    let bytes = extent.rows as usize * extent.row_bytes as usize;
    let first = (CUBE_POS_X * THREADS + UNIT_POS) as usize;
    for word in range_stepped(first, bytes.div_ceil(4), (CUBE_COUNT_X * THREADS) as usize) {
        let mut gathered = 0u32;
        for byte in 0..4u32 {
            let at = word * 4 + byte as usize;
            if at < bytes {
                gathered |= file_byte(tiles, table, extent, at, layout) << (byte * 8);
            }
        }
        rows[word] = gathered;
    }
}

#[cube]
fn file_byte(tiles: &[u32], table: &[u32], extent: &Extent, at: usize, #[comptime] layout: Layout) -> u32 {
    let header_bytes = comptime![layout.description().row_header_bytes];
    let chunk_bytes = comptime![layout.chunk_file_bytes()];
    let row = (at / extent.row_bytes as usize) as u32;
    let byte = (at % extent.row_bytes as usize) as u32;
    // Every tile has a copy of the row's header; the first one serves.
    let chunk = select(byte < header_bytes, 0u32, (byte - header_bytes) / chunk_bytes);
    let tile = extent.tile(row, chunk);
    let entries = (row % STRIP * (header_bytes + chunk_bytes) + byte - chunk * chunk_bytes) * 8;
    let mut gathered = 0u32;
    for bit in 0..8u32 {
        let entry = table[(entries + bit) as usize];
        let word = tile * comptime![layout.tile_bytes() as usize / 4] + ((entry & POSITION_MASK) / 32) as usize;
        gathered |= (((tiles[word] >> (entry % 32)) ^ (entry >> INVERTED_SHIFT)) & 1) << bit;
    }
    gathered
}
