//! Temporaries whose lives do not overlap share a buffer.

use super::program::Program;
use crate::backend::Storage;
use crate::{Device, Result};
use std::collections::HashMap;

struct Slot<'a> {
    bytes: usize,
    /// The first step that no tenant needs.
    free_from: usize,
    tenants: Vec<&'a Storage>,
}

/// Gives every temporary its memory, and returns the bytes that this took.
pub(super) fn assign(program: &Program, device: &Device) -> Result<usize> {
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
    for slot in &slots {
        let memory = device.0.allocate(slot.bytes)?;
        slot.tenants.iter().for_each(|tenant| tenant.settle(&memory));
    }
    Ok(slots.iter().map(|slot| slot.bytes).sum())
}
