//! The kernels that a model's layer operations use, for one token and for a prompt.

use kukri::DType::{self, Bf16, F16, F32};
use kukri::Format;
use kukri::cuda::kernels::layer::rotary::{self, Chain, Scatter};
use kukri::cuda::kernels::{Kernel, layer::Call, layer::delta, quantize};
use kukri::layer::{Expression, NormKind, Order, Pairing, RopeOptions, Sections};
use kukri::ops::layer::{DeltaOp, DeltaViews, LayerOp, Router};
use kukri::ops::{QuantizeOp, Result, View, WeightView};

const HIDDEN: usize = 4096;
const VOCABULARY: usize = 248_320;

pub fn uses() -> Vec<(String, Vec<Kernel>)> {
    let mut uses = Vec::new();
    for (tokens, dtype) in [(1, F32), (4096, F32), (4096, Bf16)] {
        for (name, op) in ops(tokens, dtype).expect("the operands agree") {
            let kernels = Call { op, addresses: [0; 5] }.plan().launches.iter().map(|launch| launch.kernel).collect();
            uses.push((format!("layers::{name}_{dtype}_m{tokens}"), kernels));
        }
    }
    for (tokens, dtype, format) in [(1, F32, None), (4096, F32, None), (4096, Bf16, None), (1, F32, Some(Format::Q8_0))]
    {
        let chains = qwen_chains(tokens, dtype, format).expect("the operands agree");
        let (launch, _) = rotary::launch(&chains).expect("the kernel takes them");
        uses.push((
            format!("layers::rotary_{dtype}_{}_m{tokens}", format.unwrap_or(Format::Dense(F16))),
            vec![launch.kernel],
        ));
    }
    for format in [Format::Q8_0, Format::IQ4_NL] {
        let kernel =
            quantize::Kernel { format, from: F32, wide_loads: true, store_bytes: 8, shares: true, scatters: true };
        uses.push((format!("layers::scatter_{format}"), vec![Kernel::Quantize(kernel)]));
    }
    for tokens in [1, 8, 4096] {
        let (launch, _) = delta::launch(&delta_rule(tokens).expect("the operands agree"), [0; 8]);
        uses.push((format!("layers::delta_rule_m{tokens}"), vec![launch.kernel]));
    }
    uses
}

/// That of Qwen3.5.
fn delta_rule(tokens: usize) -> Result<DeltaOp> {
    let view = |shape: &[usize]| View::contiguous(F32, shape);
    let (k, v, gate) = (&view(&[1, tokens, 16, 128])?, &view(&[1, tokens, 32, 128])?, &view(&[1, tokens, 32, 1])?);
    let (state, snapshots) = (&view(&[1, 32, 128, 128])?, &view(&[1, 1, 32, 128, 128])?);
    DeltaOp::new(DeltaViews { q: k, k, v, gate, rate: gate, state, y: v, snapshots })
}

/// The cache is f16 unless it has a format.
fn qwen_chains(tokens: usize, dtype: DType, format: Option<Format>) -> Result<[Chain; 3]> {
    let (x, cache) = (View::contiguous(dtype, &[tokens, 8, 128])?, [8, 8192, 128]);
    let (weight, ids, rows) = (View::contiguous(dtype, &[128])?, View::contiguous(F32, &[tokens])?, x.transpose(0, 1)?);
    let (call, neox) =
        (|op| Call { op, addresses: [0; 5] }, RopeOptions { pairing: Pairing::Neox, ..RopeOptions::default() });
    let norm = Some(call(LayerOp::norm(NormKind::Rms, 1e-6, &x, [Some(&weight), None], &x)?));
    let queries = Chain { norm, rope: Some(call(LayerOp::rope(neox, &x, &ids, None, &x)?)), scatter: None };
    let scatter = Some(match format {
        Some(format) => {
            Scatter::Blocks(QuantizeOp::with_ids(&rows, Some(&ids), WeightView::contiguous(format, &cache)?)?, [0; 3])
        }
        None => Scatter::Rows(call(LayerOp::scatter(&rows, &ids, &View::contiguous(F16, &cache)?)?)),
    });
    Ok([queries.clone(), Chain { scatter: scatter.clone(), ..queries }, Chain { scatter, ..Chain::default() }])
}

fn ops(tokens: usize, dtype: DType) -> Result<Vec<(&'static str, LayerOp)>> {
    let rows = |columns| View::contiguous(dtype, &[tokens, columns]);
    let ids = |columns| View::contiguous(F32, &[tokens, columns]);
    let (x, odd, logits, heads) =
        (rows(HIDDEN)?, rows(4099)?, rows(VOCABULARY)?, View::contiguous(dtype, &[tokens, 32, 128])?);
    let (weight, positions) = (View::contiguous(F32, &[HIDDEN])?, View::contiguous(F32, &[tokens])?);
    let (mask, cache) = (View::contiguous(F16, x.shape())?, View::contiguous(F16, &[8192, HIDDEN])?);
    let (wide, own_weight) = (rows(14336)?, View::contiguous(dtype, &[14336])?);
    let transposed = View::contiguous(dtype, &[HIDDEN, tokens])?.transpose(0, 1)?;
    let ([a, b], plain) = (Expression::inputs(), RopeOptions::default());
    let neox = RopeOptions { pairing: Pairing::Neox, ..plain };
    let sections = RopeOptions {
        rotated: Some(64),
        sections: Some(Sections { pairs: [11, 11, 10, 0], interleaved: true }),
        ..neox
    };
    let (taps, silu) = (View::contiguous(F32, &[HIDDEN, 4])?.transpose(0, 1)?, Some(kukri::Activation::Silu));
    let norm = |kind, x: &View, affine| LayerOp::norm(kind, 1e-6, x, affine, x);
    let best = |columns, keep| LayerOp::sort(Order::Descending, &rows(columns)?, &ids(keep)?);
    Ok(vec![
        ("add", LayerOp::map(a + b, &[&x, &x], &x)?),
        ("softplus", LayerOp::map(a.softplus(), &[&x], &x)?),
        ("clamped_swiglu", LayerOp::map(a.clamped_swiglu(b, 1.702, 7.0), &[&x, &x], &x)?),
        ("odd_div", LayerOp::map(a / b, &[&odd, &rows(1)?], &odd)?),
        ("transpose", LayerOp::map(a, &[&transposed], &x)?),
        ("gather", LayerOp::gather(&cache, &positions, &x)?),
        ("scatter", LayerOp::scatter(&x, &positions, &cache)?),
        ("rms_norm", norm(NormKind::Rms, &x, [Some(&weight), None])?),
        ("own_rms_norm", norm(NormKind::Rms, &x, [Some(&own_weight.narrow(0, 0..HIDDEN)?), None])?),
        ("layer_norm", norm(NormKind::Layer, &x, [Some(&weight); 2])?),
        ("wide_layer_norm", norm(NormKind::Layer, &wide, [Some(&own_weight); 2])?),
        ("long_rms_norm", norm(NormKind::Rms, &logits, [Some(&logits), None])?),
        ("l2_norm", norm(NormKind::L2, &heads, [None; 2])?),
        ("softmax", LayerOp::softmax(0.1, &x, [Some(&mask), None, None], &x)?),
        ("sinks_softmax", LayerOp::softmax(0.1, &x, [Some(&mask), Some(&rows(1)?), Some(&rows(1)?)], &x)?),
        ("odd_softmax", LayerOp::softmax(0.1, &odd, [Some(&odd), None, None], &odd)?),
        ("long_softmax", LayerOp::softmax(1.0, &logits, [None; 3], &logits)?),
        ("sum", LayerOp::sum(&x, &rows(1)?)?),
        ("rope", LayerOp::rope(plain, &heads, &positions, Some(&weight), &heads)?),
        ("rope_neox", LayerOp::rope(neox, &heads, &positions, None, &heads)?),
        ("rope_sections", LayerOp::rope(sections, &heads, &View::contiguous(F32, &[4, tokens])?, None, &heads)?),
        ("argmax", best(VOCABULARY, 1)?),
        ("experts", best(128, 8)?),
        ("route", LayerOp::route(Router { used: 8, normalize: true }, &rows(128)?, &ids(16)?)?),
        ("mix", LayerOp::mix(&View::contiguous(dtype, &[tokens, 8, HIDDEN])?, &ids(8)?, Some(&x), &x)?),
        ("convolve", LayerOp::convolve(&View::contiguous(dtype, &[tokens + 3, HIDDEN])?, &taps, silu, &x)?),
        ("top_k", best(VOCABULARY, 40)?),
        ("top_8", best(HIDDEN, 8)?),
        ("long_argsort", best(HIDDEN, HIDDEN)?),
        ("argsort", best(128, 128)?),
    ])
}
