//! Products on raw blocks, which may change between one run and the next.
//!
//! A few tokens for each matrix take one kernel that reads the blocks where they lie. More take the ordinary
//! kernels, on runs of rows that are packed into scratch first.

mod call;
mod convert;
mod fetcher;
mod halves;
mod plan;
mod product;
mod rows;
mod tile;
mod tiles;

pub use call::{RawCall, Run};
pub use convert::{Conversion, expand, pack};
pub use plan::Plan;
pub use product::{ProductKernel, Tile};

use crate::Shape;
use cubecl::prelude::KernelBuilder;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Product(ProductKernel),
    Convert(Conversion),
}

impl Kernel {
    pub(crate) fn shape(&self) -> Shape {
        match self {
            Kernel::Product(kernel) => kernel.shape(),
            Kernel::Convert(kernel) => kernel.shape(),
        }
    }

    pub(crate) fn define(&self, builder: &mut KernelBuilder) {
        match self {
            Kernel::Product(kernel) => kernel.define(builder),
            Kernel::Convert(kernel) => kernel.define(builder),
        }
    }
}
