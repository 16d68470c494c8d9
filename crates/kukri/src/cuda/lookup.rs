//! Exact rows of a weight.

use super::backend::Cuda;
use super::memory::Buffer;
use super::weights::{Packed, codebook};
use crate::Result;
use crate::backend::Storage;
use kukri_kernels::packed;
use kukri_ops::LookupOp;

impl Cuda {
    pub fn look_up(&self, op: &LookupOp, weight: &Storage, ids: Option<&Storage>, y: &Storage) -> Result<()> {
        let ((weights, view), order) = if op.weight.raw_offset().is_some() {
            (weight.get::<Buffer>().words(&op.weight)?, None)
        } else {
            let packed = weight.get::<Packed>();
            ((packed.tiles.address, op.weight), packed.order.as_ref())
        };
        let launch = packed::lookup(&LookupOp { weight: view, ..*op }, order.is_some());
        let buffers = [Some(codebook(&self.queue.stream, view.format())?), ids.map(Storage::get), order, Some(y.get())];
        let [codebook, id_words, order, values] = buffers.map(|buffer| buffer.map_or(0, |buffer| buffer.address));
        let (plain, used) = (Cuda { dependent: false, ..self.clone() }, [weight, y].into_iter().chain(ids));
        // SAFETY: the views lie within their buffers, the kernel checks each id, and a plain launch does its waiting.
        unsafe { plain.launch(&launch, &[weights, codebook, id_words, order, values], used) }
    }
}
