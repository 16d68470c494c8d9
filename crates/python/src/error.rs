//! From the library's errors to Python's.

use kukri::formats::{self, FileProblem};
use kukri::{Error, cuda};
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use std::{process, sync::LazyLock};

pub fn raise(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let message = error.to_string();
    match error {
        Error::Format(formats::Error::File { problem: FileProblem::Unreadable(cause), .. }) => {
            std::io::Error::new(cause.kind(), message).into()
        }
        // Programs recover from PyTorch's own exception, which also says where the memory went.
        Error::OutOfMemory { .. } | Error::Format(formats::Error::OutOfMemory { .. }) => {
            crate::torch::allocation_failure().unwrap_or_else(|| PyMemoryError::new_err(message))
        }
        Error::Cuda(cause) if !matches!(cause, cuda::Error::NoDevice { .. }) => PyRuntimeError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

/// Runs `work` without the GIL. All that can wait or take a lock must, since a GPU's allocator takes the GIL.
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> kukri::Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(raise)
}

/// [`detached`], for work that uses rayon. A forked child has none of its parent's threads, and would wait for them for ever.
pub fn on_cores<T: Send>(py: Python, work: impl FnOnce() -> kukri::Result<T> + Send) -> PyResult<T> {
    static OWNER: LazyLock<u32> = LazyLock::new(process::id);
    if *OWNER != process::id() {
        // This thread becomes a pool of its own for good. That fails only if it is one already.
        std::mem::forget(rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build());
    }
    detached(py, work)
}
