//! Times opening each checkpoint named, and converting all its quantized layers: the best of five runs.

use kukri_formats::checkpoint::Encoding;
use kukri_formats::{Checkpoint, Result};
use std::hint::black_box;
use std::time::{Duration, Instant};

fn main() -> Result<()> {
    for path in std::env::args().skip(1) {
        let (mut opening, mut converting, mut weights) = (Duration::MAX, Duration::MAX, 0);
        for _ in 0..5 {
            let start = Instant::now();
            let checkpoint = Checkpoint::open(&path)?;
            opening = opening.min(start.elapsed());

            let start = Instant::now();
            weights = 0;
            for tensor in checkpoint.tensors().filter(|tensor| matches!(tensor.encoding(), Encoding::Quantized(_))) {
                let (matrix, _) = black_box(tensor.stacked()?);
                weights += matrix.rows() * matrix.columns();
            }
            converting = converting.min(start.elapsed());
        }
        let rate = weights as f64 / converting.as_secs_f64() / 1e9;
        println!(
            "{path}: opens in {opening:.1?}, converts {weights} weights in {converting:.0?}, {rate:.2} G a second"
        );
    }
    Ok(())
}
