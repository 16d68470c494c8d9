//! Ordering the work of several devices.

use crate::cuda::Passage;
use crate::{Device, Result};

/// The point that a device's queue had been filled to. The CPU has always passed it.
///
/// Metal and Vulkan have no marks here, so waiting for theirs waits for all that is queued by then.
#[derive(Default)]
pub struct Event(Option<Passage>, Option<Device>);

impl Event {
    /// Waits until the device has passed it.
    pub fn synchronize(&self) -> Result<()> {
        self.0.iter().try_for_each(Passage::synchronize)?;
        self.1.iter().try_for_each(Device::synchronize)
    }
}

impl Device {
    /// Marks the end of the work that is queued now.
    pub fn event(&self) -> Result<Event> {
        self.immediate("an event")?;
        Ok(Event(self.as_cuda().ok().map(Passage::new).transpose()?, self.as_portable().ok().map(|_| self.clone())))
    }

    /// Makes later work on this device wait for an event of any other. Between CUDA devices the host does not wait.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        self.immediate("an event")?;
        match (self.as_cuda(), &event.0) {
            (Ok(cuda), Some(passage)) => passage.hold_up(cuda),
            _ => event.synchronize(),
        }
    }
}
