//! Writing raw blocks.

use super::backend::Cuda;
use super::memory::Buffer;
use crate::Result;
use crate::backend::Storage;
use kukri_kernels::quantize;
use kukri_ops::QuantizeOp;

impl Cuda {
    pub fn write_blocks(&self, op: &QuantizeOp, x: &Storage, blocks: &Storage) -> Result<()> {
        let buffers = [x, blocks].map(|storage| storage.get::<Buffer>().address);
        let launch = quantize::launch(op, buffers, true);
        // Compile before taking the queue, so that other threads go on.
        self.context().function(&launch.kernel)?;
        self.queue.submit([x, blocks], 0, |stream, _| {
            // SAFETY: the views lie within their buffers, and the kernel waits for the previous one before it reads.
            unsafe { self.context().launch(&launch, &buffers, stream, self.dependent) }
        })
    }
}
