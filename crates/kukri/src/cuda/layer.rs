use super::backend::Cuda;
use crate::{Result, backend::Storage};
use kukri_ops::layer::LayerOp;

impl Cuda {
    pub fn run_layer(&self, op: &LayerOp, _operands: &[&Storage]) -> Result<()> {
        match *op {}
    }
}
