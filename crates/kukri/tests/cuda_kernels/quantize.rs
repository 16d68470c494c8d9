//! The kernels that write a KV cache.

use kukri::cuda::kernels::{Kernel, quantize};
use kukri::{DType, ops::QuantizeOp};

/// Each format from each type as a cache usually is, and from f16 at odd addresses.
pub fn uses() -> Vec<(String, Vec<Kernel>)> {
    let ways = DType::ALL.map(|from| (from, true)).into_iter().chain([(DType::F16, false)]);
    let of = |format, (from, wide)| {
        let kernel = quantize::Kernel {
            format,
            from,
            wide_loads: wide,
            store_bytes: if wide { 8 } else { 1 },
            shares: true,
            scatters: false,
        };
        (format!("{format}::from_{from}{}", if wide { "" } else { "_odd" }), vec![Kernel::Quantize(kernel)])
    };
    ways.flat_map(|way| QuantizeOp::FORMATS.map(|format| of(format, way))).collect()
}
