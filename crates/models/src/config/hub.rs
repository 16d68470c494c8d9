//! The settings in a Hugging Face `config.json`, read as `transformers` reads them.

use super::settings::{MAX_TOKENS, Settings};
use super::{Architecture, Config, Experts, LayerConfig};
use crate::source::settings_in;
use crate::{Error, Result};
use kukri::layer::{Pairing, RopeOptions, Yarn};
use std::f64::consts::TAU;
use std::path::Path;

pub fn read(folder: &Path) -> Result<Config> {
    let json = settings_in(folder, "config.json")?;
    if json.is_null() {
        return Err(Error::Settings("there is no config.json beside the weights".into()));
    }
    let settings = Settings(&json);
    let model_type = settings.required("model_type", settings.text("model_type"))?;
    let architecture = Architecture::named(match model_type {
        "mistral" => "llama",
        "qwen3_moe" => "qwen3moe",
        other => other,
    })?;
    if let Some(other) = settings.text("hidden_act")?.filter(|name| !matches!(*name, "silu" | "swish")) {
        return Err(Error::Unsupported(format!("the activation {other:?}")));
    }

    let (width, heads) = (settings.size("hidden_size")?, settings.size("num_attention_heads")?);
    let layer = |index| {
        Ok(LayerConfig {
            window: window(settings, model_type, index)?,
            has_experts: architecture == Architecture::Qwen3Moe && has_experts(settings, index)?,
        })
    };
    let mut config = Config {
        architecture,
        vocabulary: settings.size("vocab_size")?,
        width,
        inner_width: settings.size("intermediate_size")?,
        heads,
        kv_heads: settings.optional_size("num_key_value_heads")?.unwrap_or(heads),
        head_size: settings.optional_size("head_dim")?.unwrap_or(width / heads),
        layers: (0..settings.layers("num_hidden_layers")?).map(layer).collect::<Result<_>>()?,
        experts: if architecture == Architecture::Qwen3Moe { experts(settings)? } else { Experts::default() },
        context: settings.tokens("max_position_embeddings")?.unwrap_or(2048),
        epsilon: settings.positive("rms_norm_eps")?.unwrap_or(1e-6),
        rope: RopeOptions { pairing: Pairing::Neox, ..RopeOptions::default() },
        rope_factors: None,
        tied: settings.flag("tie_word_embeddings")?.unwrap_or(false),
    };
    read_rope(settings, &mut config)?;
    Ok(config)
}

fn window(settings: Settings, model_type: &str, layer: usize) -> Result<Option<usize>> {
    let is_enabled = settings.flag("use_sliding_window")?.unwrap_or(false);
    let slides = match (model_type, settings.0["layer_types"][layer].as_str()) {
        ("llama", _) => false,
        ("mistral", _) => true,
        ("qwen3_moe", _) => is_enabled,
        (_, Some(kind)) => is_enabled && kind == "sliding_attention",
        _ => is_enabled && layer >= settings.optional_size("max_window_layers")?.unwrap_or(0),
    };
    if slides { settings.tokens("sliding_window") } else { Ok(None) }
}

fn has_experts(settings: Settings, layer: usize) -> Result<bool> {
    let is_dense = settings.0["mlp_only_layers"].as_array().is_some_and(|layers| layers.contains(&layer.into()));
    Ok(!is_dense && (layer + 1).is_multiple_of(settings.optional_size("decoder_sparse_step")?.unwrap_or(1)))
}

fn experts(settings: Settings) -> Result<Experts> {
    Ok(Experts {
        count: settings.optional_size("num_local_experts")?.map_or_else(|| settings.size("num_experts"), Ok)?,
        used: settings.size("num_experts_per_tok")?,
        inner_width: settings.size("moe_intermediate_size")?,
        normalized: settings.flag("norm_topk_prob")?.unwrap_or(false),
    })
}

fn read_rope(model: Settings, config: &mut Config) -> Result<()> {
    // `transformers` 5 gathers these under the second name, and still lets the first override it.
    let [old, new] = ["rope_scaling", "rope_parameters"].map(|key| Settings(&model.0[key]));
    let (scaling, rope) = (if old.0.is_null() { new } else { old }, &mut config.rope);
    for settings in [model, new, old] {
        rope.base = settings.positive("rope_theta")?.unwrap_or(rope.base);
    }
    let original = scaling.tokens("original_max_position_embeddings")?.unwrap_or(config.context);
    match scaling.text("rope_type")?.or(scaling.text("type")?).unwrap_or("default") {
        // Dynamic scaling starts only beyond the model's context.
        "default" | "dynamic" => {}
        "linear" => rope.frequency_scale = scaling.required_positive("factor")?.recip(),
        "llama3" => {
            let turns = [scaling.required_positive("low_freq_factor")?, scaling.required_positive("high_freq_factor")?];
            let factor = scaling.required_positive("factor")?;
            config.rope_factors = Some(llama3_factors(rope.base, config.head_size, factor, original, turns));
        }
        "yarn" => {
            let (factor, usual) = (scaling.required_positive("factor")?, Yarn::new(original as u32));
            if scaling.flag("truncate")? == Some(false) || scaling.positive("mscale_all_dim")?.is_some() {
                return Err(Error::Unsupported("a variant of YaRN".into()));
            }
            let beta_fast = scaling.positive("beta_fast")?.unwrap_or(usual.beta_fast);
            let beta_slow = scaling.positive("beta_slow")?.unwrap_or(usual.beta_slow);
            // A given magnitude replaces the one that YaRN brings.
            let given = scaling.positive("attention_factor")?;
            rope.magnitude = given.map_or(1.0, |magnitude| magnitude / (1.0 + 0.1 * factor.ln()));
            (rope.frequency_scale, rope.yarn) = (factor.recip(), Some(Yarn { beta_fast, beta_slow, ..usual }));
            config.context = config.context.max((original as f32 * factor) as usize).min(MAX_TOKENS);
        }
        other => return Err(Error::Unsupported(format!("the RoPE scaling {other:?}"))),
    }
    Ok(())
}

/// Pairs that turn under `few` times in the original context slow down by `factor`, and those over `many` not at all.
pub fn llama3_factors(base: f32, head_size: usize, factor: f32, original: usize, [few, many]: [f32; 2]) -> Vec<f32> {
    let of_pair = |pair: usize| {
        let turns = original as f64 * f64::from(base).powf(-2.0 * pair as f64 / head_size as f64) / TAU;
        let kept = ((turns as f32 - few) / (many - few)).clamp(0.0, 1.0);
        (kept + (1.0 - kept) / factor).recip()
    };
    (0..head_size / 2).map(of_pair).collect()
}
