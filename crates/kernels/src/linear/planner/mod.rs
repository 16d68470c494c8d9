//! Which kernel multiplies a shape, and how: a pure function of the problem and the GPU.
//!
//! `candidates` lists the plans that are valid, and `cost` estimates their times.

mod candidates;
mod cost;
mod gpu;

pub use gpu::{Gpu, Kernels};

use super::fragment::Decoder;
use super::{Staging, StreamingTile, Tile, multistage, raw};
use crate::packed::{CHUNK, Layout, STRIP};
use kukri_formats::DType;
use kukri_ops::Precision;

/// Up to this many tokens, a token's result has the same bits in any batch.
pub const REPRODUCIBLE_TOKENS: u32 = 16;

/// Every block reads a token that it stages, so a longer one is quicker in a kernel of its own.
const INLINE_COLUMNS: u32 = 16384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub layout: Layout,
    /// Whether the weights' scales lie close enough together for a faster decoder; see [`super::Gain`].
    pub even_scales: bool,
    /// The activations' type.
    pub x: DType,
    pub m: u32,
    pub n: u32,
    pub k: u32,
    pub precision: Precision,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    Streaming(StreamingTile, Pipeline),
    Tiled(Tile, Pipeline),
    Multistage(multistage::Plan),
    /// For raw blocks alone; see [`raw::RawCall`].
    Raw(raw::Plan),
    Exact,
}

/// How a product's blocks occupy the multiprocessors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupancy {
    /// One block takes all of a multiprocessor's shared memory.
    Whole,
    /// Two blocks take half each, and the next product's take their places one by one.
    Halves,
    /// One block takes half, and the next product's block loads its weights in the other half meanwhile.
    Half,
}

/// The run-time part of a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pipeline {
    pub occupancy: Occupancy,
    pub blocks: u32,
    pub shared_bytes: u32,
    /// Runs that the strips are dealt into.
    pub row_parts: u32,
    /// How many of them come first and fill a tile; fewer than all.
    pub full_parts: u32,
    /// Tiles of tokens whose activations stay in L2 together.
    pub band_tiles: u32,
    pub weight_stages: u32,
    pub activation_stages: u32,
    /// Stages of weights that may be on their way at once.
    pub flying_stages: u32,
}

impl Problem {
    pub fn strips(&self) -> u32 {
        self.n.div_ceil(STRIP)
    }

    pub fn chunks(&self) -> u32 {
        self.k.div_ceil(CHUNK)
    }

    pub(super) fn decoder(&self) -> Decoder {
        Decoder::new(self.layout, self.x, self.even_scales)
    }

    /// Whether the product's blocks stage the activations themselves.
    pub(super) fn stages_inline(&self) -> bool {
        self.m == 1 && self.x == DType::F32 && self.k <= INLINE_COLUMNS && self.precision == Precision::Fast
    }

    /// Whether a kernel that stages f32 runs between this product and the one before.
    fn stages_apart(&self) -> bool {
        self.x == DType::F32 && !self.stages_inline()
    }

    pub(super) fn inline_staging(&self, tile: StreamingTile, aligned: bool) -> Option<Staging> {
        self.stages_inline().then(|| Staging::inline(aligned, self.k, tile.warps(), tile.shape().registers))
    }

    /// The candidate with the lowest estimated time.
    pub fn plan(&self, gpu: &Gpu) -> Plan {
        if self.precision == Precision::Exact {
            return Plan::Exact;
        }
        let slices = (self.m <= REPRODUCIBLE_TOKENS).then(|| self.reproducible_slices(gpu));
        self.fastest(&self.candidates(gpu), slices, gpu).expect("the smallest tiles fit every format").1
    }

    /// The slices of K fix the order of a sum, so one count must serve from the fewest tokens to the most.
    fn reproducible_slices(&self, gpu: &Gpu) -> [u32; 2] {
        let ends = [1, REPRODUCIBLE_TOKENS].map(|m| Problem { m, ..*self }).map(|end| (end, end.candidates(gpu)));
        let total = |slices| {
            let times = ends.iter().map(|(end, plans)| end.fastest(plans, Some(slices), gpu));
            times.map(|best| best.map_or(f64::INFINITY, |(time, _)| time)).sum::<f64>()
        };
        let counts: std::collections::BTreeSet<_> = ends[1].1.iter().map(Plan::slicing).collect();
        counts.into_iter().min_by(|&a, &b| total(a).total_cmp(&total(b))).expect("one slice is always possible")
    }

    fn fastest(&self, plans: &[Plan], slices: Option<[u32; 2]>, gpu: &Gpu) -> Option<(f64, Plan)> {
        let allowed = plans.iter().filter(|plan| slices.is_none_or(|slices| plan.slicing() == slices));
        allowed.map(|plan| (self.estimate(plan, gpu), *plan)).min_by(|a, b| a.0.total_cmp(&b.0))
    }
}

impl Plan {
    /// How many partial sums make up an output.
    fn slices(&self) -> u32 {
        match self {
            Plan::Streaming(tile, _) => tile.slices(),
            Plan::Tiled(tile, _) => tile.slices(),
            Plan::Multistage(plan) => plan.tile.teams * plan.split,
            Plan::Raw(_) | Plan::Exact => 1,
        }
    }

    /// The order of that sum: how many slices are added up first, and how many such totals there are.
    fn slicing(&self) -> [u32; 2] {
        if let Plan::Multistage(plan) = self { [plan.tile.teams, plan.split] } else { [self.slices(), 1] }
    }
}
