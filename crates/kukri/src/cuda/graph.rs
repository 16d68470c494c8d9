//! A graph's steps as a CUDA graph.

use super::backend::Cuda;
use super::queue::{Queue, Recording};
use crate::step::Step;
use crate::{Device, Result};
use rayon::prelude::*;
use std::sync::Arc;

impl Cuda {
    /// Plans the steps and compiles their kernels, in parallel.
    pub fn rehearse(&self, steps: &[Step]) -> Result<()> {
        let queue = self.queue.rehearsal();
        // In order, since a model repeats itself: threads that each took a stretch would all wait for one kernel.
        steps.iter().par_bridge().try_for_each(|step| self.run_on(&queue, step))
    }

    pub fn capture(&self, steps: &[Step]) -> Result<Recording> {
        self.queue.record(&mut || steps.iter().try_for_each(|step| self.run_on(&self.queue, step)))
    }

    /// Whether work on that handle is ordered with work on this one.
    pub fn shares_queue(&self, other: &Cuda) -> bool {
        Arc::ptr_eq(&self.queue, &other.queue)
    }

    /// With this handle's planner, and the settings of the step's own.
    pub(super) fn run_on(&self, queue: &Arc<Queue>, step: &Step) -> Result<()> {
        let handle = Cuda { queue: queue.clone(), trial: self.trial.clone(), ..step.device.as_cuda()?.clone() };
        Step { device: Device(Arc::new(handle)), ..step.clone() }.run()
    }
}
