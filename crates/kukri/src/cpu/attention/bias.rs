//! What is added to the scores of a tile of keys, and which of those keys any row sees.

use super::block::Block;
use super::{TILE, Tile};
use crate::Alibi;
use bytemuck::cast_mut;
use std::ops::Range;

const HIDDEN: f32 = f32::NEG_INFINITY;

/// A bit for each key of a tile, from the lowest.
pub type Keys = u128;

const _: () = assert!(TILE == Keys::BITS as usize);

pub struct Biases {
    /// Empty where nothing is added and nothing hidden.
    tiles: Vec<Tile>,
    /// For each row, its place in `tiles`. A query's heads share one unless the mask or ALiBi tells them apart.
    places: Vec<usize>,
    slopes: Vec<f32>,
}

impl Biases {
    pub fn new(block: &Block) -> Biases {
        let op = block.call.op;
        // A slope of zero would turn a hidden key into NaN.
        let slope = |alibi: Alibi, row| (alibi.slope(block.head(row), op.heads) as f32).max(f32::MIN_POSITIVE);
        let slopes = op.options.alibi.iter().flat_map(|&alibi| (0..block.live).map(move |row| slope(alibi, row)));
        let is_shared = op.options.alibi.is_none() && op.mask.is_none_or(|mask| mask.strides[1] == 0);
        let place = |row| if is_shared { block.query(row) - block.query(0) } else { row };
        Biases { tiles: Vec::new(), places: (0..block.live).map(place).collect(), slopes: slopes.collect() }
    }

    pub fn of(&self, row: usize) -> Option<&Tile> {
        self.tiles.get(self.places[row])
    }

    /// Moves to the tile that starts at `first_key`, and returns the keys that some row sees.
    #[inline(always)]
    pub fn fill(&mut self, block: &Block, first_key: usize) -> Keys {
        let op = block.call.op;
        let within_tile = |row: usize| {
            let visible = block.visible(row);
            let [start, end] = [visible.start, visible.end].map(|key| key.saturating_sub(first_key).min(TILE));
            start.min(end)..end
        };
        self.tiles.clear();
        let is_plain = op.mask.is_none() && op.options.alibi.is_none();
        if is_plain && within_tile(0).len() == TILE && within_tile(block.live - 1).len() == TILE {
            return Keys::MAX;
        }

        let mut seen = [false; TILE];
        for row in 0..block.live {
            if self.places[row] < self.tiles.len() {
                continue;
            }
            let (keys, mut tile) = (within_tile(row), Tile::default());
            let biases: &mut [f32; TILE] = cast_mut(&mut tile);
            self.fill_row(block, row, first_key + keys.start..first_key + keys.end, &mut biases[keys.clone()]);
            biases[..keys.start].fill(HIDDEN);
            biases[keys.end..].fill(HIDDEN);
            for (seen, &bias) in seen.iter_mut().zip(&*biases) {
                *seen |= bias != HIDDEN;
            }
            self.tiles.push(tile);
        }
        seen.iter().rev().fold(0, |keys, &seen| keys << 1 | Keys::from(seen))
    }

    /// The biases of some keys within a row's reach, which start as zeros.
    #[inline(always)]
    fn fill_row(&self, block: &Block, row: usize, keys: Range<usize>, biases: &mut [f32]) {
        if let Some(mask) = &block.call.mask {
            mask.read(block.place(row), keys.start, biases);
        }
        match block.call.op.options.alibi {
            None => {}
            Some(Alibi::Mask(_)) => biases.iter_mut().for_each(|bias| *bias *= self.slopes[row]),
            Some(Alibi::Distance(_)) => {
                // Extents are at most 2³⁰, so distances fit.
                let own = (block.keys + block.query(row)) as i64 - block.queries as i64;
                let (first, slope) = ((keys.start as i64 - own) as i32, self.slopes[row]);
                for (index, bias) in biases.iter_mut().enumerate() {
                    *bias -= slope * (first.wrapping_add(index as i32) as f32).abs();
                }
            }
        }
    }
}
