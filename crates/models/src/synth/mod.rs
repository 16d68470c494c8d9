//! GGUF files of real models' shapes and random weights, which llama.cpp loads too.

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

/// Writes a model with the sizes of `config`, always with the same bytes.
///
/// `progress` gets the bytes that are written, and those of the whole model.
pub fn write(config: &Config, mix: Mix, path: &Path, progress: impl Fn(u64, u64) + Sync) -> Result<()> {
    let slots = config.slots().into_iter().filter(|slot| slot.is_required).map(|slot| (slot.name, slot.shape));
    let factors = config.rope_factors.iter().map(|factors| (ROPE_FACTORS.to_owned(), vec![factors.len()]));
    let shapes: Vec<_> = slots.chain(factors).collect();
    let formats = mix.formats(shapes.iter().map(|(name, shape)| (name.as_str(), &shape[..])));
    let tensor = |((name, shape), format): ((String, Vec<usize>), Option<Format>)| NewTensor {
        name,
        shape,
        format: format.unwrap_or(Format::Dense(DType::F32)),
    };
    let tensors: Vec<_> = shapes.into_iter().zip(formats).map(tensor).collect();

    let (mut pools, mut total) = (Vec::<Pool>::new(), 0);
    for tensor in &tensors {
        total += tensor.rows().map(|(rows, row_bytes)| (rows * row_bytes) as u64)?;
        if tensor.shape.len() > 1 && !pools.iter().any(|pool| pool.kind == kind(tensor)) {
            pools.push(Pool::new(kind(tensor))?);
        }
    }
    let done = AtomicU64::new(0);
    Ok(write_gguf(path, &metadata(config, mix), &tensors, |piece, bytes| {
        let tensor = &tensors[piece.tensor];
        match pools.iter().find(|pool| tensor.shape.len() > 1 && pool.kind == kind(tensor)) {
            Some(pool) => pool.fill((piece.tensor as u64) << 32 | piece.first_row as u64, bytes),
            None => {
                let factors = config.rope_factors.iter().flatten().filter(|_| tensor.name == ROPE_FACTORS);
                let values = factors.copied().chain(std::iter::repeat(1.0));
                bytes.chunks_mut(size_of::<f32>()).zip(values).for_each(|(to, value)| DType::F32.write(value, to));
            }
        }
        progress(done.fetch_add(bytes.len() as u64, Ordering::Relaxed) + bytes.len() as u64, total);
    })?)
}

/// A matrix's format, and the deviation of its weights.
fn kind(tensor: &NewTensor) -> (Format, f32) {
    (tensor.format, if tensor.name == EMBEDDINGS { EMBEDDING_DEVIATION } else { DEVIATION })
}

fn metadata(config: &Config, mix: Mix) -> Metadata {
    let (count, Config { architecture, experts, .. }) = (|count: usize| Value::Unsigned(count as u64), config);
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
    let mut metadata = vocabulary::metadata(config);
    metadata.extend(own.into_iter().map(|(key, value)| (format!("{}.{key}", architecture.name()), value)));
    metadata.insert("general.architecture".into(), Value::Text(architecture.name().into()));
    metadata.insert("general.name".into(), Value::Text(format!("Random weights in {mix}")));
    metadata
}
