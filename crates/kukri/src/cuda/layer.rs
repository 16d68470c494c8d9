//! The layer operations.

use super::backend::Cuda;
use super::memory::Buffer;
use crate::{Device, Result, backend::Storage};
use kukri_kernels::layer::{Call, rotary};
use kukri_ops::layer::LayerOp;

impl Cuda {
    pub fn run_layer(&self, op: &LayerOp, operands: &[&Storage]) -> Result<()> {
        let call = Call { op: *op, addresses: std::array::from_fn(|slot| operands[slot].get::<Buffer>().address) };
        let plan = call.plan();
        // Compile before taking the queue, so that other threads go on.
        for launch in &plan.launches {
            self.context().function(&launch.kernel)?;
        }
        self.queue.submit(operands.iter().copied(), plan.scratch_bytes(), |stream, scratch| {
            plan.launches.iter().enumerate().try_for_each(|(index, launch)| {
                // SAFETY: the views lie within their buffers, ids are checked against their tables, and each kernel
                // waits for the previous one before it reads or writes.
                unsafe { self.context().launch(launch, &call.buffers(&plan, index, scratch), stream, self.dependent) }
            })
        })
    }
}

impl Device {
    /// Runs chains that [`rotary::launch`] takes, whose buffers are among `operands`.
    pub(crate) fn run_chains<'a>(
        &self,
        chains: &[rotary::Chain],
        operands: impl IntoIterator<Item = &'a Storage>,
    ) -> Result<()> {
        let (cuda, (launch, buffers)) = (self.as_cuda()?, rotary::launch(chains).expect("the caller has asked"));
        cuda.context().function(&launch.kernel)?;
        // SAFETY: as for the separate operations.
        let launch = |stream, _| unsafe { cuda.context().launch(&launch, &buffers, stream, cuda.dependent) };
        cuda.queue.submit(operands, 0, launch)
    }
}

/// Zero for a buffer that has no memory yet, and will be as well aligned.
pub(crate) fn address(buffer: &Storage) -> u64 {
    buffer.try_get::<Buffer>().map_or(0, |buffer| buffer.address)
}
