//! The CPU backend.
//!
//! `layout` derives from a format's description where its bits go, `packed` moves them there, and `decode` reads them
//! back for the kernels in `int8` and `exact`, which are written once over `simd`. `product` deals the work to `pool`,
//! and asks `refine` where int8 activations are too coarse.

mod ceilings;
mod decode;
mod epilogue;
mod exact;
mod host;
mod int8;
mod kernels;
mod layout;
mod memory;
mod packed;
mod pool;
mod product;
mod refine;
mod simd;

use crate::backend::{Backend, LinearOperands, Storage};
use crate::{Ceilings, DType, DeviceId, DeviceInfo, Matrix, Result};
use kernels::Kernels;
use kukri_ops::{LinearOp, LookupOp, QuantizeOp, View2, WeightView};
use memory::Buffer;
use packed::Packed;
use pool::Turn;
use simd::{LANES, Simd};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use memory::zeroed;

/// The backend for the widest instruction set that this processor has.
pub(crate) fn best() -> Arc<dyn Backend> {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = simd::Avx2::detect() {
        return Arc::new(Cpu(avx2));
    }
    portable()
}

pub(crate) fn portable() -> Arc<dyn Backend> {
    Arc::new(Cpu(simd::Portable))
}

struct Cpu<S>(S);

struct Weight {
    packed: Packed,
    kernels: Box<dyn Kernels>,
    /// Whether some tokens need more than int8.
    anisotropic: bool,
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
            kernels: vec![S::NAME],
        })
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

    fn download(&self, buffer: &Storage, bytes: Range<usize>) -> Result<Vec<u8>> {
        let mut copy = zeroed(bytes.len())?;
        copy.copy_from_slice(&buffer.get::<Buffer>().bytes(&mut Turn::wait())[bytes]);
        Ok(copy)
    }

    fn overwrite(&self, _: &Storage, _: usize, _: &[u8]) -> Result<()> {
        todo!()
    }

    fn pack_blocks(&self, _: &Storage, _: &WeightView) -> Result<Storage> {
        todo!()
    }

    fn quantize(&self, _: &QuantizeOp, _: &Storage, _: &Storage) -> Result<()> {
        todo!()
    }

    fn pack(&self, matrix: &Matrix, _: &WeightView) -> Result<Storage> {
        let turn = Turn::wait();
        let packed = Packed::new(self.0, matrix, &turn)?;
        let weight = Weight { kernels: kernels::select(self.0, &packed.layout), packed, anisotropic: false };
        Ok(Storage::new(Weight { anisotropic: refine::is_anisotropic(&weight, &turn)?, ..weight }))
    }

    fn unpack(&self, weight: &Storage) -> Result<Vec<u8>> {
        weight.get::<Weight>().packed.unpack(&Turn::wait())
    }

    fn lookup(&self, _: &LookupOp, weight: &Storage, _: Option<&Storage>, out: &Storage) -> Result<()> {
        let (turn, Weight { packed, kernels, .. }) = (Turn::wait(), weight.get());
        let (rows, columns) = (packed.rows, packed.columns);
        let view = View2 { dtype: DType::F32, rows, columns, row_stride: columns, column_stride: 1, offset: 0 };
        let out = out.get::<Buffer>().grid(view, &turn);
        turn.for_each(packed.panel_count(), |panel| {
            kernels.dequantize(packed.panel(panel), &mut |first_column, values| {
                for (row, values) in (panel * LANES..rows).zip(values) {
                    // SAFETY: no other task has this panel's rows.
                    unsafe { out.write(row, first_column, values) }
                }
            });
        });
        Ok(())
    }

    fn linear(&self, op: &LinearOp, operands: &LinearOperands) -> Result<()> {
        product::linear(op, operands, &Turn::wait())
    }

    fn synchronize(&self) -> Result<()> {
        drop(Turn::wait());
        Ok(())
    }

    fn time(&self, samples: usize, work: &mut dyn FnMut() -> Result<()>) -> Result<Vec<Duration>> {
        let sample = |_| {
            let start = Instant::now();
            work().map(|()| start.elapsed())
        };
        (0..samples).map(sample).collect()
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        ceilings::measure(self.0, &Turn::wait())
    }
}
