//! The CPU backend.

mod epilogue;
mod host;
mod memory;
mod pool;

use crate::backend::{Backend, LinearOperands, Storage};
use crate::{Ceilings, DeviceId, DeviceInfo, Matrix, Result};
use epilogue::Epilogue;
use kukri_ops::LinearOp;
use memory::{Buffer, zeroed};
use pool::Turn;
use std::hint::black_box;
use std::ops::Range;
use std::time::{Duration, Instant};

pub(crate) struct Cpu;

impl Cpu {
    pub fn new() -> Cpu {
        Cpu
    }
}

impl Backend for Cpu {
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
            kernels: vec!["portable"],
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

    fn pack(&self, matrix: &Matrix) -> Result<Storage> {
        Ok(Storage::new(Matrix::new(matrix.format(), matrix.rows(), matrix.columns(), matrix.bytes().to_vec())?))
    }

    fn unpack(&self, weight: &Storage) -> Result<Vec<u8>> {
        Ok(weight.get::<Matrix>().bytes().to_vec())
    }

    fn dequantize(&self, weight: &Storage, out: &Storage) -> Result<()> {
        let values = weight.get::<Matrix>().dequantize();
        out.get::<Buffer>().bytes(&mut Turn::wait()).copy_from_slice(bytemuck::cast_slice(&values));
        Ok(())
    }

    fn linear(&self, op: &LinearOp, operands: &LinearOperands) -> Result<()> {
        let turn = Turn::wait();
        let (grid, mut x) = (operands.x.get::<Buffer>().grid(op.x, &turn), zeroed(op.m() * op.k())?);
        turn.for_each_chunk(&mut x, op.k(), |token, values| grid.read(token, 0, values));
        let (matrix, epilogue) = (operands.weight.get::<Matrix>(), Epilogue::new(op, operands, &turn));
        turn.for_each(op.n(), |row| {
            let mut weights = vec![0.0; op.k()];
            matrix.dequantize_row(row, &mut weights);
            for (token, x) in x.chunks(op.k()).enumerate() {
                let sum: f64 = x.iter().zip(&weights).map(|(x, weight)| f64::from(x * weight)).sum();
                // SAFETY: this task alone finishes this row's outputs.
                unsafe { epilogue.finish(token, row, &mut [sum as f32]) }
            }
        });
        Ok(())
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
        let (turn, mut words) = (Turn::wait(), zeroed::<u32>(host::cache_bytes() as usize)?);
        words.fill(1);
        let start = Instant::now();
        turn.for_each_chunk(&mut words, 1 << 18, |_, words| _ = black_box(words.iter().fold(0, |a, b| a ^ b)));
        let bytes_per_second = size_of_val(&words[..]) as f64 / start.elapsed().as_secs_f64();
        let start = Instant::now();
        turn.for_each(1 << 14, |_| _ = black_box(black_box(&words[..4096]).iter().map(|a| a * a).sum::<u32>()));
        Ok(Ceilings { bytes_per_second, operations_per_second: (2 << 26) as f64 / start.elapsed().as_secs_f64() })
    }
}
