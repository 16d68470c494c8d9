//! One operation with its operands: what every public call comes to, whether it runs at once or joins a graph.

use crate::backend::{AttentionOperands, GemmOperands, LinearOperands, Storage};
use crate::fused::Products;
use crate::graph::tape;
use crate::{Device, Result};
use kukri_ops::{AttentionOp, LinearOp, LookupOp, QuantizeOp, blas::GemmOp, layer::DeltaOp, layer::LayerOp};
use std::sync::Arc;

#[derive(Clone)]
pub(crate) struct Step {
    /// The handle that it runs on.
    pub device: Device,
    pub op: Op,
    /// In the order that `op` documents.
    pub inputs: Vec<Option<Storage>>,
    /// They may be read too, or written only in part.
    pub outputs: Vec<Storage>,
}

#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "a box would cost every call an allocation")]
pub(crate) enum Op {
    Clear,
    /// Of the weight and the ids.
    Lookup(LookupOp),
    /// Of `x` and the ids.
    Quantize(QuantizeOp),
    /// Of the inputs of [`LinearOperands`].
    Linear(LinearOp),
    /// Of the inputs of [`AttentionOperands`].
    Attention(AttentionOp),
    /// Of [`LayerOp::inputs`], with the output in the place of one that is absent.
    Layer(LayerOp),
    /// Of [`DeltaOp::inputs`].
    Delta(DeltaOp),
    /// Of the inputs of [`GemmOperands`].
    Gemm(GemmOp),
    Products(Products),
    Fused(Arc<dyn Fused>),
}

/// Several steps that a graph made into one.
pub(crate) trait Fused: Send + Sync {
    fn run(&self, step: &Step) -> Result<()>;
}

impl Device {
    /// Runs a validated operation that has some output, or adds it to the graph that this thread is recording.
    pub(crate) fn submit(&self, op: Op, inputs: &[Option<&Storage>], output: &Storage) -> Result<()> {
        self.submit_several(op, inputs, &[output])
    }

    pub(crate) fn submit_several(&self, op: Op, inputs: &[Option<&Storage>], outputs: &[&Storage]) -> Result<()> {
        let inputs = inputs.iter().map(|input| input.cloned()).collect();
        let step = Step { device: self.clone(), op, inputs, outputs: outputs.iter().copied().cloned().collect() };
        if tape::is_recording(self) {
            return tape::push(step);
        }
        step.operands().try_for_each(|operand| operand.settled().map(drop))?;
        step.run()
    }
}

impl Step {
    pub fn operands(&self) -> impl Iterator<Item = &Storage> {
        self.inputs.iter().flatten().chain(&self.outputs)
    }

    /// An input that the operation always has.
    pub fn input(&self, slot: usize) -> &Storage {
        self.inputs[slot].as_ref().expect("the operation has this input")
    }

    pub fn run(&self) -> Result<()> {
        let (backend, y) = (&self.device.0, &self.outputs[0]);
        let optional = |slot: usize| self.inputs[slot].as_ref();
        match &self.op {
            Op::Clear => backend.clear(y),
            Op::Lookup(op) => backend.lookup(op, self.input(0), optional(1), y),
            Op::Quantize(op) => backend.quantize(op, self.input(0), optional(1), y),
            Op::Linear(op) => backend.linear(op, &LinearOperands::new(&self.inputs, y)),
            Op::Attention(op) => {
                let [q, k, v] = [0, 1, 2].map(|slot| self.input(slot));
                let [mask, sinks, key_lengths, query_lengths] = [3, 4, 5, 6].map(optional);
                backend.attention(op, &AttentionOperands { q, k, v, mask, sinks, key_lengths, query_lengths, y })
            }
            Op::Layer(op) => {
                let inputs = self.inputs.iter().map(|input| input.as_ref().unwrap_or(y));
                backend.layer(op, &inputs.chain([y]).collect::<Vec<_>>())
            }
            Op::Delta(op) => {
                let mut operands = self.operands();
                backend.delta_rule(op, [(); 8].map(|()| operands.next().expect("the rule has eight operands")))
            }
            Op::Gemm(op) => {
                let [a, b, bias] = [0, 1, 2].map(|slot| self.input(slot));
                backend.gemm(op, &GemmOperands { a, b, bias, c: y })
            }
            Op::Products(products) => backend.products(products, self),
            Op::Fused(fused) => fused.run(self),
        }
    }
}
