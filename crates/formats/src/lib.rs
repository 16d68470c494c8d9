//! What the bytes mean: weight formats, quantizers and checkpoint readers. Nothing here needs a device.

mod catalog;
pub mod description;
mod dtype;
mod error;
mod matrix;

pub use catalog::{Format, Group, Int4, Int4Mode};
pub use dtype::DType;
pub use error::{Error, Result};
pub use matrix::Matrix;
