//! The errors of the public API.

use crate::DeviceId;

/// With this crate's [`Error`] by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is one line that names the cause and the cure.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    Format(#[from] kukri_formats::Error),
    #[error(transparent)]
    Operand(#[from] kukri_ops::Error),
    #[error(transparent)]
    Cuda(#[from] crate::cuda::Error),
    #[error(transparent)]
    Portable(#[from] crate::portable::Error),
    #[error("unknown device {0:?}: use cpu, cuda, cuda:INDEX, metal, vulkan or vulkan:INDEX")]
    UnknownDevice(String),
    #[error("{operand} is on {actual} but another operand is on {expected}: create them on the same device")]
    WrongDevice { operand: &'static str, actual: DeviceId, expected: DeviceId },
    #[error("shape {shape:?} takes {expected} bytes, not {actual}: check the shape and the type")]
    DataLength { shape: Vec<usize>, expected: usize, actual: usize },
    #[error("the output overlaps {0}: write to another tensor")]
    Aliased(&'static str),
    #[error("{0} cannot be part of a graph: do it before or after")]
    InGraph(&'static str),
    #[error(
        "this tensor belongs to a graph whose recording failed or has not ended: use it once Graph::record has succeeded"
    )]
    Unrecorded,
    #[error("the tuning profile cannot be saved ({0}): set KUKRI_CACHE to a folder that can be written")]
    Profile(std::io::Error),
    #[error("{device} has too little free memory for {} MiB more: close other programs, or use smaller weights or fewer tokens", bytes.div_ceil(1 << 20))]
    OutOfMemory { device: DeviceId, bytes: usize },
}
