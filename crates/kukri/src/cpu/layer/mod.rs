use super::{pool::Turn, simd::Simd};
use crate::{Result, backend::Storage};
use kukri_ops::layer::LayerOp;

pub fn run<S: Simd>(_simd: S, op: &LayerOp, _operands: &[&Storage], _turn: &Turn) -> Result<()> {
    match *op {}
}
