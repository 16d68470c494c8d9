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
        let (context, problem @ Problem { caches, group, queries, keys, .. }) = (self.context(), call.problem);
        let (gpu, digest) = (context.gpu(self.kernels)?, [caches, group, queries, keys].map(u64::from));
        let plan = context.attention_plans.get_or_insert(digest, (problem, self.kernels), || problem.plan(&gpu));
        // SAFETY: the plan is the planner's own.
        unsafe { self.attend_as_planned(&call, &plan, operands) }
    }

    /// # Safety
    /// `call` describes `operands`, and `plan` has one of its problem's tiles.
    unsafe fn attend_as_planned(&self, call: &Call, plan: &Plan, operands: &AttentionOperands) -> Result<()> {
        // SAFETY: the caller's promise.
        let shared = self.surveys.as_ref().map(|surveys| unsafe { surveys.summaries(self, call, plan, operands) });
        let shared = shared.transpose()?.flatten();
        let used = operands.inputs().into_iter().flatten().chain([operands.y]).chain(&shared);
        let (kernels, alone) = (call.kernels(plan), |launch| (launch, [0; 0]));
        // SAFETY: the views lie within their buffers.
        unsafe {
            match shared.as_ref().map(super::address) {
                Some(summaries) => self.launch_all(kernels, used, call.partial_bytes(plan), |scratch| {
                    call.after_survey(plan, scratch, summaries).map(alone)
                }),
                None => {
                    self.launch_all(kernels, used, call.scratch_bytes(plan), |at| call.launches(plan, at).map(alone))
                }
            }
        }
    }
}

impl Attention<'_> {
    /// [`Attention::apply_into`] with a plan of the caller's choice, for measuring the planner's alternatives.
    ///
    /// # Safety
    /// There is an output, and `choose` makes its plan from one of [`Problem::tiles`] for this GPU, and few splits.
    pub unsafe fn apply_with_plan(&self, q: &Tensor, y: &Tensor, choose: impl FnOnce(&Problem) -> Plan) -> Result<()> {
        let (op, operands) = self.validate(q, y)?;
        q.device.immediate("attention with its own plan")?;
        let (cuda, call) = (q.device.as_cuda()?, call(&op, &operands));
        // SAFETY: the caller's promise.
        unsafe { cuda.attend_as_planned(&call, &choose(&call.problem), &operands) }
    }
}
