//! Random blocks, made once and then dealt out, since quantizing billions of weights would take minutes.

use crate::Result;
use kukri::{Format, Matrix};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;

/// Two million weights: a pool of 4-bit blocks stays in a core's cache.
const ROWS: usize = 8192;
const COLUMNS: usize = 256;
/// Blocks are copied in runs that start anywhere. A row has parts of several, so few rows are alike.
const RUN_WEIGHTS: usize = 3 * COLUMNS;

pub struct Pool {
    /// The format, and the deviation of the weights.
    pub kind: (Format, f32),
    blocks: Matrix<'static>,
}

impl Pool {
    pub fn new((format, deviation): (Format, f32)) -> Result<Pool> {
        let blocks = if format.has_quantizer() {
            let normal = SmallRng::seed_from_u64(0).sample_iter::<f32, _>(StandardNormal).take(ROWS * COLUMNS);
            Matrix::quantize(format, ROWS, COLUMNS, &Vec::from_iter(normal.map(|value| value * deviation)))?
        } else {
            let random = Matrix::random(format, ROWS, COLUMNS, 0)?;
            let variance = random.dequantize().iter().map(|value| value * value).sum::<f32>() / (ROWS * COLUMNS) as f32;
            random.map_floats(|_, float| float * deviation / variance.sqrt())
        };
        Ok(Pool { kind: (format, deviation), blocks })
    }

    /// `bytes` are whole blocks.
    pub fn fill(&self, seed: u64, bytes: &mut [u8]) {
        let (description, mut rng) = (self.blocks.format().description(), SmallRng::seed_from_u64(seed));
        let blocks = |weights: usize| weights / description.block_len as usize;
        let block_bytes = description.block_bytes as usize;
        for run in bytes.chunks_mut(blocks(RUN_WEIGHTS) * block_bytes) {
            let first = rng.random_range(0..=blocks(ROWS * COLUMNS - RUN_WEIGHTS));
            run.copy_from_slice(&self.blocks.bytes()[first * block_bytes..][..run.len()]);
        }
    }
}
