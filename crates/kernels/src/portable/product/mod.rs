//! Quantized products: `stage` lays the tokens out, `route` first sorts those of experts, and one kernel multiplies.
//!
//! A *team* of 32 threads decodes a tile as a CUDA warp does, with no shuffle beyond a quad. A block's *crews* split
//! its rows and K. Each adds up its part in its `lanes` or in `matrices`, and the parts meet in `finish`. The fewest
//! tokens are staged `inline` instead.

mod call;
mod finish;
mod inline;
mod kernel;
mod lanes;
mod matrices;
mod plan;
pub(super) mod route;
mod stage;
mod tokens;
mod weights;

pub use call::{Call, Member, Weights};
pub use kernel::Kernel;
pub use plan::{Arithmetic, Problem, Tile};
pub use stage::Staging;
