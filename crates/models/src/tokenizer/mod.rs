//! Text to tokens and back. Both kinds of file become a tokenizer of the `tokenizers` crate.

mod chat;
mod gguf;
mod hub;

pub use hub::TOKENIZER_FILES;

use crate::source::folder_of;
use crate::{Error, Result};
use chat::ChatTemplate;
use kukri::formats::Checkpoint;
use std::path::Path;
use tokenizers::{DecodeOptions, DecodeStream, EncodeOptions};

/// Turns text into a model's tokens and back, with its chat template.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    start: Option<u32>,
    ends: Vec<u32>,
    template: Option<ChatTemplate>,
}

/// Turns tokens into text as they come.
pub struct TextStream(DecodeStream);

impl Tokenizer {
    /// That of a GGUF file, or of a folder's `tokenizer.json`. The model need not be one that Kukri runs.
    pub fn open(path: impl AsRef<Path>) -> Result<Tokenizer> {
        let path = path.as_ref();
        if path.is_dir() { hub::read(path) } else { Tokenizer::of(&Checkpoint::open(path)?) }
    }

    pub(crate) fn of(checkpoint: &Checkpoint) -> Result<Tokenizer> {
        let has_own = gguf::has_tokenizer(checkpoint.metadata());
        if has_own { gguf::read(checkpoint.metadata()) } else { hub::read(folder_of(checkpoint)) }
    }

    /// The token that starts every text, if the model wants one.
    pub fn start(&self) -> Option<u32> {
        self.start
    }

    /// Whether a token ends the text, or the model's turn.
    pub fn is_end(&self, token: u32) -> bool {
        self.ends.contains(&token)
    }

    /// Without one, a message is taken as plain text.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// A text after the starting token. The names of special tokens stand for those tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens(self.start, text, false)
    }

    /// The same, where such names are text like any other.
    pub fn encode_prose(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens(self.start, text, true)
    }

    /// A user's message, and the opening of the reply to it. With no chat template this is [`Tokenizer::encode`].
    pub fn encode_chat(&self, message: &str) -> Result<Vec<u32>> {
        match &self.template {
            // A template writes the starting token itself.
            Some(template) => self.tokens(None, &template.render(message)?, false),
            None => self.encode(message),
        }
    }

    /// For the tokens that follow `context`, whose own text is not repeated.
    pub fn stream(&self, context: &[u32]) -> TextStream {
        TextStream(self.inner.decode_stream(context.to_vec(), DecodeOptions::default()))
    }

    fn tokens(&self, start: Option<u32>, text: &str, is_prose: bool) -> Result<Vec<u32>> {
        let options = EncodeOptions::no_specials().with_encode_special_tokens(is_prose);
        Ok(start.into_iter().chain(ids(&self.inner, text, options)?).collect())
    }
}

impl TextStream {
    /// The text that a token adds: none for a special token, or while a character is incomplete.
    pub fn push(&mut self, token: u32) -> Result<String> {
        Ok(self.0.step(&[token]).map_err(unusable)?.unwrap_or_default())
    }
}

fn ids(tokenizer: &tokenizers::Tokenizer, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
    let encodings = tokenizer.encode(text, &options.without_padding().without_truncation()).wait().map_err(unusable)?;
    Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
}

fn unusable(cause: impl ToString) -> Error {
    Error::Tokenizer(cause.to_string())
}
