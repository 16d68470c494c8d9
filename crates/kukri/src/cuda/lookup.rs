//! Exact rows of a weight.

use super::backend::Cuda;
use super::memory::Buffer;
use super::weights::{Packed, codebook};
use crate::Result;
use crate::backend::Storage;
use kukri_kernels::{linear::raw, packed};
use kukri_ops::LookupOp;

impl Cuda {
    pub fn look_up(&self, op: &LookupOp, weight: &Storage, ids: Option<&Storage>, y: &Storage) -> Result<()> {
        let ((weights, view), order) = if op.weight.raw_offset().is_some() {
            (weight.get::<Buffer>().words(&op.weight)?, None)
        } else {
            let packed = weight.get::<Packed>();
            ((packed.tiles.address, op.weight), packed.order.as_ref())
        };
        let buffers = [Some(codebook(&self.queue.stream, view.format())?), ids.map(Storage::get), order, Some(y.get())];
        let [codebook, id_words, order, values] = buffers.map(|buffer| buffer.map_or(0, |buffer| buffer.address));
        // The kernels write from the start of their buffer.
        let (op, values) = (LookupOp { weight: view, ..*op }, values + op.y.byte(0, 0) as u64);
        let used = [weight, y].into_iter().chain(ids);
        if let Some(launch) = raw::expand(&op, weights, values).filter(|_| order == 0) {
            // SAFETY: the views lie within their buffers, and the kernel waits for the one ahead.
            return unsafe { self.launch(&launch, &[weights, values, codebook], used) };
        }
        let (launch, buffers) = match packed::expand(&op).filter(|_| order == 0 && values.is_multiple_of(4)) {
            Some(launch) => (launch, [weights, codebook, id_words, values, 0]),
            None => (packed::lookup(&op, order != 0), [weights, codebook, id_words, order, values]),
        };
        let plain = Cuda { dependent: false, ..self.clone() };
        // SAFETY: the views lie within their buffers, the kernel checks each id, and a plain launch does its waiting.
        unsafe { plain.launch(&launch, &buffers, used) }
    }
}
