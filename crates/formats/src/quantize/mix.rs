//! Which format each of a model's tensors gets.

use crate::description::Meaning;
use crate::{Affine, DType, Error, Format, Group, Int4, Result};
use std::{collections::BTreeSet, fmt, str::FromStr};

/// A choice of format for every tensor of a model. It parses from `q4_k_m` or from a format's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(non_camel_case_types)]
#[non_exhaustive]
pub enum Mix {
    /// One format for all.
    Only(Format),
    /// llama.cpp's mix of that name: Q4_K, with more bits where they matter most.
    Q4_K_M,
}

impl Mix {
    /// The format for each of a model's tensors, or `None` for one that stays as it is, such as a norm or a router.
    ///
    /// Give all the tensors, by their GGUF or Hugging Face names and with the outermost axis first: the choice
    /// depends on the number of layers and of experts, and on whether the embeddings are also the output's weights.
    pub fn formats<'a>(self, tensors: impl IntoIterator<Item = (&'a str, &'a [usize])>) -> Vec<Option<Format>> {
        let tensors: Vec<Tensor> = tensors.into_iter().map(|(name, shape)| Tensor::new(name, shape)).collect();
        let model = Model::of(&tensors);
        let wanted = |tensor| if let Mix::Only(format) = self { format } else { model.q4_k_m(tensor) };
        let is_quantized = |tensor: &Tensor| !matches!(tensor.role, Role::Router | Role::Kept);
        tensors.iter().map(|tensor| is_quantized(tensor).then(|| fitting(wanted(tensor), tensor.columns))).collect()
    }
}

impl FromStr for Mix {
    type Err = Error;

    fn from_str(name: &str) -> Result<Mix> {
        let known = || [Mix::Q4_K_M].into_iter().chain(Format::named().map(Mix::Only));
        let found = known().find(|mix| mix.to_string().eq_ignore_ascii_case(name));
        found.ok_or_else(|| Error::UnknownName {
            what: "weight type",
            name: name.to_owned(),
            known: crate::names::list(known()),
        })
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Mix::Only(format) => format.fmt(f),
            Mix::Q4_K_M => f.pad("q4_k_m"),
        }
    }
}

/// `format` if its blocks divide the rows, or else one with blocks of 32 that is no coarser, or else f16.
fn fitting(format: Format, columns: usize) -> Format {
    let smaller = match format {
        Format::Q4_K => Format::Q5_0,
        Format::Q5_K => Format::Q5_1,
        Format::Q6_K => Format::Q8_0,
        Format::Int4(int4) => Format::Int4(Int4 { group: Group::Of32, ..int4 }),
        Format::Affine(affine) => Format::Affine(Affine { group: Group::Of32, ..affine }),
        _ if matches!(format.description().meaning, Meaning::Levels(_) | Meaning::Grid(_)) => Format::IQ4_NL,
        _ => Format::Q4_0,
    };
    [format, smaller].into_iter().find(|format| format.row_bytes(columns).is_ok()).unwrap_or(Format::Dense(DType::F16))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Embeddings,
    Output,
    Keys,
    /// Alone, or joined with the queries or the keys.
    Values,
    AttentionOutput,
    Down,
    Other,
    /// Has a row for each expert, and stays as it is.
    Router,
    Kept,
}

struct Tensor {
    role: Role,
    layer: Option<usize>,
    rows: usize,
    columns: usize,
}

impl Tensor {
    fn new(name: &str, shape: &[usize]) -> Tensor {
        let (&columns, leading) = shape.split_last().unwrap_or((&1, &[]));
        let is_matrix = leading.iter().any(|&len| len > 1);
        let module = name.strip_suffix(".weight").filter(|_| is_matrix).and_then(|path| path.rsplit('.').next());
        let role = match module.unwrap_or_default() {
            "" | "position_embd" | "token_types" | "wpe" | "position_embeddings" | "token_type_embeddings" => {
                Role::Kept
            }
            module if module.contains("norm") || module.contains("conv") => Role::Kept,
            "ffn_gate_inp" | "gate" | "router" => Role::Router,
            "token_embd" | "embed_tokens" | "word_embeddings" | "wte" => Role::Embeddings,
            "output" | "lm_head" => Role::Output,
            "attn_k" | "k_proj" => Role::Keys,
            "attn_v" | "v_proj" | "attn_qkv" | "qkv_proj" | "query_key_value" | "attn_kv_b" | "kv_b_proj" => {
                Role::Values
            }
            "attn_output" | "o_proj" => Role::AttentionOutput,
            "ffn_down" | "ffn_down_exps" | "ffn_down_shexp" | "down_proj" | "w2" => Role::Down,
            _ => Role::Other,
        };
        let layer = name.split('.').find_map(|part| part.parse().ok());
        Tensor { role, layer, rows: leading.last().copied().unwrap_or(1), columns }
    }
}

/// What the mix needs to know of the whole model.
struct Model {
    layers: Vec<usize>,
    /// Hybrid models have values in some layers only.
    layers_with_values: Vec<usize>,
    has_output: bool,
    /// Mixtral's attention is so small a part of it that more bits cost little.
    has_eight_experts: bool,
}

impl Model {
    fn of(tensors: &[Tensor]) -> Model {
        let with = |role| tensors.iter().filter(move |tensor| tensor.role == role);
        Model {
            layers: layers_of(tensors.iter()),
            layers_with_values: layers_of(with(Role::Values)),
            has_output: with(Role::Output).next().is_some(),
            has_eight_experts: with(Role::Router).any(|router| router.rows == 8),
        }
    }

    fn q4_k_m(&self, tensor: &Tensor) -> Format {
        match tensor.role {
            Role::Output => Format::Q6_K,
            Role::Embeddings if !self.has_output => Format::Q6_K,
            Role::Keys | Role::Values if self.has_eight_experts => Format::Q8_0,
            Role::AttentionOutput if self.has_eight_experts => Format::Q5_K,
            Role::Values if is_favoured(tensor, &self.layers_with_values) => Format::Q6_K,
            // The models of about 70B weights, whose heads share their values.
            Role::Values if self.layers.len() == 80 && tensor.rows < tensor.columns => Format::Q5_K,
            Role::Down if is_favoured(tensor, &self.layers) => Format::Q6_K,
            _ => Format::Q4_K,
        }
    }
}

/// In order, and each once.
fn layers_of<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Vec<usize> {
    tensors.filter_map(|tensor| tensor.layer).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The first and the last eighth of the layers are, and every third one between.
fn is_favoured(tensor: &Tensor, layers: &[usize]) -> bool {
    let (rank, count) = (layers.partition_point(|&layer| Some(layer) < tensor.layer), layers.len());
    !(count / 8..7 * count / 8).contains(&rank) || (rank - count / 8) % 3 == 2
}
