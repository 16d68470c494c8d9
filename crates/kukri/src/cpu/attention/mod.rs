use super::{pool::Turn, simd::Simd};
use crate::{Result, backend::AttentionOperands};
use kukri_ops::AttentionOp;

pub fn run<S: Simd>(_simd: S, _op: &AttentionOp, _operands: &AttentionOperands, _turn: &Turn) -> Result<()> {
    todo!()
}
