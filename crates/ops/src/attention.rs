//! Attention: `softmax(Q Kᵀ · scale + bias) V` for each head.

use crate::{Error, MAX_EXTENT, QuantizeOp, Result, View, WeightView};
use kukri_formats::{DType, Format};
use std::ops::Range;

/// A linear bias whose slope falls from head to head. Its number is the largest exponent, 8 in the original.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Alibi {
    /// The slope times the distance between query and key is taken from each score.
    Distance(f32),
    /// The slope multiplies the mask, which holds the negated distances, as in ggml.
    Mask(f32),
}

impl Alibi {
    /// What multiplies the distance in this one of `heads`.
    pub fn slope(self, head: usize, heads: usize) -> f64 {
        // The heads past a power of two take the slopes that twice as many would add.
        let whole = 1 << heads.ilog2();
        let steps = if head < whole { (head + 1) as f64 } else { (head - whole) as f64 + 0.5 };
        (steps * self.slope_step(heads)).exp2()
    }

    /// The logarithm to base 2 of the first head's slope.
    pub fn slope_step(self, heads: usize) -> f64 {
        let (Alibi::Distance(max_bias) | Alibi::Mask(max_bias)) = self;
        -f64::from(max_bias) / (1usize << heads.ilog2()) as f64
    }
}

/// The settings of attention that are not tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AttentionOptions {
    /// One over the root of the keys' head size, where absent.
    pub scale: Option<f32>,
    /// A query sees no key after its own place. The last query's place is the last key's.
    pub causal: bool,
    /// A query sees no key that is this many places or more from its own.
    pub window: Option<usize>,
    /// Turns each scaled score `s` into `cap · tanh(s / cap)`, before any bias.
    pub soft_cap: Option<f32>,
    /// A bias that grows with a key's distance.
    pub alibi: Option<Alibi>,
    /// About how many keys the lengths on the device will say. It guides the planner, and changes no result.
    pub likely_keys: usize,
}

/// The tensors of attention. The batch's axis is in all of `q`, `k`, `v` and `y`, or in none.
#[derive(Clone, Copy, Debug)]
pub struct AttentionViews<'a> {
    /// `[batch, heads, queries, key size]`.
    pub q: &'a View,
    /// `[batch, KV heads, keys, key size]`, raw.
    pub k: WeightView,
    /// `[batch, KV heads, keys, value size]`, raw.
    pub v: WeightView,
    /// Broadcast to `[batch, heads, queries, keys]`.
    pub mask: Option<&'a View>,
    /// `[heads]`.
    pub sinks: Option<&'a View>,
    /// `[batch]`, as i32.
    pub key_lengths: Option<&'a View>,
    /// `[batch]`, as i32.
    pub query_lengths: Option<&'a View>,
    /// `[batch, heads, queries, value size]`.
    pub y: &'a View,
}

/// An operand with a row for each entry of the batch, head and query or key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// Dense, or a quantized cache's.
    pub format: Format,
    /// In bytes, as the strides are.
    pub offset: usize,
    /// Along the batch, the heads and the rows; zero where there is only one, or the operand is broadcast.
    pub strides: [usize; 3],
    /// Between the values of a dense row, or the blocks of a quantized one.
    pub step: usize,
}

/// Validated attention.
///
/// Consecutive heads share a KV head, and consecutive entries of the batch may share a cache. The rows of `k`, `v`
/// and the mask have no gaps. A query that sees no key, or lies past its entry's length, gets zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct AttentionOp {
    pub batch: usize,
    pub kv_batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub q: Rows,
    pub k: Rows,
    pub v: Rows,
    pub y: Rows,
    /// Added to the scores. Negative infinity hides a key.
    pub mask: Option<Rows>,
    /// For each head, a score that joins the softmax and has no value.
    pub sinks: Option<Rows>,
    /// For each entry of the batch, as i32, which counts as clamped to what the tensors hold.
    pub key_lengths: Option<Rows>,
    pub query_lengths: Option<Rows>,
    pub options: AttentionOptions,
}

impl Rows {
    /// Where a row starts in its buffer.
    pub fn byte(&self, entry: usize, head: usize, row: usize) -> usize {
        self.offset + entry * self.strides[0] + head * self.strides[1] + row * self.strides[2]
    }

    /// # Panics
    /// If the rows are quantized, which only keys and values can be.
    pub fn dtype(&self) -> DType {
        let Format::Dense(dtype) = self.format else { panic!("{} is not dense", self.format) };
        dtype
    }

    /// A view of up to four axes, as the last of `[batch, heads, rows, values]`.
    fn dense(view: &View) -> Rows {
        let (size, mut steps) = (view.dtype().size(), [0; 4]);
        for (step, (&len, &stride)) in steps.iter_mut().rev().zip(view.shape().iter().zip(view.strides()).rev()) {
            *step = if len > 1 { stride * size } else { 0 };
        }
        let [strides @ .., step] = steps;
        Rows { format: Format::Dense(view.dtype()), offset: view.offset() * size, strides, step }
    }

    /// A view of one axis, which runs along `axis`.
    fn along(axis: usize, view: &View) -> Rows {
        let rows = Rows::dense(view);
        Rows { strides: std::array::from_fn(|index| if index == axis { rows.step } else { 0 }), ..rows }
    }

    fn cache(view: &WeightView) -> Rows {
        let strides = std::array::from_fn(|axis| if view.lens()[axis] > 1 { view.strides()[axis] } else { 0 });
        let (format, offset) = (view.format(), view.raw_offset().expect("a cache is raw"));
        Rows { format, offset, strides, step: format.description().block_bytes as usize }
    }
}

impl AttentionOp {
    /// The types of keys and of values.
    pub fn formats() -> impl Iterator<Item = Format> + Clone {
        DType::ALL.map(Format::Dense).into_iter().chain(QuantizeOp::FORMATS)
    }

    /// The head sizes of keys and of values.
    pub fn head_sizes() -> impl Iterator<Item = (usize, usize)> + Clone {
        (40..=256).step_by(8).chain([512]).map(|size| (size, size)).chain([(192, 128), (576, 512)])
    }

    /// That of `q`, with the values' head size.
    pub fn output_shape(q: &View, v: &WeightView) -> Vec<usize> {
        q.shape().iter().copied().take(q.shape().len().saturating_sub(1)).chain([v.columns()]).collect()
    }

    /// Checks that the views and the options agree.
    pub fn new(views: AttentionViews, options: AttentionOptions) -> Result<AttentionOp> {
        let AttentionViews { q, k, v, mask, sinks, key_lengths, query_lengths, y } = views;
        let [batch, heads, queries, key_size] = match *q.shape() {
            [heads, queries, size] => [1, heads, queries, size],
            [batch, heads, queries, size] => [batch, heads, queries, size],
            _ => return Err(mismatch("q", q.shape(), "[heads, queries, size], with or without a batch in front")),
        };
        let ([kv_batch, kv_heads, keys], value_size) = (k.lens(), v.columns());
        let shares = |all: usize, shared: usize| shared > 0 && all.is_multiple_of(shared) || all == 0;
        if k.shape().len() != q.shape().len() || k.columns() != key_size {
            return Err(mismatch("k", &k.shape(), format!("the axes and the head size of q, {:?}", q.shape())));
        }
        if !shares(heads, kv_heads) || !shares(batch, kv_batch) {
            return Err(mismatch(
                "k",
                &k.shape(),
                format!("a batch and heads that divide those of q, {:?}", q.shape()),
            ));
        }
        if (v.stack(), v.rows()) != (k.stack(), keys) {
            return Err(mismatch("v", &v.shape(), format!("the batch, heads and keys of k, {:?}", k.shape())));
        }
        if !AttentionOp::head_sizes().any(|sizes| sizes == (key_size, value_size)) {
            return Err(Error::HeadSize { keys: key_size, values: value_size });
        }
        if let Some(odd) = [k, v].iter().find(|view| !AttentionOp::formats().any(|format| format == view.format())) {
            return Err(Error::CacheFormat(odd.format()));
        }
        let extent = batch.saturating_mul(heads).saturating_mul(queries);
        if extent > MAX_EXTENT {
            return Err(Error::TooLarge { what: "the number of queries in all heads", extent, limit: MAX_EXTENT });
        }

        let output_shape = AttentionOp::output_shape(q, &v);
        let exact = [
            ("the output", Some(y), &output_shape[..]),
            ("the tensor of sinks", sinks, &[heads]),
            ("the tensor of key lengths", key_lengths, &[batch]),
            ("the tensor of query lengths", query_lengths, &[batch]),
        ];
        for (operand, view, shape) in exact {
            if let Some(view) = view.filter(|view| view.shape() != shape) {
                return Err(mismatch(operand, view.shape(), format!("{shape:?}")));
            }
        }
        if !y.is_disjoint() {
            return Err(Error::OverlappingOutput(y.strides().to_vec()));
        }
        mask.map(|mask| check_mask(mask, [batch, heads, queries, keys])).transpose()?;
        options.check(mask.is_some())?;
        Ok(AttentionOp {
            batch,
            kv_batch,
            heads,
            kv_heads,
            queries,
            keys,
            key_size,
            value_size,
            q: Rows::dense(q),
            k: Rows::cache(&k),
            v: Rows::cache(&v),
            y: Rows::dense(y),
            mask: mask.map(Rows::dense),
            sinks: sinks.map(|view| Rows::along(1, view)),
            key_lengths: key_lengths.map(|view| Rows::along(0, view)),
            query_lengths: query_lengths.map(|view| Rows::along(0, view)),
            options,
        })
    }

    /// What multiplies the scores.
    pub fn scale(&self) -> f32 {
        self.options.scale.unwrap_or((self.key_size as f32).sqrt().recip())
    }

    /// The heads that share a KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// How many keys before a query's place it may see, and how many after it.
    pub fn reach(&self) -> [usize; 2] {
        let window = self.options.window.map_or(MAX_EXTENT, |window| (window - 1).min(MAX_EXTENT));
        [window, if self.options.causal { 0 } else { window }]
    }

    /// The keys within reach of a query, in an entry of that many `queries` and `keys`.
    pub fn visible(&self, query: usize, queries: usize, keys: usize) -> Range<usize> {
        let ([before, after], place) = (self.reach(), keys + query);
        place.saturating_sub(queries + before)..(place + after + 1).saturating_sub(queries).min(keys)
    }
}

impl AttentionOptions {
    fn check(&self, has_mask: bool) -> Result<()> {
        let max_bias = self.alibi.map(|(Alibi::Distance(max_bias) | Alibi::Mask(max_bias))| max_bias);
        for (name, value) in [("scale", self.scale), ("soft cap", self.soft_cap), ("ALiBi bias", max_bias)] {
            if let Some(value) = value.filter(|value| !(1e-9..=1e9).contains(value)) {
                return Err(Error::Setting(format!("attention's {name} is {value}: give one from 1e-9 to 1e9")));
            }
        }
        match *self {
            AttentionOptions { window: Some(0), .. } => Err("a window of 0 sees no key: give 1 or more"),
            AttentionOptions { alibi: Some(Alibi::Mask(_)), .. } if !has_mask => {
                Err("Alibi::Mask scales a mask: give one, or use Alibi::Distance")
            }
            _ => Ok(()),
        }
        .map_err(|cause| Error::Setting(cause.into()))
    }
}

fn check_mask(mask: &View, scores: [usize; 4]) -> Result<()> {
    let (shape, keys) = (mask.shape(), scores[3]);
    let broadcasts = shape.iter().rev().zip(scores.iter().rev()).all(|(&len, &all)| len == all || len == 1);
    if shape.len() > scores.len() || shape.last() != Some(&keys) || !broadcasts {
        return Err(mismatch("the mask", shape, format!("{keys} keys, and to broadcast to {scores:?}")));
    }
    if keys > 1 && mask.strides().last() != Some(&1) {
        return Err(Error::Gaps("the mask"));
    }
    Ok(())
}

fn mismatch(operand: &'static str, actual: &[usize], needs: impl Into<String>) -> Error {
    Error::Mismatch { operand, actual: actual.to_vec(), needs: needs.into() }
}
