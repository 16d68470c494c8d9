//! From a layer's tensors to the blocks of its format, with every code and scale unchanged.
//!
//! Rows go in tiles, whose words lie side by side. That reads a transposed tensor in whole cache lines, and one
//! vector instruction moves a code for several rows.

use super::packed::Packing;
use super::{Layer, Zeros};
use crate::description::{Description, Home, Integer};
use crate::{Format, Matrix, Result};
use rayon::prelude::*;

const TILE_ROWS: usize = 64;

/// The same word of each row of a tile.
type Words = [u32; TILE_ROWS];

/// The rows of one matrix that are converted together.
#[derive(Clone, Copy)]
struct Tile {
    matrix: usize,
    first_row: usize,
    rows: usize,
}

impl Layer {
    /// All the rows of all the layer's matrices.
    pub fn convert(&self) -> Result<Matrix<'static>> {
        let format = Format::Affine(self.format());
        let (stack, &[rows, columns]) = self.shape.split_last_chunk().expect("a layer has two axes or more");
        let all_rows = stack.iter().product::<usize>() * rows;
        let (mut bytes, row_bytes) = format.zeroed(all_rows, columns)?;

        let (description, order) = (format.description(), self.groups.order());
        let block_groups = self.groups.of_blocks(description.block_len as usize);
        let positions = self.positions(columns, order.as_deref());

        let tiles = bytes.par_chunks_mut(rows * row_bytes).enumerate().flat_map(|(matrix, bytes)| {
            bytes.par_chunks_mut(TILE_ROWS * row_bytes).enumerate().map(move |(index, bytes)| {
                (Tile { matrix, first_row: index * TILE_ROWS, rows: bytes.len() / row_bytes }, bytes)
            })
        });
        tiles.for_each_init(<[Vec<Words>; 2]>::default, |[loaded, gathered], (tile, out)| {
            self.load(tile, columns, loaded);
            let stream = match &positions {
                Some(positions) => gather(loaded, positions, self.codes.bits as usize, gathered),
                None => &loaded[..],
            };
            self.write_blocks(tile, &description, &block_groups, stream, out);
        });
        let matrix = Matrix::new(format, all_rows, columns, bytes)?;
        match order {
            Some(order) => matrix.with_order(&order),
            None => Ok(matrix),
        }
    }

    /// The bit of a loaded row at which each code of the converted row starts, unless none has to move.
    fn positions(&self, columns: usize, order: Option<&[u32]>) -> Option<Vec<usize>> {
        let packing = if self.codes.packing == Packing::Padded { Packing::Padded } else { Packing::Gapless };
        let column = |index: usize| order.map_or(index, |order| order[index] as usize);
        let positions = (0..columns).map(|index| packing.position(self.codes.bits as usize, column(index)));
        (order.is_some() || packing == Packing::Padded).then(|| positions.collect())
    }

    /// The words of each row's codes.
    fn load(&self, Tile { matrix, first_row, rows }: Tile, columns: usize, out: &mut Vec<Words>) {
        let words = &self.codes.words;
        if self.codes.packing != Packing::Interleaved {
            out.resize(words.len, [0; TILE_ROWS]);
            for (index, out) in out.iter_mut().enumerate() {
                words.read_column([matrix, first_row, index], &mut out[..rows]);
            }
            return;
        }
        // AWQ's words hold eight rows of one column, so eight columns make squares of nibbles to transpose.
        out.resize(columns / 8, [0; TILE_ROWS]);
        for (index, out) in out.iter_mut().enumerate() {
            let mut squares = [[0; TILE_ROWS / 8]; 8];
            for (column, line) in (index * 8..).zip(&mut squares) {
                words.read_line([matrix, column, first_row / 8], &mut line[..rows.div_ceil(8)]);
            }
            transpose_nibbles(&mut squares);
            *out = std::array::from_fn(|row| squares[Packing::Interleaved.position(4, row % 8) / 4][row / 8]);
        }
    }

    fn write_blocks(&self, tile: Tile, description: &Description, groups: &[usize], stream: &[Words], out: &mut [u8]) {
        let Tile { matrix, first_row, rows } = tile;
        let (row_bytes, block_words) = (out.len() / rows, stream.len() / groups.len());
        for (block, (&group, words)) in groups.iter().zip(stream.chunks_exact(block_words)).enumerate() {
            let block_start = description.row_header_bytes as usize + block * description.block_bytes as usize;
            let start_of = |integer: Integer| {
                integer.start as usize / 8 + if integer.home == Home::Block { block_start } else { 0 }
            };

            let codes_start = start_of(description.code);
            for (row, out) in out.chunks_exact_mut(row_bytes).enumerate().take(TILE_ROWS) {
                let codes = out[codes_start..].as_chunks_mut().0;
                codes.iter_mut().zip(words).for_each(|(code, words)| *code = words[row].to_le_bytes());
            }
            if self.groups.count() == 1 && block > 0 {
                continue;
            }

            let biases = if let Zeros::Biases(biases) = &self.zeros { Some(biases) } else { None };
            for (factor, floats) in description.factors().zip([&self.scales].into_iter().chain(biases)) {
                let start = start_of(factor.float.bits);
                for (out, float) in out.chunks_exact_mut(row_bytes).zip(floats.column([matrix, first_row, group])) {
                    out[start..][..float.len()].copy_from_slice(float);
                }
            }
            if let (Some(zero), Zeros::Points(points)) = (description.zero, &self.zeros) {
                for (row, out) in (first_row..).zip(out.chunks_exact_mut(row_bytes)) {
                    out[start_of(zero)] = points.get([matrix, group, row]);
                }
            }
        }
    }
}

/// A gapless stream of the codes that start at `positions` in `words`.
fn gather<'a>(words: &[Words], positions: &[usize], bits: usize, out: &'a mut Vec<Words>) -> &'a [Words] {
    out.clear();
    out.resize(positions.len() * bits / 32, [0; TILE_ROWS]);
    for (index, &position) in positions.iter().enumerate() {
        let (mut from, mut to, end) = (position, index * bits, position + bits);
        // A code that straddles words, at either end, moves in pieces.
        while from < end {
            let (from_bit, to_bit) = (from % 32, to % 32);
            let len = (end - from).min(32 - from_bit.max(to_bit));
            let mask = (1u32 << len) - 1;
            for (out, word) in out[to / 32].iter_mut().zip(&words[from / 32]) {
                *out |= (word >> from_bit & mask) << to_bit;
            }
            (from, to) = (from + len, to + len);
        }
    }
    out
}

/// Transposes squares of 8 x 8 nibbles, a word from each line, by swapping ever smaller corners.
#[inline]
fn transpose_nibbles<const SQUARES: usize>(lines: &mut [[u32; SQUARES]; 8]) {
    for (side, mask) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
        for band in lines.chunks_exact_mut(2 * side) {
            let (upper, lower) = band.split_at_mut(side);
            for (upper, lower) in upper.as_flattened_mut().iter_mut().zip(lower.as_flattened_mut()) {
                let differs = (*upper >> (4 * side) ^ *lower) & mask;
                *upper ^= differs << (4 * side);
                *lower ^= differs;
            }
        }
    }
}
