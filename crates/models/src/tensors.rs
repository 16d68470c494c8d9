//! The tensors that a model has, by their GGUF names and by those of the Hugging Face hub.

use crate::{Architecture, Config};

pub const EMBEDDINGS: &str = "token_embd.weight";
pub const OUTPUT_NORM: &str = "output_norm.weight";
pub const OUTPUT: &str = "output.weight";
pub const ROPE_FACTORS: &str = "rope_freqs.weight";

#[derive(Clone, Debug)]
pub struct Slot {
    /// In a GGUF file, and everywhere in this crate.
    pub name: String,
    /// With `{}` for the expert, in a stack of them.
    pub hub_name: String,
    pub shape: Vec<usize>,
    pub is_required: bool,
}

impl Config {
    /// In the order of their use.
    pub(crate) fn slots(&self) -> Vec<Slot> {
        let slot = |name: &str, hub_name: &str, shape: &[usize]| Slot {
            name: name.into(),
            hub_name: hub_name.into(),
            shape: shape.into(),
            is_required: true,
        };
        let table = [self.vocabulary, self.width];
        let mut slots = vec![slot(EMBEDDINGS, "model.embed_tokens.weight", &table)];
        slots.extend((0..self.layers.len()).flat_map(|layer| self.slots_of_layer(layer)));
        slots.push(slot(OUTPUT_NORM, "model.norm.weight", &[self.width]));
        slots.extend((!self.tied).then(|| slot(OUTPUT, "lm_head.weight", &table)));
        slots
    }

    fn slots_of_layer(&self, layer: usize) -> Vec<Slot> {
        let Config { width, inner_width, head_size, experts, .. } = *self;
        let (queries, keys) = (self.heads * head_size, self.kv_heads * head_size);
        let mut modules = vec![
            ("attn_norm", "input_layernorm", vec![width]),
            ("attn_q", "self_attn.q_proj", vec![queries, width]),
            ("attn_k", "self_attn.k_proj", vec![keys, width]),
            ("attn_v", "self_attn.v_proj", vec![keys, width]),
            ("attn_output", "self_attn.o_proj", vec![width, queries]),
            ("ffn_norm", "post_attention_layernorm", vec![width]),
        ];
        if self.architecture.norms_heads() {
            modules.push(("attn_q_norm", "self_attn.q_norm", vec![head_size]));
            modules.push(("attn_k_norm", "self_attn.k_norm", vec![head_size]));
        }
        if self.layers[layer].has_experts {
            modules.extend([
                ("ffn_gate_inp", "mlp.gate", vec![experts.count, width]),
                ("ffn_gate_exps", "mlp.experts.{}.gate_proj", vec![experts.count, experts.inner_width, width]),
                ("ffn_up_exps", "mlp.experts.{}.up_proj", vec![experts.count, experts.inner_width, width]),
                ("ffn_down_exps", "mlp.experts.{}.down_proj", vec![experts.count, width, experts.inner_width]),
            ]);
        } else {
            modules.extend([
                ("ffn_gate", "mlp.gate_proj", vec![inner_width, width]),
                ("ffn_up", "mlp.up_proj", vec![inner_width, width]),
                ("ffn_down", "mlp.down_proj", vec![width, inner_width]),
            ]);
        }

        let mut slots = Vec::new();
        for (module, hub_module, shape) in modules {
            let slot = |part, shape, is_required| Slot {
                name: format!("blk.{layer}.{module}.{part}"),
                hub_name: format!("model.layers.{layer}.{hub_module}.{part}"),
                shape,
                is_required,
            };
            let needs_bias =
                self.architecture == Architecture::Qwen2 && matches!(module, "attn_q" | "attn_k" | "attn_v");
            let bias = (shape.len() == 2).then(|| slot("bias", vec![shape[0]], needs_bias));
            slots.extend([slot("weight", shape, true)].into_iter().chain(bias));
        }
        slots
    }
}
