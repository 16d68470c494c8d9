//! Quantized weights on a device.

use crate::backend::Storage;
use crate::cpu::zeroed;
use crate::step::Op;
use crate::{DType, Device, Format, Indices, Matrix, Result, Tensor};
use kukri_ops::{LookupOp, WeightView};
use std::{fmt, sync::Arc};

/// An N x K quantized matrix, or a stack of them, on a device. Clones share its memory.
///
/// It is immutable and packed for its device, unless it came from [`crate::Blocks::as_weight`].
#[derive(Clone)]
pub struct Weight {
    pub(crate) device: Device,
    pub(crate) storage: Storage,
    pub(crate) view: WeightView,
    /// See [`Matrix::order`].
    pub(crate) order: Option<Arc<[u32]>>,
}

impl Weight {
    /// Copies `matrix` to the device. Its bits are rearranged for the kernels, never requantized.
    pub fn new(device: &Device, matrix: &Matrix) -> Result<Weight> {
        Weight::stacked(device, matrix, &[])
    }

    /// Cuts the rows of `matrix` into equal matrices along one or two axes, such as `&[experts]`.
    pub fn stacked(device: &Device, matrix: &Matrix, stack: &[usize]) -> Result<Weight> {
        let view = WeightView::packed(matrix.format(), &stacked_shape(matrix, stack)?)?;
        Ok(Weight {
            device: device.clone(),
            storage: device.immediate("loading weights")?.pack(matrix, &view)?,
            view,
            order: matrix.order().map(Arc::from),
        })
    }

    /// Where it is, and where its products run.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// That of the matrix that it was made from.
    pub fn format(&self) -> Format {
        self.view.format()
    }

    /// `[N, K]` of each matrix: outputs, then inputs.
    pub fn shape(&self) -> [usize; 2] {
        [self.view.rows(), self.view.columns()]
    }

    /// The axes in front of `[N, K]`; none for a single matrix.
    pub fn stack(&self) -> &[usize] {
        self.view.stack()
    }

    /// The matrix that this weight was made from, byte for byte, with the rows of a stack one after another.
    pub fn to_matrix(&self) -> Result<Matrix<'static>> {
        let bytes =
            if self.view.raw_offset().is_some() { self.raw_rows() } else { self.device.0.unpack(&self.storage) };
        let matrix = Matrix::new(self.format(), self.view.row_count(), self.view.columns(), bytes?)?;
        Ok(self.order.iter().try_fold(matrix, |matrix, order| matrix.with_order(order))?)
    }

    fn raw_rows(&self) -> Result<Vec<u8>> {
        let (span, row_bytes) = (self.view.byte_span(), self.view.row_bytes());
        let spanned = self.device.download(&self.storage, span.clone())?;
        let mut rows = zeroed(self.view.row_count() * row_bytes)?;
        for (index, row) in rows.chunks_exact_mut(row_bytes).enumerate() {
            row.copy_from_slice(&spanned[self.view.row_span(index).start - span.start..][..row_bytes]);
        }
        Ok(rows)
    }

    /// The exact values, as a tensor of f32: `[N, K]`, behind the stack's axes.
    pub fn dequantize(&self) -> Result<Tensor> {
        self.lookup(None, DType::F32)
    }

    /// The rows that `ids` name, as `[..., K]`. They count through a stack, and an id out of range gives zeros.
    pub fn rows(&self, ids: &Indices, dtype: DType) -> Result<Tensor> {
        self.device.check_holds("the tensor of ids", ids.device())?;
        self.lookup(Some(&ids.0), dtype)
    }

    pub(crate) fn lookup(&self, ids: Option<&Tensor>, dtype: DType) -> Result<Tensor> {
        let (device, ids_view) = (ids.map_or(&self.device, Tensor::device), ids.map(|ids| &ids.view));
        let y = Tensor::unwritten(device, &LookupOp::output_shape(&self.view, ids_view), dtype)?;
        self.write_rows(ids, &y).map(|()| y)
    }

    /// [`Weight::rows`], or with no ids every row, into a contiguous `y`, in its type and on its handle.
    pub fn rows_into(&self, ids: Option<&Indices>, y: &Tensor) -> Result<()> {
        ids.map(|ids| self.device.check_holds("the tensor of ids", ids.device())).transpose()?;
        self.device.check_holds("the output", &y.device)?;
        let shape = LookupOp::output_shape(&self.view, ids.map(|ids| &ids.0.view));
        if y.shape() != shape || !y.is_contiguous() {
            let (actual, needs) = (y.shape().to_vec(), format!("{shape:?}, with no gaps"));
            return Err(kukri_ops::Error::Mismatch { operand: "the output", actual, needs }.into());
        }
        self.write_rows(ids.map(|ids| &ids.0), y)
    }

    fn write_rows(&self, ids: Option<&Tensor>, y: &Tensor) -> Result<()> {
        let op = LookupOp::new(self.view, ids.map(|ids| &ids.view), &y.view)?;
        if op.y.rows == 0 {
            return Ok(());
        }
        y.device.submit(Op::Lookup(op), &[Some(&self.storage), ids.map(|ids| &ids.storage)], &y.storage)
    }
}

/// The shape of `matrix`, cut into a stack.
pub(crate) fn stacked_shape(matrix: &Matrix, stack: &[usize]) -> Result<Vec<usize>> {
    let count = stack.iter().fold(1usize, |count, &len| count.saturating_mul(len));
    if count == 0 || !matrix.rows().is_multiple_of(count) {
        let cause = format!("{} rows do not divide into a stack of {stack:?}; check its axes", matrix.rows());
        return Err(kukri_ops::Error::View(cause).into());
    }
    Ok([stack, &[matrix.rows() / count, matrix.columns()]].concat())
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Weight({}, {:?}, {})", self.format(), self.view.shape(), self.device.id())
    }
}
