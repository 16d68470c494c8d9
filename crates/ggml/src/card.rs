//! One of Kukri's devices, with all that ggml's handles to it share.

use crate::plans::Plans;
use crate::{abi, buffer, host, pinned, registry};
use kukri::{Device, DeviceId, Result};
use std::ffi::{CString, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

pub struct Card {
    pub device: Device,
    pub name: CString,
    pub host_name: CString,
    pub description: CString,
    pub pci_address: Option<CString>,
    pub total_bytes: usize,
    pub plans: Plans,
    tables: OnceLock<Tables>,
    has_failed: AtomicBool,
}

pub struct Tables {
    pub device: Box<abi::Device>,
    pub buffer_type: abi::BufferType,
    pub host_buffer_type: abi::BufferType,
}

// SAFETY: the tables never change, and point to what lasts as long as the process.
unsafe impl Send for Tables {}
// SAFETY: as above.
unsafe impl Sync for Tables {}

impl Card {
    /// It lasts as long as the process.
    pub fn open(index: usize, id: DeviceId) -> Result<&'static Card> {
        let device = Device::open(id)?;
        let (info, text) = (device.info()?, |text: String| CString::new(text).unwrap_or_default());
        if matches!(id, DeviceId::Cuda(_)) {
            // A card that is too old, or a missing NVRTC, shows here and not at the first token.
            device.gpu()?;
        }
        Ok(Box::leak(Box::new(Card {
            name: text(format!("KUKRI{index}")),
            host_name: text(format!("KUKRI{index}_Host")),
            description: text(info.name),
            pci_address: device.pci_address().ok().map(text),
            total_bytes: info.memory_bytes as usize,
            plans: Plans::new(&device),
            tables: OnceLock::new(),
            has_failed: AtomicBool::new(false),
            device,
        })))
    }

    /// From the context of a device, a backend or a buffer type of this library's.
    pub fn of(context: *const c_void) -> &'static Card {
        // SAFETY: ggml calls a table's functions with that table, whose context is a card.
        unsafe { &*context.cast() }
    }

    pub fn context(&'static self) -> *const c_void {
        std::ptr::from_ref(self).cast()
    }

    pub fn tables(&'static self) -> &'static Tables {
        self.tables.get_or_init(|| {
            let device = Box::new(registry::device(self));
            Tables { buffer_type: buffer::buffer_type(&device), host_buffer_type: pinned::buffer_type(&device), device }
        })
    }

    /// Runs what ggml has no way to hear the failure of. After one, every graph fails, since its inputs may be wrong.
    pub fn attempt(&self, work: impl FnOnce() -> Result<()>) -> bool {
        let succeeded = host::guard(work).is_some();
        self.has_failed.fetch_or(!succeeded, Ordering::Relaxed);
        succeeded
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }
}
