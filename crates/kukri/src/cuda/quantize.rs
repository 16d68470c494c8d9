//! Writing raw blocks.

use super::backend::Cuda;
use super::memory::Buffer;
use crate::Result;
use crate::backend::Storage;
use kukri_kernels::quantize;
use kukri_ops::QuantizeOp;

impl Cuda {
    pub fn write_blocks(&self, op: &QuantizeOp, x: &Storage, ids: Option<&Storage>, blocks: &Storage) -> Result<()> {
        let operands = [x, blocks, ids.unwrap_or(x)];
        let buffers = operands.map(|storage| storage.get::<Buffer>().address);
        let launch = quantize::launch(op, [buffers[0], buffers[1]], true);
        // SAFETY: the views lie within their buffers.
        unsafe { self.launch(&launch, &buffers, operands) }
    }
}
