//! Attention on a GPU.

use super::backend::Cuda;
use super::memory::Buffer;
use crate::backend::{AttentionOperands, Storage};
use crate::{Attention, Result, Tensor};
use kukri_kernels::attention::{Addresses, Call, Plan, Problem};
use kukri_ops::AttentionOp;

fn call(op: &AttentionOp, operands: &AttentionOperands) -> Call {
    let address = |storage: &Storage| storage.get::<Buffer>().address;
    let AttentionOperands { q, k, v, mask, sinks, key_lengths, query_lengths, y } = *operands;
    let [q, k, v, y] = [q, k, v, y].map(address);
    let [mask, sinks, key_lengths, query_lengths] =
        [mask, sinks, key_lengths, query_lengths].map(|it| it.map_or(0, address));
    Call::new(*op, Addresses { q, k, v, mask, sinks, key_lengths, query_lengths, y })
}

impl Cuda {
    pub fn attend(&self, op: &AttentionOp, operands: &AttentionOperands) -> Result<()> {
        let call = call(op, operands);
        let plan = call.problem.plan(&self.context().gpu(self.kernels)?);
        // SAFETY: the plan is the planner's own.
        unsafe { self.attend_as_planned(&call, &plan, operands) }
    }

    /// # Safety
    /// `call` describes `operands`, and `plan` has one of its problem's tiles.
    unsafe fn attend_as_planned(&self, call: &Call, plan: &Plan, operands: &AttentionOperands) -> Result<()> {
        // Compile before taking the queue, so that other threads go on.
        for kernel in call.kernels(plan) {
            self.context().function(&kernel)?;
        }
        let AttentionOperands { q, k, v, mask, sinks, key_lengths, query_lengths, y } = *operands;
        let used = [q, k, v, y].into_iter().chain([mask, sinks, key_lengths, query_lengths].into_iter().flatten());
        self.queue.submit(used, call.scratch_bytes(plan), |stream, scratch| {
            // SAFETY: the views lie within their buffers, and each kernel waits for the previous one before it reads.
            let launch = |launch| unsafe { self.context().launch(&launch, &[], stream, self.dependent) };
            call.launches(plan, scratch).try_for_each(launch)
        })
    }
}

impl Attention<'_> {
    /// [`Attention::apply_into`] with a plan of the caller's choice, for measuring the planner's alternatives.
    ///
    /// # Safety
    /// There is an output, and `choose` makes its plan from one of [`Problem::tiles`] for this GPU, and few splits.
    pub unsafe fn apply_with_plan(&self, q: &Tensor, y: &Tensor, choose: impl FnOnce(&Problem) -> Plan) -> Result<()> {
        let (op, operands) = self.validate(q, y)?;
        let (cuda, call) = (q.device.as_cuda()?, call(&op, &operands));
        // SAFETY: the caller's promise.
        unsafe { cuda.attend_as_planned(&call, &choose(&call.problem), &operands) }
    }
}
