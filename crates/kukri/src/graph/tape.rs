//! The steps that a thread is recording.

use crate::backend::{Backend, Storage};
use crate::step::Step;
use crate::{Device, Error, Result};
use std::cell::RefCell;
use std::collections::HashMap;

pub(crate) struct Tape {
    device: Device,
    pub steps: Vec<Step>,
    /// The buffers that were asked for meanwhile, and their bytes, by [`Storage::id`].
    pub buffers: HashMap<usize, (Storage, usize)>,
}

thread_local! {
    static TAPE: RefCell<Option<Tape>> = const { RefCell::new(None) };
}

/// Ends the recording even if the caller's work panics.
struct Recording;

impl Drop for Recording {
    fn drop(&mut self) {
        TAPE.take();
    }
}

pub(super) fn record<T>(device: &Device, work: impl FnOnce() -> Result<T>) -> Result<(Tape, T)> {
    if TAPE.with_borrow(Option::is_some) {
        return Err(Error::InGraph("another graph"));
    }
    TAPE.set(Some(Tape { device: device.clone(), steps: Vec::new(), buffers: HashMap::new() }));
    let _recording = Recording;
    let output = work()?;
    Ok((TAPE.take().expect("this thread is recording"), output))
}

pub(crate) fn is_recording(device: &Device) -> bool {
    TAPE.with_borrow(|tape| tape.as_ref().is_some_and(|tape| tape.device.id() == device.id()))
}

fn with_tape<T>(change: impl FnOnce(&mut Tape) -> T) -> T {
    TAPE.with_borrow_mut(|tape| change(tape.as_mut().expect("this thread is recording")))
}

pub(crate) fn push(step: Step) -> Result<()> {
    with_tape(|tape| {
        if let (Ok(own), Ok(other)) = (tape.device.as_cuda(), step.device.as_cuda())
            && !own.shares_queue(other)
        {
            return Err(Error::InGraph("work on another stream"));
        }
        let mut others = step.operands().filter(|operand| !tape.buffers.contains_key(&operand.id()));
        others.try_for_each(|operand| operand.settled().map(drop))?;
        tape.steps.push(step.clone());
        Ok(())
    })
}

impl Device {
    /// A buffer whose contents the caller will overwrite. One of a graph gets its memory later.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<Storage> {
        if !is_recording(self) {
            return self.0.allocate(bytes);
        }
        let buffer = Storage::pending();
        with_tape(|tape| tape.buffers.insert(buffer.id(), (buffer.clone(), bytes)));
        Ok(buffer)
    }

    /// The backend, for an `action` that must follow the work before it, and so cannot come while that is put off.
    pub(crate) fn immediate(&self, action: &'static str) -> Result<&dyn Backend> {
        if is_recording(self) { Err(Error::InGraph(action)) } else { Ok(&*self.0) }
    }
}
