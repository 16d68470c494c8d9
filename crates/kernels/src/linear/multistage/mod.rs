//! The product on every card since Ampere: `cp.async` and `mma.sync`, in 99 KB of shared memory.
//!
//! `product` is the kernel. It reads its operands from a `ring`, and sums them as `halves` or as `int8`.
//! Before it may come `quantize`, and after it `combine`. `candidates` and `cost` plan some `work`, and `launches` carry a plan out.

mod candidates;
mod combine;
mod cost;
mod halves;
mod int8;
mod launches;
mod product;
mod quantize;
mod ring;
mod runs;
mod tile;
mod work;

pub use combine::Combining;
pub(super) use launches::Operands;
pub use product::ProductKernel;
pub use quantize::Quantizing;
pub use tile::Tile;
pub(super) use work::candidates;
pub use work::plan_jobs;

use crate::Shape;
use crate::arguments::Argument;
use cubecl::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Quantize(Quantizing),
    Product(ProductKernel),
    Combine(Combining),
}

/// There is a block for each part of the rows, tile of tokens and share of K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    pub tile: Tile,
    /// Runs that the strips are dealt into.
    pub row_parts: u32,
    /// Blocks that take different slices of K. If more than one, a second kernel adds their sums.
    pub split: u32,
    /// Tiles of tokens whose activations stay in L2 together.
    pub band_tiles: u32,
    /// Blocks that fit on a multiprocessor.
    pub resident: u32,
    /// What a block asks for, which may be more than it uses.
    pub shared_bytes: u32,
}

impl Kernel {
    pub(crate) fn shape(&self) -> Shape {
        match self {
            Kernel::Quantize(_) => Quantizing::shape(),
            Kernel::Product(kernel) => kernel.shape(),
            Kernel::Combine(_) => Combining::shape(),
        }
    }

    pub(crate) fn define(&self, builder: &mut KernelBuilder) {
        match *self {
            Kernel::Quantize(kernel) => {
                let arguments = quantize::Arguments::declare(builder);
                quantize::quantize::expand(&builder.scope, &arguments, kernel);
            }
            Kernel::Product(kernel) => {
                let arguments = product::Arguments::declare(builder);
                product::product::expand(&builder.scope, &arguments, kernel);
            }
            Kernel::Combine(kernel) => {
                let arguments = combine::Arguments::declare(builder);
                combine::combine::expand(&builder.scope, &arguments, kernel);
            }
        }
    }
}
