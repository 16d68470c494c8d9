//! Metal and Vulkan, through CubeCL's own runtimes. Metal is built on macOS, and Vulkan with the feature `vulkan`.

mod adapters;
mod attention;
mod backend;
mod ceilings;
mod memory;
mod products;
mod profile;
mod queue;
mod self_check;
mod weights;

pub(crate) use adapters::list;
pub(crate) use backend::Portable;
pub use kukri_kernels::portable::{Gpu, Knob, Knobs, Matrices};
pub(crate) use queue::Recording;

use crate::{Device, DeviceId, Result};
use std::any::Any;
use std::collections::{HashMap, hash_map::Entry};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

/// A GPU lowers its clocks while kernels compile. Keep it at work for this long before timing it.
pub const WAKING: Duration = Duration::from_secs(1);

/// Each message is one line that names the cause and the cure.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("this build has no Vulkan: build it with `--features vulkan`")]
    NoVulkan,
    #[error("Metal needs macOS: choose another device")]
    NoMetal,
    #[error("there is no {0}: install its driver, or choose one that `kukri devices` lists")]
    NoDevice(DeviceId),
    #[error("{device} lacks {what}: update its driver, or choose another device")]
    Lacks { device: DeviceId, what: &'static str },
    #[error("{device} holds at most {} MiB in one buffer, not {}: use smaller tensors, or fewer tokens at a time", limit >> 20, bytes.div_ceil(1 << 20))]
    BufferLimit { device: DeviceId, bytes: usize, limit: usize },
    #[error("{device} failed ({cause}): run `kukri check --device {device}`")]
    Runtime { device: DeviceId, cause: String },
    #[error(
        "{device} failed its self-check ({check}): choose another device, and report `kukri check --device {device}`"
    )]
    SelfCheck { device: DeviceId, check: String },
    #[error("{0} is not a Metal or Vulkan device: choose one that is")]
    NotPortable(DeviceId),
}

/// A device is opened, and checked, once in a process.
pub(crate) fn open(id: DeviceId, checks: bool) -> Result<Device> {
    /// With its identity until it has passed.
    type Known = (Device, Option<String>);
    static OPEN: LazyLock<Mutex<HashMap<DeviceId, Known>>> = LazyLock::new(Mutex::default);
    let mut open = OPEN.lock().unwrap();
    let (device, unchecked) = match open.entry(id) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => {
            let adapter = adapters::open(id)?;
            let identity = adapter.identity.clone();
            new.insert((Device(Arc::new(Portable::new(adapter))), Some(identity)))
        }
    };
    if let Some(identity) = unchecked.as_ref().filter(|_| checks) {
        self_check::once(device, identity)?;
        *unchecked = None;
    }
    Ok(device.clone())
}

impl Device {
    pub(crate) fn as_portable(&self) -> Result<&Portable> {
        Ok((&*self.0 as &dyn Any).downcast_ref().ok_or(Error::NotPortable(self.id()))?)
    }

    /// What a Metal or Vulkan device has, and the settings that its planners use.
    pub fn portable_settings(&self) -> Result<(Gpu, Knobs)> {
        self.as_portable().map(|portable| (portable.gpu, portable.knobs()))
    }

    /// Another handle to that device, which plans with these settings. It does without what `gpu` lacks.
    pub fn with_portable_settings(&self, gpu: Gpu, knobs: Knobs) -> Result<Device> {
        Ok(Device(Arc::new(self.as_portable()?.with(gpu, knobs))))
    }
}
