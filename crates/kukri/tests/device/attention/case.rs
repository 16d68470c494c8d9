//! One call of attention to check against the reference.

use super::layout::Layout;
use super::mask::{Mask, Pattern};
use super::operands::Operands;
use crate::Outcome;
use kukri::ops::AttentionOptions;
use kukri::{Alibi, DType, Device, Format};

/// A count of queries for the kernels of decoding, and one for those of prompts.
pub const FEW_AND_MANY: [usize; 2] = [3, 150];

/// For a batch of up to four entries.
pub type Lengths = [i32; 4];

#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// The entries of the queries, and of the cache. A single one has no axis.
    pub batch: [usize; 2],
    /// Of the queries, and of the cache.
    pub heads: [usize; 2],
    pub queries: usize,
    pub keys: usize,
    /// Of keys and of values, as `caches` is.
    pub sizes: [usize; 2],
    pub caches: [Format; 2],
    pub q: DType,
    pub y: DType,
    pub options: AttentionOptions,
    pub mask: Option<Mask>,
    pub sinks: Option<DType>,
    pub key_lengths: Option<Lengths>,
    pub query_lengths: Option<Lengths>,
    pub layouts: Layouts,
    /// The standard deviations of q, k and v.
    pub magnitudes: [f32; 3],
    /// Each query is a multiple of one of the keys, which therefore wins by far.
    pub aimed: bool,
    /// The slots that no query sees, and the queries past their entry's length, hold NaN.
    pub poisoned: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Layouts {
    pub q: Layout,
    pub k: Layout,
    pub v: Layout,
    pub mask: Layout,
    pub y: Layout,
}

impl Layouts {
    pub const PLAIN: Layouts = Layouts::all(Layout::Contiguous);

    pub const fn all(layout: Layout) -> Layouts {
        Layouts { q: layout, k: layout, v: layout, mask: layout, y: layout }
    }
}

impl Case {
    /// Gaussian f16 throughout, with no mask.
    pub fn new(queries: usize) -> Case {
        Case {
            batch: [1, 1],
            heads: [4, 2],
            queries,
            keys: 328,
            sizes: [128, 128],
            caches: [Format::Dense(DType::F16); 2],
            q: DType::F16,
            y: DType::F16,
            options: AttentionOptions::default(),
            mask: None,
            sinks: None,
            key_lengths: None,
            query_lengths: None,
            layouts: Layouts::PLAIN,
            magnitudes: [1.0; 3],
            aimed: false,
            poisoned: false,
        }
    }

    pub fn batch(self, entries: usize, caches: usize) -> Case {
        Case { batch: [entries, caches], ..self }
    }

    pub fn heads(self, heads: usize, kv_heads: usize) -> Case {
        Case { heads: [heads, kv_heads], ..self }
    }

    pub fn keys(self, keys: usize) -> Case {
        Case { keys, ..self }
    }

    pub fn sizes(self, keys: usize, values: usize) -> Case {
        Case { sizes: [keys, values], ..self }
    }

    /// Sets the type of q, k, v and the output.
    pub fn dtype(self, dtype: DType) -> Case {
        Case { q: dtype, y: dtype, caches: [Format::Dense(dtype); 2], ..self }
    }

    /// Sets the types of k and v, with f32 queries and output as llama.cpp has.
    pub fn caches(self, k: Format, v: Format) -> Case {
        Case { caches: [k, v], ..self.dtype(DType::F32) }
    }

    pub fn cache(self, format: Format) -> Case {
        self.caches(format, format)
    }

    pub fn causal(self) -> Case {
        Case { options: AttentionOptions { causal: true, ..self.options }, ..self }
    }

    pub fn window(self, places: usize) -> Case {
        Case { options: AttentionOptions { window: Some(places), ..self.options }, ..self }
    }

    pub fn scale(self, scale: f32) -> Case {
        Case { options: AttentionOptions { scale: Some(scale), ..self.options }, ..self }
    }

    pub fn soft_cap(self, cap: f32) -> Case {
        Case { options: AttentionOptions { soft_cap: Some(cap), ..self.options }, ..self }
    }

    pub fn alibi(self, alibi: Alibi) -> Case {
        Case { options: AttentionOptions { alibi: Some(alibi), ..self.options }, ..self }
    }

    pub fn mask(self, pattern: Pattern) -> Case {
        Case { mask: Some(Mask::new(pattern)), ..self }
    }

    pub fn sinks(self) -> Case {
        Case { sinks: Some(DType::F32), ..self }
    }

    pub fn key_lengths(self, lengths: Lengths) -> Case {
        Case { key_lengths: Some(lengths), ..self }
    }

    pub fn query_lengths(self, lengths: Lengths) -> Case {
        Case { query_lengths: Some(lengths), ..self }
    }

    pub fn layouts(self, layouts: Layouts) -> Case {
        Case { layouts, ..self }
    }

    pub fn magnitudes(self, q: f32, k: f32, v: f32) -> Case {
        Case { magnitudes: [q, k, v], ..self }
    }

    pub fn poisoned(self) -> Case {
        Case { poisoned: true, ..self }
    }

    pub fn query_rows(&self) -> [usize; 3] {
        [self.batch[0], self.heads[0], self.queries]
    }

    pub fn cache_rows(&self) -> [usize; 3] {
        [self.batch[1], self.heads[1], self.keys]
    }

    pub fn check(&self, device: &Device) -> Outcome {
        let operands = Operands::new(device, *self)?;
        operands.judge(&operands.run()?)
    }
}
