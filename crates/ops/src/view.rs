//! Where a tensor's elements lie in a buffer.

use crate::{Error, Result};
use kukri_formats::DType;
use std::ops::Range;

/// A strided array. Strides and the offset count elements; its size in bytes never overflows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
}

/// A view with exactly two axes, as kernels take it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct View2 {
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
    pub offset: usize,
}

impl View {
    /// Fails unless each axis has a stride, and the span has a size.
    pub fn new(dtype: DType, shape: &[usize], strides: &[usize], offset: usize) -> Result<View> {
        if shape.len() != strides.len() {
            return Err(Error::View(format!("shape {shape:?} needs one stride for each axis, not {strides:?}")));
        }
        let count = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len.max(1)));
        let mut axes = shape.iter().zip(strides);
        let last = axes.try_fold(offset, |last, (&len, &stride)| last.checked_add(len.checked_mul(stride)?));
        let addressable = |elements: Option<usize>| elements.is_some_and(|n| n < isize::MAX as usize / dtype.size());
        if !addressable(count) || !addressable(last) {
            return Err(Error::View(format!(
                "shape {shape:?} with strides {strides:?} exceeds the address space; check them"
            )));
        }
        Ok(View { dtype, shape: shape.to_vec(), strides: strides.to_vec(), offset })
    }

    /// A row-major array with no gaps.
    pub fn contiguous(dtype: DType, shape: &[usize]) -> Result<View> {
        let mut strides = vec![1usize; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
        }
        View::new(dtype, shape, &strides, 0)
    }

    /// Of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The outermost axis comes first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// One for each axis.
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// Of its first element.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The product of its shape.
    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes from the first element to the last; empty if there is no element.
    pub fn byte_span(&self) -> Range<usize> {
        if self.element_count() == 0 {
            return 0..0;
        }
        let reach: usize = self.shape.iter().zip(&self.strides).map(|(len, stride)| (len - 1) * stride).sum();
        self.offset * self.dtype.size()..(self.offset + reach + 1) * self.dtype.size()
    }

    /// The position in the buffer of the `index`-th element in row-major order.
    pub fn position(&self, mut index: usize) -> usize {
        let mut position = self.offset;
        for (len, stride) in self.shape.iter().zip(&self.strides).rev() {
            position += index % len * stride;
            index /= len;
        }
        position
    }

    /// Keeps `range` of one axis.
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Result<View> {
        if self.shape.get(axis).is_none_or(|&len| range.start > range.end || range.end > len) {
            return Err(Error::View(format!(
                "{range:?} of axis {axis} lies outside shape {:?}; check the range",
                self.shape
            )));
        }
        let mut view = self.clone();
        view.shape[axis] = range.len();
        view.offset += range.start * self.strides[axis];
        Ok(view)
    }

    /// Swaps two axes.
    pub fn transpose(&self, a: usize, b: usize) -> Result<View> {
        if a.max(b) >= self.shape.len() {
            return Err(Error::View(format!("shape {:?} has no axis {}; axes count from 0", self.shape, a.max(b))));
        }
        let mut view = self.clone();
        view.shape.swap(a, b);
        view.strides.swap(a, b);
        Ok(view)
    }

    /// Repeats the view to `shape`, along new leading axes and those of length one. `operand` names it in the error.
    pub fn broadcast(&self, operand: &'static str, shape: &[usize]) -> Result<View> {
        let mut lens = self.shape.iter().rev().zip(shape.iter().rev());
        if self.shape.len() > shape.len() || lens.any(|(&own, &len)| own != len && own != 1) {
            let needs = format!("a shape that repeats to {shape:?}");
            return Err(Error::Mismatch { operand, actual: self.shape.clone(), needs });
        }
        let mut strides = vec![0; shape.len() - self.shape.len()];
        strides.extend(self.shape.iter().zip(&self.strides).map(|(&len, &stride)| if len == 1 { 0 } else { stride }));
        View::new(self.dtype, shape, &strides, self.offset)
    }

    /// The same elements, as rows of one.
    pub fn with_last_axis(&self) -> View {
        View { shape: [&self.shape[..], &[1]].concat(), strides: [&self.strides[..], &[0]].concat(), ..*self }
    }

    /// The first place along an axis, which has one.
    pub(crate) fn without_axis(&self, axis: usize) -> View {
        let mut view = self.clone();
        view.shape.remove(axis);
        view.strides.remove(axis);
        view
    }

    /// Whether no two elements share a place.
    pub(crate) fn is_disjoint(&self) -> bool {
        nests(self.shape.iter().copied().zip(self.strides.iter().copied()))
    }

    /// The last axis, repeated `rows` times.
    pub(crate) fn rows(&self, rows: usize, row_stride: usize) -> View2 {
        let (columns, column_stride) = (self.shape[self.shape.len() - 1], self.strides[self.shape.len() - 1]);
        let row_stride = if rows == 1 { columns * column_stride } else { row_stride };
        View2 { dtype: self.dtype, rows, columns, row_stride, column_stride, offset: self.offset }
    }

    /// Merges all axes but the last into rows. `operand` names the view in the error.
    pub(crate) fn merged(&self, operand: &'static str) -> Result<View2> {
        let mut axes = self.shape.iter().copied().zip(self.strides.iter().copied()).rev();
        let (columns, column_stride) = axes.next().unwrap_or((1, 1));
        let (mut rows, mut row_stride) = (1, columns * column_stride);
        for (len, stride) in axes.filter(|&(len, _)| len != 1) {
            if rows == 1 {
                row_stride = stride;
            } else if stride != rows * row_stride && self.element_count() > 0 {
                return Err(Error::Unmergeable { operand, shape: self.shape.clone(), strides: self.strides.clone() });
            }
            rows *= len;
        }
        Ok(View2 { dtype: self.dtype, rows, columns, row_stride, column_stride, offset: self.offset })
    }
}

impl View2 {
    /// Whether the two name the same elements in the same places.
    pub fn has_layout_of(&self, other: &View2) -> bool {
        let plain = |view: &View2| View2 { row_stride: if view.rows > 1 { view.row_stride } else { 0 }, ..*view };
        plain(self) == plain(other)
    }

    /// Where an element starts in its buffer, in bytes.
    #[inline]
    pub fn byte(&self, row: usize, column: usize) -> usize {
        (self.offset + row * self.row_stride + column * self.column_stride) * self.dtype.size()
    }
}

/// Whether each axis, given as a length and a stride, steps over all that the finer ones reach.
pub(crate) fn nests(axes: impl Iterator<Item = (usize, usize)>) -> bool {
    let mut axes: Vec<_> = axes.filter(|&(len, _)| len != 1).collect();
    axes.sort_by_key(|&(_, stride)| stride);
    let step_over = |reach, &(len, stride): &(usize, usize)| (stride > reach).then(|| reach + (len - 1) * stride);
    axes.iter().any(|&(len, _)| len == 0) || axes.iter().try_fold(0, step_over).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};
    use std::collections::HashSet;

    fn views() -> impl Strategy<Value = View> {
        (prop::collection::vec((0..4usize, 0..7usize), 0..4), 0..3usize).prop_map(|(axes, offset)| {
            let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
            View::new(DType::F16, &shape, &strides, offset).unwrap()
        })
    }

    fn bytes(view: &View) -> Vec<usize> {
        (0..view.element_count()).map(|index| view.position(index) * view.dtype.size()).collect()
    }

    // Backends write through raw pointers on the strength of these.
    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_span_holds_every_element(view in views()) {
            prop_assert!(bytes(&view).iter().all(|byte| view.byte_span().contains(byte)));
        }

        #[test]
        fn merging_moves_no_element(view in views()) {
            let Ok(merged) = view.merged("x") else { return Ok(()) };
            let rows = (0..merged.rows).flat_map(|row| (0..merged.columns).map(move |column| merged.byte(row, column)));
            prop_assert_eq!(rows.collect::<Vec<_>>(), bytes(&view));
        }

        #[test]
        fn a_disjoint_view_repeats_no_element(view in views()) {
            if view.is_disjoint() {
                prop_assert_eq!(bytes(&view).into_iter().collect::<HashSet<_>>().len(), view.element_count());
            }
        }
    }
}
