//! What a Metal or Vulkan device can do at best.

use super::backend::Portable;
use super::memory::Buffer;
use crate::Result;
use crate::backend::{Backend, median};
use kukri_kernels::Launch;
use kukri_kernels::portable::{Gpu, Program, ceilings};
use std::time::Duration;

/// Several times any cache.
const READ_BYTES: usize = 1 << 30;
/// A launch grows until it takes this long. One size for all would trip a small GPU's watchdog.
const LONG_ENOUGH: Duration = Duration::from_millis(2);
const MOST_ROUNDS: u32 = 1 << 12;

impl Portable {
    pub(super) fn bytes_per_second(&self) -> Result<f64> {
        let memory = self.allocate(READ_BYTES.min(self.buffer_limit()).min(self.free_memory()? as usize / 2))?;
        self.clear(&memory)?;
        let (launch, bytes) = ceilings::read(memory.get::<Buffer>().bytes);
        Ok(bytes / self.duration(&launch, memory.get())?.as_secs_f64())
    }

    /// With what `gpu` has.
    pub(super) fn operations_per_second(&self, gpu: Gpu) -> Result<f64> {
        let (memory, mut rounds) = (self.buffer(1, false)?, 1);
        loop {
            let (launch, operations) = ceilings::multiply(gpu, rounds);
            let time = self.duration(&launch, &memory)?;
            if time >= LONG_ENOUGH || rounds == MOST_ROUNDS {
                return Ok(operations / time.as_secs_f64());
            }
            rounds *= 4;
        }
    }

    fn duration(&self, launch: &Launch, memory: &Buffer) -> Result<Duration> {
        // SAFETY: a probe keeps within the size that it was given, and a buffer has at least a cell.
        let mut probe = || unsafe { self.submit(Program::single(launch.clone(), [memory.address]), &[memory]) };
        self.time(3, &mut probe).map(median)
    }
}
