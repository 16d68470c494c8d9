//! An operation's weights as panels, whether they were packed or are raw blocks.

use super::ahead;
use super::decode::Panel;
use super::kernels::Kernels;
use super::packed::{Packed, file_words};
use super::refine::Verdict;
use super::scratch::Vectors;
use super::simd::MAX_LANES;
use kukri_ops::WeightView;

/// A matrix is named by its place in the unit of [`WeightView::strides`].
pub struct Weights<'a> {
    pub kernels: &'static Kernels,
    pub view: WeightView,
    source: Source<'a>,
}

enum Source<'a> {
    Packed(&'a Packed),
    Raw(&'a [u8]),
}

/// Where a task packs raw blocks, a panel at a time, so that they stay in the core's cache until they are used.
#[derive(Default)]
pub struct Scratch {
    file: Vectors<u32>,
    panel: Vectors<u32>,
}

impl<'a> Weights<'a> {
    pub fn packed(packed: &'a Packed) -> Self {
        Weights { kernels: packed.kernels, view: packed.view, source: Source::Packed(packed) }
    }

    /// `view` is raw, and lies in `bytes`.
    pub fn raw(kernels: &'static Kernels, view: WeightView, bytes: &'a [u8]) -> Self {
        Weights { kernels, view, source: Source::Raw(bytes) }
    }

    /// The place of the stack's `index`-th matrix.
    pub fn matrix(&self, index: usize) -> usize {
        let ([_, inner, _], strides) = (self.view.lens(), self.view.strides());
        index / inner * strides[0] + index % inner * strides[1]
    }

    /// The panels in one matrix.
    pub fn panel_count(&self) -> usize {
        self.view.rows().div_ceil(self.kernels.lanes)
    }

    /// Of all its rows.
    pub fn panel_words(&self) -> usize {
        self.kernels.layout.panel_words(self.view.columns()) * self.kernels.lanes
    }

    /// See [`crate::Matrix::order`].
    pub fn order(&self) -> Option<&[u32]> {
        match self.source {
            Source::Packed(packed) => packed.order.as_deref(),
            Source::Raw(_) => None,
        }
    }

    /// What packing found. Raw blocks change, so nothing is known of them.
    pub fn verdict(&self, matrix: usize) -> Option<Verdict> {
        match self.source {
            Source::Packed(packed) => packed.verdicts.get(matrix).copied(),
            Source::Raw(_) => None,
        }
    }

    /// See [`ahead`]. Which matrix of a stack comes first cannot be foreseen.
    pub fn announce(&self) {
        if let (Source::Packed(packed), 1) = (&self.source, self.view.matrices()) {
            ahead::announce(&packed.words, &packed.successor);
        }
    }

    pub fn panel<'s>(&'s self, matrix: usize, index: usize, scratch: &'s mut Scratch) -> Panel<'s> {
        let (layout, len) = (&self.kernels.layout, self.panel_words());
        let words = match self.source {
            Source::Packed(packed) => &packed.words[(matrix * self.panel_count() + index) * len..][..len],
            Source::Raw(_) => {
                if scratch.panel.is_empty() {
                    *scratch = Scratch { file: file_words(self.kernels), panel: Vectors::zeroed(len) };
                }
                self.pack_into(matrix, index, &mut scratch.file, &mut scratch.panel);
                &scratch.panel
            }
        };
        let (header, words) = words.split_at(layout.header.packed_words() * self.kernels.lanes);
        Panel { layout, header, words, columns: self.view.columns() }
    }

    /// Packs a panel of raw blocks. The last row stands in for any that are missing.
    pub fn pack_into(&self, matrix: usize, index: usize, file: &mut [u32], panel: &mut [u32]) {
        let (Source::Raw(bytes), Some(offset)) = (&self.source, self.view.raw_offset()) else {
            unreachable!("these weights are packed already")
        };
        let (last_row, row_stride, row_bytes) = (self.view.rows() - 1, self.view.strides()[2], self.view.row_bytes());
        let (mut rows, lanes) = ([&bytes[..0]; MAX_LANES], self.kernels.lanes);
        for (row, slice) in (index * lanes..).zip(&mut rows[..lanes]) {
            *slice = &bytes[offset + matrix + last_row.min(row) * row_stride..][..row_bytes];
        }
        self.kernels.common.pack(&self.kernels.layout, &rows, file, panel);
    }
}
