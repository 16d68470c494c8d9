//! What a device must provide. Callers have validated every operand.

use crate::fused::Products;
use crate::step::{Fused, Step};
use crate::{Ceilings, DeviceId, DeviceInfo, Matrix, Result};
use kukri_ops::{
    AttentionOp, LinearOp, LookupOp, QuantizeOp, WeightView, blas::GemmOp, layer::DeltaOp, layer::LayerOp,
};
use std::ops::{DerefMut, Range};
use std::{any::Any, sync::Arc, time::Duration};

pub(crate) use crate::storage::Storage;

/// Memory of the host's that a backend copies to quickly.
pub(crate) type HostMemory = Box<dyn DerefMut<Target = [f32]> + Send + Sync>;

/// The memory behind the views of a [`LinearOp`].
///
/// Y may share a buffer with the others, but overlaps only the residual, and then element for element.
pub(crate) struct LinearOperands<'a> {
    /// What [`Backend::pack`] made, or the buffer of raw blocks.
    pub weight: &'a Storage,
    pub x: &'a Storage,
    pub ids: Option<&'a Storage>,
    pub bias: Option<&'a Storage>,
    pub residual: Option<&'a Storage>,
    pub y: &'a Storage,
}

impl<'a> LinearOperands<'a> {
    pub const INPUTS: usize = 5;

    /// From a list that starts as [`LinearOperands::inputs`] does.
    pub fn new(inputs: &'a [Option<Storage>], y: &'a Storage) -> Self {
        let [weight, x] = [0, 1].map(|slot| inputs[slot].as_ref().expect("every product has these"));
        let [ids, bias, residual] = [2, 3, 4].map(|slot| inputs[slot].as_ref());
        LinearOperands { weight, x, ids, bias, residual, y }
    }

    pub fn inputs(&self) -> [Option<&'a Storage>; LinearOperands::INPUTS] {
        [Some(self.weight), Some(self.x), self.ids, self.bias, self.residual]
    }
}

/// The memory behind the views of an [`AttentionOp`]. Y may share a buffer with the others, but overlaps none.
pub(crate) struct AttentionOperands<'a> {
    pub q: &'a Storage,
    pub k: &'a Storage,
    pub v: &'a Storage,
    pub mask: Option<&'a Storage>,
    pub sinks: Option<&'a Storage>,
    pub key_lengths: Option<&'a Storage>,
    pub query_lengths: Option<&'a Storage>,
    pub y: &'a Storage,
}

impl<'a> AttentionOperands<'a> {
    pub fn inputs(&self) -> [Option<&'a Storage>; 7] {
        [Some(self.q), Some(self.k), Some(self.v), self.mask, self.sinks, self.key_lengths, self.query_lengths]
    }
}

/// The memory behind the views of a [`GemmOp`]. C may share a buffer with the others, but overlaps none.
pub(crate) struct GemmOperands<'a> {
    pub a: &'a Storage,
    pub b: &'a Storage,
    /// Any buffer, where there is no bias.
    pub bias: &'a Storage,
    pub c: &'a Storage,
}

pub(crate) trait Backend: Any + Send + Sync {
    fn id(&self) -> DeviceId;
    fn info(&self) -> Result<DeviceInfo>;
    fn free_memory(&self) -> Result<u64>;

    /// The most bytes in one buffer.
    fn buffer_limit(&self) -> usize {
        usize::MAX
    }
    /// A buffer whose contents the caller will overwrite.
    fn allocate(&self, bytes: usize) -> Result<Storage>;
    /// Fills a buffer with zeros.
    fn clear(&self, buffer: &Storage) -> Result<()>;
    fn upload(&self, bytes: &[u8]) -> Result<Storage>;
    /// Copies the bytes of a buffer from `offset` on, once the queue has reached this point.
    fn download(&self, buffer: &Storage, offset: usize, into: &mut [u8]) -> Result<()>;
    fn host_memory(&self, values: usize) -> Result<HostMemory>;
    /// Replaces the bytes of a buffer from `offset` on, in the order of the queue.
    fn overwrite(&self, buffer: &Storage, offset: usize, bytes: &[u8]) -> Result<()>;
    /// Sets some bytes of a buffer, in the order of the queue.
    fn fill(&self, buffer: &Storage, bytes: Range<usize>, value: u8) -> Result<()> {
        let run = [value; 1 << 16];
        let end = bytes.end;
        bytes.step_by(run.len()).try_for_each(|at| self.overwrite(buffer, at, &run[..run.len().min(end - at)]))
    }

    /// Copies a matrix into the layout that this backend's kernels read, as the stack that `view` makes of its rows.
    fn pack(&self, matrix: &Matrix, view: &WeightView) -> Result<Storage>;
    /// The same for raw blocks on this device.
    fn pack_blocks(&self, buffer: &Storage, view: &WeightView) -> Result<Storage>;
    /// The bytes that [`Backend::pack_over`] may take up, from the first of these contiguous blocks on.
    fn packing_room(&self, view: &WeightView) -> usize {
        view.byte_span().len()
    }
    /// As [`Backend::pack_blocks`], but the result may take the place of the blocks.
    fn pack_over(&self, buffer: &Storage, view: &WeightView) -> Result<Storage> {
        self.pack_blocks(buffer, view)
    }
    /// The bytes that were packed.
    fn unpack(&self, weight: &Storage) -> Result<Vec<u8>>;
    /// There is at least one row to write.
    fn lookup(&self, op: &LookupOp, weight: &Storage, ids: Option<&Storage>, y: &Storage) -> Result<()>;
    /// There is at least one row to write, and the blocks do not overlap `x`.
    fn quantize(&self, op: &QuantizeOp, x: &Storage, ids: Option<&Storage>, blocks: &Storage) -> Result<()>;
    /// There is at least one output.
    fn linear(&self, op: &LinearOp, operands: &LinearOperands) -> Result<()>;
    /// The memory of such a product's packed weight, and on a GPU of its scratch.
    fn product_bytes(&self, op: &LinearOp, operands: &LinearOperands) -> Result<usize>;
    /// There is at least one output.
    fn attention(&self, op: &AttentionOp, operands: &AttentionOperands) -> Result<()>;
    /// There is at least one output. The buffers are in the order that `op` documents.
    fn layer(&self, op: &LayerOp, operands: &[&Storage]) -> Result<()>;
    /// As [`Backend::layer`].
    fn delta_rule(&self, op: &DeltaOp, operands: [&Storage; 8]) -> Result<()>;
    /// There is at least one output, and it has terms.
    fn gemm(&self, op: &GemmOp, operands: &GemmOperands) -> Result<()>;

    /// Whether a graph may make this product a member of [`Products`], with any siblings and either prologue.
    fn fuses_product(&self, _op: &LinearOp) -> bool {
        false
    }
    /// Whether such a product and its twin, with these weights, may become a [`Products::gate`].
    fn can_gate(&self, _op: &LinearOp, _weights: [&Storage; 2]) -> bool {
        false
    }
    fn products(&self, _products: &Products, _step: &Step) -> Result<()> {
        unreachable!("this backend fuses no products")
    }
    /// Whether these steps can run as one, with no memory for what each hands to the next. They are a RoPE, perhaps
    /// after a reduction and before a scatter, or else a scatter alone.
    fn fuses_chain(&self, _steps: &[&Step]) -> bool {
        false
    }
    /// One step for up to three such chains, of which none writes what another uses. Their buffers get memory later.
    fn join_chains(&self, _chains: Vec<Vec<Step>>) -> Arc<dyn Fused> {
        unreachable!("this backend fuses no chains")
    }

    fn synchronize(&self) -> Result<()>;
    /// See [`crate::Device::time`].
    fn time(&self, samples: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Duration>>;
    /// Runs each of `parts` once, in turn, and returns the device's time for each.
    fn time_parts(&self, parts: usize, work: &mut dyn FnMut(usize) -> Result<()>) -> Result<Vec<Duration>>;
    fn measure_ceilings(&self) -> Result<Ceilings>;
    fn measure_f32_ceiling(&self) -> Result<f64>;
}

/// Of the times that [`Backend::time`] gives.
pub(crate) fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}
