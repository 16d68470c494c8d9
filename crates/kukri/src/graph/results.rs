//! A result that crosses to the host while the graph's last product is still making it.

use super::Graph;
use crate::cuda::{Recording, address};
use crate::step::{Op, Step};
use crate::{DType, HostBuffer, Result, Tensor};

/// The graph's steps, with the last one's output sent to the host's memory at that address.
pub(super) struct Diverted {
    address: u64,
    recording: Recording,
}

impl Graph {
    /// As [`Graph::run`] and then [`Tensor::read`], but `y` itself may be left as it was.
    ///
    /// If `y` is all that a GPU's last product writes, and is used nowhere else, it crosses while it is made.
    pub fn run_and_read<'a>(&self, y: &Tensor, host: &'a mut HostBuffer) -> Result<&'a [f32]> {
        let (backend, count) = (self.device.immediate("running a graph")?, y.view.element_count());
        let cuda = self.device.as_cuda().ok().filter(|_| self.ends_in(y));
        // SAFETY: the buffer serves only a recording that runs, and ends, while `host` has that address and is borrowed.
        let mapped = cuda.map(|cuda| host.room(backend, count).map(|values| unsafe { cuda.mapped(values) }));
        let (Some(cuda), Some(mapped)) = (cuda, mapped.transpose()?.flatten()) else {
            self.run()?;
            return y.read(host);
        };
        let mut diverted = self.diverted.lock().unwrap();
        let diverted = match diverted.take().filter(|known| known.address == address(&mapped)) {
            Some(known) => diverted.insert(known),
            None => {
                let recording = cuda.capture_into(&self.steps, &mapped)?;
                diverted.insert(Diverted { address: address(&mapped), recording })
            }
        };
        diverted.recording.replay()?;
        backend.synchronize()?;
        Ok(host.room(backend, count)?)
    }

    fn ends_in(&self, y: &Tensor) -> bool {
        let Some(Step { op: Op::Products(products), outputs, .. }) = self.steps.last() else { return false };
        let (op, uses) = (products.members[0], self.steps.iter().flat_map(Step::operands));
        let fills = op.is_plain() && op.y.dtype == y.dtype() && op.m() * op.n() == y.view.element_count();
        let is_dense = (op.y.offset, op.y.column_stride) == (0, 1) && (op.m() == 1 || op.y.row_stride == op.n());
        let is_whole = y.dtype() == DType::F32
            && y.is_contiguous()
            && y.view.offset() == 0
            && !crate::cuda::is_foreign(&y.storage);
        fills && is_dense && is_whole && outputs[0].is(&y.storage) && uses.filter(|it| it.is(&y.storage)).count() == 1
    }
}
