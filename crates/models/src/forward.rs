//! The model itself, in plain operations on f32. `Graph` fuses them.

use crate::Model;
use crate::cache::LayerCache;
use crate::model::{Layer, Projection};
use kukri::layer::{Expression, Norm, Rope, gather, map, mix, route};
use kukri::{Attention, DType, DeviceId, Format, Indices, Linear, Precision, Result, Tensor};

/// Where a step's tokens are in their sequence.
pub struct Places {
    /// `[tokens]`.
    pub positions: Indices,
    pub sight: Sight,
}

/// How attention learns which slots of the cache are filled.
pub enum Sight {
    /// `[1]`: the length of the sequence, with this step. And about what that will be.
    Length(Indices, usize),
    /// `[slots, 1]`: the numbers from zero, for the mask of plain attention on that many slots.
    Numbers(Tensor),
}

impl Model {
    /// Adds the tokens whose embeddings are `x` to the cache, and returns the logits of the last `wanted`, if any.
    pub(crate) fn forward(
        &self,
        mut x: Tensor,
        places: &Places,
        cache: &[LayerCache],
        wanted: usize,
    ) -> Result<Option<Tensor>> {
        let tokens = x.shape()[0];
        for (index, (layer, cache)) in self.layers.iter().zip(cache).enumerate() {
            let mut queries = self.project_and_cache(layer, &x, &places.positions, cache)?;
            // No later layer needs the other tokens.
            if index + 1 == self.layers.len() {
                if wanted == 0 {
                    return Ok(None);
                }
                (x, queries) = (x.narrow(0, tokens - wanted..tokens)?, queries.narrow(0, tokens - wanted..tokens)?);
            }
            let attended = self.attend(&queries, places, cache, self.config.layers[index].window)?;
            x = add(&self.linear(&layer.attention_output).apply(&attended)?, &x)?;
            x = self.feed_forward(layer, &x)?;
        }
        self.linear(&self.output).apply(&self.norm(&x, &self.output_norm)?).map(Some)
    }

    /// Writes the keys and values, and returns the queries as `[tokens, heads, size]`.
    fn project_and_cache(&self, layer: &Layer, x: &Tensor, positions: &Indices, cache: &LayerCache) -> Result<Tensor> {
        let (normed, size) = (self.norm(x, &layer.attention_norm)?, self.config.head_size);
        let heads = |projection: &Projection| {
            let [width, _] = projection.weight.shape();
            self.linear(projection).apply(&normed)?.as_strided(
                &[x.shape()[0], width / size, size],
                &[width, size, 1],
                0,
            )
        };
        let (queries, keys, values) = (heads(&layer.queries)?, heads(&layer.keys)?, heads(&layer.values)?);

        let rope = self.rope_factors.iter().fold(Rope::new(positions, self.config.rope), Rope::factors);
        let turn = |heads: Tensor, norm: &Option<Tensor>| {
            rope.apply(&norm.iter().try_fold(heads, |heads, weight| self.norm(&heads, weight))?)
        };
        let (queries, keys) = (turn(queries, &layer.query_norm)?, turn(keys, &layer.key_norm)?);
        cache.keys.write(&keys, positions)?;
        cache.values.write(&values, positions)?;
        Ok(queries)
    }

    /// For the queries of the step's last tokens, as `[tokens, heads * size]`.
    fn attend(&self, queries: &Tensor, places: &Places, cache: &LayerCache, window: Option<usize>) -> Result<Tensor> {
        let (tokens, width) = (queries.shape()[0], self.config.heads * self.config.head_size);
        let attention = Attention::new(&cache.keys, &cache.values);
        let is_plain = matches!(places.sight, Sight::Numbers(_));
        let dtype = if is_plain { DType::F32 } else { attention.dtype_for_product(self.options.precision) };
        let attended = Tensor::unwritten(&self.device, queries.shape(), dtype)?;
        let (q, y) = (queries.transpose(0, 1)?, attended.transpose(0, 1)?);
        match &places.sight {
            Sight::Length(length, likely) => {
                let attention = attention.causal().key_lengths(length).likely_keys(*likely);
                window.into_iter().fold(attention, Attention::window).apply_into(&q, &y)?;
            }
            Sight::Numbers(numbers) => {
                let (all, slots) = (places.positions.shape()[0], numbers.shape()[0]);
                let mask = mask(numbers, &places.positions.narrow(0, all - tokens..all)?, window.unwrap_or(slots))?;
                let (keys, values) = (cache.keys.first(slots)?, cache.values.first(slots)?);
                Attention::new(&keys, &values).mask(&mask).apply_plain_into(&q, &y)?;
            }
        }
        attended.as_strided(&[tokens, width], &[width, 1], 0)
    }

    /// With the residual added.
    fn feed_forward(&self, layer: &Layer, x: &Tensor) -> Result<Tensor> {
        let (normed, experts) = (self.norm(x, &layer.feed_forward_norm)?, self.config.experts);
        let gated = |ids: Option<&Indices>| {
            let apply =
                |projection: &Projection, x| ids.into_iter().fold(self.linear(projection), Linear::experts).apply(x);
            let [gate, up] = Expression::inputs();
            let inner = map(gate.silu() * up, &[&apply(&layer.gate, &normed)?, &apply(&layer.up, &normed)?])?;
            apply(&layer.down, &inner)
        };
        let Some(router) = &layer.router else { return add(&gated(None)?, x) };
        let (ids, weights) = route(&self.linear(router).apply(&normed)?, experts.used, experts.normalized)?;
        mix(&gated(Some(&ids))?, &weights, Some(x))
    }

    fn norm(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        Norm::rms(self.config.epsilon).weight(weight).apply(x)
    }

    fn linear<'a>(&self, projection: &'a Projection) -> Linear<'a> {
        // The CPU's fast dense prompts have 13 bits, and a model's outliers would grow that to 1e-2 of its logits.
        let weight = &projection.weight;
        let is_exact = weight.device().id() == DeviceId::Cpu && matches!(weight.format(), Format::Dense(_));
        let precision = if is_exact { Precision::Exact } else { self.options.precision };
        let linear = Linear::new(weight).precision(precision).output_dtype(DType::F32);
        projection.bias.iter().fold(linear, Linear::bias)
    }
}

fn add(branch: &Tensor, residual: &Tensor) -> Result<Tensor> {
    let [a, b] = Expression::inputs();
    map(a + b, &[branch, residual])
}

/// `[tokens, slots]`: zero for the slots that a token sees, and negative infinity for the others.
fn mask(numbers: &Tensor, positions: &Indices, window: usize) -> Result<Tensor> {
    let [position, slot] = Expression::inputs();
    let excess = (position - slot).min(slot - position + (window - 1) as f32).min(0.0);
    map(excess * f32::MAX * f32::MAX, &[&gather(numbers, positions)?, &numbers.transpose(0, 1)?])
}
