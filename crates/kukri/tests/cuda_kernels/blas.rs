//! The kernels that dense linear algebra uses besides cuBLASLt's.

use kukri::DType::{Bf16, F16, F32};
use kukri::cuda::kernels::Kernel;
use kukri::cuda::kernels::layer::{Call, pad_bytes};
use kukri::ops::blas::{GemmOp, GemmOptions, GemmViews};
use kukri::ops::{Result, View, layer::LayerOp};

pub fn uses() -> Result<Vec<(String, Vec<Kernel>)>> {
    let bytes = View::contiguous(F32, &[1, 1, 1, 16, 16])?;
    let others = vec![Kernel::F32Ceiling, pad_bytes(&bytes, &bytes, [0; 2]).0.kernel];
    let mut uses = vec![("blas::others".to_owned(), others)];
    for (dtype, len) in [(F32, 1 << 24), (F16, 1 << 24), (Bf16, 1 << 24), (F16, 9999)] {
        let (view, total) = (|shape: &[usize]| View::contiguous(dtype, shape), View::contiguous(F32, &[])?);
        let (x, a, b, c) = (view(&[len])?, view(&[4096, len])?, view(&[len, 1])?, view(&[4096, 1])?);
        let options = GemmOptions { beta: 1.0, ..GemmOptions::default() };
        let ops = [
            ("dot", LayerOp::inner(&x, Some(&x), &total)?),
            ("nrm2", LayerOp::inner(&x, None, &total)?),
            (
                "gemv",
                GemmOp::new(GemmViews { a: &a, b: &b, bias: None, c: &c }, options)?.as_inner().expect("a vector"),
            ),
        ];
        for (name, op) in ops {
            let kernels = Call { op, addresses: [0; 5] }.plan().launches.iter().map(|launch| launch.kernel).collect();
            uses.push((format!("blas::{name}_{dtype}_{len}"), kernels));
        }
    }
    Ok(uses)
}
