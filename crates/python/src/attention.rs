//! Attention.

use crate::array::{Element, Kind};
use crate::blocks::Blocks;
use crate::call::{Call, Object, Optionally, with_last};
use kukri::{Alibi, Attention, Tensor};
use pyo3::prelude::*;

enum Cache {
    Dense(Tensor),
    Quantized(kukri::Blocks),
}

impl Cache {
    fn new<'py>(call: &mut Call<'py>, name: &'static str, object: &Object<'py>) -> PyResult<Cache> {
        match object.cast_exact::<Blocks>() {
            Ok(blocks) => blocks.get().wrap(call, name).map(Cache::Quantized),
            Err(_) => call.tensor(name, object).map(Cache::Dense),
        }
    }

    fn operand(&self) -> kukri::Cache<'_> {
        match self {
            Cache::Dense(tensor) => tensor.into(),
            Cache::Quantized(blocks) => blocks.into(),
        }
    }

    fn head_size(&self) -> usize {
        match self {
            Cache::Dense(tensor) => tensor.shape().last().map_or(0, |&size| size),
            Cache::Quantized(blocks) => blocks.as_weight().shape()[1],
        }
    }
}

/// The library adds its mask to the scores, so one of booleans is converted.
fn additive<'py>(call: &mut Call<'py>, mask: &Object<'py>) -> PyResult<Tensor> {
    let array = call.add("mask", mask)?.latest();
    if array.element != Some(Element::Bool) {
        return call.as_tensor();
    }
    let floats = array.kind.module(mask.py())?.call_method1("where", (mask, 0.0, f64::NEG_INFINITY))?;
    let floats = match array.kind {
        Kind::NumPy => floats.call_method1("astype", ("float32", "C"))?,
        Kind::Torch => floats.call_method0("float")?.call_method0("contiguous")?,
    };
    call.tensor("mask", &floats)
}

/// `softmax(scale * q @ k.T + mask) @ v` on `[batch, heads, tokens, dim]`, with or without the batch.
///
/// `k` and `v` may have fewer heads than `q`, and may be `Blocks`. `causal` and `window` align the last query with
/// the last key. A mask is floats to add, or booleans that are true where a query sees a key. A query that sees none
/// gets zeros.
#[pyfunction]
#[pyo3(signature = (
    q, k, v, causal=false, mask=None, scale=None, *,
    window=None, soft_cap=None, alibi=None, sinks=None, key_lengths=None, query_lengths=None,
))]
#[allow(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub fn attention<'py>(
    q: &Object<'py>,
    k: &Object<'py>,
    v: &Object<'py>,
    causal: bool,
    mask: Option<&Object<'py>>,
    scale: Option<f32>,
    window: Option<usize>,
    soft_cap: Option<f32>,
    alibi: Option<f32>,
    sinks: Option<&Object<'py>>,
    key_lengths: Option<&Object<'py>>,
    query_lengths: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let (mut call, q) = Call::of_tensor("q", q)?;
    let (k, v) = (Cache::new(&mut call, "k", k)?, Cache::new(&mut call, "v", v)?);
    let (mask, sinks) = (mask.map(|mask| additive(&mut call, mask)).transpose()?, call.optional("sinks", sinks)?);
    let mut lengths = |name, given: Option<_>| given.map(|lengths| call.add(name, lengths)?.as_indices()).transpose();
    let (key_lengths, query_lengths) = (lengths("key_lengths", key_lengths)?, lengths("query_lengths", query_lengths)?);
    let attention = Attention::new(k.operand(), v.operand())
        .with(causal.then_some(()), |attention, ()| attention.causal())
        .with(mask.as_ref(), Attention::mask)
        .with(scale, Attention::scale)
        .with(window, Attention::window)
        .with(soft_cap, Attention::soft_cap)
        .with(alibi.map(Alibi::Distance), Attention::alibi)
        .with(sinks.as_ref(), Attention::sinks)
        .with(key_lengths.as_ref(), Attention::key_lengths)
        .with(query_lengths.as_ref(), Attention::query_lengths);
    call.produce(&with_last(q.shape(), v.head_size()), q.dtype(), |y| attention.apply_into(&q, y))
}
