//! The kernels that the planner picks on each architecture other than Hopper.
//!
//! Every card gets every family of kernels. The rarer formats are dealt among them, since a kernel takes a second or two.

use crate::common::{INT4, TUNED, name, plain, with_epilogue};
use kukri::DType::{Bf16, F16, F32};
use kukri::cuda::kernels::linear::{Call, Gpu};
use kukri::cuda::kernels::{Architecture, Kernel};
use kukri::formats::{Affine, Bits, Shift};
use kukri::ops::{LinearOp, LinearViews, View, WeightView};
use kukri::{Activation, Format, Precision};

const CARDS: [Gpu; 5] = [Gpu::A100, Gpu::RTX_3090, Gpu::RTX_4090, Gpu::B200, Gpu::RTX_5090];
/// Jetson Orin, the B300 and the DGX Spark.
const SIBLINGS: [(u32, u32); 3] = [(8, 7), (10, 3), (12, 1)];

/// The kernels of each use, with its name.
pub fn uses() -> Vec<(Architecture, String, Vec<Kernel>)> {
    let mut calls = Vec::new();
    for gpu in CARDS {
        calls.extend([1, 16, 64, 512].map(|m| (gpu, plain(Format::Q4_K, F32, TUNED[2], m, Precision::Fast))));
        calls.extend([8, 4096].map(|m| (gpu, plain(INT4, Bf16, TUNED[1], m, Precision::Fast))));
        calls.push((gpu, plain(Format::Q4_K, F32, TUNED[0], 1, Precision::Exact)));
    }
    calls.extend(CARDS.into_iter().cycle().zip(dealt_calls()));
    for (major, minor) in SIBLINGS {
        let gpu = Gpu { architecture: Architecture { major, minor }, multiprocessors: 48, ..Gpu::RTX_5090 };
        calls.push((gpu, plain(Format::Q4_0, F32, TUNED[0], 40, Precision::Fast)));
    }
    let planned = |(gpu, call): (Gpu, Call)| {
        let plan = call.groups().map_or_else(|| call.problem().plan(&gpu), |groups| groups.plan(&gpu));
        (gpu.architecture, name(&call), call.kernels(&plan).collect())
    };

    let mut uses: Vec<_> = calls.into_iter().map(planned).collect();
    for gpu in &CARDS {
        let others = crate::blocks::uses(gpu).into_iter().chain(crate::quantize::uses().into_iter().step_by(5));
        let others = others.chain(crate::attention::uses(gpu)).chain(crate::fused::uses(gpu, &[1, 100]));
        let ceilings = ("ceiling".to_owned(), vec![Kernel::ReadCeiling, Kernel::MultiplyCeiling]);
        uses.extend(others.chain([ceilings]).map(|(name, kernels)| (gpu.architecture, name, kernels)));
    }
    uses
}

/// Each format for decoding and for a prompt, each kind of job, and an epilogue.
fn dealt_calls() -> Vec<Call> {
    let affine = [(Bits::Four, Shift::ZeroPoint), (Bits::Three, Shift::Bias), (Bits::Eight, Shift::Symmetric)];
    let affine = affine.map(|(bits, shift)| (Format::Affine(Affine { bits, shift, ..Affine::default() }), F16));
    let dense = [(F16, F16), (Bf16, Bf16), (F32, F32)].map(|(weights, x)| (Format::Dense(weights), x));
    let mut calls = Vec::new();
    for (index, (format, x)) in
        Format::GGML.map(|format| (format, F32)).into_iter().chain(affine).chain(dense).enumerate()
    {
        let tokens = [[1, 512], [12, 100]][index % 2];
        calls.extend(tokens.map(|m| plain(format, x, TUNED[index % 3], m, Precision::Fast)));
    }
    calls.extend([1, 4, 64, 512, 2048].map(experts));
    let fused = |m| with_epilogue(plain(INT4, Bf16, TUNED[1], m, Precision::Fast), Activation::Silu);
    calls.extend([1, 16, 128, 512, 4096].map(fused));
    calls
}

/// Each token chooses 8 of 128 experts.
fn experts(tokens: usize) -> Call {
    let call = plain(Format::Q4_K, F32, (768, 2048), 1, Precision::Fast);
    let view = |shape: &[usize]| View::contiguous(F32, shape).expect("the shape is small");
    let (x, ids, y) = (view(&[tokens, 2048]), view(&[tokens, 8]), view(&[tokens, 8, 768]));
    let weight = WeightView::packed(Format::Q4_K, &[128, 768, 2048]).expect("the shape suits the format");
    let views = LinearViews { x: &x, ids: Some(&ids), bias: None, residual: None, y: &y };
    Call { op: LinearOp::new(weight, views, call.op.options).expect("the operands agree"), ..call }
}
