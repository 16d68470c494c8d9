//! Products on raw blocks, which may change between one run and the next.
//!
//! A few tokens for each matrix take one kernel that reads the blocks where they lie. More take the ordinary
//! kernels, on runs of rows that are packed into scratch first.

mod call;
mod fetcher;
mod plan;
mod product;
mod tile;

pub use call::{RawCall, Run};
pub use plan::Plan;
pub use product::{Kernel, Tile};
