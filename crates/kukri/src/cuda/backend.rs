//! The operations of a CUDA device.

use super::context::Context;
use super::error::During;
use super::layer::{Rotary, address};
use super::memory::Buffer;
use super::pinned::Pinned;
use super::planner::Planner;
use super::queue::Queue;
use super::surveys::Surveys;
use super::weights::Packed;
use crate::backend::{AttentionOperands, Backend, GemmOperands, HostMemory, LinearOperands, Storage, median};
use crate::cpu::zeroed;
use crate::fused::{Products, chain};
use crate::step::{Fused, Step};
use crate::{Ceilings, DeviceId, DeviceInfo, Matrix, Precision, Result};
use cudarc::driver::sys;
use kukri_kernels::linear::{Addresses, Answer, Call, Fusion, Kernels, MAX_EXPERTS, Plan, Question};
use kukri_kernels::{Launch, ceilings, layer::delta, layer::rotary};
use kukri_ops::{
    AttentionOp, LinearOp, LookupOp, QuantizeOp, WeightView, blas::GemmOp, layer::DeltaOp, layer::LayerOp,
};
use std::{ops::Range, path::PathBuf, sync::Arc, time::Duration};

/// Far more than any L2 holds.
const CEILING_READ_BYTES: usize = 1 << 30;
/// About a millisecond of products; a card meets its power limit within the samples.
const CEILING_ROUNDS: u32 = 2000;
const CEILING_SAMPLES: usize = 40;

#[derive(Clone)]
pub(crate) struct Cuda {
    pub(super) queue: Arc<Queue>,
    /// Whether a product may start while the kernel before it ends.
    pub dependent: bool,
    pub kernels: Kernels,
    /// While tuning, what plans in place of the GPU's own planner.
    pub(super) trial: Option<Arc<Planner>>,
    /// While a graph's steps are captured.
    pub(super) surveys: Option<Arc<Surveys>>,
}

pub(super) fn call(op: &LinearOp, operands: &LinearOperands) -> Call {
    let weight = operands.weight.get::<Packed>();
    let columns = weight.order.as_ref().map(|order| order.address);
    let addresses = Addresses { columns, ..addresses(weight.tiles.address, weight.codebook, operands) };
    Call { op: *op, gain: weight.gain, addresses, fusion: Fusion::default() }
}

pub(super) fn addresses(weights: u64, codebook: &Buffer, operands: &LinearOperands) -> Addresses {
    let address = |storage: &Storage| storage.get::<Buffer>().address;
    Addresses {
        weights,
        codebook: codebook.address,
        columns: None,
        x: address(operands.x),
        ids: operands.ids.map_or(0, address),
        bias: operands.bias.map_or(0, address),
        residual: operands.residual.map_or(0, address),
        y: address(operands.y),
    }
}

impl Cuda {
    pub(super) fn context(&self) -> &'static Context {
        self.queue.stream.context
    }

    pub fn plan(&self, call: &Call) -> Result<Plan> {
        Ok(self.answer(Question::of(call))?[0])
    }

    pub fn answer(&self, question: Question) -> Result<Answer> {
        Ok(self.planner().answer(question, &self.context().gpu(self.kernels)?))
    }

    pub fn planner(&self) -> Arc<Planner> {
        self.trial.clone().unwrap_or_else(|| self.context().planner.lock().unwrap().clone())
    }

    pub fn planning_with(&self, planner: &Arc<Planner>) -> Cuda {
        Cuda { trial: Some(planner.clone()), ..self.clone() }
    }

    /// Makes a planner the GPU's own, and saves its profile.
    pub fn adopt(&self, planner: Arc<Planner>) -> std::io::Result<PathBuf> {
        *self.context().planner.lock().unwrap() = planner.clone();
        planner.save(&self.context().info.name)
    }

    /// # Safety
    /// `call` describes `operands`, and `plan` is a candidate for its problem.
    pub unsafe fn run(&self, call: &Call, plan: &Plan, operands: &LinearOperands) -> Result<()> {
        let used = operands.inputs().into_iter().flatten().chain([operands.y]);
        let buffers = [call.addresses.weights, call.addresses.codebook];
        let launches = |scratch| call.launches(plan, scratch).into_iter().map(move |launch| (launch, buffers));
        // SAFETY: the views lie within their buffers.
        unsafe { self.launch_all(call.kernels(plan), used, call.scratch_bytes(plan), launches) }
    }

    /// The median rate of a launch that does `amount` of work on `memory`.
    fn rate(&self, (launch, amount): (Launch, f64), memory: &Storage) -> Result<f64> {
        let times = self.time(CEILING_SAMPLES, &mut || {
            // SAFETY: the launch was made for this memory.
            self.queue.submit([memory], 0, |stream, _| unsafe { self.context().launch(&launch, &[], stream, false) })
        })?;
        Ok(amount / median(times).as_secs_f64())
    }
}

impl Backend for Cuda {
    fn id(&self) -> DeviceId {
        self.context().info.id
    }

    fn info(&self) -> Result<DeviceInfo> {
        Ok(self.context().info.clone())
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(self.context().free_memory()?)
    }

    fn allocate(&self, bytes: usize) -> Result<Storage> {
        Ok(Storage::new(Buffer::allocate(&self.queue.stream, bytes)?))
    }

    fn clear(&self, storage: &Storage) -> Result<()> {
        self.fill(storage, 0..storage.get::<Buffer>().bytes, 0)
    }

    fn fill(&self, storage: &Storage, bytes: Range<usize>, value: u8) -> Result<()> {
        let (start, _bound) = (storage.get::<Buffer>().address + bytes.start as u64, self.context().bind()?);
        self.queue.submit([storage], 0, |stream, _| {
            // SAFETY: the range lies in the buffer.
            unsafe { sys::cuMemsetD8Async(start, value, bytes.len(), stream) }.during("clearing memory")
        })
    }

    fn upload(&self, bytes: &[u8]) -> Result<Storage> {
        let stream = self.queue.immediate("copying to the GPU")?;
        let buffer = Buffer::allocate(stream, bytes.len())?;
        buffer.write(0, bytes, stream)?;
        Ok(Storage::new(buffer))
    }

    fn download(&self, storage: &Storage, offset: usize, into: &mut [u8]) -> Result<()> {
        Ok(storage.get::<Buffer>().read(offset, into, self.queue.immediate("copying from the GPU")?)?)
    }

    fn host_memory(&self, values: usize) -> Result<HostMemory> {
        // Where the system has no more to pin, the copy is only slower.
        Ok(match Pinned::zeroed(self.context(), values) {
            Some(pinned) => Box::new(pinned),
            None => Box::new(zeroed(values)?),
        })
    }

    fn overwrite(&self, storage: &Storage, offset: usize, bytes: &[u8]) -> Result<()> {
        self.send(storage.get(), offset, bytes)
    }

    fn pack_blocks(&self, blocks: &Storage, view: &WeightView) -> Result<Storage> {
        let packed = Packed::from_blocks(self.queue.immediate("packing weights")?, blocks.get(), view)?;
        self.judged(packed, &WeightView::packed(view.format(), &view.shape())?)
    }

    fn packing_room(&self, view: &WeightView) -> usize {
        Packed::bytes(view).max(view.byte_span().len())
    }

    fn pack_over(&self, blocks: &Storage, view: &WeightView) -> Result<Storage> {
        let stream = self.queue.immediate("packing weights")?;
        let packed = Packed::from_blocks(stream, blocks.get(), view)?;
        let packed = self.judged(packed, &WeightView::packed(view.format(), &view.shape())?)?;
        // Last, so that a failure leaves the blocks as they were.
        packed.get::<Packed>().moved(stream, blocks, view.byte_span().start).map(Storage::new)
    }

    fn quantize(&self, op: &QuantizeOp, x: &Storage, ids: Option<&Storage>, blocks: &Storage) -> Result<()> {
        self.write_blocks(op, x, ids, blocks)
    }

    fn pack(&self, matrix: &Matrix, view: &WeightView) -> Result<Storage> {
        self.judged(Packed::new(self.queue.immediate("loading weights")?, matrix, view)?, view)
    }

    fn unpack(&self, weight: &Storage) -> Result<Vec<u8>> {
        weight.get::<Packed>().unpack(self.queue.immediate("copying from the GPU")?)
    }

    fn lookup(&self, op: &LookupOp, weight: &Storage, ids: Option<&Storage>, y: &Storage) -> Result<()> {
        self.look_up(op, weight, ids, y)
    }

    fn linear(&self, op: &LinearOp, operands: &LinearOperands) -> Result<()> {
        let extent = op.weight.matrices();
        if op.ids_offset.is_some() && extent > MAX_EXPERTS {
            return Err(kukri_ops::Error::TooLarge { what: "the number of experts", extent, limit: MAX_EXPERTS }.into());
        }
        self.multiply(op, operands)
    }

    fn product_bytes(&self, op: &LinearOp, operands: &LinearOperands) -> Result<usize> {
        let scratch = |piece: Call| self.plan(&piece).map(|plan| piece.scratch_bytes(&plan));
        let scratches = call(op, operands).pieces().into_iter().map(scratch).collect::<Result<Vec<_>>>()?;
        Ok(Packed::bytes(&op.weight) + scratches.into_iter().max().unwrap_or(0))
    }

    fn attention(&self, op: &AttentionOp, operands: &AttentionOperands) -> Result<()> {
        self.attend(op, operands)
    }

    fn layer(&self, op: &LayerOp, operands: &[&Storage]) -> Result<()> {
        self.run_layer(op, operands)
    }

    fn delta_rule(&self, op: &DeltaOp, operands: [&Storage; 8]) -> Result<()> {
        let (launch, buffers) = delta::launch(op, operands.map(|operand| operand.get::<Buffer>().address));
        // SAFETY: the views lie within their buffers.
        unsafe { self.launch(&launch, &buffers, operands) }
    }

    fn gemm(&self, op: &GemmOp, operands: &GemmOperands) -> Result<()> {
        self.multiply_dense(op, operands)
    }

    fn fuses_product(&self, op: &LinearOp) -> bool {
        op.weight.raw_offset().is_none()
            && op.options.precision == Precision::Fast
            && op.weight.matrices() <= MAX_EXPERTS
    }

    fn can_gate(&self, op: &LinearOp, weights: [&Storage; 2]) -> bool {
        self.has_gate(op, weights)
    }

    fn products(&self, products: &Products, step: &Step) -> Result<()> {
        self.run_products(products, step)
    }

    fn fuses_chain(&self, steps: &[&Step]) -> bool {
        rotary::launch(&[chain(steps.iter().copied(), address)]).is_some()
    }

    fn join_chains(&self, chains: Vec<Vec<Step>>) -> Arc<dyn Fused> {
        Arc::new(Rotary(chains))
    }

    fn synchronize(&self) -> Result<()> {
        Ok(self.queue.immediate("waiting for the GPU")?.synchronize()?)
    }

    fn time(&self, samples: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Duration>> {
        self.queue.record(work)?.time(samples)
    }

    fn time_parts(&self, parts: usize, work: &mut dyn FnMut(usize) -> Result<()>) -> Result<Vec<Duration>> {
        self.queue.time_parts(parts, work)
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        let memory = self.allocate(CEILING_READ_BYTES)?;
        self.clear(&memory)?;
        let (address, gpu) = (memory.get::<Buffer>().address, self.context().gpu(self.kernels)?);
        Ok(Ceilings {
            bytes_per_second: self.rate(ceilings::read(address, CEILING_READ_BYTES), &memory)?,
            operations_per_second: self.rate(ceilings::multiply(address, &gpu, CEILING_ROUNDS), &memory)?,
        })
    }

    fn measure_f32_ceiling(&self) -> Result<f64> {
        let (memory, gpu) = (self.allocate(size_of::<u32>())?, self.context().gpu(self.kernels)?);
        self.rate(ceilings::multiply_f32(memory.get::<Buffer>().address, &gpu, CEILING_ROUNDS / 2), &memory)
    }
}
