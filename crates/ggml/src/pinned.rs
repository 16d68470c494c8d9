//! Buffers in the host's memory that a GPU copies at the bus's full speed. llama.cpp keeps logits and inputs in them.

use crate::card::Card;
use crate::{abi, buffer, host};
use kukri::{HostBuffer, Memory};
use std::ffi::c_char;
use std::ptr;

struct Pinned {
    _memory: HostBuffer,
    base: usize,
}

pub fn buffer_type(device: &abi::Device) -> abi::BufferType {
    let (context, alignment) = (device.context, buffer::alignment);
    abi::BufferType { name, allocate, alignment, max_size: None, room: None, is_host, device, context }
}

extern "C" fn name(buffer_type: &abi::BufferType) -> *const c_char {
    Card::of(buffer_type.context).host_name.as_ptr()
}

extern "C" fn is_host(_: &abi::BufferType) -> bool {
    true
}

extern "C" fn allocate(buffer_type: &'static abi::BufferType, len: usize) -> *mut abi::Buffer {
    let (mut memory, device) = (HostBuffer::new(), &Card::of(buffer_type.context).device);
    let padded = len.saturating_add(Memory::ALIGNMENT);
    let Some(start) = host::guard(|| Ok(memory.bytes(device, padded)?.as_mut_ptr().expose_provenance())) else {
        return ptr::null_mut();
    };
    let pinned = Box::new(Pinned { _memory: memory, base: start.next_multiple_of(Memory::ALIGNMENT) });
    let functions = abi::BufferFunctions {
        free,
        base,
        place: None,
        fill,
        write,
        read,
        strided_copies: [0; 2],
        copy: None,
        clear,
        reset: None,
    };
    // SAFETY: the functions are those for this context.
    unsafe { (host::get().ggml_backend_buffer_init)(buffer_type, functions, Box::into_raw(pinned).cast(), len) }
}

fn at(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

unsafe extern "C" fn free(buffer: &abi::Buffer) {
    // SAFETY: the context came from a box, and is freed once.
    drop(unsafe { Box::from_raw(buffer.context.cast::<Pinned>()) });
}

unsafe extern "C" fn base(buffer: &abi::Buffer) -> usize {
    // SAFETY: `allocate` made the buffer.
    unsafe { (*buffer.context.cast::<Pinned>()).base }
}

unsafe extern "C" fn fill(_: &abi::Buffer, tensor: &abi::Tensor, value: u8, offset: usize, len: usize) {
    // SAFETY: ggml has checked the range against the tensor.
    unsafe { at(tensor.address + offset).write_bytes(value, len) }
}

unsafe extern "C" fn write(_: &abi::Buffer, tensor: &abi::Tensor, from: *const u8, offset: usize, len: usize) {
    // SAFETY: as above.
    unsafe { at(tensor.address + offset).copy_from(from, len) }
}

unsafe extern "C" fn read(_: &abi::Buffer, tensor: &abi::Tensor, to: *mut u8, offset: usize, len: usize) {
    // SAFETY: as above.
    unsafe { at(tensor.address + offset).copy_to(to, len) }
}

unsafe extern "C" fn clear(buffer: &abi::Buffer, value: u8) {
    // SAFETY: that is the whole buffer.
    unsafe { at(base(buffer)).write_bytes(value, buffer.size) }
}
