//! Sorts a product's tokens by the matrix that they meet, and cuts each matrix's tokens into tiles.

use super::memory::{Grid, zeroed};
use super::weights::Weights;
use crate::Result;
use kukri_ops::{Axis, LinearOp};
use std::ops::Range;

/// Tokens that meet one matrix.
pub struct Tile {
    /// See [`Weights::matrix`]. Tokens whose expert does not exist have none.
    pub matrix: Option<usize>,
    pub bias_row: usize,
    /// Where each lies in the operands.
    pub tokens: Vec<Axis>,
}

pub struct Tiles {
    /// Tokens are numbered along these.
    axes: Vec<Axis>,
    grouping: Grouping,
}

enum Grouping {
    /// Each run of tokens shares a matrix, and is cut into tiles of up to `most`.
    Regular { run: usize, most: usize },
    Experts {
        /// Each token's expert and number, in order.
        sorted: Vec<[u32; 2]>,
        /// Each tile's matrix and its part of `sorted`.
        tiles: Vec<(Option<usize>, Range<usize>)>,
    },
}

impl Tiles {
    pub fn regular(op: &LinearOp, most: usize) -> Tiles {
        let residual = op.residual.map_or(0, |residual| residual.row_stride);
        let rows = Axis { len: op.m(), weight: 0, x: op.x.row_stride, residual, y: op.y.row_stride };
        let axes = op.batch.into_iter().chain([rows]).filter(|axis| axis.len > 1);
        let (choosing, sharing): (Vec<_>, Vec<_>) = axes.partition(|axis| axis.weight != 0);
        Tiles { grouping: Grouping::Regular { run: places(&sharing), most }, axes: [choosing, sharing].concat() }
    }

    pub fn of_experts(op: &LinearOp, weights: &Weights, ids: &Grid, most: usize) -> Result<Tiles> {
        let (axes, experts) = (op.batch[..2].to_vec(), weights.view.matrices());
        let mut sorted = zeroed::<[u32; 2]>(places(&axes))?;
        for (token, entry) in sorted.iter_mut().enumerate() {
            let expert = ids.index(Axis::place(&axes, token).weight).map_or(experts, |id| id.min(experts));
            *entry = [expert as u32, token as u32];
        }
        sorted.sort_unstable();
        let (mut tiles, mut first) = (Vec::new(), 0);
        for run in sorted.chunk_by(|a, b| a[0] == b[0]) {
            let matrix = Some(run[0][0] as usize).filter(|&expert| expert < experts).map(|index| weights.matrix(index));
            tiles.extend((0..run.len().div_ceil(most)).map(|index| (matrix, tile_of(first, run.len(), most, index))));
            first += run.len();
        }
        Ok(Tiles { axes, grouping: Grouping::Experts { sorted, tiles } })
    }

    pub fn count(&self) -> usize {
        match &self.grouping {
            &Grouping::Regular { run, most } => places(&self.axes) / run * run.div_ceil(most),
            Grouping::Experts { tiles, .. } => tiles.len(),
        }
    }

    pub fn get(&self, index: usize) -> Tile {
        let place = |token| Axis::place(&self.axes, token);
        match &self.grouping {
            &Grouping::Regular { run, most } => {
                let tokens = tile_of(index / run.div_ceil(most) * run, run, most, index % run.div_ceil(most));
                let tokens: Vec<_> = tokens.map(place).collect();
                Tile { matrix: Some(tokens[0].weight), bias_row: 0, tokens }
            }
            Grouping::Experts { sorted, tiles } => {
                let (matrix, entries) = (tiles[index].0, &sorted[tiles[index].1.clone()]);
                let tokens = entries.iter().map(|&[_, token]| place(token as usize)).collect();
                Tile { matrix, bias_row: entries[0][0] as usize, tokens }
            }
        }
    }
}

fn places(axes: &[Axis]) -> usize {
    axes.iter().map(|axis| axis.len).product()
}

/// One of the equal tiles, of up to `most`, of `len` tokens from `first` on.
fn tile_of(first: usize, len: usize, most: usize, index: usize) -> Range<usize> {
    let edge = |index| first + index * len / len.div_ceil(most);
    edge(index)..edge(index + 1)
}
