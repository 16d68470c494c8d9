//! In a graph, attention surveys a mask once for all the layers that share it.

use super::backend::Cuda;
use super::memory::Buffer;
use crate::Result;
use crate::backend::{AttentionOperands, Storage};
use kukri_kernels::Launch;
use kukri_kernels::attention::{Call, Plan};
use std::ops::Range;
use std::sync::Mutex;

/// Those that still hold, at one point of a recording.
#[derive(Default)]
pub(super) struct Surveys(Mutex<Vec<Survey>>);

struct Survey {
    /// With its summaries at address zero.
    launch: Launch,
    /// Addresses, since a graph's tensors take turns in the same memory.
    reads: Vec<Range<u64>>,
    summaries: Storage,
}

impl Surveys {
    /// The summaries of a call's mask, if it has one. Their survey is queued unless an earlier one holds.
    ///
    /// # Safety
    /// `call` describes `operands`, and `plan` has one of its problem's tiles.
    pub unsafe fn summaries(
        &self,
        cuda: &Cuda,
        call: &Call,
        plan: &Plan,
        operands: &AttentionOperands,
    ) -> Result<Option<Storage>> {
        let (Some(launch), mut surveys) = (call.survey(plan, 0), self.0.lock().unwrap()) else { return Ok(None) };
        let work = |launch: &Launch| (launch.kernel, launch.blocks, launch.scalars.clone());
        if let Some(known) = surveys.iter().find(|known| work(&known.launch) == work(&launch)) {
            return Ok(Some(known.summaries.clone()));
        }
        let summaries = Storage::new(Buffer::from_driver(&cuda.queue.stream, call.summary_bytes(plan))?);
        let sources = [operands.mask, operands.key_lengths, operands.query_lengths].into_iter().flatten();
        let placed = call.survey(plan, super::address(&summaries)).expect("the call has a mask");
        // SAFETY: the caller's promise, and the summaries have their room.
        unsafe { cuda.launch(&placed, &[], sources.clone().chain([&summaries]))? };
        surveys.push(Survey { launch, reads: sources.map(addresses).collect(), summaries: summaries.clone() });
        Ok(Some(summaries))
    }

    /// Drops those that have read what is now written.
    pub fn forget(&self, written: &Storage) {
        let written = addresses(written);
        let meets = |read: &Range<u64>| read.start < written.end && written.start < read.end;
        self.0.lock().unwrap().retain(|survey| !survey.reads.iter().any(meets));
    }
}

fn addresses(storage: &Storage) -> Range<u64> {
    let (buffer, reach) = (storage.get::<Buffer>(), storage.reach());
    buffer.address + reach.start as u64..buffer.address + reach.end.min(buffer.bytes) as u64
}
