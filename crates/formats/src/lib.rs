//! What the bytes mean: weight formats, quantizers and checkpoint readers. Nothing here needs a device.

mod catalog;
pub mod checkpoint;
pub mod description;
mod dtype;
mod error;
mod matrix;
mod names;
pub mod quantize;

pub use catalog::{Affine, Bits, Format, Group, Int4, Int4Mode, Shift};
pub use checkpoint::Checkpoint;
pub use dtype::DType;
pub use error::{Error, FileProblem, LayerProblem, Result};
pub use matrix::Matrix;
pub use quantize::mix::Mix;
