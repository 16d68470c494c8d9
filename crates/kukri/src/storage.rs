//! The memory behind tensors and weights.

use crate::{Error, Result};
use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

/// Memory of one backend: a tensor's buffer or a packed weight. Only that backend looks inside.
///
/// The range holds all the bytes that this handle's views may reach. They still count from the start of the memory.
#[derive(Clone)]
pub(crate) struct Storage(Arc<OnceLock<Arc<dyn Any + Send + Sync>>>, Range<usize>);

const WHOLE: Range<usize> = 0..usize::MAX;

impl Storage {
    pub fn new(inner: impl Any + Send + Sync) -> Storage {
        Storage(Arc::new(OnceLock::from(Arc::new(inner) as Arc<_>)), WHOLE)
    }

    /// A buffer of a graph that is being recorded, which has no memory until [`Storage::settle`].
    pub fn pending() -> Storage {
        Storage(Arc::default(), WHOLE)
    }

    /// A handle for views that keep to `bytes`, so that a graph can tell them from those of other parts.
    pub fn part(&self, bytes: Range<usize>) -> Storage {
        Storage(self.0.clone(), bytes)
    }

    pub fn reach(&self) -> Range<usize> {
        self.1.clone()
    }

    /// Whether views of the two may share a byte.
    pub fn meets(&self, other: &Storage) -> bool {
        self.is(other) && self.1.start < other.1.end && other.1.start < self.1.end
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
