//! Quantized products, alone or as a graph has fused them.

use super::backend::Portable;
use super::memory::{Buffer, address};
use crate::Result;
use crate::backend::{LinearOperands, Storage};
use crate::fused::Products;
use kukri_kernels::portable::Program;
use kukri_kernels::portable::product::{Call, Member};
use kukri_ops::LinearOp;

pub(super) fn alone(op: &LinearOp) -> Products {
    Products { members: vec![*op], ..Products::default() }
}

impl Portable {
    /// `operands` are those of each member, and `other` is the prologue's.
    pub(super) fn multiply(
        &self,
        products: &Products,
        operands: &[LinearOperands],
        other: Option<&Storage>,
    ) -> Result<()> {
        let (program, used) = self.program(products, operands, other)?;
        // SAFETY: the views lie within their buffers, and the kernels check each id.
        unsafe { self.submit(program, &Vec::from_iter(&used)) }
    }

    /// With the buffers that it uses.
    pub(super) fn program(
        &self,
        products: &Products,
        operands: &[LinearOperands],
        other: Option<&Storage>,
    ) -> Result<(Program, Vec<Buffer>)> {
        let mut used = Vec::new();
        let mut members = Vec::new();
        for (op, operands) in products.members.iter().zip(operands) {
            let weights = self.weights(operands.weight, op.weight.format(), &mut used)?;
            let [bias, residual] = [operands.bias, operands.residual].map(|it| it.map_or(weights.codebook, address));
            members.push(Member { op: *op, weights, bias, residual, y: address(operands.y) });
            let tensors = operands.inputs().into_iter().skip(1).flatten().chain([operands.y]).chain(other);
            used.extend(tensors.map(|tensor| tensor.get::<Buffer>().clone()));
        }
        let (x, &Products { prologue, epsilon, other_byte, .. }) = (address(operands[0].x), products);
        let [ids, other] = [operands[0].ids, other].map(|it| it.map_or(x, address));
        Ok((Call { members, x, ids, prologue, other, other_byte, epsilon }.program(self.gpu, &self.knobs()), used))
    }
}
