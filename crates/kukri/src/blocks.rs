//! Quantized rows on a device, in the layout of a file.

use crate::step::Op;
use crate::weight::stacked_shape;
use crate::{Device, Error, Format, Matrix, Result, Tensor, Weight};
use kukri_ops::{QuantizeOp, WeightView};
use std::{fmt, ops::Range};

/// Rows of raw blocks, as `[N, K]` with up to two axes in front, at any strides. Clones and views share its memory.
///
/// Unlike a packed [`Weight`] it can be written to, as a quantized KV cache is, and can be the caller's own memory.
#[derive(Clone)]
pub struct Blocks(pub(crate) Weight);

impl Blocks {
    /// Copies `matrix` to the device as it is, with its rows cut into the axes of `stack`.
    pub fn new(device: &Device, matrix: &Matrix, stack: &[usize]) -> Result<Blocks> {
        if matrix.order().is_some() {
            return Err(kukri_ops::Error::View("raw blocks have no order of columns; use Weight::new".into()).into());
        }
        let view = WeightView::contiguous(matrix.format(), &stacked_shape(matrix, stack)?)?;
        Ok(Blocks(Weight { device: device.clone(), storage: device.0.upload(matrix.bytes())?, view, order: None }))
    }

    /// Blocks whose bytes are all zero.
    pub fn zeros(device: &Device, format: Format, shape: &[usize]) -> Result<Blocks> {
        let view = WeightView::contiguous(format, shape)?;
        let storage = device.allocate(view.byte_span().end)?;
        device.submit(Op::Clear, &[], &storage)?;
        Ok(Blocks(Weight { device: device.clone(), storage, view, order: None }))
    }

    /// In values, not bytes.
    pub fn shape(&self) -> Vec<usize> {
        self.0.view.shape()
    }

    /// The distance between neighbours along each axis but the last, in bytes.
    pub fn strides(&self) -> Vec<usize> {
        self.0.view.strides()[2 - self.0.stack().len()..].to_vec()
    }

    /// Any view between the first and the last byte, starting `offset` bytes after the first.
    pub fn as_strided(&self, shape: &[usize], strides: &[usize], offset: usize) -> Result<Blocks> {
        let span = self.0.view.byte_span();
        let view = WeightView::raw(self.0.format(), shape, strides, span.start.saturating_add(offset))?;
        if view.byte_span().end > span.end {
            let cause = format!(
                "shape {shape:?} with strides {strides:?} at offset {offset} reaches past blocks of {:?}; check them",
                self.shape()
            );
            return Err(kukri_ops::Error::View(cause).into());
        }
        Ok(Blocks(Weight { view, ..self.0.clone() }))
    }

    /// A view of `range` along one axis but the last.
    pub fn narrow(&self, axis: usize, range: Range<usize>) -> Result<Blocks> {
        let (mut shape, strides) = (self.shape(), self.strides());
        if axis >= strides.len() || range.start > range.end || range.end > shape[axis] {
            let cause = format!("{range:?} of axis {axis} is no run of whole rows in {shape:?}; check the range");
            return Err(kukri_ops::Error::View(cause).into());
        }
        shape[axis] = range.len();
        self.as_strided(&shape, &strides, range.start * strides[axis])
    }

    /// These blocks as an operand, with no copy. Each operation reads what they hold when it runs.
    pub fn as_weight(&self) -> &Weight {
        &self.0
    }

    /// A packed copy, made on the device, which multiplies faster.
    pub fn pack(&self) -> Result<Weight> {
        let Weight { device, storage, view, .. } = &self.0;
        let packed = WeightView::packed(view.format(), &view.shape())?;
        Ok(Weight {
            storage: device.immediate("packing weights")?.pack_blocks(storage.settled()?, view)?,
            view: packed,
            ..self.0.clone()
        })
    }

    /// Queues the quantization of `x`, which has the same shape, into these blocks, on the device of `x`.
    ///
    /// A block with a value that is not finite, or too large for its scale, gets weights that are not finite.
    pub fn quantize_from(&self, x: &Tensor) -> Result<()> {
        self.write(x, None)
    }

    /// Replaces all the rows, which must lie with no gaps, after the work that is already queued.
    pub fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        let Weight { device, storage, view, .. } = &self.0;
        let (span, expected) = (view.byte_span(), view.row_count() * view.row_bytes());
        if span.len() != expected {
            return Err(
                kukri_ops::Error::View("these blocks have gaps; write to those that they came from".into()).into()
            );
        }
        if bytes.len() != expected {
            return Err(Error::DataLength { shape: view.shape(), expected, actual: bytes.len() });
        }
        device.immediate("writing blocks")?.overwrite(storage.settled()?, span.start, bytes)
    }

    pub(crate) fn write(&self, x: &Tensor, ids: Option<&Tensor>) -> Result<()> {
        self.0.device.check_holds("x", &x.device)?;
        let op = QuantizeOp::with_ids(&x.view, ids.map(|ids| &ids.view), self.0.view)?;
        if op.x.element_count() == 0 {
            return Ok(());
        }
        x.device.submit(Op::Quantize(op), &[Some(&x.storage), ids.map(|ids| &ids.storage)], &self.0.storage)
    }
}

impl fmt::Debug for Blocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blocks({}, {:?}, {})", self.0.format(), self.shape(), self.0.device.id())
    }
}
