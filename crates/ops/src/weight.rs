//! Where a weight's matrices and rows lie.

use crate::{Error, MAX_EXTENT, Result};
use kukri_formats::Format;
use std::ops::Range;

/// A matrix of `[N, K]`, or a stack of them along one or two more axes.
///
/// It is either packed, in its backend's own layout, or raw: rows of blocks as a file holds them, at any strides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightView {
    format: Format,
    rank: usize,
    lens: [usize; 3],
    strides: [usize; 3],
    columns: usize,
    offset: Option<usize>,
}

impl WeightView {
    /// Of `[N, K]`, with up to two axes of a stack before them.
    pub fn packed(format: Format, shape: &[usize]) -> Result<WeightView> {
        let (Some((&columns, leading)), 2..=4) = (shape.split_last(), shape.len()) else {
            return Err(Error::View(format!("a weight is [N, K] with up to two axes in front, not {shape:?}")));
        };
        format.row_bytes(columns)?;
        let lens = padded(leading, 1);
        let matrices = lens[0].max(1).saturating_mul(lens[1].max(1));
        for (what, extent) in [("a side of the weight", columns.max(lens[2])), ("the number of matrices", matrices)] {
            if extent > MAX_EXTENT {
                return Err(Error::TooLarge { what, extent, limit: MAX_EXTENT });
            }
        }
        Ok(WeightView { format, rank: shape.len(), lens, strides: [lens[1], 1, 0], columns, offset: None })
    }

    /// `strides` are in bytes, for every axis but the last.
    pub fn raw(format: Format, shape: &[usize], strides: &[usize], offset: usize) -> Result<WeightView> {
        let packed = WeightView::packed(format, shape)?;
        let mut axes = shape.iter().zip(strides);
        let last = axes.try_fold(offset, |last, (&len, &stride)| last.checked_add(len.checked_mul(stride)?));
        let all_bytes = packed.row_count().max(1).checked_mul(packed.row_bytes());
        let addressable = |bytes: Option<usize>| bytes.is_some_and(|bytes| bytes < 1 << 62);
        if strides.len() + 1 != shape.len() || !addressable(last) || !addressable(all_bytes) {
            return Err(Error::View(format!(
                "blocks of {shape:?} need a stride in bytes, within the address space, for each axis but the last, not {strides:?}"
            )));
        }
        Ok(WeightView { strides: padded(strides, 0), offset: Some(offset), ..packed })
    }

    /// Raw rows that follow one another with no gap.
    pub fn contiguous(format: Format, shape: &[usize]) -> Result<WeightView> {
        let packed = WeightView::packed(format, shape)?;
        let [_, inner, rows] = packed.lens;
        let strides = [inner * rows, rows, 1].map(|rows| rows.saturating_mul(packed.row_bytes()));
        WeightView::raw(format, shape, &strides[4 - shape.len()..], 0)
    }

    /// Of its rows.
    pub fn format(&self) -> Format {
        self.format
    }

    /// N.
    pub fn rows(&self) -> usize {
        self.lens[2]
    }

    /// K.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The axes in front of `[N, K]`.
    pub fn stack(&self) -> &[usize] {
        &self.lens[4 - self.rank..2]
    }

    /// The stack's axes, then N and K.
    pub fn shape(&self) -> Vec<usize> {
        [self.stack(), &[self.rows(), self.columns]].concat()
    }

    /// In its stack; one if it has none.
    pub fn matrices(&self) -> usize {
        self.lens[0] * self.lens[1]
    }

    /// The rows of all the matrices.
    pub fn row_count(&self) -> usize {
        self.matrices() * self.rows()
    }

    /// The bytes of one row in a file.
    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.columns).expect("the constructor checked")
    }

    /// The lengths of the stack's two axes, which are one where absent, and of the rows.
    pub fn lens(&self) -> [usize; 3] {
        self.lens
    }

    /// Along those axes. Raw strides count bytes, and packed ones count matrices.
    pub fn strides(&self) -> [usize; 3] {
        self.strides
    }

    /// The first byte of a raw weight in its buffer; `None` for a packed one.
    pub fn raw_offset(&self) -> Option<usize> {
        self.offset
    }

    /// The bytes of a raw weight's `index`-th row, counting through all its matrices.
    pub fn row_span(&self, index: usize) -> Range<usize> {
        let ([_, inner, rows], strides) = (self.lens, self.strides);
        let places = [index / rows / inner, index / rows % inner, index % rows];
        let start =
            self.offset.unwrap_or(0) + places.iter().zip(strides).map(|(at, stride)| at * stride).sum::<usize>();
        start..start + self.row_bytes()
    }

    /// From a raw weight's first byte to its last; empty if it has no row.
    pub fn byte_span(&self) -> Range<usize> {
        self.row_count().checked_sub(1).map_or(0..0, |last| self.row_span(0).start..self.row_span(last).end)
    }

    /// Whether no two rows of a raw weight share a byte.
    pub fn is_disjoint(&self) -> bool {
        crate::view::nests(self.lens.into_iter().zip(self.strides).chain([(self.row_bytes(), 1)]))
    }
}

fn padded(values: &[usize], filler: usize) -> [usize; 3] {
    let mut padded = [filler; 3];
    padded[3 - values.len()..].copy_from_slice(values);
    padded
}
