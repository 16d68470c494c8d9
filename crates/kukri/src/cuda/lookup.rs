//! Exact rows of a weight.

use super::backend::Cuda;
use super::memory::Buffer;
use super::weights::Packed;
use crate::Result;
use crate::backend::Storage;
use kukri_ops::LookupOp;

impl Cuda {
    pub fn look_up(&self, _: &LookupOp, weight: &Storage, _: Option<&Storage>, y: &Storage) -> Result<()> {
        let packed = weight.get::<Packed>();
        let launch = packed.layout.dequantize(packed.rows, packed.columns);
        let buffers = [packed.tiles.address, packed.codebook.address, y.get::<Buffer>().address];
        self.context().function(&launch.kernel)?;
        // SAFETY: the output holds N x K floats.
        self.queue
            .submit([weight, y], 0, |stream, _| unsafe { self.context().launch(&launch, &buffers, stream, false) })
    }
}
