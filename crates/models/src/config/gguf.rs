//! The settings in a GGUF file's metadata, read as llama.cpp reads them.

use super::settings::Settings;
use super::{Architecture, Config, Experts, LayerConfig};
use crate::tensors::{EMBEDDINGS, OUTPUT, ROPE_FACTORS};
use crate::{Error, Result};
use kukri::formats::checkpoint::{Checkpoint, Metadata, Value};
use kukri::layer::{Pairing, RopeOptions, Yarn};
use serde_json::json;

pub fn read(checkpoint: &Checkpoint) -> Result<Config> {
    let name = checkpoint.metadata().get("general.architecture").and_then(Value::as_text);
    let architecture = Architecture::named(name.ok_or(Error::Settings("general.architecture is missing".into()))?)?;
    let own = keys_of(architecture, checkpoint.metadata());
    let settings = Settings(&own);

    let (width, heads) = (settings.size("embedding_length")?, settings.size("attention.head_count")?);
    let inner_width = settings.size("feed_forward_length")?;
    let experts = settings.optional_size("expert_count")?.map(|count| experts(settings, count, inner_width));
    let layer = LayerConfig { window: None, has_experts: experts.is_some() };
    let context = settings.required("context_length", settings.tokens("context_length"))?;
    let embeddings = checkpoint.tensor(EMBEDDINGS).map_err(|_| Error::MissingTensor(EMBEDDINGS.into()))?;
    Ok(Config {
        architecture,
        vocabulary: embeddings.matrix_shape()?[0],
        width,
        inner_width,
        heads,
        kv_heads: settings.optional_size("attention.head_count_kv")?.unwrap_or(heads),
        head_size: settings.optional_size("attention.key_length")?.unwrap_or(width / heads),
        layers: vec![layer; settings.layers("block_count")?],
        experts: experts.transpose()?.unwrap_or_default(),
        context,
        epsilon: settings.required_positive("attention.layer_norm_rms_epsilon")?,
        rope: rope(settings, architecture, context)?,
        rope_factors: checkpoint.tensor(ROPE_FACTORS).ok().map(|factors| factors.to_f32()).transpose()?,
        tied: checkpoint.tensor(OUTPUT).is_err(),
    })
}

/// The keys that start with the architecture's name, less that name.
fn keys_of(architecture: Architecture, metadata: &Metadata) -> serde_json::Value {
    let as_json = |value: &Value| match (value.as_u64(), value.as_f64()) {
        (Some(count), _) => json!(count),
        (_, Some(number)) if number.is_finite() => json!(number),
        _ => json!(value.to_string()),
    };
    let prefix = format!("{}.", architecture.name());
    metadata.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?, as_json(value)))).collect()
}

fn experts(settings: Settings, count: usize, inner_width: usize) -> Result<Experts> {
    let inner_width = settings.optional_size("expert_feed_forward_length")?.unwrap_or(inner_width);
    Ok(Experts { count, used: settings.size("expert_used_count")?, inner_width, normalized: true })
}

fn rope(settings: Settings, architecture: Architecture, context: usize) -> Result<RopeOptions> {
    let factor = settings.positive("rope.scaling.factor")?.or(settings.positive("rope.scale_linear")?).unwrap_or(1.0);
    let original = settings.tokens("rope.scaling.original_context_length")?.unwrap_or(context);
    let (factor, yarn) = match settings.text("rope.scaling.type")?.unwrap_or("linear") {
        "none" => (1.0, None),
        "linear" => (factor, None),
        "yarn" => (factor, Some(Yarn::new(original as u32))),
        other => return Err(Error::Unsupported(format!("the RoPE scaling {other:?}"))),
    };
    Ok(RopeOptions {
        // The converter reorders the rows of Llama's queries and keys, and of no other's.
        pairing: if architecture == Architecture::Llama { Pairing::Adjacent } else { Pairing::Neox },
        base: settings.positive("rope.freq_base")?.unwrap_or(10_000.0),
        rotated: settings.optional_size("rope.dimension_count")?,
        frequency_scale: factor.recip(),
        magnitude: settings.positive("rope.scaling.attn_factor")?.unwrap_or(1.0),
        yarn,
        ..RopeOptions::default()
    })
}
