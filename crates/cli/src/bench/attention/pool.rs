//! Gaussian operands that take no longer to make than to copy.

use anyhow::Result;
use kukri::ops::attention_reference::Row;
use kukri::{DeviceId, Format, Matrix};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;

const ROWS: usize = 2048;

/// An operand of `[batch, tokens, heads, size]`, as models keep it, whose rows are drawn from a few distinct ones.
pub struct Pool {
    lens: [usize; 3],
    distinct: Matrix<'static>,
    values: Vec<f32>,
}

impl Pool {
    /// `lens` are the batch, the heads and the tokens.
    pub fn new(format: Format, lens: [usize; 3], size: usize, seed: u64) -> Result<Pool> {
        let normals: Vec<f32> = SmallRng::seed_from_u64(seed).sample_iter(StandardNormal).take(ROWS * size).collect();
        let distinct = Matrix::quantize(format, ROWS, size, &normals)?;
        Ok(Pool { lens, values: distinct.dequantize(), distinct })
    }

    /// Every row, in the order of memory.
    pub fn matrix(&self) -> Result<Matrix<'static>> {
        let (distinct, rows) = (&self.distinct, self.lens.iter().product::<usize>());
        let row_bytes = distinct.row_bytes();
        let mut bytes = zeroed(rows * row_bytes)?;
        bytes.par_chunks_mut(row_bytes).enumerate().for_each(|(index, row)| {
            row.copy_from_slice(&distinct.bytes()[draw(index) * row_bytes..][..row_bytes]);
        });
        Ok(Matrix::new(distinct.format(), rows, distinct.columns(), bytes)?)
    }

    pub fn row(&self, [entry, head, token]: Row) -> &[f32] {
        let ([_, heads, tokens], size) = (self.lens, self.distinct.columns());
        &self.values[draw((entry * tokens + token) * heads + head) * size..][..size]
    }
}

/// `vec!` gets its zeros from the system for free but aborts on failure, so this asks first.
pub fn zeroed(bytes: usize) -> kukri::Result<Vec<u8>> {
    let room = Vec::<u8>::new().try_reserve_exact(bytes);
    room.map(|()| vec![0; bytes]).map_err(|_| kukri::Error::OutOfMemory { device: DeviceId::Cpu, bytes })
}

/// It has no period, so that a kernel that reads the wrong rows is seen.
fn draw(index: usize) -> usize {
    SmallRng::seed_from_u64(index as u64).random_range(0..ROWS)
}
