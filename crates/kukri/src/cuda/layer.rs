//! The layer operations.

use super::backend::Cuda;
use super::memory::Buffer;
use crate::fused::chain;
use crate::step::{Fused, Step};
use crate::{Result, backend::Storage};
use kukri_kernels::layer::{Call, rotary};
use kukri_ops::layer::LayerOp;

impl Cuda {
    pub fn run_layer(&self, op: &LayerOp, operands: &[&Storage]) -> Result<()> {
        let call = Call { op: *op, addresses: std::array::from_fn(|slot| operands[slot].get::<Buffer>().address) };
        let plan = call.plan();
        let (kernels, plan, call) = (plan.launches.iter().map(|launch| launch.kernel), &plan, &call);
        let launches = |scratch| plan.launches.iter().zip((0..).map(move |index| call.buffers(plan, index, scratch)));
        // SAFETY: the views lie within their buffers, and ids are checked against their tables.
        unsafe { self.launch_all(kernels, operands.iter().copied(), plan.scratch_bytes(), launches) }
    }
}

/// The steps of chains that [`rotary::launch`] takes.
pub(super) struct Rotary(pub Vec<Vec<Step>>);

impl Fused for Rotary {
    fn run(&self, step: &Step) -> Result<()> {
        let chains = Vec::from_iter(self.0.iter().map(|steps| chain(steps, address)));
        let (launch, buffers) = rotary::launch(&chains).expect("the graph has asked");
        // SAFETY: as for the separate operations.
        unsafe { step.device.as_cuda()?.launch(&launch, &buffers, step.operands()) }
    }
}

/// Zero for a buffer that has no memory yet, and will be as well aligned.
pub(crate) fn address(buffer: &Storage) -> u64 {
    buffer.try_get::<Buffer>().map_or(0, |buffer| buffer.address)
}
