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
// KNOB
#[unsafe(no_mangle)]
pub static KUKRI_KNOBS: [std::sync::atomic::AtomicU32; 16] = [const { std::sync::atomic::AtomicU32::new(0) }; 16];
pub fn trial(bit: u32) -> bool {
    static BITS: std::sync::LazyLock<u32> =
        std::sync::LazyLock::new(|| std::env::var("KUKRI_TRIAL").map_or(0, |it| it.parse().unwrap()));
    *BITS & bit != 0
}
pub fn knob(index: usize, default: u32) -> u32 {
    match KUKRI_KNOBS[index].load(std::sync::atomic::Ordering::Relaxed) {
        0 => default,
        set => set,
    }
}
