//! What can be wrong with a model or with what it is asked.

use kukri::DeviceId;

/// With this crate's [`Error`] by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is one line that names the cause and the cure. Text from a file is quoted and escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    Device(#[from] kukri::Error),
    #[error(transparent)]
    Format(#[from] kukri::formats::Error),

    #[error(
        "Kukri runs Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE itself, and this model has {0}: run it in llama.cpp, with Kukri's llama.cpp backend"
    )]
    Unsupported(String),
    #[error("the model's settings are unusable ({0}): download or convert the model again")]
    Settings(String),
    #[error("the model lacks the tensor {0:?}: download or convert it again, with all its files")]
    MissingTensor(String),
    #[error(
        "tensor {name:?} has shape {actual:?}, where the model's settings need {expected:?}: check that they belong together"
    )]
    Shape { name: String, actual: Vec<usize>, expected: Vec<usize> },
    #[error(
        "expert {0:?} differs from the first of its layer in format or order of columns: use a GGUF copy of the model"
    )]
    UnevenExperts(String),
    #[error(
        "the model has no tokenizer ({0}): put its tokenizer.json beside the weights, or use a GGUF file that has one"
    )]
    NoTokenizer(String),
    #[error("the tokenizer is unusable ({0}): download or convert the model again")]
    Tokenizer(String),
    #[error("the chat template failed ({0}): write the prompt out in full, and pass --raw")]
    Template(String),

    #[error(
        "the model needs {} MiB for its weights and {} MiB for a context of {context}, but {device} has {} MiB free: use a smaller or more quantized model, a shorter context, or another device",
        weights >> 20, context_bytes >> 20, free >> 20
    )]
    TooLarge { device: DeviceId, weights: u64, context: usize, context_bytes: u64, free: u64 },
    #[error("{tokens} tokens do not fit in a context of {context}: use fewer, or a longer context")]
    ContextFull { tokens: usize, context: usize },
    #[error("token {token} is outside the model's vocabulary of {vocabulary}: use the model's own tokenizer")]
    UnknownToken { token: u32, vocabulary: usize },
    #[error(
        "the model's logits are not finite: its weights are damaged, or overflow the cache's type, so try bf16 there"
    )]
    NotFinite,
    #[error("{0}")]
    Request(String),
}
