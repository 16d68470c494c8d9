//! The kernels that common products use on an H100.

use kukri::DType::{Bf16, F16, F32};
use kukri::cuda::kernels::linear::{Call, Gpu, Problem};
use kukri::cuda::kernels::{Kernel, packed::Layout};
use kukri::formats::{Group, Int4, Int4Mode};
use kukri::ops::{LinearOp, LinearOptions, View2};
use kukri::{Activation, DType, Format, Precision};

pub const INT4: Format = Format::Int4(Int4 { mode: Int4Mode::Scaled, group: Group::Of128, scales: Bf16 });

/// Each format with its usual activations.
const FORMATS: [(Format, DType); 5] =
    [(INT4, Bf16), (Format::Q4_0, F32), (Format::Q8_0, F32), (Format::Q4_K, F32), (Format::Q6_K, F32)];

/// N and K of the benchmarks, and their token counts.
pub const TUNED: [(u32, u32); 4] = [(4096, 4096), (28672, 4096), (4096, 14336), (57344, 8192)];
const TUNED_TOKENS: [u32; 9] = [1, 8, 16, 32, 64, 128, 256, 512, 4096];
const UNTUNED: [(u32, u32); 4] = [(5120, 17408), (2880, 2880), (248_320, 5120), (576, 1536)];
const UNTUNED_TOKENS: [u32; 4] = [3, 17, 100, 777];

/// The kernels of each use, with its name.
pub fn uses() -> Vec<(String, Vec<Kernel>)> {
    let mut uses = vec![("ceiling".to_owned(), vec![Kernel::ReadCeiling, Kernel::MultiplyCeiling])];
    uses.extend(crate::blocks::uses(&Gpu::H100));
    uses.extend(crate::fused::uses(&Gpu::H100, &[1, 8, 16, 64, 256, 512, 4096]));
    uses.extend(crate::quantize::uses());
    uses.extend(crate::layers::uses());
    uses.extend(crate::blas::uses().expect("the operands agree"));
    uses.extend(crate::attention::uses(&Gpu::H100));
    uses.extend(calls().iter().map(|call| (name(call), call.kernels(&call.problem().plan(&Gpu::H100)).collect())));
    uses
}

pub fn name(call: &Call) -> String {
    let op = &call.op;
    let fused = op.options.activation.map_or(String::new(), |activation| format!("_{activation:?}"));
    let shape = format!("{}x{}_m{}", op.n(), op.k(), op.m() * op.products());
    format!("{}::{}_{:?}_{shape}{fused}", op.weight.format(), op.x.dtype, op.options.precision).to_lowercase()
}

pub fn plain(format: Format, dtype: DType, (n, k): (u32, u32), m: u32, precision: Precision) -> Call {
    Call::plain(
        &Problem {
            layout: Layout::new(format),
            even_scales: true,
            x: dtype,
            m,
            n,
            k,
            precision,
            gated: false,
            among_others: false,
        },
        dtype,
    )
}

fn calls() -> Vec<Call> {
    let mut calls = Vec::new();
    for (format, dtype) in FORMATS {
        for (shapes, tokens) in [(TUNED, &TUNED_TOKENS[..]), (UNTUNED, &UNTUNED_TOKENS)] {
            for shape in shapes.into_iter().filter(|&(_, k)| format.row_bytes(k as usize).is_ok()) {
                calls.extend(tokens.iter().map(|&m| plain(format, dtype, shape, m, Precision::Fast)));
            }
        }
        calls.push(plain(format, dtype, TUNED[0], 1, Precision::Exact));
    }
    // An epilogue takes registers of its own.
    let fused = [(INT4, Bf16, Activation::Silu), (INT4, F16, Activation::Relu), (Format::Q4_K, F32, Activation::Gelu)];
    for (format, dtype, activation) in fused {
        let call = |m| with_epilogue(plain(format, dtype, TUNED[1], m, Precision::Fast), activation);
        calls.extend([1, 16, 128, 4096].map(call));
    }
    calls
}

/// Adds a bias, an activation and a residual.
pub fn with_epilogue(call: Call, activation: Activation) -> Call {
    let (y, options) = (call.op.y, LinearOptions { activation: Some(activation), ..call.op.options });
    Call { op: LinearOp { bias: Some(View2 { rows: 1, ..y }), residual: Some(y), options, ..call.op }, ..call }
}
