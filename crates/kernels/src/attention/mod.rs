//! Flash attention on CUDA: two main loops, what they share, and their planner.
//!
//! A *row* is one query of one head. The heads that share a KV head are packed together, query by query, so that one
//! tile of keys serves them all. An `item` is a tile of rows and one split of the keys, and `walk` visits the tiles of
//! keys that it can see. `halves`, `convert` and `blocks` bring any cache to the tensor cores as 16-bit floats, which is all
//! that the main loops in `warps` and `hopper` know of it. They share `softmax`, `output` and `merge`.

mod block;
mod blocks;
mod convert;
mod few;
mod halves;
mod hopper;
mod item;
mod launches;
mod merge;
mod output;
mod plan;
mod softmax;
mod survey;
mod variant;
mod walk;
mod warps;

pub use hopper::HopperTile;
pub(crate) use launches::operand;
pub use launches::{Addresses, Call};
pub use merge::Combine;
pub use plan::{Plan, Problem, Tile};
pub use variant::{Mask, Operand, Variant};
pub use warps::WarpTile;

use crate::Shape;
use crate::arguments::{Argument, arguments};
use crate::divisor::Divisor;
use cubecl::prelude::*;
use kukri_formats::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// Of a mask of that type, in tiles of that many keys.
    Survey(DType, u32),
    Warps(WarpTile, Variant),
    Hopper(HopperTile, Variant),
    Combine(Combine),
}

impl Kernel {
    pub(crate) fn shape(self) -> Shape {
        match self {
            Kernel::Survey(..) => Shape::new("kukri_survey", survey::THREADS, 4),
            Kernel::Warps(tile, _) => tile.shape(),
            Kernel::Hopper(..) => HopperTile::shape(),
            Kernel::Combine(kernel) => kernel.shape(),
        }
    }

    pub(crate) fn define(self, builder: &mut KernelBuilder) {
        if let Kernel::Hopper(..) = self {
            builder.tensor_map();
            builder.tensor_map();
        }
        let (arguments, scope) = (Arguments::declare(builder), &builder.scope);
        match self {
            Kernel::Survey(dtype, keys) => survey::survey::expand(scope, &arguments, dtype, keys),
            Kernel::Warps(tile, variant) => warps::attend::expand(scope, &arguments, tile, variant),
            Kernel::Hopper(tile, variant) => hopper::attend::expand(scope, &arguments, tile, variant),
            Kernel::Combine(kernel) => merge::combine::expand(scope, &arguments, kernel),
        }
    }
}

arguments! {
    /// An operand on the device; see [`kukri_ops::Rows`]. One that is absent has no address.
    pub struct Rows {
        pub address: u64,
        pub entry_stride: u64,
        pub head_stride: u64,
        pub row_stride: u64,
        pub step: u64,
    }
}

arguments! {
    /// The arguments of all of attention's kernels.
    pub struct Arguments {
        pub q: Rows,
        pub k: Rows,
        pub v: Rows,
        pub y: Rows,
        pub mask: Rows,
        pub sinks: Rows,
        pub key_lengths: Rows,
        pub query_lengths: Rows,
        /// For each entry, KV head and tile of rows, what `survey` found in each tile of keys.
        pub summaries: Rows,
        /// For each entry, head and query, what each split found; see `output`.
        pub partials: Rows,
        /// The sinks' type, by its place in [`DType::ALL`].
        pub sink_type: u32,
        pub batch: u32,
        /// Entries that share a cache.
        pub sharers: Divisor,
        pub kv_heads: Divisor,
        /// Heads that share a KV head.
        pub group: Divisor,
        pub queries: Divisor,
        pub keys: u32,
        /// See [`kukri_ops::AttentionOp::reach`].
        pub before: u32,
        pub after: u32,
        /// What multiplies a score before the soft cap, or else before the exponential of base 2.
        pub factor: f32,
        /// The same after the soft cap.
        pub cap: f32,
        /// What undoes the values' gain.
        pub value_factor: f32,
        /// The largest power of two of heads, and how the logarithm of ALiBi's slope changes from one to the next.
        pub whole_heads: u32,
        pub slope_step: f32,
        // These are the plan's; see `Plan`.
        pub items: u32,
        pub tile_rows: u32,
        pub prefetched_tiles: u32,
        /// The logarithm of the tiles of keys that share a summary.
        pub span_shift: u32,
        pub row_tiles: u32,
        pub splits: Divisor,
        /// The splits of all of a block's teams.
        pub walks: Divisor,
        pub sections: u32,
        pub section_items: Divisor,
        /// The items of each tile of rows in a section, and in the last.
        pub section: Divisor,
        pub last_section: Divisor,
    }
}

#[cube]
impl Rows {
    fn at(&self, entry: u32, head: u32, row: u32) -> u64 {
        self.address
            + u64::cast_from(entry) * self.entry_stride
            + u64::cast_from(head) * self.head_stride
            + u64::cast_from(row) * self.row_stride
    }
}
