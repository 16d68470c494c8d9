//! What ggml calls a backend: a queue of work, with its events. All those of one device are the same queue.

use crate::card::Card;
use crate::host::{self, Level, lock};
use crate::node::Node;
use crate::store::Store;
use crate::{abi, buffer};
use kukri::{Error, Event};
use std::ffi::c_char;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

struct Stream {
    card: &'static Card,
    /// The address of the stack of experts that is being sent for the next graph.
    arriving: Mutex<Option<usize>>,
    /// Whether it has queued a graph or a copy since the last wait. Writes need none, and ggml asks before each input.
    is_busy: AtomicBool,
    /// Whether ggml's scheduler has built a graph, and is about to send its inputs.
    is_expecting: AtomicBool,
}

pub extern "C" fn new(device: &abi::Device, _: *const c_char) -> Box<abi::Backend> {
    let (arriving, is_busy, is_expecting) = Default::default();
    let stream = Stream { card: Card::of(device.context), arriving, is_busy, is_expecting };
    Box::new(abi::Backend {
        guid: b"Kukri's backend.",
        name,
        free,
        write,
        read,
        strided_copies: [0; 2],
        copy,
        synchronize,
        plans: [0; 4],
        compute,
        record,
        wait,
        announce,
        device,
        context: Box::into_raw(Box::new(stream)).cast(),
    })
}

fn stream(backend: &abi::Backend) -> &Stream {
    // SAFETY: ggml calls these functions only with a backend that `new` made.
    unsafe { &*backend.context.cast() }
}

extern "C" fn name(backend: &abi::Backend) -> *const c_char {
    stream(backend).card.name.as_ptr()
}

extern "C" fn free(backend: Box<abi::Backend>) {
    // SAFETY: the context came from a box, and is freed once.
    drop(unsafe { Box::from_raw(backend.context.cast::<Stream>().cast_mut()) });
}

unsafe extern "C" fn write(backend: &abi::Backend, tensor: &abi::Tensor, from: *const u8, offset: usize, len: usize) {
    let (Stream { card, arriving, .. }, node) = (stream(backend), Node(tensor));
    let Some(buffer) = node.buffer().filter(|_| len > 0) else { return };
    // Of experts that live on the host, only those in use are sent. The rest must not hold what was there before, since
    // the largest scale in a stack sets the precision of all.
    let is_sparse = node.is_scratch() && tensor.lens[2] > 1 && len < node.bytes();
    if is_sparse && lock(arriving).replace(tensor.address) != Some(tensor.address) {
        card.attempt(|| Store::of(node)?.plain(node.addresses())?.fill(0));
    }
    // SAFETY: the arguments are those that the buffer's own function takes.
    unsafe { (buffer.functions.write)(buffer, tensor, from, offset, len) }
}

/// It waits, as the host would next, but the copy is in the queue before the graph has ended.
unsafe extern "C" fn read(_: &abi::Backend, tensor: &abi::Tensor, to: *mut u8, offset: usize, len: usize) {
    let Some(buffer) = Node(tensor).buffer().filter(|_| len > 0) else { return };
    // SAFETY: as above.
    unsafe { (buffer.functions.read)(buffer, tensor, to, offset, len) }
}

extern "C" fn copy(_: &abi::Backend, backend: &abi::Backend, from: &abi::Tensor, to: &abi::Tensor) -> bool {
    let is_queued = buffer::copy_between(Node(from), Node(to));
    stream(backend).is_busy.fetch_or(is_queued, Ordering::Relaxed);
    is_queued
}

/// ggml offers each new graph for reordering.
extern "C" fn announce(backend: &abi::Backend, _: &abi::Graph) {
    stream(backend).is_expecting.store(true, Ordering::Relaxed);
}

/// Ahead of a new graph the scheduler waits only to keep its inputs from those of the last, which the queue does anyway.
/// So a prompt's next batch is sent and recorded while the one before runs.
extern "C" fn synchronize(backend: &abi::Backend) {
    let Stream { card, is_busy, is_expecting, .. } = stream(backend);
    if !is_expecting.load(Ordering::Relaxed) && is_busy.swap(false, Ordering::Relaxed) {
        card.attempt(|| card.device.synchronize());
    }
}

extern "C" fn compute(backend: &abi::Backend, graph: &abi::Graph) -> abi::Status {
    let Stream { card, arriving, is_busy, is_expecting } = stream(backend);
    is_expecting.store(false, Ordering::Relaxed);
    is_busy.store(true, Ordering::Relaxed);
    *lock(arriving) = None;
    if card.has_failed() {
        host::log(Level::Error, "an earlier copy or kernel failed, so the device's memory may be wrong: start again");
        return abi::FAILED;
    }
    let mut status = abi::FAILED;
    let note =
        |error: &Error| status = if let Error::OutOfMemory { .. } = error { abi::ALLOCATION_FAILED } else { status };
    host::guard(|| card.plans.run(graph).inspect_err(note)).map_or(status, |()| abi::SUCCESS)
}

pub extern "C" fn new_event(device: &abi::Device) -> Box<abi::Event> {
    Box::new(abi::Event { device, context: Box::into_raw(Box::<Mutex<Event>>::default()).cast() })
}

pub unsafe extern "C" fn free_event(_: &abi::Device, event: Box<abi::Event>) {
    // SAFETY: the context came from a box, and is freed once.
    drop(unsafe { Box::from_raw(event.context.cast::<Mutex<Event>>()) });
}

fn latest(event: &abi::Event) -> MutexGuard<'_, Event> {
    // SAFETY: ggml gives a backend only the events of its own kind of device.
    lock(unsafe { &*event.context.cast() })
}

extern "C" fn record(backend: &abi::Backend, event: &abi::Event) {
    let card = stream(backend).card;
    card.attempt(|| card.device.event().map(|now| *latest(event) = now));
}

extern "C" fn wait(backend: &abi::Backend, event: &abi::Event) {
    let card = stream(backend).card;
    card.attempt(|| card.device.wait_for(&latest(event)));
}

pub extern "C" fn synchronize_event(device: &abi::Device, event: &abi::Event) {
    Card::of(device.context).attempt(|| latest(event).synchronize());
}
