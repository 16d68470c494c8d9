//! Metal and Vulkan, through CubeCL's own runtimes. Metal is built on macOS, and Vulkan with the feature `vulkan`.

mod adapters;
mod backend;
mod memory;
mod products;
mod profile;
mod queue;
mod self_check;
mod weights;

pub(crate) use adapters::list;
pub(crate) use backend::Portable;
pub use kukri_kernels::portable::{Gpu, Knob, Knobs};
pub(crate) use queue::Recording;

use crate::{Device, DeviceId, Result};
use std::any::Any;
use std::collections::{HashMap, hash_map::Entry};
use std::sync::{Arc, LazyLock, Mutex};

/// Each message is one line that names the cause and the cure.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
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
        "{device} failed its self-check, on {what}: choose another device, and report `kukri check --device {device}`"
    )]
    SelfCheck { device: DeviceId, what: &'static str },
    #[error("{0} is not a Metal or Vulkan device: choose one that is")]
    NotPortable(DeviceId),
}

/// A device is opened, and checked, once in a process.
pub(crate) fn open(id: DeviceId) -> Result<Device> {
    static OPEN: LazyLock<Mutex<HashMap<DeviceId, Device>>> = LazyLock::new(Mutex::default);
    Ok(match OPEN.lock().unwrap().entry(id) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(new) => {
            let device = Device(Arc::new(Portable::new(adapters::open(id)?)));
            self_check::once(&device)?;
            new.insert(device).clone()
        }
    })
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
