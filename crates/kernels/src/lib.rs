//! Kukri's GPU kernels, written in CubeCL, and the planners that choose them.
//!
//! Nothing here touches a device: a plan goes in, and source text and launch arguments come out. Its items are
//! public for Kukri's other crates, and change with any release.

#![allow(missing_docs)]

mod architecture;
mod arguments;
pub mod attention;
pub mod ceilings;
mod compile;
mod divisor;
mod functions;
mod kernel;
pub mod layer;
pub mod linear;
pub mod packed;
pub mod portable;
mod ptx;
pub mod quantize;
mod target;

pub use architecture::Architecture;
pub use kernel::{Kernel, Launch, Shape, TensorMap};
pub use target::Target;
