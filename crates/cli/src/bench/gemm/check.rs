//! Gaussian activations, and the error of a product on them.

use super::stack::Routing;
use anyhow::Result;
use kukri::ops::reference::Product;
use kukri::{DType, Matrix, Tensor};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;
use std::collections::BTreeMap;

/// A sample this large estimates a token's error to a few percent, and takes milliseconds at any shape.
const CHECKED_ROWS: usize = 512;
const CHECKED_TOKENS: usize = 16;

/// The bytes of `m` tokens. Each token has its own seed, so that any of them can be made again.
pub fn activations(m: usize, k: usize, dtype: DType) -> Vec<u8> {
    let mut bytes = vec![0; m * k * dtype.size()];
    bytes.par_chunks_mut(k * dtype.size()).enumerate().for_each(|(token, bytes)| {
        bytes.chunks_exact_mut(dtype.size()).zip(gaussian(token)).for_each(|(bytes, value)| dtype.write(value, bytes));
    });
    bytes
}

/// The error of `y`, the product of the stack in `weight` with [`activations`] of `dtype`, on a sample of its values.
pub fn error(weight: &Matrix, routing: &Routing, dtype: DType, y: &Tensor) -> Result<f64> {
    let ((&n, leading), k) = (y.shape().split_last().expect("an output has axes"), weight.columns());
    let mut by_matrix: BTreeMap<usize, (Vec<f32>, Vec<f32>)> = BTreeMap::new();
    for output in spread(leading.iter().product(), CHECKED_TOKENS) {
        let (index, token) = routing.source(output);
        let (x, outputs) = by_matrix.entry(index).or_default();
        x.extend(gaussian(token).take(k).map(|value| dtype.round(value)));
        outputs.extend(y.as_strided(&[n], &[1], output * n)?.to_f32()?);
    }
    by_matrix.iter().try_fold(0.0, |worst: f64, (index, (x, outputs))| {
        let bytes = n * weight.row_bytes();
        let matrix = Matrix::new(weight.format(), n, k, &weight.bytes()[index * bytes..][..bytes])?;
        let matrix = weight.order().into_iter().try_fold(matrix, Matrix::with_order)?;
        Ok(worst.max(Product::new(&matrix, x).reference_for_rows(spread(n, CHECKED_ROWS)).error(outputs)))
    })
}

fn gaussian(token: usize) -> impl Iterator<Item = f32> {
    SmallRng::seed_from_u64(token as u64).sample_iter(StandardNormal)
}

/// The first and last indices below `len`, and a random one in each stretch between: `most` in all, or every index.
///
/// Even steps could meet the same position in every tile of a kernel.
pub fn spread(len: usize, most: usize) -> impl Iterator<Item = usize> {
    let (count, mut rng) = (len.min(most), SmallRng::seed_from_u64(len as u64));
    (0..count).map(move |stretch| match stretch {
        0 => 0,
        _ if stretch == count - 1 => len - 1,
        _ => rng.random_range(stretch * len / count..(stretch + 1) * len / count),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::gemm::stack::Stack;
    use kukri::{Device, Format, Indices, Linear, Precision, Weight};

    #[test]
    fn a_sample_has_both_ends_and_no_repeats() {
        for len in [1, 2, 15, 16, 17, 777, 4096] {
            let sample: Vec<usize> = spread(len, 16).collect();
            assert_eq!((sample.len(), sample[0], sample[sample.len() - 1]), (len.min(16), 0, len - 1));
            assert!(sample.is_sorted_by(|a, b| a < b), "{sample:?}");
        }
    }

    #[test]
    fn a_wrong_last_token_is_seen() -> Result<()> {
        let (device, m, k) = (Device::cpu(), 100, 64);
        let matrix = Matrix::random(Format::Q8_0, 1000, k, 0)?;
        let x = Tensor::from_bytes(&device, &activations(m, k, DType::F32), &[m, k], DType::F32)?;
        let weight = Weight::new(&device, &matrix)?;
        let product = Linear::new(&weight).precision(Precision::Exact);
        let y = product.apply(&x)?;
        assert!(error(&matrix, &Stack::Single.route(m, 0)?, DType::F32, &y)? < 1e-5);
        product.apply_into(&x.narrow(0, 0..1)?, &y.narrow(0, m - 1..m)?)?;
        assert!(error(&matrix, &Stack::Single.route(m, 0)?, DType::F32, &y)? > 1.0);
        Ok(())
    }

    #[test]
    fn a_wrong_expert_is_seen() -> Result<()> {
        let (device, stack, m, k) = (Device::cpu(), Stack::Experts { experts: 5, used: 2 }, 3, 64);
        let (matrix, routing) = (Matrix::random(Format::Q8_0, 5 * 70, k, 0)?, stack.route(m, 0)?);
        let x = Tensor::from_bytes(&device, &activations(m, k, DType::F32), &[m, k], DType::F32)?;
        let (weight, ids) = (Weight::stacked(&device, &matrix, &[5])?, Indices::new(&device, &routing.ids, &[m, 2])?);
        let y = Linear::new(&weight).experts(&ids).precision(Precision::Exact).apply(&x)?;
        assert!(error(&matrix, &routing, DType::F32, &y)? < 1e-5);
        assert!(error(&matrix, &stack.route(m, 1)?, DType::F32, &y)? > 1.0);
        Ok(())
    }
}
