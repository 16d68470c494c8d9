//! Perplexity by llama.cpp's method: the second half of each window is predicted, and windows do not overlap.

use crate::{Error, Result, Session, Tokenizer};
use rayon::prelude::*;

/// Bounds the logits that exist at once.
const SCORED_AT_ONCE: usize = 512;

/// A text in whole windows of tokens.
pub struct PerplexityText {
    tokens: Vec<u32>,
    context: usize,
}

/// Sums over the tokens that were predicted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Perplexity {
    /// How many were predicted.
    pub tokens: usize,
    surprise: f64,
    squared_surprise: f64,
}

impl PerplexityText {
    /// Cuts the text into windows of `context` tokens. Fails if it fills none.
    pub fn new(tokenizer: &Tokenizer, text: &str, context: usize) -> Result<PerplexityText> {
        let mut tokens = tokenizer.encode_prose(text)?;
        if context < 4 || tokens.len() < context {
            let count = tokens.len();
            return Err(Error::Request(format!(
                "the text's {count} tokens fill no window of {context}: use a longer text, or a context from 4 to {count}"
            )));
        }
        if let Some(start) = tokenizer.start() {
            tokens.iter_mut().step_by(context).for_each(|first| *first = start);
        }
        Ok(PerplexityText { tokens, context })
    }

    /// Tokens that are left over belong to none.
    pub fn windows(&self) -> impl ExactSizeIterator<Item = &[u32]> {
        self.tokens.chunks_exact(self.context)
    }
}

impl Perplexity {
    /// Empties the session, and adds the predictions that the second half of a window makes.
    pub fn add(&mut self, session: &mut Session, window: &[u32]) -> Result<()> {
        session.truncate(0);
        let mut predicting = window.len() / 2;
        for next in window.get(predicting + 1..).unwrap_or_default().chunks(SCORED_AT_ONCE) {
            predicting += next.len();
            let logits = session.logits(&window[session.length()..predicting], next.len())?;
            let rows = logits.par_chunks(logits.len() / next.len()).zip(next);
            for surprise in rows.map(|(logits, &token)| surprise(logits, token)).collect::<Result<Vec<_>>>()? {
                self.tokens += 1;
                self.surprise += surprise;
                self.squared_surprise += surprise * surprise;
            }
        }
        Ok(())
    }

    /// The exponential of the mean surprise.
    pub fn value(&self) -> f64 {
        (self.surprise / self.tokens as f64).exp()
    }

    /// The standard error of [`Perplexity::value`].
    pub fn uncertainty(&self) -> f64 {
        let count = self.tokens as f64;
        let variance = self.squared_surprise / count - (self.surprise / count).powi(2);
        self.value() * (variance.max(0.0) / (count - 1.0).max(1.0)).sqrt()
    }
}

/// The negative logarithm of the token's probability.
fn surprise(logits: &[f32], token: u32) -> Result<f64> {
    let own = logits.get(token as usize).ok_or(Error::UnknownToken { token, vocabulary: logits.len() })?;
    let greatest = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - greatest).exp())).sum();
    Some(total.ln() - f64::from(own - greatest)).filter(|surprise| surprise.is_finite()).ok_or(Error::NotFinite)
}
