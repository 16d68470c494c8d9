//! The knobs that tuning has measured, in a file of the kernel cache.

use crate::cuda::{profile_path, write_atomically};
use kukri_kernels::portable::{Gpu, Knob, Knobs};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// The defaults, where the file is missing or damaged.
pub(super) fn load(name: &str, gpu: Gpu) -> Knobs {
    let read = |path| serde_json::from_slice(&std::fs::read(path).ok()?).ok();
    let saved: BTreeMap<String, u32> = profile_path(name).and_then(read).unwrap_or_default();
    let set = |knobs: Knobs, knob: Knob| saved.get(knob.name()).map_or(knobs, |&value| knobs.with(knob, value));
    Knob::ALL.into_iter().fold(Knobs::new(gpu), set)
}

pub(super) fn save(name: &str, knobs: Knobs) -> std::io::Result<PathBuf> {
    let path = profile_path(name).ok_or(std::io::ErrorKind::NotFound)?;
    let values = BTreeMap::from(Knob::ALL.map(|knob| (knob.name(), knobs.get(knob))));
    write_atomically(&path, &serde_json::to_vec_pretty(&values)?).map(|()| path)
}
