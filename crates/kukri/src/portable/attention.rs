//! Attention.

use super::backend::Portable;
use super::memory::address;
use crate::Result;
use crate::backend::AttentionOperands;
use kukri_kernels::attention::Addresses;
use kukri_kernels::portable::attention;
use kukri_ops::AttentionOp;

impl Portable {
    pub(super) fn attend(&self, op: &AttentionOp, operands: &AttentionOperands) -> Result<()> {
        let [q, k, v, mask, sinks, key_lengths, query_lengths] =
            operands.inputs().map(|input| address(input.unwrap_or(operands.q)));
        let addresses = Addresses { q, k, v, mask, sinks, key_lengths, query_lengths, y: address(operands.y) };
        let program = attention::program(op, addresses, self.gpu, &self.knobs());
        // SAFETY: the views lie within their buffers, and the kernels clamp the lengths.
        unsafe { self.submit_on(program, operands.inputs().into_iter().flatten().chain([operands.y])) }
    }
}
