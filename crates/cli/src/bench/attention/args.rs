//! The flags of `kukri bench attention`.

use crate::bench::flags::{extent, pairs, shape};
use crate::bench::pace::Pace;
use kukri::ops::MAX_EXTENT;
use kukri::{DType, DeviceId, Format};

/// Up to this many queries are tokens to decode or to verify, and more are a prompt.
const MOST_DRAFT_QUERIES: usize = 16;
const DEFAULT_DRAFT_KEYS: usize = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// New tokens
    #[arg(long, value_delimiter = ',', value_parser = extent(), default_value = "1")]
    queries: Vec<usize>,
    /// Tokens in the cache [default: 4096 for up to 16 queries, and otherwise as many as the queries]
    #[arg(long, value_delimiter = ',', value_parser = extent())]
    keys: Vec<usize>,
    /// Pairs such as 16x32768, in place of every --queries with every --keys
    #[arg(long, value_name = "QxK", value_delimiter = ',', value_parser = shape, conflicts_with_all = ["queries", "keys"])]
    shapes: Vec<[usize; 2]>,
    /// Heads of the queries
    #[arg(long, value_delimiter = ',', value_parser = extent(), default_value = "32")]
    pub heads: Vec<usize>,
    /// Heads of the cache, which divide those of the queries
    #[arg(long, value_delimiter = ',', value_parser = extent(), default_value = "8")]
    pub kv_heads: Vec<usize>,
    /// Values in a head, or such as 192/128 for keys and values
    #[arg(long, value_delimiter = ',', value_parser = head_sizes, default_value = "128")]
    pub head_size: Vec<[usize; 2]>,
    /// Sequences, each with a cache of its own
    #[arg(long, value_delimiter = ',', value_parser = extent(), default_value = "1")]
    pub batch: Vec<usize>,

    /// Types of the queries and the output: f16, bf16, f32
    #[arg(long, value_delimiter = ',', default_value = "f16")]
    pub dtype: Vec<DType>,
    /// Types of the cache: f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1, iq4_nl [default: as --dtype]
    #[arg(long, value_name = "TYPE", value_delimiter = ',')]
    cache: Vec<Format>,
    /// Types of the values alone [default: as --cache]
    #[arg(long, value_name = "TYPE", value_delimiter = ',')]
    value_cache: Vec<Format>,

    /// Hide the keys after each query's own place
    #[arg(long)]
    pub causal: bool,
    /// Hide them, and any outside --window, with a dense f16 mask, as llama.cpp does
    #[arg(long, conflicts_with = "causal")]
    pub mask: bool,
    /// Hide the keys that are this many places or more from each query's own
    #[arg(long, value_parser = extent())]
    pub window: Option<usize>,

    /// cpu, cuda[:INDEX], metal or vulkan[:INDEX] [default: the first GPU, or else the CPU]
    #[arg(long)]
    pub device: Option<DeviceId>,
    #[command(flatten)]
    pub pace: Pace,
}

impl Args {
    /// The counts of queries and of keys.
    pub fn shapes(&self) -> Vec<[usize; 2]> {
        let default =
            |&queries: &usize| [queries, if queries <= MOST_DRAFT_QUERIES { DEFAULT_DRAFT_KEYS } else { queries }];
        match (self.shapes.is_empty(), self.keys.is_empty()) {
            (false, _) => self.shapes.clone(),
            (true, false) => pairs(&self.queries, &self.keys).map(Into::into).collect(),
            (true, true) => self.queries.iter().map(default).collect(),
        }
    }

    /// The types of keys and of values that queries of `dtype` meet.
    pub fn caches(&self, dtype: DType) -> Vec<[Format; 2]> {
        let given_or = |given: &[Format], default| if given.is_empty() { vec![default] } else { given.to_vec() };
        let with_values = |k| given_or(&self.value_cache, k).into_iter().map(move |v| [k, v]);
        given_or(&self.cache, Format::Dense(dtype)).into_iter().flat_map(with_values).collect()
    }
}

fn head_sizes(text: &str) -> Result<[usize; 2], String> {
    let size = |size: &str| size.parse().ok().filter(|size| (1..=MAX_EXTENT).contains(size));
    let (keys, values) = text.split_once('/').unwrap_or((text, text));
    size(keys).zip(size(values)).map(Into::into).ok_or_else(|| "write it as 128, or as 192/128".into())
}
