//! A model's weights on a device.

use crate::budget::Budget;
use crate::load::{Loaded, load};
use crate::tensors::{EMBEDDINGS, OUTPUT, OUTPUT_NORM};
use crate::{Config, Result, Source, Work};
use kukri::formats::Mix;
use kukri::{DType, Device, Format, Matrix, Precision, Tensor, Weight};

/// How to load and run a model.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The most tokens in a sequence.
    pub context: usize,
    /// What a dense model becomes on load.
    pub quantize: Option<Mix>,
    /// The types of the cache: two of [`crate::CACHE_FORMATS`].
    pub keys: Format,
    /// See `keys`.
    pub values: Format,
    /// Without it, attention is two products and a softmax.
    pub flash_attention: bool,
    /// That of the products.
    pub precision: Precision,
    /// The most tokens in one step, if not what suits the device and its memory.
    pub chunk: Option<usize>,
}

impl Options {
    /// The weights as they are stored, and a cache of f16.
    pub fn with_context(context: usize) -> Options {
        let f16 = Format::Dense(DType::F16);
        Options {
            context,
            quantize: None,
            keys: f16,
            values: f16,
            flash_attention: true,
            precision: Precision::Fast,
            chunk: None,
        }
    }
}

/// Immutable: any number of [`crate::Session`]s may share it.
pub struct Model {
    pub(crate) config: Config,
    pub(crate) options: Options,
    pub(crate) budget: Budget,
    pub(crate) device: Device,
    pub(crate) embeddings: Embeddings,
    pub(crate) rope_factors: Option<Tensor>,
    pub(crate) layers: Vec<Layer>,
    pub(crate) output_norm: Tensor,
    pub(crate) output: Projection,
}

pub(crate) enum Embeddings {
    Host(Matrix<'static>),
    Device(Weight),
}

pub(crate) struct Layer {
    pub attention_norm: Tensor,
    pub queries: Projection,
    pub keys: Projection,
    pub values: Projection,
    pub query_norm: Option<Tensor>,
    pub key_norm: Option<Tensor>,
    pub attention_output: Projection,
    pub feed_forward_norm: Tensor,
    /// With a router, the other three are stacks of experts.
    pub router: Option<Projection>,
    pub gate: Projection,
    pub up: Projection,
    pub down: Projection,
}

pub(crate) struct Projection {
    pub weight: Weight,
    pub bias: Option<Tensor>,
}

impl Model {
    /// Refuses a model that does not fit before it reads any weight.
    ///
    /// `progress` gets the bytes that are loaded, and those of the whole model.
    pub fn load(
        source: &Source,
        device: &Device,
        options: &Options,
        progress: impl Fn(u64, u64) + Sync,
    ) -> Result<Model> {
        let (config, entries) = (source.config(), source.entries(options.quantize)?);
        let budget = Budget::new(config, &entries, device, options)?;
        let loaded = load(source, &entries, device, &progress)?;
        let factors = |factors: &[f32]| Tensor::from_f32(device, factors, &[factors.len()], DType::F32);
        Ok(Model {
            config: config.clone(),
            options: *options,
            budget,
            device: device.clone(),
            rope_factors: config.rope_factors.as_deref().map(factors).transpose()?,
            layers: (0..config.layers.len()).map(|index| Layer::new(&loaded, index)).collect(),
            output_norm: loaded.vectors[OUTPUT_NORM].clone(),
            output: Projection {
                weight: loaded.weights[if config.tied { EMBEDDINGS } else { OUTPUT }].clone(),
                bias: None,
            },
            embeddings: match loaded.host_embeddings {
                Some(table) => Embeddings::Host(table),
                None => Embeddings::Device(loaded.weights[EMBEDDINGS].clone()),
            },
        })
    }

    /// Its shapes and settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Where its weights are, and its sessions run.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The most tokens in one step.
    pub fn chunk(&self) -> usize {
        self.budget.chunk
    }

    /// The least that the logits of `tokens` cost, after `depth` others.
    pub fn work(&self, tokens: usize, depth: usize) -> Work {
        self.budget.work(&self.config, tokens, depth)
    }
}

impl Layer {
    fn new(loaded: &Loaded, index: usize) -> Layer {
        let vector = |module: &str, part: &str| loaded.vectors.get(&format!("blk.{index}.{module}.{part}")).cloned();
        let optional = |module: &str| {
            let weight = loaded.weights.get(&format!("blk.{index}.{module}.weight"))?.clone();
            Some(Projection { weight, bias: vector(module, "bias") })
        };
        let norm = |module| vector(module, "weight").expect("the source has every tensor");
        let projection = |module: &str| {
            optional(module).or_else(|| optional(&format!("{module}_exps"))).expect("the source has every tensor")
        };
        Layer {
            attention_norm: norm("attn_norm"),
            queries: projection("attn_q"),
            keys: projection("attn_k"),
            values: projection("attn_v"),
            query_norm: vector("attn_q_norm", "weight"),
            key_norm: vector("attn_k_norm", "weight"),
            attention_output: projection("attn_output"),
            feed_forward_norm: norm("ffn_norm"),
            router: optional("ffn_gate_inp"),
            gate: projection("ffn_gate"),
            up: projection("ffn_up"),
            down: projection("ffn_down"),
        }
    }
}
