//! The devices that ggml sees.

use crate::card::Card;
use crate::host::{self, Level};
use crate::node::Node;
use crate::{abi, stream};
use kukri::{Device, DeviceId};
use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

/// How many devices the CPU adds, after the GPUs.
const CPU_VARIABLE: &str = "KUKRI_GGML_CPU";
/// Names the devices to take in place of the GPUs, such as `vulkan:0,vulkan:1`.
const DEVICES_VARIABLE: &str = "KUKRI_GGML_DEVICES";
/// From this many tokens on, a product is worth sending its weights over the bus for, as ggml's CUDA backend reckons.
const OFFLOAD_TOKENS: usize = 32;

static REGISTRY: abi::Registry = abi::Registry {
    api_version: abi::API_VERSION,
    name: registry_name,
    device_count,
    device: device_at,
    extension: [0],
    context: [0],
};

/// `None`, after a message, if the host is unknown or there is no device.
pub fn get() -> Option<&'static abi::Registry> {
    (!cards().is_empty()).then_some(&REGISTRY)
}

pub fn cards() -> &'static [&'static Card] {
    static CARDS: OnceLock<Vec<&'static Card>> = OnceLock::new();
    let decline = |cause: String| {
        // Not to the host's log, which some of its tools turn off.
        eprintln!("kukri: not loaded, since {cause}");
        Vec::new()
    };
    CARDS.get_or_init(|| host::adopt().and_then(|()| open_all()).unwrap_or_else(decline))
}

fn open_all() -> Result<Vec<&'static Card>, String> {
    let count = std::env::var(CPU_VARIABLE).map_or(Ok(0), |text| text.parse::<u8>());
    let cpus = count.map_err(|_| format!("{CPU_VARIABLE} is not a count of devices: set it to 1, or unset it"))?;
    let gpus = match std::env::var(DEVICES_VARIABLE) {
        Ok(names) => names.split(',').map(|name| name.trim().parse()).collect(),
        Err(_) => Device::gpus(),
    };
    let gpus = gpus.map_err(|error| error.to_string())?.into_iter();
    let ids: Vec<DeviceId> = gpus.chain((0..cpus).map(|_| DeviceId::Cpu)).collect();
    let mut cause = format!("there is no GPU that this build can use: set {CPU_VARIABLE}=1 to try it on the CPU");
    let mut cards = Vec::new();
    for (index, id) in ids.into_iter().enumerate() {
        match Card::open(index, id) {
            Ok(card) => cards.push(card),
            Err(error) => {
                host::log(Level::Warning, &format!("KUKRI{index} is left out: {error}"));
                cause = error.to_string();
            }
        }
    }
    if cards.is_empty() { Err(cause) } else { Ok(cards) }
}

extern "C" fn registry_name(_: &abi::Registry) -> *const c_char {
    c"KUKRI".as_ptr()
}

extern "C" fn device_count(_: &abi::Registry) -> usize {
    cards().len()
}

extern "C" fn device_at(_: &abi::Registry, index: usize) -> *const abi::Device {
    cards().get(index).map_or(std::ptr::null(), |card| &*card.tables().device)
}

pub fn device(card: &'static Card) -> abi::Device {
    abi::Device {
        name,
        description,
        memory,
        device_type,
        properties,
        new_backend: stream::new,
        buffer_type,
        host_buffer_type,
        wrap_host_memory: [0],
        supports,
        supports_buffer_type,
        wants,
        new_event: stream::new_event,
        free_event: stream::free_event,
        synchronize_event: stream::synchronize_event,
        registry: &REGISTRY,
        context: card.context(),
    }
}

extern "C" fn name(device: &abi::Device) -> *const c_char {
    Card::of(device.context).name.as_ptr()
}

extern "C" fn description(device: &abi::Device) -> *const c_char {
    Card::of(device.context).description.as_ptr()
}

extern "C" fn memory(device: &abi::Device, free: &mut usize, total: &mut usize) {
    let card = Card::of(device.context);
    (*free, *total) = (host::guard(|| card.device.free_memory()).unwrap_or(0) as usize, card.total_bytes);
}

/// The CPU's too, since llama.cpp gives layers to no other type.
extern "C" fn device_type(_: &abi::Device) -> c_int {
    abi::DEVICE_TYPE_GPU
}

unsafe extern "C" fn properties(device: &abi::Device, properties: *mut abi::Properties) {
    let (mut free_bytes, mut total_bytes) = (0, 0);
    memory(device, &mut free_bytes, &mut total_bytes);
    let own = abi::Properties {
        name: name(device),
        description: description(device),
        free_bytes,
        total_bytes,
        device_type: device_type(device),
        pci_address: Card::of(device.context).pci_address.as_ref().map_or(std::ptr::null(), |text| text.as_ptr()),
        is_asynchronous: true,
        has_host_buffers: true,
        wraps_host_memory: false,
        has_events: true,
        loads_mapped_files: true,
    };
    // SAFETY: ggml passes room for them.
    unsafe { properties.write(own) }
}

extern "C" fn buffer_type(device: &abi::Device) -> &'static abi::BufferType {
    &Card::of(device.context).tables().buffer_type
}

extern "C" fn host_buffer_type(device: &abi::Device) -> &'static abi::BufferType {
    &Card::of(device.context).tables().host_buffer_type
}

extern "C" fn supports(device: &abi::Device, tensor: &abi::Tensor) -> bool {
    host::guard(|| Ok(Card::of(device.context).plans.supports(Node(tensor)))).unwrap_or(false)
}

extern "C" fn supports_buffer_type(device: &abi::Device, other: &abi::BufferType) -> bool {
    std::ptr::eq(buffer_type(device), other)
}

/// Whether to run a node whose weights are on the host.
extern "C" fn wants(_: &abi::Device, tensor: &abi::Tensor) -> bool {
    let [_, inner, outer, _] = tensor.lens;
    match Node(tensor).op() {
        "GET_ROWS" => false,
        "MUL_MAT" => inner >= OFFLOAD_TOKENS,
        "MUL_MAT_ID" | "ADD_ID" | "ROPE" => outer >= OFFLOAD_TOKENS,
        _ => outer * inner >= OFFLOAD_TOKENS,
    }
}
