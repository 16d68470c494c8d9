//! A device's buffers, as ggml calls them.

use crate::card::Card;
use crate::node::Node;
use crate::store::Store;
use crate::{abi, host};
use kukri::{Memory, Result};
use std::ffi::c_char;
use std::ops::Range;
use std::slice;

pub fn buffer_type(device: &abi::Device) -> abi::BufferType {
    let context = device.context;
    abi::BufferType { name, allocate, alignment, max_size: Some(max_size), room: Some(room), is_host, device, context }
}

pub fn is_own(buffer_type: &abi::BufferType) -> bool {
    crate::registry::cards().iter().any(|card| std::ptr::eq(&card.tables().buffer_type, buffer_type))
}

extern "C" fn name(buffer_type: &abi::BufferType) -> *const c_char {
    Card::of(buffer_type.context).name.as_ptr()
}

pub extern "C" fn alignment(_: &abi::BufferType) -> usize {
    Memory::ALIGNMENT
}

/// ggml spreads a model over as many buffers as it takes.
extern "C" fn max_size(buffer_type: &abi::BufferType) -> usize {
    Card::of(buffer_type.context).device.buffer_limit()
}

extern "C" fn room(buffer_type: &abi::BufferType, tensor: &abi::Tensor) -> usize {
    Store::room(Card::of(buffer_type.context), Node(tensor))
}

extern "C" fn is_host(_: &abi::BufferType) -> bool {
    false
}

extern "C" fn allocate(buffer_type: &'static abi::BufferType, len: usize) -> *mut abi::Buffer {
    let Some(store) = host::guard(|| Store::new(Card::of(buffer_type.context), len)) else {
        return std::ptr::null_mut();
    };
    let functions = abi::BufferFunctions {
        free,
        base,
        place: Some(place),
        fill,
        write,
        read,
        strided_copies: [0; 2],
        copy: Some(copy),
        clear,
        reset: Some(reset),
    };
    // SAFETY: the functions are those for this context.
    unsafe {
        (host::get().ggml_backend_buffer_init)(buffer_type, functions, Box::into_raw(Box::new(store)).cast(), len)
    }
}

fn store(buffer: &abi::Buffer) -> &Store {
    // SAFETY: ggml calls these functions only with a buffer that `allocate` made.
    unsafe { &*buffer.context.cast() }
}

fn addresses(tensor: &abi::Tensor, offset: usize, len: usize) -> Range<usize> {
    tensor.address + offset..tensor.address + offset + len
}

fn change(buffer: &abi::Buffer, addresses: Range<usize>, change: impl FnOnce(Memory) -> Result<()>) {
    store(buffer).card.attempt(|| change(store(buffer).plain(addresses)?));
}

unsafe extern "C" fn free(buffer: &abi::Buffer) {
    // SAFETY: the context came from a box, and is freed once.
    drop(unsafe { Box::from_raw(buffer.context.cast::<Store>()) });
}

extern "C" fn base(buffer: &abi::Buffer) -> usize {
    store(buffer).addresses.start
}

extern "C" fn place(buffer: &abi::Buffer, tensor: &abi::Tensor) -> abi::Status {
    if buffer.usage != abi::USAGE_COMPUTE {
        store(buffer).place(Node(tensor));
    }
    abi::SUCCESS
}

extern "C" fn reset(buffer: &abi::Buffer) {
    store(buffer).card.attempt(|| store(buffer).reset());
}

extern "C" fn fill(buffer: &abi::Buffer, tensor: &abi::Tensor, value: u8, offset: usize, len: usize) {
    change(buffer, addresses(tensor, offset, len), |memory| memory.fill(value));
}

extern "C" fn clear(buffer: &abi::Buffer, value: u8) {
    change(buffer, store(buffer).addresses.clone(), |memory| memory.fill(value));
}

/// The bytes have been taken on return, and land in the order of the device's queue.
pub unsafe extern "C" fn write(buffer: &abi::Buffer, tensor: &abi::Tensor, from: *const u8, offset: usize, len: usize) {
    // SAFETY: ggml passes that many bytes, and never none.
    let bytes = unsafe { slice::from_raw_parts(from, len) };
    change(buffer, addresses(tensor, offset, len), |memory| memory.write(bytes));
}

unsafe extern "C" fn read(buffer: &abi::Buffer, tensor: &abi::Tensor, to: *mut u8, offset: usize, len: usize) {
    // SAFETY: ggml passes room for that many bytes, and never for none.
    let (store, bytes) = (store(buffer), unsafe { slice::from_raw_parts_mut(to, len) });
    if !store.card.attempt(|| store.read(addresses(tensor, offset, len), bytes)) {
        // NaN in every type, and not the last token's logits.
        bytes.fill(0xff);
    }
}

extern "C" fn copy(_: &abi::Buffer, from: &abi::Tensor, to: &abi::Tensor) -> bool {
    copy_between(Node(from), Node(to))
}

/// Queues a copy between tensors of one layout. False leaves it to ggml, which goes through the host.
pub fn copy_between(from: Node, to: Node) -> bool {
    let (Ok(source), Ok(target)) = (Store::of(from), Store::of(to)) else { return false };
    let copy = || target.plain(to.addresses())?.copy_from(&source.part(from.addresses())?);
    !source.is_packed(&from.addresses()) && host::guard(copy).is_some()
}
