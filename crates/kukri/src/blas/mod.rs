//! Dense linear algebra. Views carry their strides, so no call takes a flag for a layout or a transposition.
//!
//! ```
//! use kukri::blas::{dot, matmul};
//! use kukri::{DType, Device, Tensor};
//!
//! let a = Tensor::from_f32(&Device::cpu(), &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3], DType::F32)?;
//! assert_eq!(matmul(&a, &a.transpose(0, 1)?)?.to_f32()?, [14.0, 32.0, 32.0, 77.0]);
//! assert_eq!(dot(&a, &a)?.to_f32()?, [14.0, 77.0]);
//! # Ok::<(), kukri::Error>(())
//! ```

mod gemm;
mod int8;
mod vectors;

pub use gemm::{Gemm, gemm, gemv, matmul};
pub use int8::{Int8Tensor, gemm_int8, matmul_int8};
pub use vectors::{axpy, dot, dot_into, nrm2, nrm2_into, scal};
