//! From an operation's launches to the queue.

use super::backend::Cuda;
use crate::{Result, backend::Storage};
use kukri_kernels::{Kernel, Launch};
use std::borrow::Borrow;

impl Cuda {
    /// Queues the launches for a scratch of that many bytes, each with its buffers.
    ///
    /// Their `kernels` compile before the queue is taken, so that other threads go on.
    ///
    /// # Safety
    /// The launches touch only `operands`, the scratch and what lasts as long as the process. Each waits for the
    /// previous kernel before it touches anything but packed weights.
    pub unsafe fn launch_all<'a, L: IntoIterator<Item = (impl Borrow<Launch>, impl AsRef<[u64]>)>>(
        &self,
        kernels: impl IntoIterator<Item = Kernel>,
        operands: impl IntoIterator<Item = &'a Storage>,
        scratch_bytes: usize,
        launches: impl FnOnce(u64) -> L,
    ) -> Result<()> {
        kernels.into_iter().try_for_each(|kernel| self.context().function(&kernel).map(drop))?;
        self.queue.submit(operands, scratch_bytes, |stream, scratch| {
            // SAFETY: the caller's promise. Operands are released in the stream's order.
            launches(scratch).into_iter().try_for_each(|(launch, buffers)| unsafe {
                self.context().launch(launch.borrow(), buffers.as_ref(), stream, self.dependent)
            })
        })
    }

    /// # Safety
    /// As for [`Cuda::launch_all`].
    pub unsafe fn launch<'a>(
        &self,
        launch: &Launch,
        buffers: &[u64],
        operands: impl IntoIterator<Item = &'a Storage>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_all([launch.kernel], operands, 0, |_| [(launch, buffers)]) }
    }
}
