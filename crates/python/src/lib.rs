//! The compiled part of the Python package. It wraps the caller's arrays and calls the library.
//!
//! Doc comments on what Python sees are its docstrings. Their types are in `python/kukri/_native.pyi`.

mod array;
mod attention;
mod blas;
mod blocks;
mod call;
mod dlpack;
mod error;
mod layer;
mod linear;
mod names;
mod torch;
mod weight;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        attention::attention,
        blas::{axpy, dot, gemm, gemv, matmul, nrm2, scal},
        blocks::{Blocks, row_bytes},
        layer::{l2_norm, layer_norm, rms_norm, rope},
        linear::{embedding, linear, linear_transposed, moe_linear},
        names::ggml_types,
        torch::nvrtc_version,
        weight::{Weight, load, quantize, restore},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
