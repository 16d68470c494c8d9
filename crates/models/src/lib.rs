//! Llama-family models on Kukri's graph, with their tokenizers. `docs/models.md` is the manual.
//!
//! A [`Source`] is a model's files, checked but not read. A [`Model`] is its weights on a device, and a [`Session`]
//! is one sequence: its cache of keys and values, and the graphs that extend it.

mod budget;
mod cache;
mod config;
mod error;
mod forward;
mod load;
mod model;
mod perplexity;
mod sampler;
mod session;
mod source;
mod step;
pub mod synth;
mod tensors;
mod tokenizer;

/// Compiles the example in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/models.md")]
struct Manual;

pub use budget::Work;
pub use cache::CACHE_FORMATS;
pub use config::{Architecture, Config, Experts, LayerConfig};
pub use error::{Error, Result};
pub use model::{Model, Options};
pub use perplexity::{Perplexity, PerplexityText};
pub use sampler::Sampler;
pub use session::Session;
pub use source::Source;
pub use step::Wanted;
pub use tokenizer::{TOKENIZER_FILES, TextStream, Tokenizer};
