//! Products on raw blocks.

use super::backend::Cuda;
use crate::Result;
use crate::backend::LinearOperands;
use kukri_ops::LinearOp;

impl Cuda {
    pub fn multiply_blocks(&self, _: &LinearOp, _: &LinearOperands) -> Result<()> {
        todo!()
    }
}
