//! What work on several GPUs needs: events, copies, and the cards' places on the bus.

use super::backend::Cuda;
use super::context::{Context, Handle};
use super::error::During;
use super::memory::Buffer;
use crate::backend::Storage;
use crate::{Device, DeviceId, Result};
use cudarc::driver::{result, sys};

/// An event that has been recorded.
pub(crate) struct Passage {
    raw: Handle<sys::CUevent>,
    context: &'static Context,
}

const DOING: &str = "ordering work on the GPU";

impl Passage {
    pub fn new(cuda: &Cuda) -> Result<Passage> {
        let (stream, context) = (cuda.queue.immediate("an event")?, cuda.context());
        let _bound = context.bind()?;
        let raw = Handle(result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).during(DOING)?);
        let passage = Passage { raw, context };
        // SAFETY: the event and the stream are alive.
        unsafe { result::event::record(raw.0, stream.raw.0) }.during(DOING)?;
        Ok(passage)
    }

    pub fn synchronize(&self) -> Result<()> {
        let _bound = self.context.bind()?;
        // SAFETY: the event is alive.
        Ok(unsafe { sys::cuEventSynchronize(self.raw.0) }.during(DOING)?)
    }

    pub fn hold_up(&self, cuda: &Cuda) -> Result<()> {
        let (stream, _bound) = (cuda.queue.immediate("an event")?, cuda.context().bind()?);
        // SAFETY: the event and the stream are alive, and the wait outlasts the event.
        Ok(unsafe { sys::cuStreamWaitEvent(stream.raw.0, self.raw.0, 0) }.during(DOING)?)
    }
}

impl Drop for Passage {
    fn drop(&mut self) {
        let Ok(_bound) = self.context.bind() else { return };
        // SAFETY: the event is destroyed once.
        unsafe { sys::cuEventDestroy_v2(self.raw.0) };
    }
}

impl Cuda {
    /// Queues a copy between two parts of the same length. `from` may be on another GPU.
    pub fn copy_bytes(&self, from: &Storage, to: &Storage) -> Result<()> {
        let stream = self.queue.immediate("copying memory")?;
        Ok(to.get::<Buffer>().copy(to.reach().start, from.get(), from.reach(), stream)?)
    }
}

impl Device {
    /// A GPU's place on the bus, as `0000:c1:00.0`.
    pub fn pci_address(&self) -> Result<String> {
        use sys::CUdevice_attribute::*;
        let DeviceId::Cuda(index) = self.id() else { return Err(super::Error::NotCuda(self.id()).into()) };
        let doing = "reading the GPU's properties";
        let device = result::device::get(index as i32).during(doing)?;
        let [domain, bus, slot] =
            [CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID]
                // SAFETY: the device came from the driver.
                .map(|attribute| unsafe { result::device::get_attribute(device, attribute) }.during(doing));
        Ok(format!("{:04x}:{:02x}:{:02x}.0", domain?, bus?, slot?))
    }
}
