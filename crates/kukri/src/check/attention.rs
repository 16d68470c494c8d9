//! Attention under a mask of infinities, on each type of cache.

use super::{Check, Finding, noise};
use crate::{Attention, Blocks, Cache, DType, Device, Format, Result, Tensor};
use kukri_ops::attention_reference::{Arithmetic, Inputs, error_bound};
use kukri_ops::{AttentionOptions, QuantizeOp};

const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const KEYS: usize = 300;

pub(super) fn checks() -> Vec<Check> {
    let formats = DType::ALL.map(Format::Dense).into_iter().chain(QuantizeOp::FORMATS).map(|format| (format, 64));
    let cases = formats.chain([128, 256].map(|size| (Format::Dense(DType::F16), size)));
    let check = |(format, size): (Format, usize), queries: usize| {
        let name = format!("attention: {format} cache, heads of {size}, {queries} queries");
        Check::new(name, move |device| masked(device, format, size, queries))
            .quick_if((format, size) == (Format::Dense(DType::F16), 64))
    };
    cases.flat_map(|case| [2, 70].map(|queries| check(case, queries))).collect()
}

enum Stored {
    Dense(Tensor),
    Quantized(Blocks),
}

impl Stored {
    /// With its exact values.
    fn new(device: &Device, format: Format, size: usize, seed: usize) -> Result<(Stored, Vec<f32>)> {
        let shape = [KV_HEADS, KEYS, size];
        if let Format::Dense(dtype) = format {
            return noise(device, &shape, dtype, seed).map(|(tensor, values)| (Stored::Dense(tensor), values));
        }
        let blocks = Blocks::zeros(device, format, &shape)?;
        blocks.quantize_from(&noise(device, &shape, DType::F32, seed)?.0)?;
        let values = blocks.as_weight().to_matrix()?.dequantize();
        Ok((Stored::Quantized(blocks), values))
    }

    fn cache(&self) -> Cache<'_> {
        match self {
            Stored::Dense(tensor) => tensor.into(),
            Stored::Quantized(blocks) => blocks.into(),
        }
    }
}

fn masked(device: &Device, format: Format, size: usize, queries: usize) -> Result<Finding> {
    let (q, q_values) = noise(device, &[HEADS, queries, size], DType::F32, 0)?;
    let ((k, k_values), (v, v_values)) = (Stored::new(device, format, size, 1)?, Stored::new(device, format, size, 2)?);
    let bias = |query: usize, key: usize| if (query + key).is_multiple_of(3) { f32::NEG_INFINITY } else { 0.0 };
    let biases = Vec::from_iter((0..queries * KEYS).map(|at| bias(at / KEYS, at % KEYS)));
    let mask = Tensor::from_f32(device, &biases, &[queries, KEYS], DType::F16)?;
    let y = Attention::new(k.cache(), v.cache()).causal().mask(&mask).apply(&q)?.to_f32()?;
    let inputs = Inputs {
        query_rows: [1, HEADS, queries],
        cache_rows: [1, KV_HEADS, KEYS],
        value_size: size,
        q: &|[_, head, query]| &q_values[(head * queries + query) * size..][..size],
        k: &|[_, head, key]| &k_values[(head * KEYS + key) * size..][..size],
        v: &|[_, head, key]| &v_values[(head * KEYS + key) * size..][..size],
        mask: Some(&|[_, _, query], key| bias(query, key)),
        sinks: None,
        key_lengths: None,
        query_lengths: None,
        options: AttentionOptions { causal: true, ..AttentionOptions::default() },
    };
    let bound = error_bound(Arithmetic::TensorCores, DType::F32, [format; 2], DType::F32);
    Ok(Finding { error: inputs.reference().error(&y), bound })
}
