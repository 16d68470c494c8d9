//! A graph's steps as a CUDA graph.

use super::backend::Cuda;
use super::queue::{Queue, Recording};
use super::surveys::Surveys;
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
        self.queue.record(&mut || self.run_in_order(steps))
    }

    /// For steps that are being captured.
    pub(super) fn run_in_order(&self, steps: &[Step]) -> Result<()> {
        let surveys = Arc::<Surveys>::default();
        let sharing = Cuda { surveys: Some(surveys.clone()), ..self.clone() };
        for step in steps {
            sharing.run_on(&self.queue, step)?;
            step.outputs.iter().for_each(|output| surveys.forget(output));
        }
        Ok(())
    }

    /// Whether work on that handle is ordered with work on this one.
    pub fn shares_queue(&self, other: &Cuda) -> bool {
        Arc::ptr_eq(&self.queue, &other.queue)
    }

    /// With this handle's planner and surveys, and the settings of the step's own.
    pub(super) fn run_on(&self, queue: &Arc<Queue>, step: &Step) -> Result<()> {
        let (queue, trial, surveys) = (queue.clone(), self.trial.clone(), self.surveys.clone());
        let handle = Cuda { queue, trial, surveys, ..step.device.as_cuda()?.clone() };
        Step { device: Device(Arc::new(handle)), ..step.clone() }.run()
    }
}
