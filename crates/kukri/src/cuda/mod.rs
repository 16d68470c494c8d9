//! The CUDA backend.

use crate::{Device, Result};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no NVIDIA driver")]
    NoDriver,
}

pub(crate) fn device_count() -> Result<usize> {
    Ok(0)
}

pub(crate) fn open(_index: usize) -> Result<Device> {
    Err(Error::NoDriver.into())
}
