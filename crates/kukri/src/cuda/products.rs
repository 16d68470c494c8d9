//! Products that a graph has fused.

use super::backend::{Cuda, call};
use super::memory::Buffer;
use super::weights::Packed;
use crate::Result;
use crate::backend::Storage;
use crate::fused::Products;
use crate::step::Step;
use kukri_kernels::linear::{Addresses, Ahead, Bundle, Call, Fusion, Gate, Gpu};
use kukri_ops::LinearOp;

impl Products {
    fn fusion(&self, step: &Step) -> Fusion {
        let other = step.inputs[Products::OTHER].as_ref().map_or(0, |other| other.get::<Buffer>().address);
        let gate = self.gate.map(|activation| {
            let up = step.input(Products::UP).get::<Packed>();
            Gate { activation, up: up.tiles.address, gain: up.gain }
        });
        let (prologue, epsilon) = (self.prologue, self.epsilon);
        Fusion {
            prologue,
            other: other + self.other_byte as u64,
            epsilon,
            gate,
            ahead: Ahead::default(),
            has_ids: self.has_ids,
            first_row: self.first_row as u32,
            among_others: true,
        }
    }

    fn ahead(&self, gpu: &Gpu) -> Ahead {
        let weights = self.ahead.iter().map(Storage::get::<Packed>);
        let chunks = weights.clone().map(Packed::chunks).max().unwrap_or(1);
        Ahead::new(&Vec::from_iter(weights.map(|it| (it.tiles.address, it.tiles.bytes as u64))), chunks, gpu)
    }
}

/// For questions about a product whose buffers have no memory yet.
fn unplaced(op: &LinearOp, weight: &Packed) -> Call {
    Call { op: *op, gain: weight.gain, addresses: Addresses::default(), fusion: Fusion::default() }
}

impl Cuda {
    /// Whether one kernel can multiply the same tokens by both weights, as a [`Gate`].
    pub fn has_gate(&self, op: &LinearOp, weights: [&Storage; 2]) -> bool {
        let [gate, up] = weights.map(Storage::get::<Packed>);
        let call = unplaced(op, gate);
        let suits = |gpu| match call.groups() {
            Some(groups) => groups.can_gate(&gpu),
            None => op.is_plain() && call.problem().can_gate(&gpu),
        };
        gate.order.is_none() && up.order.is_none() && self.context().gpu(self.kernels).is_ok_and(suits)
    }

    /// Whether a step is one kernel, which reads its experts' ids itself.
    pub fn has_direct_jobs(&self, products: &Products, step: &Step) -> bool {
        let groups = unplaced(&products.members[0], Products::operands(step, 0).weight.get()).groups();
        groups.is_some_and(|groups| self.context().gpu(self.kernels).is_ok_and(|gpu| groups.has_direct_jobs(&gpu)))
    }

    pub fn run_products(&self, products: &Products, step: &Step) -> Result<()> {
        let (fusion, context) = (products.fusion(step), self.context());
        let (mut calls, mut handles) = (Vec::new(), Vec::new());
        for (member, op) in products.members.iter().enumerate() {
            let operands = Products::operands(step, member);
            calls.extend(Call { fusion, ..call(op, &operands) }.pieces());
            handles.resize(calls.len(), self.suited_to(operands.weight.get::<Packed>().has_low_rank.get().copied()));
        }
        let joint = Bundle(&calls).question().map(|question| self.answer(question)).transpose()?;
        let joint = joint.filter(|plans| !plans.is_empty());
        let last_launch = if joint.is_some() { 0 } else { calls.len() - 1 };
        let ahead = products.ahead(&context.gpu(self.kernels)?);
        calls[last_launch..].iter_mut().for_each(|call| call.fusion.ahead = ahead);

        let apart = || calls.iter().zip(&handles).map(|(call, handle)| handle.plan(call)).collect();
        let (bundle, is_joint, plans) = (Bundle(&calls), joint.is_some(), joint.map_or_else(apart, Ok)?);
        let launches = |scratch| match is_joint {
            true => bundle.joint_launches(&plans, scratch),
            false => bundle.launches(&plans, scratch),
        };
        // Listing the kernels costs as much as launching them, and a graph's rehearsal has compiled them all.
        let kernels = self.queue.rehearses.then(|| launches(0)).into_iter().flatten().map(|it| it.kernel);
        let used = step.operands().chain(&products.ahead);
        let launches = |scratch| launches(scratch).into_iter().map(|launch| (launch, [0; 0]));
        // SAFETY: the views lie within their buffers, each plan is the planner's own, and none takes buffers.
        unsafe { self.launch_all(kernels, used, bundle.scratch_bytes(&plans), launches) }
    }
}
