//! A model's sizes and settings, whichever kind of file they came from.

mod gguf;
mod hub;
mod settings;

pub(crate) use hub::llama3_factors;

use crate::source::folder_of;
use crate::{Error, Result};
use kukri::formats::Checkpoint;
use kukri::layer::RopeOptions;
use std::path::Path;

/// A family of models that Kukri runs itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Architecture {
    /// With Mistral and SmolLM2.
    Llama,
    /// Adds biases to the queries, keys and values.
    Qwen2,
    /// Norms each head of the queries and keys instead.
    Qwen3,
    /// Qwen3, with experts.
    Qwen3Moe,
}

/// A model's shapes and settings.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// Its family.
    pub architecture: Architecture,
    /// How many tokens it knows.
    pub vocabulary: usize,
    /// The values of a token between layers.
    pub width: usize,
    /// The values between the up and down projections of a layer without experts.
    pub inner_width: usize,
    /// Of the queries.
    pub heads: usize,
    /// Of the keys and values.
    pub kv_heads: usize,
    /// The values of one head.
    pub head_size: usize,
    /// From the first to the last.
    pub layers: Vec<LayerConfig>,
    /// Meaningful only if a layer has them.
    pub experts: Experts,
    /// The longest sequence that the model was made for.
    pub context: usize,
    /// Of every norm.
    pub epsilon: f32,
    /// The same in every layer.
    pub rope: RopeOptions,
    /// What divides each pair's frequency, in Llama 3.
    pub rope_factors: Option<Vec<f32>>,
    /// Whether the embeddings are also the output's weights.
    pub tied: bool,
}

/// What differs from one layer to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LayerConfig {
    /// How many tokens a token sees, counting itself, if not all before it.
    pub window: Option<usize>,
    /// In place of one gated unit.
    pub has_experts: bool,
}

/// Of the layers that have any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Experts {
    /// In one layer.
    pub count: usize,
    /// By each token.
    pub used: usize,
    /// The values between an expert's up and down projections.
    pub inner_width: usize,
    /// Whether the weights of a token's experts are scaled to sum to one.
    pub normalized: bool,
}

impl Architecture {
    const ALL: [Architecture; 4] = [Self::Llama, Self::Qwen2, Self::Qwen3, Self::Qwen3Moe];

    /// As GGUF spells it.
    pub fn name(self) -> &'static str {
        match self {
            Architecture::Llama => "llama",
            Architecture::Qwen2 => "qwen2",
            Architecture::Qwen3 => "qwen3",
            Architecture::Qwen3Moe => "qwen3moe",
        }
    }

    fn named(name: &str) -> Result<Architecture> {
        let found = Architecture::ALL.into_iter().find(|architecture| architecture.name() == name);
        found.ok_or_else(|| Error::Unsupported(format!("the architecture {name:?}")))
    }

    pub(crate) fn norms_heads(self) -> bool {
        matches!(self, Architecture::Qwen3 | Architecture::Qwen3Moe)
    }
}

impl Config {
    /// That of a folder's `config.json`, which can be read before the weights have arrived.
    pub fn in_folder(folder: &Path) -> Result<Config> {
        hub::read(folder)?.checked()
    }

    pub(crate) fn of(checkpoint: &Checkpoint) -> Result<Config> {
        if checkpoint.is_gguf() { gguf::read(checkpoint)?.checked() } else { Config::in_folder(folder_of(checkpoint)) }
    }

    fn checked(self) -> Result<Config> {
        let Config { vocabulary, heads, kv_heads, head_size, experts: Experts { count, used, .. }, .. } = self;
        if !(1..=i32::MAX as usize).contains(&vocabulary) {
            return Err(Error::Settings(format!("the vocabulary has {vocabulary} tokens")));
        }
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::Settings(format!("{kv_heads} KV heads do not divide {heads} heads")));
        }
        if used > count {
            return Err(Error::Settings(format!("a token uses {used} of {count} experts")));
        }
        if !(40..=256).contains(&head_size) || !head_size.is_multiple_of(8) {
            return Err(Error::Unsupported(format!("heads of {head_size} values")));
        }
        let rotated = self.rope.rotated.unwrap_or(head_size);
        let pairs = self.rope_factors.as_ref().map_or(rotated / 2, Vec::len);
        if rotated > head_size || rotated != 2 * pairs {
            return Err(Error::Settings(format!(
                "RoPE has {pairs} pairs for {rotated} values, in heads of {head_size}"
            )));
        }
        Ok(self)
    }
}
