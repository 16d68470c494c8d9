//! The fused products of a Llama and of a mixture of experts, both in Q4_K_M.

use crate::common::plain;
use kukri::cuda::kernels::Kernel;
use kukri::cuda::kernels::linear::{Bundle, Call, Fusion, Gate, Gpu, Prologue, Question};
use kukri::ops::LinearOp;
use kukri::{Activation, DType, Format, Precision};

const NORM: Prologue = Prologue::Norm(DType::F32);
/// The widths of the tokens, of Q and of K.
const MODELS: [[u32; 3]; 2] = [[4096, 4096, 1024], [2048, 4096, 512]];
const INNER: u32 = 14336;

pub fn uses(gpu: &Gpu, tokens: &[u32]) -> Vec<(String, Vec<Kernel>)> {
    let mut uses = Vec::new();
    for &m in tokens {
        let call = |format, shape, prologue| Call {
            fusion: Fusion { prologue, among_others: true, ..Fusion::default() },
            ..plain(format, DType::F32, shape, m, Precision::Fast)
        };
        let added = |call: Call| Call { op: LinearOp { residual: Some(call.op.y), ..call.op }, ..call };
        let mut add = |name: String, calls: &[Call]| uses.push((format!("fused::{name}_m{m}"), kernels(calls, gpu)));
        for [width, q, k] in MODELS {
            let members = [(Format::Q4_K, q), (Format::Q4_K, k), (Format::Q6_K, k)];
            add(format!("qkv_{width}"), &members.map(|(format, n)| call(format, (n, width), NORM)));
            add(format!("output_{width}"), &[added(call(Format::Q4_K, (width, q), Prologue::None))]);
        }
        let up = call(Format::Q4_K, (INNER, 4096), NORM);
        let gates = up.problem().can_gate(gpu);
        let gate = Some(Gate { activation: Activation::Silu, up: 0, gain: up.gain });
        add(
            "gate_up".into(),
            &if gates { vec![Call { fusion: Fusion { gate, ..up.fusion }, ..up }] } else { vec![up; 2] },
        );
        let prologue = if gates { Prologue::None } else { Prologue::Gate(Activation::Silu) };
        for format in [Format::Q4_K, Format::Q6_K] {
            add(format!("down_{format}"), &[added(call(format, (4096, INNER), prologue))]);
        }
    }
    uses
}

fn kernels(calls: &[Call], gpu: &Gpu) -> Vec<Kernel> {
    let bundle = Bundle(calls);
    let launches = match bundle.question().map(|question| question.answer(gpu)).filter(|plans| !plans.is_empty()) {
        Some(plans) => bundle.joint_launches(&plans, 0),
        None => bundle.launches(&Vec::from_iter(calls.iter().map(|call| Question::of(call).answer(gpu)[0])), 0),
    };
    launches.iter().map(|launch| launch.kernel).collect()
}
