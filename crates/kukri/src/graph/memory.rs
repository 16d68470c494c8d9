//! Temporaries whose lives do not overlap share a buffer.

use super::program::Program;
use crate::backend::Storage;
use crate::{Device, Result};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Mutex;

/// Memory for the tensors within graphs, which grows to what the largest needs. Those graphs must run one at a time.
pub struct Workspace {
    pub(super) device: Device,
    /// Each with its bytes.
    buffers: Mutex<Vec<(Storage, usize)>>,
}

impl Workspace {
    /// An empty one, which grows with its graphs.
    pub fn new(device: &Device) -> Workspace {
        Workspace { device: device.clone(), buffers: Mutex::default() }
    }

    /// The `index`-th buffer. One that is too small stays with the graphs that have it.
    fn buffer(&self, index: usize, bytes: usize) -> Result<Storage> {
        let mut buffers = self.buffers.lock().unwrap();
        let allocate = |bytes| self.device.0.allocate(bytes).map(|buffer| (buffer, bytes));
        match buffers.get(index) {
            Some(&(_, had)) if had >= bytes => {}
            // By half at least, so that all those left behind are in proportion.
            Some(&(_, had)) => buffers[index] = allocate(bytes.max(had + had / 2))?,
            None => buffers.push(allocate(bytes)?),
        }
        Ok(buffers[index].0.clone())
    }
}

struct Slot<'a> {
    bytes: usize,
    /// The first step that no tenant needs.
    free_from: usize,
    tenants: Vec<&'a Storage>,
}

/// Gives every temporary its memory, and returns the bytes that this took.
pub(super) fn assign(program: &Program, workspace: &Workspace) -> Result<usize> {
    let uses = || program.steps.iter().enumerate().flat_map(|(at, step)| step.operands().map(move |used| (at, used)));
    let mut last_uses: HashMap<usize, usize> = uses().map(|(at, buffer)| (buffer.id(), at)).collect();
    let mut slots: Vec<Slot> = Vec::new();
    for (at, buffer) in uses() {
        let Some((bytes, last)) = program.temporary_bytes(buffer).zip(last_uses.remove(&buffer.id())) else { continue };
        // The least growth, and then the least waste.
        let misfit = |slot: &&mut Slot| (bytes.saturating_sub(slot.bytes), slot.bytes);
        match slots.iter_mut().filter(|slot| slot.free_from <= at).min_by_key(misfit) {
            Some(slot) => {
                (slot.bytes, slot.free_from) = (slot.bytes.max(bytes), last + 1);
                slot.tenants.push(buffer);
            }
            None => slots.push(Slot { bytes, free_from: last + 1, tenants: vec![buffer] }),
        }
    }
    slots.sort_by_key(|slot| Reverse(slot.bytes));
    for (index, slot) in slots.iter().enumerate() {
        let memory = workspace.buffer(index, slot.bytes)?;
        slot.tenants.iter().for_each(|tenant| tenant.settle(&memory));
    }
    Ok(slots.iter().map(|slot| slot.bytes).sum())
}
