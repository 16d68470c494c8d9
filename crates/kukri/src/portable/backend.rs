//! The operations of a Metal or Vulkan device.

use super::adapters::Adapter;
use super::memory::{Buffer, address};
use super::products::alone;
use super::profile;
use super::queue::{Queue, Recording};
use super::weights::packed_bytes;
use crate::backend::{AttentionOperands, Backend, GemmOperands, HostMemory, LinearOperands, Storage};
use crate::cpu::zeroed;
use crate::fused::{Products, chain};
use crate::step::{Fused, Step};
use crate::{Ceilings, Device, DeviceId, DeviceInfo, Format, Matrix, Result};
use kukri_kernels::layer::{self, delta, rotary};
use kukri_kernels::portable::{Gpu, Knobs, Program, gemm};
use kukri_kernels::{Target, quantize};
use kukri_ops::blas::GemmOp;
use kukri_ops::layer::{DeltaOp, LayerOp};
use kukri_ops::{AttentionOp, LinearOp, LookupOp, QuantizeOp, WeightView};
use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Neither API says how many multiprocessors a GPU has, nor how large its cache is. This exceeds any.
const ASSUMED_CACHE_BYTES: u64 = 128 << 20;

#[derive(Clone)]
pub(crate) struct Portable {
    pub(super) queue: Arc<Queue>,
    pub(super) shared: Arc<Shared>,
    pub gpu: Gpu,
    /// In the place of the device's own.
    knobs: Option<Knobs>,
}

/// What all of a device's handles have in common.
pub(super) struct Shared {
    /// With its API's.
    name: String,
    knobs: Mutex<Knobs>,
    pub codebooks: Mutex<HashMap<Option<Format>, Buffer>>,
}

impl Portable {
    pub(super) fn new(adapter: Adapter) -> Portable {
        let (gpu, api) = (adapter.gpu, if adapter.id == DeviceId::Metal { "Metal" } else { "Vulkan" });
        let name = format!("{} ({api})", adapter.client.properties().identity.name);
        let shared = Shared { knobs: Mutex::new(profile::load(&name, gpu)), name, codebooks: Mutex::default() };
        Portable { queue: Arc::new(Queue::new(adapter)), shared: Arc::new(shared), gpu, knobs: None }
    }

    pub fn knobs(&self) -> Knobs {
        self.knobs.unwrap_or_else(|| *self.shared.knobs.lock().unwrap())
    }

    /// With only what both this GPU and the other have.
    pub fn with(&self, other: Gpu, knobs: Knobs) -> Portable {
        let has_halves = self.gpu.has_halves && other.has_halves;
        let gpu = Gpu {
            least_plane: self.gpu.least_plane.min(other.least_plane).max(Gpu::LEAST.least_plane),
            widest_plane: self.gpu.widest_plane.max(other.widest_plane).min(Gpu::LEAST.widest_plane),
            shared_bytes: self.gpu.shared_bytes.min(other.shared_bytes).max(Gpu::LEAST.shared_bytes),
            has_halves,
            matrices: other
                .matrices
                .filter(|wanted| has_halves && self.gpu.matrices.is_some_and(|it| it.side == wanted.side)),
        };
        Portable { gpu, knobs: Some(knobs), ..self.clone() }
    }

    /// Makes some knobs the device's own, and saves them.
    pub fn adopt(&self, knobs: Knobs) -> std::io::Result<PathBuf> {
        *self.shared.knobs.lock().unwrap() = knobs;
        profile::save(&self.shared.name, knobs)
    }

    /// On the steps' own handles, or else on this one.
    pub fn capture(&self, steps: &[Step], replaces_handles: bool) -> Result<Recording> {
        let device = Device(Arc::new(self.clone()));
        let run = |step: &Step| {
            if replaces_handles { Step { device: device.clone(), ..step.clone() }.run() } else { step.run() }
        };
        self.queue.record(&mut || steps.iter().try_for_each(run))
    }

    /// # Safety
    /// As for [`Queue::submit`].
    pub(super) unsafe fn submit(&self, program: Program, operands: &[&Buffer]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.queue.submit(program, self.gpu, operands) }
    }

    /// # Safety
    /// The launches keep within the tensors' buffers and the scratch.
    pub(super) unsafe fn submit_on<'a>(
        &self,
        program: Program,
        tensors: impl IntoIterator<Item = &'a Storage>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.submit(program, &Vec::from_iter(tensors.into_iter().map(Storage::get))) }
    }
}

/// The steps of chains that [`rotary::launch`] takes.
struct Rotary(Vec<Vec<Step>>);

impl Fused for Rotary {
    fn run(&self, step: &Step) -> Result<()> {
        let chains = Vec::from_iter(self.0.iter().map(|steps| chain(steps, address)));
        let (launch, mut buffers) = rotary::launch(&chains).expect("the graph has asked");
        // In the places that a chain leaves unused are buffers that were fused away.
        buffers.iter_mut().filter(|buffer| **buffer == 0).for_each(|buffer| *buffer = address(&step.outputs[0]));
        // SAFETY: as for the separate operations.
        unsafe { step.device.as_portable()?.submit_on(Program::single(launch, buffers), step.operands()) }
    }
}

impl Backend for Portable {
    fn id(&self) -> DeviceId {
        self.queue.id
    }

    fn info(&self) -> Result<DeviceInfo> {
        let extras = [self.gpu.has_halves.then_some("f16"), self.gpu.matrices.map(|_| "matrices")];
        Ok(DeviceInfo {
            id: self.id(),
            name: self.shared.name.clone(),
            compute_capability: None,
            processors: 0,
            memory_bytes: self.queue.memory_bytes(),
            cache_bytes: ASSUMED_CACHE_BYTES,
            kernels: ["portable"].into_iter().chain(extras.into_iter().flatten()).collect(),
        })
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(self.queue.memory_bytes().saturating_sub(self.queue.used_bytes()))
    }

    fn buffer_limit(&self) -> usize {
        self.queue.buffer_limit()
    }

    fn allocate(&self, bytes: usize) -> Result<Storage> {
        // The runtime's pools would round the largest up by far.
        self.buffer(bytes, bytes >= 64 << 20).map(Storage::new)
    }

    fn clear(&self, storage: &Storage) -> Result<()> {
        self.fill(storage, 0..storage.get::<Buffer>().bytes, 0)
    }

    fn fill(&self, storage: &Storage, bytes: Range<usize>, value: u8) -> Result<()> {
        self.splice(storage.get(), storage.get(), bytes, Some(value))
    }

    fn upload(&self, bytes: &[u8]) -> Result<Storage> {
        let storage = self.allocate(bytes.len())?;
        self.write_words(storage.get(), 0, bytes).map(|()| storage)
    }

    fn download(&self, storage: &Storage, offset: usize, into: &mut [u8]) -> Result<()> {
        self.read(storage.get(), offset, into)
    }

    fn host_memory(&self, values: usize) -> Result<HostMemory> {
        Ok(Box::new(zeroed(values)?))
    }

    fn overwrite(&self, storage: &Storage, offset: usize, bytes: &[u8]) -> Result<()> {
        self.write(storage.get(), offset, bytes)
    }

    fn pack(&self, matrix: &Matrix, view: &WeightView) -> Result<Storage> {
        self.pack_matrix(matrix, view).map(Storage::new)
    }

    fn pack_blocks(&self, blocks: &Storage, view: &WeightView) -> Result<Storage> {
        self.pack_rows(blocks.get(), view).map(Storage::new)
    }

    fn packing_room(&self, view: &WeightView) -> usize {
        packed_bytes(view).max(view.byte_span().len())
    }

    fn pack_over(&self, blocks: &Storage, view: &WeightView) -> Result<Storage> {
        self.pack_in_place(blocks.get(), view).map(Storage::new)
    }

    fn unpack(&self, weight: &Storage) -> Result<Vec<u8>> {
        self.unpack_rows(weight.get())
    }

    fn lookup(&self, op: &LookupOp, weight: &Storage, ids: Option<&Storage>, y: &Storage) -> Result<()> {
        self.look_up(op, weight, ids, y)
    }

    fn quantize(&self, op: &QuantizeOp, x: &Storage, ids: Option<&Storage>, blocks: &Storage) -> Result<()> {
        let operands = Vec::from_iter([x, blocks].into_iter().chain(ids));
        let buffers = Vec::from_iter(operands.iter().map(|operand| address(operand)));
        let program = Program::single(quantize::launch(op, [buffers[0], buffers[1]], false), buffers);
        // SAFETY: the views lie within their buffers.
        unsafe { self.submit_on(program, operands) }
    }

    fn linear(&self, op: &LinearOp, operands: &LinearOperands) -> Result<()> {
        self.multiply(&alone(op), std::slice::from_ref(operands), None)
    }

    fn product_bytes(&self, op: &LinearOp, operands: &LinearOperands) -> Result<usize> {
        let (program, _) = self.program(&alone(op), std::slice::from_ref(operands), None)?;
        Ok(packed_bytes(&op.weight) + program.scratch_bytes)
    }

    fn attention(&self, op: &AttentionOp, operands: &AttentionOperands) -> Result<()> {
        self.attend(op, operands)
    }

    fn layer(&self, op: &LayerOp, operands: &[&Storage]) -> Result<()> {
        let call = layer::Call { op: *op, addresses: std::array::from_fn(|slot| address(operands[slot])) };
        let plan = call.plan_for(Target::Portable(self.gpu));
        let with_buffers = |(launch, index)| (launch, call.buffers(&plan, index, Program::SCRATCH).to_vec());
        let launches = plan.launches.iter().cloned().zip(0..).map(with_buffers).collect();
        // SAFETY: the views lie within their buffers, and ids are checked against their tables.
        unsafe { self.submit_on(Program { launches, scratch_bytes: plan.scratch_bytes() }, operands.iter().copied()) }
    }

    fn delta_rule(&self, op: &DeltaOp, operands: [&Storage; 8]) -> Result<()> {
        let (launch, buffers) = delta::launch(op, operands.map(address));
        // SAFETY: the views lie within their buffers.
        unsafe { self.submit_on(Program::single(launch, buffers), operands) }
    }

    fn gemm(&self, op: &GemmOp, &GemmOperands { a, b, bias, c }: &GemmOperands) -> Result<()> {
        let operands = [a, b, bias, c];
        // SAFETY: the views lie within their buffers.
        unsafe { self.submit_on(Program::single(gemm::launch(op), operands.map(address)), operands) }
    }

    fn fuses_product(&self, op: &LinearOp) -> bool {
        op.weight.raw_offset().is_none()
    }

    fn products(&self, products: &Products, step: &Step) -> Result<()> {
        let operands = Vec::from_iter((0..products.members.len()).map(|member| Products::operands(step, member)));
        self.multiply(products, &operands, step.inputs[Products::OTHER].as_ref())
    }

    fn fuses_chain(&self, steps: &[&Step]) -> bool {
        let chain = chain(steps.iter().copied(), address);
        (chain.norm.is_none() || Target::Portable(self.gpu).plane() == 32) && rotary::launch(&[chain]).is_some()
    }

    fn join_chains(&self, chains: Vec<Vec<Step>>) -> Arc<dyn Fused> {
        Arc::new(Rotary(chains))
    }

    fn synchronize(&self) -> Result<()> {
        self.queue.synchronize()
    }

    fn time(&self, samples: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Duration>> {
        self.queue.record(work)?.time(samples)
    }

    fn time_parts(&self, parts: usize, work: &mut dyn FnMut(usize) -> Result<()>) -> Result<Vec<Duration>> {
        (0..parts).map(|part| self.queue.record(&mut || work(part))?.time_once()).collect()
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        let bytes_per_second = self.bytes_per_second()?;
        Ok(Ceilings { bytes_per_second, operations_per_second: self.operations_per_second(self.gpu)? })
    }

    fn measure_f32_ceiling(&self) -> Result<f64> {
        self.operations_per_second(Gpu { matrices: None, ..self.gpu })
    }
}
