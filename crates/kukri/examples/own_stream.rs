//! Multiplies the caller's own GPU memory, on the caller's own CUDA stream. Here the caller uses `cudarc`.

use cudarc::driver::{CudaContext, DevicePtr, DevicePtrMut};
use kukri::{DType, Device, Format, Linear, Matrix, Tensor, Weight};

const N: usize = 1024;
const K: usize = 512;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gpu = Device::cuda(0)?;
    let weight = Weight::new(&gpu, &Matrix::random(Format::Q4_K, N, K, 0)?)?;

    let stream = CudaContext::new(0)?.new_stream()?;
    let (x, mut y) = (stream.clone_htod(&[0.5f32; K])?, stream.alloc_zeros::<f32>(N)?);
    {
        let ((x, _reading), (y, _writing)) = (x.device_ptr(&stream), y.device_ptr_mut(&stream));
        // SAFETY: the stream is of the primary context. It and both arrays outlive these handles and the work.
        let (x, y) = unsafe {
            let device = gpu.on_cuda_stream(stream.cu_stream().cast())?;
            let vector = |address, len| Tensor::from_cuda_pointer(&device, address, DType::F32, &[len], &[1]);
            (vector(x, K)?, vector(y, N)?)
        };
        Linear::new(&weight).apply_into(&x, &y)?;
    }
    // The stream orders this copy after the product.
    let values = stream.clone_dtoh(&y)?;
    stream.synchronize()?;
    println!("{:.3?}", &values[..4]);
    Ok(())
}
