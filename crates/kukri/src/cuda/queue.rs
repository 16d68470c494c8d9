//! Where launches go: onto a stream, or into the recording that the calling thread is making.

use super::context::Handle;
use super::error::{During, Error, query};
use super::inbox::Inbox;
use super::memory::{Buffer, Stream};
use crate::Result;
use crate::backend::Storage;
use cudarc::driver::{result, sys};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

pub(super) struct Queue {
    pub stream: Arc<Stream>,
    state: Mutex<State>,
    pub inbox: Mutex<Inbox>,
    /// Whether it drops all work, so that an operation only plans and compiles.
    pub rehearses: bool,
}

#[derive(Default)]
struct State {
    /// Graphs run whenever their owners like, so each of the caller's captures has its own scratch. Recordings run on
    /// this stream, and share that of its other work.
    scratch: HashMap<Option<u64>, Option<Storage>>,
    recorders: HashMap<ThreadId, Recorder>,
}

/// A recording in the making. It captures a stream of its own, which leaves other threads' work alone.
struct Recorder {
    stream: Stream,
    operands: Vec<Storage>,
}

impl Queue {
    pub fn new(stream: Stream) -> Arc<Queue> {
        Arc::new(Queue { stream: Arc::new(stream), state: Mutex::default(), inbox: Mutex::default(), rehearses: false })
    }

    pub fn rehearsal(&self) -> Arc<Queue> {
        Arc::new(Queue {
            stream: self.stream.clone(),
            state: Mutex::default(),
            inbox: Mutex::default(),
            rehearses: true,
        })
    }

    /// Calls `work` with the stream to launch on and the address of `scratch_bytes` that are its alone.
    ///
    /// A recording keeps `operands` alive.
    pub fn submit<'a>(
        &self,
        operands: impl IntoIterator<Item = &'a Storage>,
        scratch_bytes: usize,
        work: impl FnOnce(sys::CUstream, u64) -> Result<(), Error>,
    ) -> Result<()> {
        if self.rehearses {
            return Ok(());
        }
        let capture = if scratch_bytes > 0 { self.stream.foreign_capture()? } else { None };
        if self.stream.borrows_scratch(scratch_bytes, capture.is_some()) {
            let scratch = Buffer::allocate(&self.stream, scratch_bytes)?;
            return Ok(work(self.stream.raw.0, scratch.address)?);
        }
        let state = &mut *self.state.lock().unwrap();
        let (stream, capture, recorded) = match state.recorders.get_mut(&thread::current().id()) {
            Some(recorder) => (recorder.stream.raw, None, Some(&mut recorder.operands)),
            None => (self.stream.raw, capture, None),
        };
        let scratch = state.scratch.entry(capture).or_default();
        if scratch_bytes > scratch.as_ref().map_or(0, |scratch| scratch.get::<Buffer>().bytes) {
            *scratch = Some(Storage::new(Buffer::from_driver(&self.stream, scratch_bytes.next_power_of_two())?));
        }
        if let Some(recorded) = recorded {
            recorded.extend(operands.into_iter().cloned().chain(scratch.clone()));
        }
        Ok(work(stream.0, scratch.as_ref().map_or(0, |scratch| scratch.get::<Buffer>().address))?)
    }

    /// The stream, for an `action` that the host waits for and so cannot be recorded.
    pub fn immediate(&self, action: &'static str) -> Result<&Arc<Stream>, Error> {
        let recording = self.state.lock().unwrap().recorders.contains_key(&thread::current().id());
        if recording || self.stream.foreign_capture()?.is_some() {
            Err(Error::Recording(action))
        } else {
            Ok(&self.stream)
        }
    }

    pub fn record(self: &Arc<Queue>, work: &mut dyn FnMut() -> Result<()>) -> Result<Recording> {
        let context = self.immediate("another recording")?.context;
        let stream = Stream::new(context)?;
        let _bound = context.bind()?;
        // SAFETY: the stream is new, and `end_capture` below ends the capture on every path.
        unsafe { sys::cuStreamBeginCapture_v2(stream.raw.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED) }
            .during("starting a recording")?;
        let recorder = Recorder { stream, operands: Vec::new() };
        self.state.lock().unwrap().recorders.insert(thread::current().id(), recorder);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        let recording = self.end_capture();
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        Ok(recording?)
    }

    /// The parts are recorded with a mark between each two, so that the GPU never waits for the host.
    pub fn time_parts(
        self: &Arc<Queue>,
        parts: usize,
        work: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<Vec<Duration>> {
        let _bound = self.stream.context.bind()?;
        let marks = (0..=parts).map(|_| Mark::new()).collect::<Result<Vec<_>>>()?;
        let flag = sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
        // SAFETY: the event and the stream are alive.
        let pass = |mark: &Mark, stream| unsafe { sys::cuEventRecordWithFlags(mark.0, stream, flag) }.during("timing");
        let mark = |index: usize| self.submit([], 0, |stream, _| pass(&marks[index], stream));
        let part = &mut |index| work(index).and_then(|()| mark(index + 1));
        let recording = self.record(&mut || mark(0).and_then(|()| (0..parts).try_for_each(&mut *part)))?;
        (0..2).try_for_each(|_| recording.replay())?;
        self.stream.synchronize()?;
        Mark::intervals(&marks)
    }

    fn end_capture(self: &Arc<Queue>) -> Result<Recording, Error> {
        let recorder = self.state.lock().unwrap().recorders.remove(&thread::current().id());
        let Recorder { stream, operands, .. } = recorder.expect("this thread is recording");
        // SAFETY: the stream is capturing, and the graph is destroyed once, after its last use.
        unsafe {
            let graph = result::stream::end_capture(stream.raw.0).during("ending a recording")?;
            let executable = query("preparing a recording", |out| sys::cuGraphInstantiateWithFlags(out, graph, 0));
            sys::cuGraphDestroy(graph);
            Ok(Recording { executable: Handle(executable?), queue: self.clone(), _operands: operands })
        }
    }
}

/// Products captured as a CUDA graph. It keeps their tensors and weights alive.
pub struct Recording {
    executable: Handle<sys::CUgraphExec>,
    queue: Arc<Queue>,
    _operands: Vec<Storage>,
}

impl Recording {
    /// Queues the products again, on what their tensors hold by then.
    pub fn replay(&self) -> Result<()> {
        let stream = self.queue.immediate("a replay")?;
        let _bound = stream.context.bind()?;
        // A graph takes one launch at a time, and may not come between a product and its staging.
        let _turn = self.queue.state.lock().unwrap();
        stream.note_replay();
        // SAFETY: all that the graph touches is alive, and is released in this stream's order.
        Ok(unsafe { sys::cuGraphLaunch(self.executable.0, stream.raw.0) }.during("replaying a recording")?)
    }

    /// The times of `samples` replays, queued behind one more so that the GPU never waits for the host.
    pub(crate) fn time(&self, samples: usize) -> Result<Vec<Duration>> {
        let stream = &self.queue.stream;
        let _bound = stream.context.bind()?;
        let mut marks = Vec::new();
        for _ in 0..=samples {
            self.replay()?;
            let mark = Mark::new()?;
            // SAFETY: the event and the stream are alive.
            unsafe { result::event::record(mark.0, stream.raw.0) }.during("timing")?;
            marks.push(mark);
        }
        stream.synchronize()?;
        Mark::intervals(&marks)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let Ok(_bound) = self.queue.stream.context.bind() else { return };
        // SAFETY: the driver lets a graph in flight finish.
        unsafe { sys::cuGraphExecDestroy(self.executable.0) };
    }
}

pub(super) struct Mark(sys::CUevent);

/// A context is bound.
impl Mark {
    pub fn new() -> Result<Mark> {
        Ok(Mark(result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT).during("timing")?))
    }

    /// Makes what follows on `later` wait for what is on `earlier` by now.
    ///
    /// # Safety
    /// Both streams are alive.
    pub unsafe fn order(&self, earlier: sys::CUstream, later: sys::CUstream) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe {
            sys::cuEventRecord(self.0, earlier).during("ordering streams")?;
            sys::cuStreamWaitEvent(later, self.0, 0).during("ordering streams")
        }
    }

    /// The times between marks that the stream has reached.
    fn intervals(marks: &[Mark]) -> Result<Vec<Duration>> {
        // SAFETY: both events are alive.
        let milliseconds = |pair: &[Mark]| unsafe { result::event::elapsed(pair[0].0, pair[1].0) }.during("timing");
        marks.windows(2).map(|pair| Ok(Duration::from_secs_f64(f64::from(milliseconds(pair)?) / 1e3))).collect()
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        // SAFETY: the event is destroyed once.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}
