//! Operations between a weight's rows and dense ones: dequantization, look-up and quantization.

use crate::{Error, Result, View, View2, WeightView, layer::MAX_ELEMENTS};
use kukri_formats::Format;

/// Writes exact weights, rounded to the type of `y`. Rows count through all of a stack's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LookupOp {
    /// The table.
    pub weight: WeightView,
    /// The i32 numbers of the rows to take, in row-major order; every row where absent. One out of range gives zeros.
    pub ids: Option<View2>,
    /// Contiguous, with K columns.
    pub y: View2,
}

impl LookupOp {
    /// A row for each id, or without ids the whole weight.
    pub fn output_shape(weight: &WeightView, ids: Option<&View>) -> Vec<usize> {
        ids.map_or_else(|| weight.shape(), |ids| [ids.shape(), &[weight.columns()]].concat())
    }

    /// `y` is contiguous, and has [`LookupOp::output_shape`].
    pub fn new(weight: WeightView, ids: Option<&View>, y: &View) -> Result<LookupOp> {
        Ok(LookupOp { weight, ids: ids.map(|ids| ids.merged("the ids")).transpose()?, y: y.merged("the output")? })
    }
}

/// Quantizes each row of `x` into the same row of raw blocks, which do not overlap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuantizeOp {
    /// The values.
    pub x: View,
    /// For each row of `x`, the i32 number of its row in its own matrix instead. One out of range writes nothing.
    pub ids: Option<View>,
    /// Where they go.
    pub blocks: WeightView,
}

impl QuantizeOp {
    /// The formats that every device can write: those of a KV cache.
    pub const FORMATS: [Format; 6] =
        [Format::Q4_0, Format::Q4_1, Format::Q5_0, Format::Q5_1, Format::Q8_0, Format::IQ4_NL];

    /// With no ids.
    pub fn new(x: &View, blocks: WeightView) -> Result<QuantizeOp> {
        QuantizeOp::with_ids(x, None, blocks)
    }

    /// With `ids`, which repeat to the leading axes of `x`, its matrices may have any number of rows.
    pub fn with_ids(x: &View, ids: Option<&View>, blocks: WeightView) -> Result<QuantizeOp> {
        if !QuantizeOp::FORMATS.contains(&blocks.format()) {
            return Err(Error::NoDeviceQuantizer(blocks.format()));
        }
        let (mut shape, axis) = (blocks.shape(), blocks.stack().len());
        if let (Some(_), Some(&rows)) = (ids, x.shape().get(axis)) {
            shape[axis] = rows;
        }
        if x.shape() != shape {
            let needs =
                if ids.is_some() { "give it the blocks' axes and columns" } else { "give values of the blocks' shape" };
            return Err(Error::Stack { operand: "x", actual: x.shape().to_vec(), weight: blocks.shape(), needs });
        }
        if !blocks.is_disjoint() {
            return Err(Error::OverlappingOutput(blocks.strides()[2 - blocks.stack().len()..].to_vec()));
        }
        // Its limits on the sides hold for `x` too.
        WeightView::packed(blocks.format(), &shape)?;
        if x.element_count() > MAX_ELEMENTS {
            return Err(Error::TooLarge {
                what: "the number of values",
                extent: x.element_count(),
                limit: MAX_ELEMENTS,
            });
        }
        let ids = ids.map(|ids| ids.broadcast("the tensor of ids", &shape[..=axis])).transpose()?;
        Ok(QuantizeOp { x: x.clone(), ids, blocks })
    }

    /// As [`WeightView::lens`], for `x`.
    pub fn lens(&self) -> [usize; 3] {
        let [outer, inner, _] = self.blocks.lens();
        [outer, inner, self.x.shape()[self.blocks.stack().len()]]
    }
}
