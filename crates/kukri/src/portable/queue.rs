//! A device's one ordered queue, and launches that are recorded for later.

use super::Error;
use super::adapters::Adapter;
use super::memory::Buffer;
use crate::{DeviceId, Result};
use cubecl::client::Graph;
use cubecl::future::block_on;
use cubecl::prelude::Client;
use cubecl::server::Handle;
use kukri_kernels::Launch;
use kukri_kernels::portable::{Gpu, Program};
use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

/// A GPU that has been idle for this long may have lowered its clocks.
const DOZING: Duration = Duration::from_millis(100);

pub(super) struct Queue {
    pub id: DeviceId,
    pub client: Client,
    /// Whoever holds it may use the client, so that an operation's launches are neighbours, and can share this memory.
    scratch: Mutex<Option<Buffer>>,
    last_timed: Mutex<Instant>,
}

struct Queued {
    launch: Launch,
    gpu: Gpu,
    buffers: Vec<Handle>,
}

thread_local! {
    /// The launches of the recording that this thread is making, and its device.
    static RECORDED: RefCell<Option<(DeviceId, Vec<Queued>)>> = const { RefCell::new(None) };
}

/// Launches, and the memory that they use.
pub(crate) struct Recording {
    queue: Arc<Queue>,
    launches: Vec<Queued>,
    /// The runtime's own record of them, which is cheaper to queue. Metal has none.
    graph: OnceLock<Option<Graph>>,
}

impl Queue {
    pub fn new(Adapter { id, mut client, .. }: Adapter) -> Queue {
        // Each thread would otherwise have a stream of its own.
        let stream = client.empty(1).stream;
        // SAFETY: every handle is made and used through this client, whichever thread calls.
        unsafe { client.set_stream(stream) };
        Queue { id, client, scratch: Mutex::default(), last_timed: Mutex::new(Instant::now()) }
    }

    /// Held by whoever queues anything.
    pub fn turn(&self) -> MutexGuard<'_, Option<Buffer>> {
        self.scratch.lock().unwrap()
    }

    /// The same for an `action` that cannot be recorded.
    pub fn immediate(&self, action: &'static str) -> Result<MutexGuard<'_, Option<Buffer>>> {
        let is_recording = RECORDED.with_borrow(|recorded| recorded.as_ref().is_some_and(|(id, _)| *id == self.id));
        if is_recording { Err(crate::Error::InGraph(action)) } else { Ok(self.turn()) }
    }

    pub fn failed(&self, error: impl ToString) -> crate::Error {
        let report = error.to_string();
        tracing::debug!(target: "kukri", "{report}");
        let last = report.rsplit("Caused by:").next().and_then(|last| last.split("Backtrace").next());
        let cause = last.unwrap_or(&report).split_whitespace().take(40).collect::<Vec<_>>().join(" ");
        Error::Runtime { device: self.id, cause }.into()
    }

    /// # Safety
    /// The launches keep within their buffers, which are the scratch or among `operands`.
    pub unsafe fn submit(&self, program: Program, gpu: Gpu, operands: &[&Buffer]) -> Result<()> {
        let mut scratch = self.turn();
        let had = scratch.as_ref().map_or(0, |scratch| scratch.bytes);
        if program.scratch_bytes > had {
            // By half at least, so that all those which recordings keep are in proportion.
            let bytes = program.scratch_bytes.max((had + had / 2).min(self.buffer_limit()));
            *scratch = Some(Buffer { address: Program::SCRATCH, ..self.reserve(bytes, true)? });
        }
        let bind = |address: &u64| {
            let mut buffers = operands.iter().copied().chain(scratch.as_ref());
            buffers.find_map(|buffer| buffer.handle_at(*address)).expect("a launch has only its operands")
        };
        let queued =
            |(launch, buffers): (_, Vec<u64>)| Queued { launch, gpu, buffers: buffers.iter().map(bind).collect() };
        let launches = program.launches.into_iter().map(queued);
        RECORDED.with_borrow_mut(|recorded| match recorded {
            Some((id, recorded)) if *id == self.id => recorded.extend(launches),
            _ => launches.for_each(|queued| self.launch(&queued)),
        });
        Ok(())
    }

    fn launch(&self, Queued { launch, gpu, buffers }: &Queued) {
        // SAFETY: the promise that `submit` was given.
        unsafe { launch.run_on(&self.client, *gpu, buffers) }
    }

    pub fn synchronize(&self) -> Result<()> {
        let done = self.immediate("waiting for the GPU").map(|_turn| self.client.sync())?;
        block_on(done).map_err(|error| self.failed(error))
    }

    /// Keeps what `work` queues on this thread, and runs none of it.
    pub fn record(self: &Arc<Self>, work: &mut dyn FnMut() -> Result<()>) -> Result<Recording> {
        /// Ends the recording even if the work panics.
        struct Ending(Option<(DeviceId, Vec<Queued>)>);
        impl Drop for Ending {
            fn drop(&mut self) {
                RECORDED.set(self.0.take());
            }
        }
        let _ending = Ending(RECORDED.replace(Some((self.id, Vec::new()))));
        work()?;
        let launches = RECORDED.take().map_or(Vec::new(), |(_, launches)| launches);
        Ok(Recording { queue: self.clone(), launches, graph: OnceLock::new() })
    }
}

impl Recording {
    /// Whether both launch the same kernels on the same grids.
    pub fn is_like(&self, other: &Recording) -> bool {
        let grid = |queued: &Queued| (queued.launch.kernel, queued.launch.blocks);
        self.launches.iter().map(grid).eq(other.launches.iter().map(grid))
    }

    /// The first run compiles the kernels.
    pub fn replay(&self) -> Result<()> {
        let _turn = self.queue.immediate("running a graph")?;
        self.enqueue()?;
        self.queue.client.flush().map_err(|error| self.queue.failed(error))
    }

    fn enqueue(&self) -> Result<()> {
        let (queue, client) = (&self.queue, &self.queue.client);
        if let Some(Some(graph)) = self.graph.get() {
            // SAFETY: the launches hold their buffers, and the client has one stream.
            return unsafe { graph.replay() }.map_err(|error| queue.failed(error));
        }
        let launch_all = || self.launches.iter().for_each(|queued| queue.launch(queued));
        launch_all();
        self.graph.get_or_init(|| {
            client.graph_prepare().and_then(|()| client.start_capture()).ok()?;
            launch_all();
            client.stop_capture().inspect_err(|error| tracing::debug!(target: "kukri", "no graph: {error}")).ok()
        });
        Ok(())
    }

    /// The device's time for each of some runs, after one that compiles, and others that wake it.
    pub fn time(&self, samples: usize) -> Result<Vec<Duration>> {
        if self.graph.get().is_none() {
            self.replay()?;
        }
        let (waking, start) = (self.queue.last_timed.lock().unwrap().elapsed().min(super::WAKING), Instant::now());
        while waking > DOZING && !self.launches.is_empty() && start.elapsed() < waking {
            self.time_once()?;
        }
        (0..samples).map(|_| self.time_once()).collect()
    }

    pub fn time_once(&self) -> Result<Duration> {
        let (queue, _turn) = (&self.queue, self.queue.immediate("timing")?);
        if self.launches.is_empty() {
            return Ok(Duration::ZERO);
        }
        let window = queue.client.profile_start().map_err(|error| queue.failed(error))?;
        let queued = self.enqueue();
        let ticks = queue.client.profile_end(window).map_err(|error| queue.failed(error))?;
        let time = queued.map(|()| block_on(ticks.resolve()).map_or(Duration::ZERO, |ticks| ticks.duration()));
        *queue.last_timed.lock().unwrap() = Instant::now();
        time
    }
}
