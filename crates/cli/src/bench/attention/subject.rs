//! Which calls to benchmark. They are validated before any operand is made, so that a bad flag fails at once.

use super::Args;
use crate::bench::flags::pairs;
use anyhow::Result;
use kukri::ops::{AttentionOp, AttentionOptions, AttentionViews, View, WeightView};
use kukri::{DType, Format};
use std::ops::Range;

pub const MASK: DType = DType::F16;

#[derive(Clone, Copy)]
pub struct Subject {
    /// Its shapes, types and options. It has no mask, and the strides are not those of the operands.
    pub op: AttentionOp,
    /// Whether a dense mask takes the place of the options.
    pub is_masked: bool,
}

pub fn all(args: &Args) -> Result<Vec<Subject>> {
    let options = AttentionOptions { causal: args.causal || args.mask, window: args.window, ..Default::default() };
    let mut subjects = Vec::new();
    for (dtype, [k, v]) in args.dtype.iter().flat_map(|&dtype| args.caches(dtype).into_iter().map(move |c| (dtype, c)))
    {
        for ((heads, kv_heads), [key_size, value_size]) in
            pairs(&Vec::from_iter(pairs(&args.heads, &args.kv_heads)), &args.head_size)
        {
            for (batch, [queries, keys]) in pairs(&args.batch, &args.shapes()) {
                let dense = |size| View::contiguous(dtype, &[batch, heads, queries, size]);
                let cache = |format, size| WeightView::contiguous(format, &[batch, kv_heads, keys, size]);
                let (q, k, v, y) = (&dense(key_size)?, cache(k, key_size)?, cache(v, value_size)?, &dense(value_size)?);
                let (mask, sinks, key_lengths, query_lengths) = Default::default();
                let views = AttentionViews { q, k, v, mask, sinks, key_lengths, query_lengths, y };
                subjects.push(Subject { op: AttentionOp::new(views, options)?, is_masked: args.mask });
            }
        }
    }
    Ok(subjects)
}

impl Subject {
    pub fn query_rows(&self) -> [usize; 3] {
        [self.op.batch, self.op.heads, self.op.queries]
    }

    pub fn cache_rows(&self) -> [usize; 3] {
        [self.op.batch, self.op.kv_heads, self.op.keys]
    }

    pub fn visible(&self, query: usize) -> Range<usize> {
        self.op.visible(query, self.op.queries, self.op.keys)
    }

    pub fn cache_bytes(&self) -> usize {
        self.op.keys * self.bytes_per_key()
    }

    /// Those of the keys that some query sees.
    pub fn seen_bytes(&self) -> usize {
        (self.op.keys - self.visible(0).start) * self.bytes_per_key()
    }

    /// Of the queries, the output and the mask.
    pub fn other_bytes(&self) -> usize {
        let op = &self.op;
        let mask = usize::from(self.is_masked) * op.queries * op.keys * MASK.size();
        op.batch * op.heads * op.queries * (op.key_size + op.value_size) * op.q.dtype().size() + mask
    }

    /// Only the scores that are not hidden count.
    pub fn operations(&self) -> f64 {
        let (op, scores) = (&self.op, (0..self.op.queries).map(|query| self.visible(query).len() as f64).sum::<f64>());
        2.0 * scores * (op.batch * op.heads * (op.key_size + op.value_size)) as f64
    }

    fn bytes_per_key(&self) -> usize {
        let row = |format: Format, size| format.row_bytes(size).expect("a subject is valid");
        let op = &self.op;
        op.batch * op.kv_heads * (row(op.k.format, op.key_size) + row(op.v.format, op.value_size))
    }
}
