//! Quantizes a matrix to Q4_K, multiplies three tokens by it, and compares the result with the dense product.

use kukri::{DType, Device, Format, Matrix, Tensor, Weight, blas, linear};

const N: usize = 1024;
const K: usize = 512;

fn main() -> kukri::Result<()> {
    let device = Device::best()?;
    let wave = |len: usize| Vec::from_iter((0..len).map(|at| (at as f32 * 0.37).sin()));
    let (values, x) = (wave(N * K), Tensor::from_f32(&device, &wave(3 * K), &[3, K], DType::F32)?);

    let weight = Weight::new(&device, &Matrix::quantize(Format::Q4_K, N, K, &values)?)?;
    let y = linear(&x, &weight)?.to_f32()?;

    let dense = Tensor::from_f32(&device, &values, &[N, K], DType::F32)?;
    let exact = blas::matmul(&x, &dense.transpose(0, 1)?)?.to_f32()?;
    println!("On {}, Q4_K gives {:.1?}, and f32 gives {:.1?}.", device.id(), &y[..4], &exact[..4]);
    Ok(())
}
