//! The norms and RoPE.

use crate::call::{Call, Object, Optionally};
use kukri::layer::{Norm, NormKind, Pairing, Rope, RopeOptions, Yarn};
use pyo3::prelude::*;

fn norm<'py>(
    kind: NormKind,
    x: &Object<'py>,
    [weight, bias]: [Option<&Object<'py>>; 2],
    eps: f32,
) -> PyResult<Object<'py>> {
    let (mut call, x) = Call::of_tensor("x", x)?;
    let (weight, bias) = (call.optional("weight", weight)?, call.optional("bias", bias)?);
    let norm = Norm::new(kind, eps).with(weight.as_ref(), Norm::weight).with(bias.as_ref(), Norm::bias);
    call.produce(x.shape(), x.dtype(), |y| norm.apply_into(&x, y))
}

/// `x / sqrt(mean(x**2) + eps) * weight` along the last axis.
#[pyfunction]
#[pyo3(signature = (x, weight=None, eps=1e-6))]
pub fn rms_norm<'py>(x: &Object<'py>, weight: Option<&Object<'py>>, eps: f32) -> PyResult<Object<'py>> {
    norm(NormKind::Rms, x, [weight, None], eps)
}

/// `(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis.
#[pyfunction]
#[pyo3(signature = (x, weight=None, bias=None, eps=1e-5))]
pub fn layer_norm<'py>(
    x: &Object<'py>,
    weight: Option<&Object<'py>>,
    bias: Option<&Object<'py>>,
    eps: f32,
) -> PyResult<Object<'py>> {
    norm(NormKind::Layer, x, [weight, bias], eps)
}

/// `x / max(norm(x), eps)` along the last axis.
#[pyfunction]
#[pyo3(signature = (x, eps=1e-12))]
pub fn l2_norm<'py>(x: &Object<'py>, eps: f32) -> PyResult<Object<'py>> {
    norm(NormKind::L2, x, [None, None], eps)
}

/// Turns each head of `x`, which is `[..., tokens, heads, dim]`, by its token's position in `[..., tokens]`.
///
/// A pair is a value from each half of the first `rotated`, as in transformers, or with `interleaved` two neighbours,
/// as in a GGUF file of Llama. `factors` divide the pairs' frequencies, and `frequency_scale` multiplies them all.
/// `yarn_context` is the original context for YaRN, and `magnitude` multiplies the rotated values.
#[pyfunction]
#[pyo3(signature = (
    x, positions, base=10000.0, *,
    interleaved=false, rotated=None, factors=None, frequency_scale=1.0, yarn_context=None, magnitude=1.0,
))]
#[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub fn rope<'py>(
    x: &Object<'py>,
    positions: &Object<'py>,
    base: f32,
    interleaved: bool,
    rotated: Option<usize>,
    factors: Option<&Object<'py>>,
    frequency_scale: f32,
    yarn_context: Option<u32>,
    magnitude: f32,
) -> PyResult<Object<'py>> {
    let (mut call, x) = Call::of_tensor("x", x)?;
    let (positions, factors) = (call.add("positions", positions)?.as_indices()?, call.optional("factors", factors)?);
    let (pairing, yarn) = (if interleaved { Pairing::Adjacent } else { Pairing::Neox }, yarn_context.map(Yarn::new));
    let options = RopeOptions { pairing, base, rotated, frequency_scale, magnitude, yarn, ..RopeOptions::default() };
    let rope = Rope::new(&positions, options).with(factors.as_ref(), Rope::factors);
    call.produce(x.shape(), x.dtype(), |y| rope.apply_into(&x, y))
}
