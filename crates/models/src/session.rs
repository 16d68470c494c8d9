//! One sequence of tokens.

use crate::cache::LayerCache;
use crate::step::{Output, Shape, Step, Wanted};
use crate::{Error, Model, Result};
use kukri::{Graph, HostBuffer};
use std::collections::VecDeque;

/// Enough for every length of a draft that has the bits of plain decoding, and for a prompt.
const MAX_GRAPHS: usize = 24;
/// A graph's memory grows with its tokens. Together they have those of a prompt's two kinds of chunk, and this many more.
const SPARE_TOKENS: usize = 256;

/// The cache of one sequence, and the graphs that extend it.
///
/// Each call that takes tokens appends them. Many are cut into chunks.
pub struct Session<'a> {
    model: &'a Model,
    cache: Vec<LayerCache>,
    context: usize,
    length: usize,
    /// The most recently used is last.
    steps: VecDeque<Step>,
    pinned: HostBuffer,
    /// Logits that came from several chunks.
    gathered: Vec<f32>,
    embeddings: Vec<u8>,
}

impl<'a> Session<'a> {
    /// With the context that the model was loaded for.
    pub fn new(model: &'a Model) -> Result<Session<'a>> {
        Session::with_context(model, model.options.context)
    }

    /// With a context that is no longer than that.
    pub fn with_context(model: &'a Model, context: usize) -> Result<Session<'a>> {
        if context > model.options.context {
            return Err(Error::ContextFull { tokens: context, context: model.options.context });
        }
        let cache = model.layers.iter().map(|_| LayerCache::new(model, context)).collect::<kukri::Result<_>>()?;
        let (steps, pinned, gathered, embeddings) = Default::default();
        Ok(Session { model, cache, context, length: 0, steps, pinned, gathered, embeddings })
    }

    /// The tokens so far.
    pub fn length(&self) -> usize {
        self.length
    }

    /// The most tokens that it can hold.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Forgets all but the first `length` tokens, as after a draft that was partly wrong.
    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }

    /// Queues the tokens, and computes no logits.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<()> {
        self.run_all_but_last(tokens, Wanted::Logits(0))?;
        self.run_latest()
    }

    /// The likeliest token to follow, chosen on the device.
    pub fn likeliest(&mut self, tokens: &[u32]) -> Result<u32> {
        self.run_all_but_last(tokens, Wanted::Likeliest)?;
        self.run_latest()?;
        let Output::Token(token) = &self.latest().output else { unreachable!("the last chunk has what is wanted") };
        Ok(token.to_vec()?[0] as u32)
    }

    /// The logits of the last `count` tokens, as `[count, vocabulary]`.
    pub fn logits(&mut self, tokens: &[u32], count: usize) -> Result<&[f32]> {
        self.run_all_but_last(tokens, Wanted::Logits(count))?;
        let last = &self.steps[self.steps.len() - 1];
        if let (true, Output::Logits(logits)) = (self.gathered.is_empty(), &last.output) {
            return Ok(last.graph.run_and_read(logits, &mut self.pinned)?);
        }
        self.run_latest()?;
        Ok(&self.gathered)
    }

    /// The graph of the last chunk of `tokens` that follow `depth` others, recorded and compiled if need be.
    ///
    /// Calls find their graphs themselves; this moves the wait, and lets a graph be profiled.
    pub fn prepare(&mut self, depth: usize, tokens: usize, wanted: Wanted) -> Result<&Graph> {
        self.chunks(depth, tokens, wanted)?.into_iter().try_for_each(|shape| self.select(shape))?;
        Ok(&self.latest().graph)
    }

    /// The graphs that the session keeps, with the most recently used first.
    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        self.steps.iter().rev().map(|step| &step.graph)
    }

    /// The last chunk's step is left as the latest, and ready to run.
    fn run_all_but_last(&mut self, mut tokens: &[u32], wanted: Wanted) -> Result<()> {
        self.gathered.clear();
        let vocabulary = self.model.config.vocabulary;
        if let Some(&token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            return Err(Error::UnknownToken { token, vocabulary });
        }
        for shape in self.chunks(self.length, tokens.len(), wanted)? {
            self.select(shape)?;
            let chunk = tokens.split_off(..shape.tokens).expect("the chunks cover the tokens");
            self.steps[self.steps.len() - 1].load(self.model, chunk, self.length, &mut self.embeddings)?;
            self.length += chunk.len();
            if !tokens.is_empty() {
                self.run_latest()?;
            }
        }
        Ok(())
    }

    fn chunks(&self, depth: usize, tokens: usize, wanted: Wanted) -> Result<Vec<Shape>> {
        let (count, context) = (if let Wanted::Logits(count) = wanted { count } else { 1 }, self.context);
        if tokens < count.max(1) {
            let cause = format!("{tokens} tokens are too few: give at least one, and one for each row of logits");
            return Err(Error::Request(cause));
        }
        if depth.saturating_add(tokens) > context {
            return Err(Error::ContextFull { tokens: depth.saturating_add(tokens), context });
        }
        let shape = |start: usize| {
            let end = tokens.min(start.saturating_add(self.model.budget.chunk));
            let own = Wanted::Logits(end.saturating_sub(start.max(tokens - count)));
            let wanted = if end == tokens && wanted == Wanted::Likeliest { wanted } else { own };
            Shape::new(self.model, end - start, wanted, depth + end, context)
        };
        Ok((0..tokens).step_by(self.model.budget.chunk).map(shape).collect())
    }

    /// Makes the step of that shape the latest.
    fn select(&mut self, shape: Shape) -> Result<()> {
        let known = self.steps.iter().position(|step| step.shape == shape).and_then(|index| self.steps.remove(index));
        let room = self.model.budget.chunk.saturating_mul(2).saturating_add(SPARE_TOKENS) - shape.tokens;
        while self.steps.len() >= MAX_GRAPHS || self.steps.iter().map(|step| step.shape.tokens).sum::<usize>() > room {
            self.steps.pop_front();
        }
        self.steps.push_back(known.map_or_else(|| Step::record(self.model, &self.cache, shape), Ok)?);
        Ok(())
    }

    fn latest(&self) -> &Step {
        self.steps.back().expect("a step was selected")
    }

    /// Gathers its logits, if it has any.
    fn run_latest(&mut self) -> Result<()> {
        let Step { graph, output, .. } = &self.steps[self.steps.len() - 1];
        match output {
            Output::Logits(logits) => self.gathered.extend(graph.run_and_read(logits, &mut self.pinned)?),
            _ => graph.run()?,
        }
        Ok(())
    }
}
