//! Which kernel multiplies a shape, and how: a pure function of the problem and the GPU.
//!
//! `candidates` lists the plans that are valid, and `cost` estimates their times.

mod bundle;
mod candidates;
mod cost;
mod gpu;
mod question;

pub use gpu::{Gpu, Kernels};
pub use question::{Answer, Question, Slicing};

use super::fragment::Decoder;
use super::{MAX_NORM_COLUMNS, Prologue, Staging, StreamingTile, Tile, multistage, raw};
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
    /// Whether there are two matrices of N rows; see [`super::Gate`].
    pub gated: bool,
    /// Whether the kernels before and after it are unlike it, as in a model.
    pub among_others: bool,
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

    pub(super) fn inline_staging(&self, tile: StreamingTile) -> Option<Staging> {
        // In a model most tokens of such a length come through a norm.
        let has_norm = self.among_others && self.k as usize <= MAX_NORM_COLUMNS;
        let prologue = if has_norm { Prologue::Norm(DType::F32) } else { Prologue::None };
        let staging = Staging::apart(DType::F32, DType::F16, true, prologue, self.k);
        self.stages_inline().then(|| staging.inline(self.k, tile.warps(), tile.shape().registers))
    }

    pub(super) fn matrices(&self) -> u32 {
        1 + u32::from(self.gated)
    }

    /// Whether a kernel can take this problem with a gate. Only Hopper's can, with two stages of both matrices.
    pub fn can_gate(&self, gpu: &Gpu) -> bool {
        let is_quantized = self.layout.description().dense().is_none();
        gpu.runs_hopper_kernels() && self.precision == Precision::Fast && is_quantized
    }

    fn timed(&self, gpu: &Gpu) -> Vec<(f64, Plan)> {
        self.candidates(gpu).into_iter().map(|plan| (self.estimate(&plan, gpu), plan)).collect()
    }

    /// The candidate with the lowest estimated time.
    pub fn plan(&self, gpu: &Gpu) -> Plan {
        if self.precision == Precision::Exact {
            return Plan::Exact;
        }
        let timed = |m| Problem { m, ..*self }.timed(gpu);
        let slicing = (self.m <= REPRODUCIBLE_TOKENS).then(|| reproducible_slicing(timed)).flatten();
        fastest(&timed(self.m), slicing).expect("the smallest tiles fit every format").1
    }
}

/// The slices of K fix the order of a sum, so one count must serve from the fewest tokens to the most.
fn reproducible_slicing(timed: impl Fn(u32) -> Vec<(f64, Plan)>) -> Option<Slicing> {
    let ends = [1, REPRODUCIBLE_TOKENS].map(timed);
    let total = |slicing| Some(fastest(&ends[0], Some(slicing))?.0 + fastest(&ends[1], Some(slicing))?.0);
    let counts: std::collections::BTreeSet<_> = ends[1].iter().map(|(_, plan)| plan.slicing()).collect();
    let totals = counts.into_iter().filter_map(|slicing| Some((total(slicing)?, slicing)));
    totals.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, slicing)| slicing)
}

fn fastest(timed: &[(f64, Plan)], slicing: Option<Slicing>) -> Option<(f64, Plan)> {
    let allowed = timed.iter().filter(|(_, plan)| slicing.is_none_or(|slicing| plan.slicing() == slicing));
    allowed.min_by(|a, b| a.0.total_cmp(&b.0)).copied()
}

impl Plan {
    fn pipeline(&self) -> Option<Pipeline> {
        if let Plan::Streaming(_, pipeline) | Plan::Tiled(_, pipeline) = *self { Some(pipeline) } else { None }
    }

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
    pub fn slicing(&self) -> Slicing {
        if let Plan::Multistage(plan) = self { [plan.tile.teams, plan.split] } else { [self.slices(), 1] }
    }
}
