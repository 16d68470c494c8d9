//! Attention as it is defined: a batched product, a softmax on every score, and another batched product.

use super::{Attention, Cache};
use crate::blas::{Gemm, matmul};
use crate::layer::{Expression, Softmax, cast, copy, map, map_into};
use crate::{Alibi, DType, Device, Result, Tensor};
use kukri_ops::{AttentionOp, View};

impl Attention<'_> {
    /// What [`Attention::apply`] gives, through [`crate::blas`], with all the scores in memory. It takes no lengths.
    pub fn apply_plain(&self, q: &Tensor) -> Result<Tensor> {
        let y = self.output(q)?;
        self.apply_plain_into(q, &y).map(|()| y)
    }

    /// [`Attention::apply_plain`], into `y`.
    pub fn apply_plain_into(&self, q: &Tensor, y: &Tensor) -> Result<()> {
        let (op, _) = self.validate(q, y)?;
        if self.key_lengths.or(self.query_lengths).is_some() {
            let cause = "plain attention takes no lengths: hide the keys with a mask, or use Attention::apply";
            return Err(kukri_ops::Error::Setting(cause.into()).into());
        }
        if y.view.element_count() == 0 {
            return Ok(());
        }
        // The queries of all the heads that share a KV head are the rows of one product.
        let rows = |size| [op.kv_batch, op.batch / op.kv_batch, op.kv_heads, op.group() * op.queries, size];
        let (k, v) = (dense(self.k)?, dense(self.v)?);
        let (dtype, k) = if q.dtype() == k.dtype() { (k.dtype(), k) } else { (DType::F32, in_f32(k)?) };
        let q = reshaped(&cast(q, dtype)?, &rows(op.key_size))?;
        let scores = Gemm::new().alpha(op.scale()).output_dtype(DType::F32).apply(&q, &k.transpose(3, 4)?)?;
        self.weigh(&op, &reshaped(&scores, &[op.batch, op.heads, op.queries, op.keys])?)?;

        // TF32 holds halves exactly, and rounds a share as f16 would, but never to zero.
        let product = Gemm::new().tf32(v.dtype() != DType::F32);
        let v = if self.mask.is_some() || op.options.window.is_some() { seen(&v, &scores)? } else { in_f32(v)? };
        copy(&reshaped(&product.apply(&scores, &v)?, y.shape())?, y)
    }

    /// Turns `[batch, heads, queries, keys]` scores into their shares.
    fn weigh(&self, op: &AttentionOp, scores: &Tensor) -> Result<()> {
        let (device, options, [x, y, z]) = (&scores.device, op.options, Expression::inputs());
        if let Some(cap) = options.soft_cap {
            map_into((x / cap).tanh() * cap, &[scores], scores)?;
        }
        let slopes = options.alibi.map(|alibi| column(device, op.heads, |head| alibi.slope(head, op.heads) as f32));
        let slopes = slopes.transpose()?.as_ref().map(for_each_head);
        if let (Some(Alibi::Distance(_)), Some(slopes)) = (options.alibi, &slopes) {
            map_into(x - y * z.max(-z), &[scores, slopes, &distances(device, op)?], scores)?;
        }
        let mut mask = self.mask.cloned();
        if options.causal || options.window.is_some() {
            let [before, after] = op.reach().map(|places| places as f32);
            let hidden = zero_or_infinite((before - x).min(x + after).min(0.0));
            let distances = distances(device, op)?;
            mask = Some(match &mask {
                Some(mask) => map(hidden + y, &[&distances, mask])?,
                None => map(hidden, &[&distances])?,
            });
        }
        let sinks = self.sinks.map(|sinks| for_each_head(&sinks.with_view(sinks.view.with_last_axis())));
        let slopes = slopes.filter(|_| matches!(options.alibi, Some(Alibi::Mask(_))));
        let softmax = mask.iter().fold(Softmax::new(), Softmax::mask);
        slopes.iter().fold(sinks.iter().fold(softmax, Softmax::sinks), Softmax::slopes).apply_into(scores, scores)
    }
}

/// `[KV batch, 1, KV heads, keys, size]`.
fn dense(cache: Cache) -> Result<Tensor> {
    let rows = match cache {
        Cache::Dense(tensor) => tensor.clone(),
        Cache::Quantized(blocks) => blocks.as_weight().dequantize()?,
    };
    rows.broadcast(&[&vec![1; 5 - rows.shape().len()], rows.shape()].concat())?.transpose(0, 1)
}

fn in_f32(x: Tensor) -> Result<Tensor> {
    if x.dtype() == DType::F32 { Ok(x) } else { cast(&x, DType::F32) }
}

/// Of a new tensor.
fn reshaped(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    Ok(x.with_view(View::contiguous(x.dtype(), shape)?))
}

/// `[len, 1]`.
fn column(device: &Device, len: usize, value: impl Fn(usize) -> f32) -> Result<Tensor> {
    Tensor::from_f32(device, &Vec::from_iter((0..len).map(value)), &[len, 1], DType::F32)
}

fn for_each_head(column: &Tensor) -> Tensor {
    column.with_view(column.view.with_last_axis())
}

/// How far each key lies before each query's place.
fn distances(device: &Device, op: &AttentionOp) -> Result<Tensor> {
    let queries = column(device, op.queries, |query| (op.keys + query) as f32 - op.queries as f32)?;
    let ([query, key], keys) = (Expression::inputs(), column(device, op.keys, |key| key as f32)?);
    map(query - key, &[&queries, &keys.transpose(0, 1)?])
}

/// The values in f32, with zeros in the slots that have no share: those may hold NaN, and 0 x NaN is NaN.
fn seen(v: &Tensor, shares: &Tensor) -> Result<Tensor> {
    let ones = Tensor::unwritten(&shares.device, &[shares.shape()[3], 1], DType::F32)?;
    map_into(1.0.into(), &[], &ones)?;
    let [total, value] = Expression::inputs();
    let limit = zero_or_infinite(total);
    map(limit.min((-limit).max(value)), &[&matmul(&shares.transpose(3, 4)?, &ones)?, v])
}

/// Zero stays, and any other number overflows.
fn zero_or_infinite(x: Expression) -> Expression {
    x * f32::MAX * f32::MAX * f32::MAX
}
