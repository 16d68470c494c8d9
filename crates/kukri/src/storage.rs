//! The memory behind tensors and weights.

use crate::{Error, Result};
use std::any::Any;
use std::sync::{Arc, OnceLock};

/// Memory of one backend: a tensor's buffer or a packed weight. Only that backend looks inside.
#[derive(Clone)]
pub(crate) struct Storage(Arc<OnceLock<Arc<dyn Any + Send + Sync>>>);

impl Storage {
    pub fn new(inner: impl Any + Send + Sync) -> Storage {
        Storage(Arc::new(OnceLock::from(Arc::new(inner) as Arc<_>)))
    }

    /// A buffer of a graph that is being recorded, which has no memory until [`Storage::settle`].
    pub fn pending() -> Storage {
        Storage(Arc::default())
    }

    /// Makes a pending buffer share the memory of a settled one.
    pub fn settle(&self, memory: &Storage) {
        self.0.get_or_init(|| memory.0.wait().clone());
    }

    /// Refuses a pending buffer.
    pub fn settled(&self) -> Result<&Storage> {
        self.0.get().map(|_| self).ok_or(Error::Unrecorded)
    }

    pub fn get<T: Any>(&self) -> &T {
        self.try_get().expect("operands are checked to be on one device")
    }

    pub fn try_get<T: Any>(&self) -> Option<&T> {
        self.0.get()?.downcast_ref()
    }

    pub fn is(&self, other: &Storage) -> bool {
        self.id() == other.id()
    }

    /// The same for all clones, and for no other storage while one of them lives.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub fn clones(&self) -> usize {
        Arc::strong_count(&self.0)
    }
}
