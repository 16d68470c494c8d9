//! The CPU backend.
//!
//! `layout` and `codes` derive from a format's description where its bits go, `packed` moves them there, and `decode`
//! reads them back for the kernels in `int8`, `int16`, `bf16` and `exact`, which are written once over `simd`. `product` puts the
//! `tiles` of `tokens` into the `form` that a kernel takes, asks `refine` where int8 is too coarse, and deals them to `pool`.

mod ahead;
mod attention;
mod bf16;
mod blas;
mod ceilings;
mod codes;
mod deal;
mod decode;
mod dense;
mod epilogue;
mod exact;
mod form;
mod host;
mod int16;
mod int8;
mod kernels;
mod layer;
mod layout;
mod memory;
mod packed;
mod pages;
mod permutation;
mod pool;
mod product;
mod quantize;
mod refine;
mod rows;
mod scratch;
mod simd;
mod tiles;
mod tokens;
mod weights;

use crate::backend::{AttentionOperands, Backend, GemmOperands, HostMemory, LinearOperands, Storage};
use crate::fused::Products;
use crate::step::{Fused, Step};
use crate::{Ceilings, DeviceId, DeviceInfo, Matrix, Result};
use kernels::Kernels;
use kukri_ops::{AttentionOp, LinearOp, LookupOp, QuantizeOp, WeightView, blas::GemmOp, layer::LayerOp};
use layer::chain::{Chain, Chains};
use packed::Packed;
use pool::Turn;
use simd::Simd;
use std::sync::Arc;
use std::time::{Duration, Instant};
use weights::Weights;

pub(crate) use memory::{Buffer, zeroed};

/// The backend for the widest instruction set that this processor has.
pub(crate) fn best() -> Arc<dyn Backend> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd::Avx512::detect() {
        return Arc::new(Cpu(avx512));
    }
    #[cfg(target_arch = "aarch64")]
    if let Some(neon) = simd::Neon::detect() {
        return Arc::new(Cpu(neon));
    }
    avx2().unwrap_or_else(portable)
}

pub(crate) fn avx2() -> Option<Arc<dyn Backend>> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = simd::Avx2::detect() {
        return Some(Arc::new(Cpu(avx2)));
    }
    None
}

pub(crate) fn portable() -> Arc<dyn Backend> {
    Arc::new(Cpu(simd::Portable))
}

struct Cpu<S>(S);

impl<S: Simd> Cpu<S> {
    fn weights<'a>(&self, view: WeightView, storage: &'a Storage, turn: &'a Turn) -> Weights<'a> {
        if view.raw_offset().is_none() {
            return Weights::packed(storage.get());
        }
        // SAFETY: blocks share their buffer with no tensor, and the one operation that writes to them reads no weights.
        Weights::raw(Kernels::of(self.0, view.format()), view, unsafe { storage.get::<Buffer>().slice(turn) })
    }
}

impl<S: Simd> Backend for Cpu<S> {
    fn id(&self) -> DeviceId {
        DeviceId::Cpu
    }

    fn info(&self) -> Result<DeviceInfo> {
        Ok(DeviceInfo {
            id: self.id(),
            name: host::processor_name(),
            compute_capability: None,
            processors: pool::thread_count(),
            memory_bytes: host::memory_bytes(),
            cache_bytes: host::cache_bytes(),
            kernels: [S::NAME].into_iter().chain(self.0.matrix_unit().map(|unit| unit.name())).collect(),
        })
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(host::free_bytes())
    }

    fn allocate(&self, bytes: usize) -> Result<Storage> {
        Buffer::zeroed(bytes).map(Storage::new)
    }

    fn clear(&self, buffer: &Storage) -> Result<()> {
        buffer.get::<Buffer>().bytes(&mut Turn::wait()).fill(0);
        Ok(())
    }

    fn upload(&self, bytes: &[u8]) -> Result<Storage> {
        Buffer::copy_of(bytes).map(Storage::new)
    }

    fn download(&self, buffer: &Storage, offset: usize, into: &mut [u8]) -> Result<()> {
        into.copy_from_slice(&buffer.get::<Buffer>().bytes(&mut Turn::wait())[offset..][..into.len()]);
        Ok(())
    }

    fn host_memory(&self, values: usize) -> Result<HostMemory> {
        Ok(Box::new(zeroed(values)?))
    }

    fn overwrite(&self, buffer: &Storage, offset: usize, bytes: &[u8]) -> Result<()> {
        buffer.get::<Buffer>().bytes(&mut Turn::wait())[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn pack(&self, matrix: &Matrix, view: &WeightView) -> Result<Storage> {
        let rows = WeightView::contiguous(view.format(), &view.shape())?;
        let raw = Weights::raw(Kernels::of(self.0, view.format()), rows, matrix.bytes());
        Packed::new(&raw, matrix.order(), &Turn::wait()).map(Storage::new)
    }

    fn pack_blocks(&self, buffer: &Storage, view: &WeightView) -> Result<Storage> {
        let turn = Turn::wait();
        Packed::new(&self.weights(*view, buffer, &turn), None, &turn).map(Storage::new)
    }

    fn unpack(&self, weight: &Storage) -> Result<Vec<u8>> {
        weight.get::<Packed>().unpack(&Turn::wait())
    }

    fn lookup(&self, op: &LookupOp, weight: &Storage, ids: Option<&Storage>, y: &Storage) -> Result<()> {
        let turn = Turn::wait();
        rows::lookup(op, &self.weights(op.weight, weight, &turn), ids.map(Storage::get), y.get(), &turn)
    }

    fn quantize(&self, op: &QuantizeOp, x: &Storage, ids: Option<&Storage>, blocks: &Storage) -> Result<()> {
        rows::quantize(op, x.get(), ids.map(Storage::get), blocks.get(), &Turn::wait())
    }

    fn linear(&self, op: &LinearOp, operands: &LinearOperands) -> Result<()> {
        let turn = Turn::wait();
        product::linear(op, self.weights(op.weight, operands.weight, &turn), operands, &turn)
    }

    fn product_bytes(&self, _op: &LinearOp, operands: &LinearOperands) -> Result<usize> {
        Ok(size_of_val(&operands.weight.get::<Packed>().words[..]))
    }

    fn attention(&self, op: &AttentionOp, operands: &AttentionOperands) -> Result<()> {
        attention::run(self.0, op, operands, &Turn::wait())
    }

    fn layer(&self, op: &LayerOp, operands: &[&Storage]) -> Result<()> {
        layer::run(self.0, op, operands, &Turn::wait())
    }

    fn delta_rule(&self, op: &kukri_ops::layer::DeltaOp, operands: [&Storage; 8]) -> Result<()> {
        layer::delta::run(self.0, op, operands, &Turn::wait())
    }

    fn gemm(&self, op: &GemmOp, operands: &GemmOperands) -> Result<()> {
        blas::gemm(self.0, op, operands, &Turn::wait())
    }

    fn fuses_product(&self, op: &LinearOp) -> bool {
        op.weight.raw_offset().is_none()
    }

    fn can_gate(&self, _: &LinearOp, _: [&Storage; 2]) -> bool {
        true
    }

    fn products(&self, products: &Products, step: &Step) -> Result<()> {
        product::fused(products, step, &Turn::wait())
    }

    fn fuses_chain(&self, steps: &[&Step]) -> bool {
        Chain::new(steps).is_some()
    }

    fn join_chains(&self, chains: Vec<Vec<Step>>) -> Arc<dyn Fused> {
        let chain = |steps: &Vec<Step>| Chain::new(&Vec::from_iter(steps)).expect("the graph has asked");
        Arc::new(Chains(self.0, chains.iter().map(chain).collect()))
    }

    fn synchronize(&self) -> Result<()> {
        drop(Turn::wait());
        Ok(())
    }

    fn time(&self, samples: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Duration>> {
        self.time_parts(samples, &mut |_| work())
    }

    fn time_parts(&self, parts: usize, work: &mut dyn FnMut(usize) -> Result<()>) -> Result<Vec<Duration>> {
        let timed = |part| {
            let start = Instant::now();
            work(part).map(|()| start.elapsed())
        };
        (0..parts).map(timed).collect()
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        ceilings::measure(self.0, &Turn::wait())
    }

    fn measure_f32_ceiling(&self) -> Result<f64> {
        Ok(ceilings::f32_rate(self.0, &Turn::wait()))
    }
}
