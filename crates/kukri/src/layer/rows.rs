//! Moving the rows that ids name. The host never reads the ids.

use super::{IDS, run, written};
use crate::{Blocks, Indices, Result, Tensor};
use kukri_ops::layer::LayerOp;

/// The rows of a table of `[N, K]`, in the shape of `ids` with K last. An id out of range gives zeros.
///
/// A table of `[..., N, K]` takes ids of `[..., n]`, each of which counts within its own matrix.
pub fn gather(table: &Tensor, ids: &Indices) -> Result<Tensor> {
    written(table, &LayerOp::gathered_shape(&table.view, &ids.0.view), |y| gather_into(table, ids, y))
}

/// [`gather`], into `y`.
pub fn gather_into(table: &Tensor, ids: &Indices, y: &Tensor) -> Result<()> {
    run(&LayerOp::gather(&table.view, &ids.0.view, &y.view)?, &[("the table", Some(table)), (IDS, Some(&ids.0))], y)
}

/// Writes each row of `x`, which is `[..., n, K]`, to the row that its id names in a table of `[..., N, K]`.
///
/// The ids repeat to `[..., n]`. One out of range writes nothing. A row that is named twice gets a mix of the two.
pub fn scatter(x: &Tensor, ids: &Indices, table: &Tensor) -> Result<()> {
    run(&LayerOp::scatter(&x.view, &ids.0.view, &table.view)?, &[("x", Some(x)), (IDS, Some(&ids.0))], table)
}

/// [`scatter`] into blocks with as many axes as `x`, by the quantizers of [`Blocks::quantize_from`].
pub fn scatter_blocks(x: &Tensor, ids: &Indices, blocks: &Blocks) -> Result<()> {
    x.device.check_holds(IDS, ids.device())?;
    blocks.write(x, Some(&ids.0))
}
