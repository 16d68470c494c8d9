//! Operations that are recorded once, and then fused, given memory and replayed.

mod fuse;
mod memory;
mod program;
mod results;
pub(crate) mod tape;
mod tune;

pub use memory::Workspace;
pub use tune::{Trial, tune};

use crate::backend::median;
use crate::step::{Op, Step};
use crate::{Device, Result, cuda, portable};
use program::Program;
use std::{fmt, sync::Mutex, time::Duration};

/// Recorded operations, which run with no allocation. It keeps their tensors and weights alive.
pub struct Graph {
    device: Device,
    steps: Vec<Step>,
    /// On a GPU, the steps' launches.
    recording: Option<Recording>,
    diverted: Mutex<Option<results::Diverted>>,
    temporary_bytes: usize,
}

enum Recording {
    Cuda(cuda::Recording),
    Portable(portable::Recording),
}

impl Recording {
    fn new(device: &Device, steps: &[Step]) -> Result<Option<Recording>> {
        if let Ok(cuda) = device.as_cuda() {
            cuda.rehearse(steps)?;
            return Ok(Some(Recording::Cuda(cuda.capture(steps)?)));
        }
        device.as_portable().ok().map(|portable| portable.capture(steps, false).map(Recording::Portable)).transpose()
    }

    fn replay(&self) -> Result<()> {
        match self {
            Recording::Cuda(recording) => recording.replay(),
            Recording::Portable(recording) => recording.replay(),
        }
    }
}

/// Where one run of a graph spends the device's time.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Profile {
    /// With what was fused into them.
    pub products: Duration,
    /// With the kernels that merge its splits.
    pub attention: Duration,
    /// All other steps.
    pub rest: Duration,
}

const PROFILE_SAMPLES: usize = 5;

impl Graph {
    /// Records the operations that `work` calls for on this device and thread, without running them.
    ///
    /// A tensor that `work` makes and that outlives it, as in its result, gets memory of its own. The others share
    /// memory, or are fused away. `work` may make tensors from the host's values, but may not read or rewrite any.
    pub fn record<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(Graph, T)> {
        Graph::record_in(&Workspace::new(device), work)
    }

    /// As [`Graph::record`], with the tensors that nobody holds in memory that the workspace's other graphs use too.
    pub fn record_in<T>(workspace: &Workspace, work: impl FnOnce() -> Result<T>) -> Result<(Graph, T)> {
        let device = &workspace.device;
        let (tape, output) = tape::record(device, work)?;
        let mut program = Program::new(device, tape)?;
        fuse::all(&mut program);
        let temporary_bytes = memory::assign(&program, workspace)?;
        let steps = Vec::from_iter(program.steps.into_iter().map(|step| *step));
        let recording = Recording::new(device, &steps)?;
        let (device, diverted) = (device.clone(), Mutex::default());
        Ok((Graph { device, steps, recording, diverted, temporary_bytes }, output))
    }

    /// Checks the calls that `work` makes, as recording does, but compiles nothing and gives its tensors no memory.
    pub fn check(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<()> {
        tape::record(device, work).map(drop)
    }

    /// Queues the operations, on what their tensors hold by then.
    pub fn run(&self) -> Result<()> {
        self.device.immediate("running a graph")?;
        self.recording.as_ref().map_or_else(|| self.steps.iter().try_for_each(Step::run), Recording::replay)
    }

    /// The operations that are left after fusion.
    pub fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// The memory that the tensors within the graph share.
    pub fn temporary_bytes(&self) -> usize {
        self.temporary_bytes
    }

    /// Runs the graph a few times, and shares out its time.
    ///
    /// Steps overlap on a GPU. There the shares come from a run in which steps of different kinds do not.
    pub fn profile(&self) -> Result<Profile> {
        let backend = self.device.immediate("running a graph")?;
        let total = median(backend.time(PROFILE_SAMPLES, &mut || self.steps.iter().try_for_each(Step::run))?);
        let runs: Vec<&[Step]> = self.steps.chunk_by(|a, b| kind(a) == kind(b)).collect();
        let times = backend.time_parts(runs.len(), &mut |part| runs[part].iter().try_for_each(Step::run))?;
        let all = times.iter().sum::<Duration>().max(Duration::from_nanos(1));
        let mut shares = [Duration::ZERO; 3];
        for (run, time) in runs.iter().zip(times) {
            shares[kind(&run[0])] += total.mul_f64(time.div_duration_f64(all));
        }
        let [products, attention, rest] = shares;
        Ok(Profile { products, attention, rest })
    }
}

/// Which of a [`Profile`]'s times a step adds to.
fn kind(step: &Step) -> usize {
    match &step.op {
        Op::Linear(_) | Op::Products(_) => 0,
        Op::Attention(_) | Op::Gemm(_) => 1,
        _ => 2,
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} steps, {})", self.steps.len(), self.device.id())
    }
}
