//! A write that follows a running graph crosses the bus meanwhile, and leaves the host free to prepare the next.

use super::backend::Cuda;
use super::event::Passage;
use super::memory::{Buffer, QUEUED_BYTES, Stream};
use crate::{Error, Result};
use std::collections::VecDeque;
use std::sync::Arc;

/// Enough for a prompt's embeddings and two masks. The host waits when it is that far ahead.
const TRAYS: usize = 4;
const TRAY_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(super) struct Inbox {
    aside: Option<Arc<Stream>>,
    /// From the oldest on, each with the point at which its bytes have been moved on.
    trays: VecDeque<(Buffer, Passage)>,
}

impl Inbox {
    /// A buffer with these bytes, which no queued work reads.
    fn filled_tray(&mut self, cuda: &Cuda, bytes: &[u8]) -> Result<Buffer> {
        let aside = match &self.aside {
            Some(aside) => aside,
            None => self.aside.insert(Arc::new(Stream::new(cuda.context())?)),
        };
        let oldest = (self.trays.len() == TRAYS).then(|| self.trays.pop_front()).flatten();
        let free = oldest.map(|(tray, emptied)| emptied.synchronize().map(|()| tray)).transpose()?;
        let fitting = free.filter(|tray| tray.bytes >= bytes.len());
        let tray = fitting.map_or_else(|| Buffer::from_driver(aside, bytes.len().next_power_of_two()), Ok)?;
        // It waits, for so many bytes.
        tray.write_in_order(0, bytes, aside)?;
        Ok(tray)
    }
}

impl Cuda {
    /// Takes the bytes before it returns, and puts them in `to` after the work that is queued.
    pub(super) fn send(&self, to: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let stream = self.queue.immediate("copying to the GPU")?;
        if stream.is_replaying() && (QUEUED_BYTES + 1..=TRAY_BYTES).contains(&bytes.len()) {
            let mut inbox = self.queue.inbox.lock().unwrap();
            match inbox.filled_tray(self, bytes) {
                Err(Error::OutOfMemory { .. }) => {}
                tray => {
                    let tray = tray?;
                    to.copy(offset, &tray, 0..bytes.len(), stream)?;
                    inbox.trays.push_back((tray, Passage::new(self)?));
                    return Ok(());
                }
            }
        }
        Ok(to.write_in_order(offset, bytes, stream)?)
    }
}
