//! Long prompts on raw blocks, as a dense product on their values.

use crate::blas::Gemm;
use crate::transposed::scratch_bytes;
use crate::{DType, Linear, Precision, Result, Tensor};
use kukri_ops::LinearOp;

/// On an H100, what cuBLASLt saves at this length outweighs writing halves in the place of packed tiles.
const LEAST_TOKENS: usize = 4096;

/// Only bf16 holds weights of any size. The values would stay with a recording, so this is for callers' allocators.
pub(crate) fn suits(op: &LinearOp, x: &Tensor, y: &Tensor) -> bool {
    let is_aligned = |tensor: &Tensor| tensor.cuda_pointer().is_ok_and(|address| address.is_multiple_of(16));
    op.weight.raw_offset().is_some()
        && op.products() * op.m() >= kukri_kernels::linear::raw::knob(7, LEAST_TOKENS as u32) as usize // KNOB
        && op.weight.stack().is_empty()
        && (op.options.precision, op.options.activation, op.residual) == (Precision::Fast, None, None)
        && op.bias.is_none_or(|bias| bias.dtype == DType::Bf16)
        && (op.n() | op.k()).is_multiple_of(8)
        && op.n() * op.k() * DType::Bf16.size() <= scratch_bytes(x.device.id())
        && [x, y].into_iter().all(|it| it.dtype() == DType::Bf16 && it.is_contiguous() && is_aligned(it))
        && x.device.as_cuda().is_ok_and(|cuda| cuda.can_expand())
}

impl Linear<'_> {
    pub(crate) fn apply_expanded(&self, x: &Tensor, y: &Tensor) -> Result<()> {
        let values = self.weight.with_handle(&x.device)?.lookup(None, DType::Bf16)?;
        self.bias.into_iter().fold(Gemm::new(), Gemm::bias).apply_into(x, &values.transpose(0, 1)?, y)
    }
}
