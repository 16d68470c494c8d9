//! GGUF files of real models' shapes and random weights, which llama.cpp loads too.

mod others;
mod pool;
mod vocabulary;

use crate::config::llama3_factors;
use crate::tensors::{EMBEDDINGS, ROPE_FACTORS};
use crate::{Architecture, Config, Error, Experts, LayerConfig, Result};
use kukri::formats::Mix;
use kukri::formats::checkpoint::{Metadata, NewTensor, Value, write_gguf};
use kukri::layer::{Pairing, RopeOptions};
use kukri::{DType, Format};
use pool::Pool;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

/// About that of a trained model's weights.
const DEVIATION: f32 = 0.02;
/// Far more than the layers add, so that tokens stay unlike one another and choose their experts evenly.
const EMBEDDING_DEVIATION: f32 = 4.0;

/// Of a convolution's few weights.
const TAP_DEVIATION: f32 = 0.5;
/// The factor of the logarithm of what a state keeps with each token.
const FORGETTING: f32 = -0.1;

/// Those that have a [`config`].
pub const MODELS: [&str; 3] = ["llama-3.1-8b", "llama-3.2-1b", "qwen3-30b-a3b"];

/// The settings of one of [`MODELS`].
pub fn config(name: &str) -> Result<Config> {
    let factors = |head_size, factor| Some(llama3_factors(5e5, head_size, factor, 8192, [1.0, 4.0]));
    let llama = Config {
        architecture: Architecture::Llama,
        vocabulary: 128_256,
        width: 4096,
        inner_width: 14_336,
        heads: 32,
        kv_heads: 8,
        head_size: 128,
        layers: vec![LayerConfig::default(); 32],
        experts: Experts::default(),
        context: 131_072,
        epsilon: 1e-5,
        rope: RopeOptions { base: 5e5, ..RopeOptions::default() },
        rope_factors: factors(128, 8.0),
        tied: false,
    };
    Ok(match MODELS.iter().position(|known| known.eq_ignore_ascii_case(name)) {
        Some(0) => llama,
        Some(1) => Config {
            width: 2048,
            inner_width: 8192,
            head_size: 64,
            layers: vec![LayerConfig::default(); 16],
            rope_factors: factors(64, 32.0),
            tied: true,
            ..llama
        },
        Some(_) => Config {
            architecture: Architecture::Qwen3Moe,
            vocabulary: 151_936,
            width: 2048,
            inner_width: 6144,
            kv_heads: 4,
            layers: vec![LayerConfig { window: None, has_experts: true }; 48],
            experts: Experts { count: 128, used: 8, inner_width: 768, normalized: true },
            context: 40_960,
            epsilon: 1e-6,
            rope: RopeOptions { pairing: Pairing::Neox, base: 1e6, ..RopeOptions::default() },
            rope_factors: None,
            ..llama
        },
        None => return Err(Error::Request(format!("unknown model {name:?}: use one of {}", MODELS.join(", ")))),
    })
}

/// All the models that [`write_named`] knows.
pub fn names() -> impl Iterator<Item = &'static str> {
    MODELS.into_iter().chain(others::NAMES)
}

/// Writes a model with the sizes of `config`, always with the same bytes.
///
/// `progress` gets the bytes that are written, and those of the whole model.
pub fn write(config: &Config, mix: Mix, path: &Path, progress: impl Fn(u64, u64) + Sync) -> Result<()> {
    Blueprint::new(config.clone(), false).write(mix, path, progress)
}

/// The same for one of [`names`]. A small one has four narrow layers, each of which changes the logits markedly.
pub fn write_named(
    name: &str,
    is_small: bool,
    mix: Mix,
    path: &Path,
    progress: impl Fn(u64, u64) + Sync,
) -> Result<()> {
    let (mut config, amend): (_, others::Amendment) =
        match others::NAMES.iter().position(|known| known.eq_ignore_ascii_case(name)) {
            Some(index) => others::sizes(index),
            None => (config(name)?, |_| ()),
        };
    if is_small {
        config.layers.truncate(4);
        (config.vocabulary, config.width, config.inner_width, config.heads, config.kv_heads) =
            (512, 4 * config.head_size.min(128), 512, 4, 2);
        config.experts = Experts {
            count: config.experts.count.min(8),
            used: config.experts.used.min(4),
            inner_width: 256,
            ..config.experts
        };
    }
    let mut blueprint = Blueprint::new(config, is_small);
    amend(&mut blueprint);
    blueprint.write(mix, path, progress)
}

/// All that is in a file but its weights and its vocabulary.
struct Blueprint {
    config: Config,
    is_small: bool,
    family: &'static str,
    /// Of two with one key, the later counts.
    settings: Vec<(&'static str, Value)>,
    shapes: Vec<(String, Vec<usize>)>,
}

fn count(count: usize) -> Value {
    Value::Unsigned(count as u64)
}

impl Blueprint {
    fn new(config: Config, is_small: bool) -> Blueprint {
        let slots = config.slots().into_iter().filter(|slot| slot.is_required).map(|slot| (slot.name, slot.shape));
        let factors = config.rope_factors.iter().map(|factors| (ROPE_FACTORS.to_owned(), vec![factors.len()]));
        let (shapes, family) = (slots.chain(factors).collect(), config.architecture.name());
        Blueprint { settings: settings(&config), config, is_small, family, shapes }
    }

    fn write(self, mix: Mix, path: &Path, progress: impl Fn(u64, u64) + Sync) -> Result<()> {
        let formats = mix.formats(self.shapes.iter().map(|(name, shape)| (name.as_str(), &shape[..])));
        let tensor = |((name, shape), format): (&(String, Vec<usize>), Option<Format>)| {
            // That model was trained with its experts in this format.
            let native = (self.family == "gpt-oss" && shape.len() == 3 && !self.is_small).then_some(Format::MXFP4);
            NewTensor {
                name: name.clone(),
                shape: shape.clone(),
                format: native.or(format).unwrap_or(Format::Dense(DType::F32)),
            }
        };
        let tensors: Vec<_> = self.shapes.iter().zip(formats).map(tensor).collect();

        let (mut pools, mut total) = (Vec::<Pool>::new(), 0);
        for tensor in &tensors {
            total += tensor.rows().map(|(rows, row_bytes)| (rows * row_bytes) as u64)?;
            if let Some(kind) = self.kind(tensor).filter(|&kind| pools.iter().all(|pool| pool.kind != kind)) {
                pools.push(Pool::new(kind)?);
            }
        }
        let done = AtomicU64::new(0);
        Ok(write_gguf(path, &self.metadata(mix), &tensors, |piece, bytes| {
            let tensor = &tensors[piece.tensor];
            match pools.iter().find(|pool| Some(pool.kind) == self.kind(tensor)) {
                Some(pool) => pool.fill((piece.tensor as u64) << 32 | piece.first_row as u64, bytes),
                None => {
                    let values = self.pattern(tensor).unwrap_or(&[1.0]).iter().copied().cycle();
                    bytes.chunks_mut(size_of::<f32>()).zip(values).for_each(|(to, value)| DType::F32.write(value, to));
                }
            }
            progress(done.fetch_add(bytes.len() as u64, Ordering::Relaxed) + bytes.len() as u64, total);
        })?)
    }

    /// The values that a vector repeats, unless they are ones or random.
    fn pattern(&self, tensor: &NewTensor) -> Option<&[f32]> {
        match &tensor.name[..] {
            ROPE_FACTORS => self.config.rope_factors.as_deref(),
            name if name.ends_with("ssm_a") => Some(&[FORGETTING]),
            // Half of the experts are never chosen, so that rounding cannot change which are.
            name if name.ends_with("ffn_gate_inp.bias") && self.is_small => Some(&[0.0, -20.0]),
            _ => None,
        }
    }

    /// A tensor's format and the deviation of its values, if they are random.
    fn kind(&self, tensor: &NewTensor) -> Option<(Format, f32)> {
        let deviation = match &tensor.name[..] {
            _ if self.pattern(tensor).is_some() => return None,
            name if tensor.shape.len() == 1 && !name.ends_with(".bias") => return None,
            name if name.contains("conv") => TAP_DEVIATION,
            EMBEDDINGS if !self.is_small => EMBEDDING_DEVIATION,
            _ if self.is_small => (self.config.width as f32).sqrt().recip(),
            _ => DEVIATION,
        };
        Some((tensor.format, deviation))
    }

    fn metadata(&self, mix: Mix) -> Metadata {
        let mut metadata = vocabulary::metadata(&self.config);
        metadata.extend(self.settings.iter().map(|(key, value)| (format!("{}.{key}", self.family), value.clone())));
        metadata.insert("general.architecture".into(), Value::Text(self.family.into()));
        metadata.insert("general.name".into(), Value::Text(format!("Random weights in {mix}")));
        metadata
    }
}

fn settings(config: &Config) -> Vec<(&'static str, Value)> {
    let experts = config.experts;
    let mut own = vec![
        ("vocab_size", count(config.vocabulary)),
        ("context_length", count(config.context)),
        ("block_count", count(config.layers.len())),
        ("embedding_length", count(config.width)),
        ("feed_forward_length", count(config.inner_width)),
        ("attention.head_count", count(config.heads)),
        ("attention.head_count_kv", count(config.kv_heads)),
        ("attention.key_length", count(config.head_size)),
        ("attention.value_length", count(config.head_size)),
        ("attention.layer_norm_rms_epsilon", Value::F32(config.epsilon)),
        ("rope.dimension_count", count(config.head_size)),
        ("rope.freq_base", Value::F32(config.rope.base)),
    ];
    if experts.count > 0 {
        own.push(("expert_count", count(experts.count)));
        own.push(("expert_used_count", count(experts.used)));
        own.push(("expert_feed_forward_length", count(experts.inner_width)));
    }
    own
}
