//! Attention on a cache of keys and values.

mod plain;

use crate::backend::{AttentionOperands, Storage};
use crate::step::Op;
use crate::{Alibi, Blocks, DType, Device, Error, Format, Indices, Precision, Result, Tensor};
use kukri_ops::{AttentionOp, AttentionOptions, AttentionViews, WeightView};

/// `softmax(q kᵀ / √size) v` for `q` of `[heads, queries, size]`, and `k` and `v` of `[KV heads, keys, size]`.
///
/// All three may have a batch in front. [`Attention`] has masks and the other settings.
pub fn attention<'a>(q: &Tensor, k: impl Into<Cache<'a>>, v: impl Into<Cache<'a>>) -> Result<Tensor> {
    Attention::new(k, v).apply(q)
}

/// Keys or values: a tensor, or quantized blocks.
#[derive(Clone, Copy, Debug)]
pub enum Cache<'a> {
    /// Floats of any type.
    Dense(&'a Tensor),
    /// Rows of a format that a cache can have.
    Quantized(&'a Blocks),
}

impl<'a> From<&'a Tensor> for Cache<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Cache::Dense(tensor)
    }
}

impl<'a> From<&'a Blocks> for Cache<'a> {
    fn from(blocks: &'a Blocks) -> Self {
        Cache::Quantized(blocks)
    }
}

impl<'a> Cache<'a> {
    fn rows(self, operand: &'static str) -> Result<WeightView> {
        let tensor = match self {
            Cache::Quantized(blocks) => return Ok(blocks.0.view),
            Cache::Dense(tensor) => tensor,
        };
        let ([leading @ .., 1], 3..=4) = (tensor.strides(), tensor.shape().len()) else {
            let needs = "[KV heads, keys, size] with no gaps in a row, with or without a batch in front".into();
            return Err(kukri_ops::Error::Mismatch { operand, actual: tensor.shape().to_vec(), needs }.into());
        };
        let bytes = |elements: usize| elements.saturating_mul(tensor.dtype().size());
        let strides: Vec<_> = leading.iter().copied().map(bytes).collect();
        Ok(WeightView::raw(Format::Dense(tensor.dtype()), tensor.shape(), &strides, bytes(tensor.view.offset()))?)
    }

    fn place(self) -> (&'a Device, &'a Storage) {
        match self {
            Cache::Dense(tensor) => (&tensor.device, &tensor.storage),
            Cache::Quantized(blocks) => (&blocks.0.device, &blocks.0.storage),
        }
    }
}

/// Attention with its masks and settings. A query that sees no key gets zeros.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Attention<'a> {
    k: Cache<'a>,
    v: Cache<'a>,
    mask: Option<&'a Tensor>,
    sinks: Option<&'a Tensor>,
    key_lengths: Option<&'a Tensor>,
    query_lengths: Option<&'a Tensor>,
    output_dtype: Option<DType>,
    options: AttentionOptions,
}

impl<'a> Attention<'a> {
    /// On these keys and values, with no mask, and one over the root of the head size as its scale.
    pub fn new(k: impl Into<Cache<'a>>, v: impl Into<Cache<'a>>) -> Self {
        let (mask, sinks, key_lengths, query_lengths, output_dtype, options) = Default::default();
        Attention { k: k.into(), v: v.into(), mask, sinks, key_lengths, query_lengths, output_dtype, options }
    }

    /// What multiplies each score, in place of one over the root of the head size.
    pub fn scale(mut self, scale: f32) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Hides the keys after each query's own place. The last query's place is the last key's.
    pub fn causal(mut self) -> Self {
        self.options.causal = true;
        self
    }

    /// Hides the keys that are `places` or more from each query's own place.
    pub fn window(mut self, places: usize) -> Self {
        self.options.window = Some(places);
        self
    }

    /// Turns each scaled score `s` into `cap · tanh(s / cap)`, before any bias.
    pub fn soft_cap(mut self, cap: f32) -> Self {
        self.options.soft_cap = Some(cap);
        self
    }

    /// Adds a bias that grows with a key's distance.
    pub fn alibi(mut self, alibi: Alibi) -> Self {
        self.options.alibi = Some(alibi);
        self
    }

    /// Adds a tensor that broadcasts to `[batch, heads, queries, keys]` to the scores. Negative infinity hides a key.
    pub fn mask(self, mask: &'a Tensor) -> Self {
        Attention { mask: Some(mask), ..self }
    }

    /// Gives each head one more score, from `[heads]`, which takes its share of the softmax and has no value.
    pub fn sinks(self, sinks: &'a Tensor) -> Self {
        Attention { sinks: Some(sinks), ..self }
    }

    /// How many keys each entry of the batch has, as `[batch]`. The host never reads them.
    pub fn key_lengths(self, lengths: &'a Indices) -> Self {
        Attention { key_lengths: Some(&lengths.0), ..self }
    }

    /// About how many keys [`Attention::key_lengths`] will say, which only chooses the kernel. Otherwise it is taken to be few.
    pub fn likely_keys(mut self, keys: usize) -> Self {
        self.options.likely_keys = keys;
        self
    }

    /// How many queries each entry of the batch has, as `[batch]`. Those after them get zeros.
    pub fn query_lengths(self, lengths: &'a Indices) -> Self {
        Attention { query_lengths: Some(&lengths.0), ..self }
    }

    /// The type of the tensor that [`Attention::apply`] returns, in place of the type of `q`.
    pub fn output_dtype(self, dtype: DType) -> Self {
        Attention { output_dtype: Some(dtype), ..self }
    }

    /// The output type that is fastest for a product of that precision to read next, and cannot overflow.
    pub fn dtype_for_product(&self, precision: Precision) -> DType {
        // A mean of f16 values is within f16's range, and CUDA's tensor cores take it with no staging.
        let has_halves = self.v.rows("v").is_ok_and(|rows| rows.format() == Format::Dense(DType::F16));
        let is_taken = precision == Precision::Fast && self.v.place().0.as_cuda().is_ok();
        if has_halves && is_taken { DType::F16 } else { DType::F32 }
    }

    /// Queues attention on the device of `q`. Its output has the shape of `q`, with the values' head size.
    pub fn apply(&self, q: &Tensor) -> Result<Tensor> {
        let y = self.output(q)?;
        self.apply_into(q, &y)?;
        Ok(y)
    }

    /// Queues attention into `y`, in its type. `y` overlaps no other operand.
    pub fn apply_into(&self, q: &Tensor, y: &Tensor) -> Result<()> {
        let (op, operands) = self.validate(q, y)?;
        if y.view.element_count() == 0 {
            Ok(())
        } else {
            q.device.submit(Op::Attention(op), &operands.inputs(), operands.y)
        }
    }

    fn output(&self, q: &Tensor) -> Result<Tensor> {
        let shape = AttentionOp::output_shape(&q.view, &self.v.rows("v")?);
        Tensor::unwritten(&q.device, &shape, self.output_dtype.unwrap_or(q.dtype()))
    }

    pub(crate) fn validate(&self, q: &'a Tensor, y: &'a Tensor) -> Result<(AttentionOp, AttentionOperands<'a>)> {
        let Attention { k, v, mask, sinks, key_lengths, query_lengths, options, .. } = *self;
        let ((device, keys), (value_device, values)) = (k.place(), v.place());
        device.check_holds("v", value_device)?;
        device.check_holds("the output", &y.device)?;
        let dense = |cache| if let Cache::Dense(tensor) = cache { Some(tensor) } else { None };
        let inputs = [
            ("q", Some(q)),
            ("k", dense(k)),
            ("v", dense(v)),
            ("the mask", mask),
            ("the tensor of sinks", sinks),
            ("the tensor of key lengths", key_lengths),
            ("the tensor of query lengths", query_lengths),
        ];
        for (operand, tensor) in inputs.into_iter().filter_map(|(operand, tensor)| Some((operand, tensor?))) {
            device.check_holds(operand, &tensor.device)?;
            if tensor.overlaps(y) {
                return Err(Error::Aliased(operand));
            }
        }

        let optional = [mask, sinks, key_lengths, query_lengths];
        let [mask, sinks, key_lengths, query_lengths] = optional.map(|tensor| tensor.map(|tensor| &tensor.view));
        let (k, v) = (k.rows("k")?, v.rows("v")?);
        let views = AttentionViews { q: &q.view, k, v, mask, sinks, key_lengths, query_lengths, y: &y.view };
        let [mask, sinks, key_lengths, query_lengths] = optional.map(|tensor| tensor.map(|tensor| &tensor.storage));
        let (q, k, v, y) = (&q.storage, keys, values, &y.storage);
        Ok((
            AttentionOp::new(views, options)?,
            AttentionOperands { q, k, v, mask, sinks, key_lengths, query_lengths, y },
        ))
    }
}
