//! A graph's steps as a CUDA graph.

use super::backend::Cuda;
use super::queue::Recording;
use crate::step::Step;
use crate::{Device, Result};
use rayon::prelude::*;
use std::sync::Arc;

impl Cuda {
    /// Plans the steps and compiles their kernels in parallel, and then captures them.
    pub fn capture(&self, steps: &[Step]) -> Result<Recording> {
        let queue = self.queue.rehearsal();
        // In order, since a model repeats itself: threads that each took a stretch would all wait for one kernel.
        steps.iter().par_bridge().try_for_each(|step| {
            let device = Device(Arc::new(Cuda { queue: queue.clone(), ..step.device.as_cuda()?.clone() }));
            Step { device, ..step.clone() }.run()
        })?;
        self.queue.record(&mut || steps.iter().try_for_each(Step::run))
    }

    /// Whether work on that handle is ordered with work on this one.
    pub fn shares_queue(&self, other: &Cuda) -> bool {
        Arc::ptr_eq(&self.queue, &other.queue)
    }
}
