//! Quantized matrix products for LLM inference, on CUDA, Metal, Vulkan and the CPU.
//!
//! ```
//! use kukri::{DType, Device, Format, Matrix, Tensor, Weight, linear};
//!
//! let device = Device::best()?;
//! let weight = Weight::new(&device, &Matrix::random(Format::Q4_K, 64, 256, 0)?)?;
//! let x = Tensor::from_f32(&device, &[0.5; 3 * 256], &[3, 256], DType::Bf16)?;
//! let y = linear(&x, &weight)?;
//! assert_eq!(y.shape(), [3, 64]);
//! # Ok::<(), kukri::Error>(())
//! ```

mod attention;
mod backend;
pub mod blas;
mod blocks;
pub mod check;
mod cpu;
pub mod cuda;
mod device;
mod error;
mod event;
mod foreign;
mod fused;
mod graph;
mod host;
mod indices;
pub mod layer;
mod linear;
mod memory;
pub mod portable;
mod rank;
mod step;
mod storage;
mod tensor;
mod transposed;
mod weight;

/// Runs the examples in the manual as tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/api.md")]
#[doc = include_str!("../../../docs/attention.md")]
#[doc = include_str!("../../../docs/blas.md")]
#[doc = include_str!("../../../docs/graph.md")]
#[doc = include_str!("../../../docs/layers.md")]
struct Manual;

pub use kukri_formats as formats;
pub use kukri_ops as ops;

pub use attention::{Attention, Cache, attention};
pub use blocks::Blocks;
pub use device::{Ceilings, Device, DeviceId, DeviceInfo};
pub use error::{Error, Result};
pub use event::Event;
pub use formats::{DType, Format, Matrix};
pub use graph::{Graph, Profile, Trial, Workspace, tune};
pub use host::HostBuffer;
pub use indices::Indices;
pub use linear::{Linear, linear, moe_linear};
pub use memory::Memory;
pub use ops::{Activation, Alibi, Precision};
pub use tensor::Tensor;
pub use transposed::{linear_transposed, linear_transposed_into};
pub use weight::Weight;
