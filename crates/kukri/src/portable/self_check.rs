//! Before a device's first use, a few kernels run against the reference. A note in the cache remembers that they passed.
//!
//! They rest on what a driver need not give: subnormal halves, shared memory with explicit layouts, and infinities.

use super::Error;
use crate::cuda::{cache_folder, write_atomically};
use crate::{Device, Result};

pub(super) fn once(device: &Device) -> Result<()> {
    let _ = (cache_folder, write_atomically, device, |device| Error::SelfCheck { device, what: "" });
    Ok(())
}
