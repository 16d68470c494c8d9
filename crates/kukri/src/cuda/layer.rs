//! The layer operations.

use super::backend::Cuda;
use super::memory::Buffer;
use crate::{Result, backend::Storage};
use kukri_kernels::layer::Call;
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
