//! One recorded pass of the model over a number of tokens, which serves every depth.

use crate::cache::LayerCache;
use crate::forward::{Places, Sight};
use crate::model::Embeddings;
use crate::{Model, Result};
use kukri::cuda::kernels::linear::REPRODUCIBLE_TOKENS;
use kukri::layer::argmax;
use kukri::{Blocks, DType, Graph, Indices, Tensor};
use rayon::prelude::*;

/// Plain attention takes no length, so its graphs cover the cache in steps of this many slots, as llama.cpp's do.
const PLAIN_SLOTS: usize = 256;

/// A few queries on a long cache want another kernel. From this length on, each doubling has graphs of its own.
const LONG_CACHE: usize = 4096;

/// Fewer embeddings are copied sooner than another thread wakes.
const PARALLEL_ROWS: usize = 256;

/// What comes out of some tokens, besides their keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    /// The logits of that many tokens at the end, which may be none.
    Logits(usize),
    /// The likeliest token to follow.
    Likeliest,
}

/// All that a graph depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub tokens: usize,
    pub wanted: Wanted,
    /// For plain attention.
    slots: Option<usize>,
    likely_keys: usize,
}

pub struct Step {
    pub shape: Shape,
    pub graph: Graph,
    pub output: Output,
    /// The positions, the ids and the sequence's length, which cross to the device in one copy.
    integers: Indices,
    /// The tokens' rows of embeddings that stay on the host.
    rows: Option<Blocks>,
}

pub enum Output {
    Nothing,
    Logits(Tensor),
    Token(Indices),
}

impl Shape {
    /// `length` is that of the sequence after the step.
    pub fn new(model: &Model, tokens: usize, wanted: Wanted, length: usize, context: usize) -> Shape {
        let slots = (!model.options.flash_attention).then(|| length.next_multiple_of(PLAIN_SLOTS).min(context));
        let is_long = length >= LONG_CACHE && tokens <= REPRODUCIBLE_TOKENS as usize;
        let likely_keys = if is_long { 1 << length.ilog2() } else { 0 };
        Shape { tokens, wanted, slots, likely_keys }
    }
}

impl Step {
    pub fn record(model: &Model, cache: &[LayerCache], shape: Shape) -> Result<Step> {
        let (device, Shape { tokens, wanted, slots, likely_keys }) = (&model.device, shape);
        let integers = Indices::new(device, &vec![0; 2 * tokens + 1], &[2 * tokens + 1])?;
        let sight = match slots {
            None => Sight::Length(integers.narrow(0, 2 * tokens..2 * tokens + 1)?, likely_keys),
            Some(slots) => {
                let numbers = Vec::from_iter((0..slots).map(|slot| slot as f32));
                Sight::Numbers(Tensor::from_f32(device, &numbers, &[slots, 1], DType::F32)?)
            }
        };
        let places = Places { positions: integers.narrow(0, 0..tokens)?, sight };
        let (table, rows) = match &model.embeddings {
            Embeddings::Device(table) => (table.clone(), None),
            Embeddings::Host(table) => {
                let rows = Blocks::zeros(device, table.format(), &[tokens, table.columns()])?;
                (rows.as_weight().clone(), Some(rows))
            }
        };

        let (graph, output) = Graph::record(device, || {
            let ids = integers.narrow(0, tokens..2 * tokens)?;
            let x = if rows.is_some() { table.dequantize()? } else { table.rows(&ids, DType::F32)? };
            let count = if let Wanted::Logits(count) = wanted { count } else { 1 };
            Ok(match model.forward(x, &places, cache, count)? {
                None => Output::Nothing,
                Some(logits) if wanted == Wanted::Likeliest => Output::Token(argmax(&logits)?),
                Some(logits) => Output::Logits(logits),
            })
        })?;
        Ok(Step { shape, graph, output, integers, rows })
    }

    /// Readies the graph for tokens of the vocabulary, of which the first has position `start`.
    ///
    /// Their embeddings pass through `gathered`. A new buffer for each long prompt would fault in every page.
    pub fn load(&self, model: &Model, tokens: &[u32], start: usize, gathered: &mut Vec<u8>) -> Result<()> {
        if let (Embeddings::Host(table), Some(rows)) = (&model.embeddings, &self.rows) {
            let row_bytes = table.row_bytes();
            gathered.resize(tokens.len() * row_bytes, 0);
            let pairs = gathered.par_chunks_mut(row_bytes).zip(tokens).with_min_len(PARALLEL_ROWS);
            pairs.for_each(|(row, &token)| {
                row.copy_from_slice(&table.bytes()[token as usize * row_bytes..][..row_bytes])
            });
            rows.write_bytes(gathered)?;
        }
        let (start, end) = (start as i32, (start + tokens.len()) as i32);
        let ids = tokens.iter().map(|&token| token as i32);
        Ok(self.integers.write(&Vec::from_iter((start..end).chain(ids).chain([end])))?)
    }
}
