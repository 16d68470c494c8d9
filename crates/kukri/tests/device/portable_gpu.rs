//! The first Metal or Vulkan device. The models' tests share this.

use kukri::portable::Error::Lacks;
use kukri::{Device, DeviceId, Error};

pub const API: &str = if cfg!(target_os = "macos") { "metal" } else { "vulkan" };

pub fn id() -> DeviceId {
    API.parse().unwrap()
}

/// One that has what Kukri needs, but cannot be opened, fails its tests. A software rasterizer would take hours, so it
/// runs them only when asked to.
pub fn is_absent() -> bool {
    let is_gpu =
        Device::list().is_ok_and(|all| all.iter().take_while(|&&it| it != DeviceId::Cpu).any(|&it| it == id()));
    std::env::var_os("KUKRI_REQUIRE_VULKAN").is_none()
        && (!is_gpu || matches!(Device::open_unchecked(id()), Err(Error::Portable(Lacks { .. }))))
}
