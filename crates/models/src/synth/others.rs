//! Further models, for timings and checks. The last three are of families that only llama.cpp runs.

use super::{Blueprint, count};
use crate::config::llama3_factors;
use crate::{Architecture, Config, Experts, LayerConfig};
use kukri::formats::checkpoint::Value;
use kukri::layer::{Pairing, RopeOptions};

pub const NAMES: [&str; 7] =
    ["smollm2-135m", "llama-3.1-70b", "qwen2.5-7b", "qwen3-8b", "gemma-3-4b", "gpt-oss-20b", "qwen3.5-9b"];

/// Qwen3.5 has full attention in the last of this many layers.
const ATTENTION_PERIOD: usize = 4;
/// Of its other layers.
const LINEAR_HEAD_SIZE: usize = 128;
const TAPS: usize = 4;

/// Turns the blueprint of the nearest family that Kukri runs into that of the model's own.
pub type Amendment = fn(&mut Blueprint);

/// The `index`-th of [`NAMES`].
pub fn sizes(index: usize) -> (Config, Amendment) {
    let config = |architecture,
                  [vocabulary, layers, width, inner_width]: [usize; 4],
                  [heads, kv_heads, head_size]: [usize; 3],
                  base| Config {
        architecture,
        vocabulary,
        width,
        inner_width,
        heads,
        kv_heads,
        head_size,
        layers: vec![LayerConfig::default(); layers],
        experts: Experts::default(),
        context: 131_072,
        epsilon: 1e-6,
        rope: RopeOptions { pairing: Pairing::Neox, base, ..RopeOptions::default() },
        rope_factors: None,
        tied: false,
    };
    let llama = |sizes, heads, base| Config {
        epsilon: 1e-5,
        rope: RopeOptions { base, ..RopeOptions::default() },
        ..config(Architecture::Llama, sizes, heads, base)
    };
    match index {
        0 => (Config { context: 8192, tied: true, ..llama([49_152, 30, 576, 1536], [9, 3, 64], 1e5) }, |_| ()),
        1 => {
            let rope_factors = Some(llama3_factors(5e5, 128, 8.0, 8192, [1.0, 4.0]));
            (Config { rope_factors, ..llama([128_256, 80, 8192, 28_672], [64, 8, 128], 5e5) }, |_| ())
        }
        2 => (config(Architecture::Qwen2, [152_064, 28, 3584, 18_944], [28, 4, 128], 1e6), |_| ()),
        3 => (config(Architecture::Qwen3, [151_936, 36, 4096, 12_288], [32, 8, 128], 1e6), |_| ()),
        4 => (
            Config { tied: true, ..config(Architecture::Qwen3, [262_144, 34, 2560, 10_240], [8, 4, 256], 1e6) },
            gemma3,
        ),
        5 => {
            let dense = config(Architecture::Qwen2, [201_088, 24, 2880, 2880], [64, 8, 64], 1.5e5);
            let layers = vec![LayerConfig { window: None, has_experts: true }; dense.layers.len()];
            (
                Config {
                    layers,
                    experts: Experts { count: 32, used: 4, inner_width: 2880, normalized: true },
                    ..dense
                },
                gpt_oss,
            )
        }
        _ => (config(Architecture::Qwen3, [248_320, 32, 4096, 12_288], [16, 4, 256], 1e7), qwen35),
    }
}

fn gemma3(blueprint: &mut Blueprint) {
    let (width, window) = (blueprint.config.width, blueprint.window(1024));
    blueprint.become_of("gemma3", [("attention.sliding_window", count(window))]);
    // llama.cpp needs a layer with no window, and would otherwise take every sixth.
    blueprint.settings.extend(blueprint.is_small.then(|| ("attention.sliding_window_pattern", count(2))));
    blueprint.add_to_layers(|_| true, &[("post_attention_norm.weight", &[width]), ("post_ffw_norm.weight", &[width])]);
}

fn gpt_oss(blueprint: &mut Blueprint) {
    let (Config { width, heads, experts, .. }, window) = (blueprint.config.clone(), blueprint.window(128));
    let settings = [
        ("attention.sliding_window", count(window)),
        ("rope.scaling.type", Value::Text("yarn".into())),
        ("rope.scaling.factor", Value::F32(32.0)),
        ("rope.scaling.original_context_length", count(4096)),
    ];
    blueprint.become_of("gpt-oss", settings);
    blueprint.remove_from_layers(|_| true, "ffn_norm");
    let tensors: [(_, &[usize]); 7] = [
        ("post_attention_norm.weight", &[width]),
        ("attn_sinks.weight", &[heads]),
        ("attn_output.bias", &[width]),
        ("ffn_gate_inp.bias", &[experts.count]),
        ("ffn_gate_exps.bias", &[experts.count, experts.inner_width]),
        ("ffn_up_exps.bias", &[experts.count, experts.inner_width]),
        ("ffn_down_exps.bias", &[experts.count, width]),
    ];
    blueprint.add_to_layers(|_| true, &tensors);
}

fn qwen35(blueprint: &mut Blueprint) {
    let Config { width, heads, head_size, .. } = blueprint.config;
    let (key_heads, value_heads) = (heads, 2 * heads);
    let (values, channels) = (value_heads * LINEAR_HEAD_SIZE, (2 * key_heads + value_heads) * LINEAR_HEAD_SIZE);
    let settings = [
        ("rope.dimension_count", count(head_size / 4)),
        ("rope.dimension_sections", Value::Array([11, 11, 10, 0].map(Value::Signed).into())),
        ("full_attention_interval", count(ATTENTION_PERIOD)),
        ("ssm.conv_kernel", count(TAPS)),
        ("ssm.inner_size", count(values)),
        ("ssm.state_size", count(LINEAR_HEAD_SIZE)),
        ("ssm.time_step_rank", count(value_heads)),
        ("ssm.group_count", count(key_heads)),
    ];
    blueprint.become_of("qwen35", settings);
    let is_linear = |layer: usize| !(layer + 1).is_multiple_of(ATTENTION_PERIOD);
    for module in ["ffn_norm", "attn_q"] {
        blueprint.remove_from_layers(|_| true, module);
    }
    for module in ["attn_k", "attn_v", "attn_output", "attn_q_norm", "attn_k_norm"] {
        blueprint.remove_from_layers(is_linear, module);
    }
    blueprint.add_to_layers(|_| true, &[("post_attention_norm.weight", &[width])]);
    // Each head's queries are followed by its gate.
    blueprint.add_to_layers(|layer| !is_linear(layer), &[("attn_q.weight", &[2 * heads * head_size, width])]);
    let tensors: [(_, &[usize]); 9] = [
        ("attn_qkv.weight", &[channels, width]),
        ("attn_gate.weight", &[values, width]),
        ("ssm_conv1d.weight", &[channels, TAPS]),
        ("ssm_dt.bias", &[value_heads]),
        ("ssm_a", &[value_heads]),
        ("ssm_beta.weight", &[value_heads, width]),
        ("ssm_alpha.weight", &[value_heads, width]),
        ("ssm_norm.weight", &[LINEAR_HEAD_SIZE]),
        ("ssm_out.weight", &[width, values]),
    ];
    blueprint.add_to_layers(is_linear, &tensors);
}

impl Blueprint {
    fn become_of<const N: usize>(&mut self, family: &'static str, settings: [(&'static str, Value); N]) {
        self.family = family;
        self.settings.extend(settings);
    }

    /// A small model's is short enough for a short test to pass its end.
    fn window(&self, real: usize) -> usize {
        if self.is_small { 16 } else { real }
    }

    fn add_to_layers(&mut self, is_wanted: impl Fn(usize) -> bool, tensors: &[(&str, &[usize])]) {
        for layer in (0..self.config.layers.len()).filter(|&layer| is_wanted(layer)) {
            self.shapes.extend(tensors.iter().map(|(name, shape)| (format!("blk.{layer}.{name}"), shape.to_vec())));
        }
    }

    fn remove_from_layers(&mut self, is_wanted: impl Fn(usize) -> bool, module: &str) {
        for layer in (0..self.config.layers.len()).filter(|&layer| is_wanted(layer)) {
            self.shapes.retain(|(name, _)| *name != format!("blk.{layer}.{module}.weight"));
        }
    }
}
