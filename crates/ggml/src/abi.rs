//! The layouts of `ggml.h`, `ggml-impl.h` and `ggml-backend-impl.h`, as they have been since ggml 0.10.
//!
//! A pointer that ggml never passes as null is a reference here. `Unused` stands for functions that are left null.

use std::ffi::{c_char, c_int, c_void};

pub type Unused<const N: usize> = [usize; N];
pub type Status = c_int;

pub const API_VERSION: c_int = 2;
pub const SUCCESS: Status = 0;
pub const FAILED: Status = -1;
pub const ALLOCATION_FAILED: Status = -2;
pub const DEVICE_TYPE_GPU: c_int = 1;
pub const USAGE_COMPUTE: c_int = 2;
pub const FLAG_INPUT: i32 = 1;
pub const FLAG_OUTPUT: i32 = 2;
pub const FLAG_COMPUTE: i32 = 16;
/// What a context keeps in front of each tensor.
pub const OBJECT_BYTES: usize = 32;

#[repr(C)]
pub struct Tensor {
    pub type_id: u32,
    pub buffer: *const Buffer,
    /// The innermost axis comes first.
    pub lens: [usize; 4],
    /// In bytes.
    pub strides: [usize; 4],
    pub op: u32,
    pub parameters: [i32; 16],
    pub flags: i32,
    pub sources: [*const Tensor; 10],
    pub viewed: *const Tensor,
    pub view_offset: usize,
    pub address: usize,
    pub name: [u8; 64],
    _extra: Unused<2>,
}

#[repr(C)]
pub struct Graph {
    /// Zero in a slice of another graph.
    pub capacity: c_int,
    pub node_count: c_int,
    /// Zero in a slice too, and in a graph that an RPC server has received.
    pub leaf_count: c_int,
    pub nodes: *const *const Tensor,
    _gradients_and_leaves: Unused<3>,
    /// For each slot of the set, counted over the whole graph that this may be a slice of.
    pub use_counts: *const i32,
    pub visited: TensorSet,
    _order: c_int,
    /// Unless it is zero, the same number means the same graph.
    pub uid: u64,
}

/// Open addressing, from a sixteenth of a tensor's address.
#[repr(C)]
pub struct TensorSet {
    pub slots: usize,
    pub taken_bits: *const u32,
    pub keys: *const *const Tensor,
}

#[repr(C)]
pub struct BufferType {
    pub name: extern "C" fn(&BufferType) -> *const c_char,
    pub allocate: extern "C" fn(&'static BufferType, usize) -> *mut Buffer,
    pub alignment: extern "C" fn(&BufferType) -> usize,
    pub max_size: Option<extern "C" fn(&BufferType) -> usize>,
    pub room: Option<extern "C" fn(&BufferType, &Tensor) -> usize>,
    pub is_host: extern "C" fn(&BufferType) -> bool,
    pub device: *const Device,
    pub context: *const c_void,
}

#[repr(C)]
pub struct BufferFunctions {
    pub free: unsafe extern "C" fn(&Buffer),
    pub base: unsafe extern "C" fn(&Buffer) -> usize,
    pub place: Option<unsafe extern "C" fn(&Buffer, &Tensor) -> Status>,
    pub fill: unsafe extern "C" fn(&Buffer, &Tensor, u8, usize, usize),
    pub write: unsafe extern "C" fn(&Buffer, &Tensor, *const u8, usize, usize),
    pub read: unsafe extern "C" fn(&Buffer, &Tensor, *mut u8, usize, usize),
    pub strided_copies: Unused<2>,
    pub copy: Option<unsafe extern "C" fn(&Buffer, &Tensor, &Tensor) -> bool>,
    pub clear: unsafe extern "C" fn(&Buffer, u8),
    pub reset: Option<unsafe extern "C" fn(&Buffer)>,
}

#[repr(C)]
pub struct Buffer {
    pub functions: BufferFunctions,
    pub buffer_type: *const BufferType,
    /// Null in a buffer of no bytes.
    pub context: *mut c_void,
    pub size: usize,
    pub usage: c_int,
}

#[repr(C)]
pub struct Backend {
    pub guid: &'static [u8; 16],
    pub name: extern "C" fn(&Backend) -> *const c_char,
    pub free: extern "C" fn(Box<Backend>),
    pub write: unsafe extern "C" fn(&Backend, &Tensor, *const u8, usize, usize),
    pub read: unsafe extern "C" fn(&Backend, &Tensor, *mut u8, usize, usize),
    pub strided_copies: Unused<2>,
    pub copy: extern "C" fn(&Backend, &Backend, &Tensor, &Tensor) -> bool,
    pub synchronize: extern "C" fn(&Backend),
    pub plans: Unused<4>,
    pub compute: extern "C" fn(&Backend, &Graph) -> Status,
    pub record: extern "C" fn(&Backend, &Event),
    pub wait: extern "C" fn(&Backend, &Event),
    /// Later releases pass one more argument.
    pub announce: extern "C" fn(&Backend, &Graph),
    pub device: *const Device,
    pub context: *const c_void,
}

#[repr(C)]
pub struct Event {
    pub device: *const Device,
    pub context: *mut c_void,
}

#[repr(C)]
pub struct Properties {
    pub name: *const c_char,
    pub description: *const c_char,
    pub free_bytes: usize,
    pub total_bytes: usize,
    pub device_type: c_int,
    pub pci_address: *const c_char,
    pub is_asynchronous: bool,
    pub has_host_buffers: bool,
    pub wraps_host_memory: bool,
    pub has_events: bool,
    /// Older releases have padding here.
    pub loads_mapped_files: bool,
}

#[repr(C)]
pub struct Device {
    pub name: extern "C" fn(&Device) -> *const c_char,
    pub description: extern "C" fn(&Device) -> *const c_char,
    pub memory: extern "C" fn(&Device, &mut usize, &mut usize),
    pub device_type: extern "C" fn(&Device) -> c_int,
    pub properties: unsafe extern "C" fn(&Device, *mut Properties),
    pub new_backend: extern "C" fn(&Device, *const c_char) -> Box<Backend>,
    pub buffer_type: extern "C" fn(&Device) -> &'static BufferType,
    pub host_buffer_type: extern "C" fn(&Device) -> &'static BufferType,
    pub wrap_host_memory: Unused<1>,
    pub supports: extern "C" fn(&Device, &Tensor) -> bool,
    pub supports_buffer_type: extern "C" fn(&Device, &BufferType) -> bool,
    pub wants: extern "C" fn(&Device, &Tensor) -> bool,
    pub new_event: extern "C" fn(&Device) -> Box<Event>,
    pub free_event: unsafe extern "C" fn(&Device, Box<Event>),
    pub synchronize_event: extern "C" fn(&Device, &Event),
    pub registry: *const Registry,
    pub context: *const c_void,
}

#[repr(C)]
pub struct Registry {
    pub api_version: c_int,
    pub name: extern "C" fn(&Registry) -> *const c_char,
    pub device_count: extern "C" fn(&Registry) -> usize,
    pub device: extern "C" fn(&Registry, usize) -> *const Device,
    pub extension: Unused<1>,
    pub context: Unused<1>,
}
