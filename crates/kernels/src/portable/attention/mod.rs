//! Flash attention: two main loops, what they share, and their planner.
//!
//! A *row* is one query of one head. The heads that share a KV head are packed together, query by query, so that each
//! key serves them all. An `item` is a block's rows and its split of the keys. `source` decodes any operand, eight
//! values at a time, for the main loops in `vector` and `tiled`, and `output` ends both.

mod call;
mod item;
mod output;
mod plan;
mod source;
mod tiled;
mod vector;

pub use call::program;
pub use output::Merge;
pub use plan::{MatrixTile, Tile, VectorTile};

use crate::Target;
use crate::arguments::{Argument, arguments};
use crate::attention::Operand;
use crate::compile::slice;
use crate::divisor::Divisor;
use crate::portable::{Gpu, Matrices};
use cubecl::prelude::*;
use half::f16;
use output::Output;
use source::Source;

/// What a kernel is compiled for, besides its tile. The sizes are padded to what the tile handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
    pub y: Operand,
    pub mask: Option<Operand>,
    /// Whether there may be a soft cap or ALiBi.
    pub is_bent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub tile: Tile,
    pub variant: Variant,
}

arguments! {
    /// An operand in its buffer, in bytes; see [`kukri_ops::Rows`].
    pub struct Place {
        /// None, where the operand is absent.
        pub columns: u32,
        pub offset: u32,
        pub entry_stride: u32,
        pub head_stride: u32,
        pub row_stride: u32,
        pub step: u32,
    }
}

arguments! {
    pub struct Arguments {
        pub key_lengths: Place,
        pub query_lengths: Place,
        /// Entries that share a cache.
        pub sharers: Divisor,
        pub kv_heads: Divisor,
        /// Heads that share a KV head.
        pub group: Divisor,
        pub row_tiles: Divisor,
        pub tile_rows: u32,
        /// The logarithm of the teams that share their rows, in the vector kernel.
        pub walker_shift: u32,
        pub keys: u32,
        /// See [`kukri_ops::AttentionOp::reach`].
        pub before: u32,
        pub after: u32,
        /// What multiplies a product first.
        pub factor: f32,
        /// Zero for none.
        pub cap: f32,
        /// The largest power of two of heads, and how the logarithm of ALiBi's slope changes from one to the next.
        pub whole_heads: u32,
        pub slope_step: f32,
        pub slopes_distance: u32,
        pub slopes_mask: u32,
    }
}

#[derive(CubeType)]
struct Inputs {
    q: Source,
    k: Source,
    v: Source,
    mask: Source,
    key_lengths: Box<[u32]>,
    query_lengths: Box<[u32]>,
    arguments: Arguments,
    #[cube(comptime)]
    variant: Variant,
    #[cube(comptime)]
    target: Target,
}

impl Kernel {
    /// Buffers: those of [`Inputs`], and then those of [`Output`].
    pub(crate) fn define(self, b: &mut KernelBuilder, target: Target) {
        let variant = self.variant;
        let operands = [variant.q, variant.k, variant.v, variant.mask.unwrap_or(variant.q)];
        let [q, k, v, mask] = operands.map(|operand| Source::declare(b, operand, target));
        let [key_lengths, query_lengths] = [(); 2].map(|()| slice::<u32>(b).expand.into());
        let arguments = Arguments::declare(b);
        let inputs = InputsExpand { q, k, v, mask, key_lengths, query_lengths, arguments, variant, target };
        let (output, scope) = (&mut Output::declare(b, variant.y, target), &b.scope);
        match (self.tile, target) {
            (Tile::Vector(tile), _) => vector::attend::expand(scope, &inputs, output, tile),
            (Tile::Matrices(tile), Target::Portable(Gpu { matrices: Some(Matrices { are_typed: true, .. }), .. })) => {
                tiled::attend::expand::<f16, Const<8>>(scope, &inputs, output, tile)
            }
            (Tile::Matrices(tile), _) => tiled::attend::expand::<u32, Const<4>>(scope, &inputs, output, tile),
        }
    }
}

#[cube]
impl Place {
    fn at(&self, entry: u32, head: u32, row: u32) -> u32 {
        self.offset + entry * self.entry_stride + head * self.head_stride + row * self.row_stride
    }
}
