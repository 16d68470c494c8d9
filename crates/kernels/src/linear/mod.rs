//! The quantized product on CUDA: its kernels, their planner, and the launches that carry a plan out.

mod ahead;
mod bundle;
mod decoder;
pub(crate) mod epilogue;
pub(crate) mod exact;
mod exchange;
mod fetcher;
pub(crate) mod fragment;
mod fusion;
pub(crate) mod gain;
pub(crate) mod grouped;
mod job;
mod launches;
pub mod multistage;
mod pipelined;
mod planner;
pub(crate) mod prologue;
pub mod raw;
mod reduction;
mod rescale;
pub(crate) mod ring;
mod scratch;
pub(crate) mod stage;
mod streaming;
mod tile;
mod tiled;
mod token;

pub use ahead::Ahead;
pub use bundle::Bundle;
pub use exact::ExactKernel;
pub use fusion::{Fusion, Gate};
pub use gain::Gain;
pub use grouped::{Groups, MAX_EXPERTS, Routing};
pub use launches::{Addresses, Call};
pub use pipelined::{MAX_MEMBERS, Member, PipelinedKernel};
pub use planner::{Answer, Gpu, Kernels, Occupancy, Pipeline, Plan, Problem, Question, REPRODUCIBLE_TOKENS, Slicing};
pub use prologue::{MAX_NORM_COLUMNS, Prologue};
pub(crate) use stage::StageArguments;
pub use stage::Staging;
pub use streaming::{StreamingKernel, StreamingTile};
pub use tile::Tile;
pub use tiled::TiledKernel;

use crate::arguments::arguments;
use cubecl::prelude::*;
use epilogue::Output;
use grouped::Batch;
use stage::Input;

arguments! {
    /// The arguments of every kernel that multiplies.
    pub struct Product {
        pub weights: u64,
        /// See [`crate::packed::Layout::codebook`].
        pub codebook: u64,
        pub strips: u32,
        /// Those of the whole weight, which lie between a strip's chunks.
        pub all_strips: u32,
        pub chunks: u32,
        /// What scales and offsets are multiplied by; see [`Gain`].
        pub gain: f32,
        /// What undoes that.
        pub sum_scale: f32,
        // The same three for the second matrix of a [`Gate`].
        pub up_weights: u64,
        pub up_gain: f32,
        pub up_sum_scale: f32,
        pub ahead: Ahead,
        pub input: Input,
        /// Where the tokens were staged from f32, what undoes each one's scaling.
        pub token_scales: u64,
        pub output: Output,
        // These are for several matrices; see `job`.
        pub matrix_bytes: u64,
        pub jobs: u64,
        pub most_jobs: u32,
        pub batch: Batch,
        /// See [`Fusion::has_ids`].
        pub has_ids: u32,
        // These are the plan's; see `Pipeline`.
        pub first_block: u32,
        pub blocks: u32,
        pub row_parts: u32,
        pub full_parts: u32,
        pub band_tiles: u32,
        pub weight_stages: u32,
        pub activation_stages: u32,
        pub flying_stages: u32,
    }
}
