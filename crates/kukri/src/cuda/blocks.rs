//! Products on raw blocks, and blocks and ids in the caller's own memory.

use super::backend::{Cuda, addresses};
use super::memory::Buffer;
use super::weights::codebook;
use crate::backend::LinearOperands;
use crate::{Blocks, Device, Format, Indices, Result};
use kukri_kernels::linear::raw::RawCall;
use kukri_ops::LinearOp;

impl Cuda {
    pub fn multiply_blocks(&self, op: &LinearOp, operands: &LinearOperands) -> Result<()> {
        let (words, weight) = operands.weight.get::<Buffer>().words(&op.weight)?;
        let codebook = codebook(&self.queue.stream, weight.format())?;
        let raw = RawCall::new(&LinearOp { weight, ..*op }, addresses(words, codebook, operands));
        if !raw.reads_in_place() {
            return self.multiply_runs(&raw, operands);
        }
        let gpu = self.context().gpu(self.kernels)?;
        // SAFETY: each plan is made for its piece, and for the blocks among these operands.
        raw.call.pieces().iter().try_for_each(|piece| unsafe { self.run(piece, &raw.plan(piece, &gpu), operands) })
    }

    /// All the runs go in one submission, since the scratch belongs to nobody between two.
    fn multiply_runs(&self, raw: &RawCall, operands: &LinearOperands) -> Result<()> {
        // Plan and compile before taking the queue, so that other threads go on. No plan depends on the scratch.
        let (context, mut plans, mut product_bytes) = (self.context(), Vec::new(), 0);
        for run in raw.runs(0) {
            context.function(&run.pack.kernel)?;
            for piece in run.call.pieces() {
                let plan = self.plan(&piece)?;
                piece.kernels(&plan).try_for_each(|kernel| context.function(&kernel).map(drop))?;
                product_bytes = piece.scratch_bytes(&plan).max(product_bytes);
                plans.push(plan);
            }
        }
        let LinearOperands { weight, x, ids, bias, residual, y } = *operands;
        let (weight_bytes, mut plans) = (raw.weight_scratch_bytes(), plans.iter());
        let used = [weight, x, y].into_iter().chain(ids).chain(bias).chain(residual);
        self.queue.submit(used, weight_bytes + product_bytes, |stream, scratch| {
            // SAFETY: the views lie within their buffers. Packing waits for the whole of the product before it, and
            // a surveyed product waits for the packing before it reads its weights.
            raw.runs(scratch).try_for_each(|run| unsafe {
                context.clear_reach(run.buffers[2], stream)?;
                context.launch(&run.pack, &run.buffers, stream, false)?;
                for (piece, plan) in run.call.pieces().iter().zip(&mut plans) {
                    let buffers = [piece.addresses.weights, piece.addresses.codebook];
                    for launch in piece.launches(plan, scratch + weight_bytes as u64) {
                        context.launch(&launch, &buffers, stream, self.dependent)?;
                    }
                }
                Ok(())
            })
        })
    }
}

impl Blocks {
    /// A view of the caller's GPU memory, with a stride in bytes for each axis but the last. Kukri never frees it.
    ///
    /// The address and the strides need no alignment.
    ///
    /// # Safety
    /// All that the view spans is memory of this GPU, and outlives the blocks and the work queued on them. It
    /// overlaps no output of that work that was wrapped separately, nor, where it is written, any input.
    pub unsafe fn from_cuda_pointer(
        device: &Device,
        address: u64,
        format: Format,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Blocks> {
        device.as_cuda()?;
        // SAFETY: the caller's promise.
        unsafe { Blocks::from_pointer(device, address, format, shape, strides) }
    }
}

impl Indices {
    /// A view of the caller's i32 on the GPU, with strides in elements. Kukri never frees it.
    ///
    /// # Safety
    /// As for [`crate::Tensor::from_cuda_pointer`].
    pub unsafe fn from_cuda_pointer(
        device: &Device,
        address: u64,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Indices> {
        device.as_cuda()?;
        // SAFETY: the caller's promise.
        unsafe { Indices::from_pointer(device, address, shape, strides) }
    }
}
