//! The first Metal or Vulkan device, which may be a software rasterizer. The models' tests share this.

use kukri::portable::Error::{Lacks, NoDevice, NoVulkan};
use kukri::{Device, DeviceId, Error};

pub const API: &str = if cfg!(target_os = "macos") { "metal" } else { "vulkan" };

pub fn id() -> DeviceId {
    API.parse().unwrap()
}

/// One that has what Kukri needs, but cannot be opened, fails its tests.
pub fn is_absent() -> bool {
    std::env::var_os("KUKRI_REQUIRE_VULKAN").is_none()
        && matches!(Device::open_unchecked(id()), Err(Error::Portable(Lacks { .. } | NoDevice(_) | NoVulkan)))
}
