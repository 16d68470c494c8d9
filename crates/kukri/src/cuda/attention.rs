use super::backend::Cuda;
use crate::{Result, backend::AttentionOperands};
use kukri_ops::AttentionOp;

impl Cuda {
    pub fn attend(&self, _op: &AttentionOp, _operands: &AttentionOperands) -> Result<()> {
        todo!()
    }
}
