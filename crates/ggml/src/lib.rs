//! Kukri as a backend of ggml, which an unmodified llama.cpp loads. `docs/llama-cpp.md` is its manual.
//!
//! `registry`, `buffer`, `pinned` and `stream` fill ggml's tables of functions, whose layouts are in `abi`. A graph
//! goes through `plans`, which remembers it, `flow`, which finds what nobody else reads, `store`, which packs its
//! weights, and `translate`, which turns its nodes into Kukri's calls.

#![cfg(target_os = "linux")]

mod abi;
mod buffer;
mod card;
mod flow;
mod host;
mod node;
mod pinned;
mod plans;
mod registry;
mod store;
mod stream;
mod translate;

/// What ggml looks for in the file that `GGML_BACKEND_PATH` names. Null declines, after a message.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> *const abi::Registry {
    host::guard(|| Ok(registry::get())).flatten().map_or(std::ptr::null(), std::ptr::from_ref)
}
