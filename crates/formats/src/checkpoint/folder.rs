//! Which files of a folder make up its model.

use super::file::{self, File};
use super::splits;
use crate::{FileProblem, Result};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// Opens the shards that an index names, or else every safetensors file, or else the one GGUF model.
pub(super) fn open(folder: &Path) -> Result<Vec<File>> {
    let list = || fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<BTreeSet<_>>>();
    let paths = list().map_err(|error| FileProblem::Unreadable(error).at(folder))?;
    let ending_in = |suffix| paths.iter().filter(move |path| is_visible_with_suffix(path, suffix));

    let shards = match only(folder, ending_in(".safetensors.index.json").cloned().collect())? {
        Some(index) => shards_of(&index).map_err(|problem| problem.at(&index))?,
        None => ending_in(".safetensors").cloned().collect(),
    };
    if !shards.is_empty() {
        return shards.iter().map(|path| File::open_part(path)).collect();
    }
    let first_splits = ending_in(".gguf").map(|path| splits::sibling(path, 0).unwrap_or_else(|| path.clone()));
    match only(folder, first_splits.collect())? {
        Some(first) if first.exists() => splits::open(&first),
        Some(first) => Err(FileProblem::MissingPart.at(first)),
        None => Err(FileProblem::EmptyFolder.at(folder)),
    }
}

/// macOS leaves a hidden `._NAME` beside each file that it copies to a foreign disk.
fn is_visible_with_suffix(path: &Path, suffix: &str) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    !name.starts_with('.') && name.ends_with(suffix)
}

fn only(folder: &Path, mut models: BTreeSet<PathBuf>) -> Result<Option<PathBuf>> {
    match (models.pop_first(), models.pop_first()) {
        (Some(first), Some(second)) => Err(FileProblem::SeveralModels(first, second).at(folder)),
        (first, _) => Ok(first),
    }
}

fn shards_of(index: &Path) -> Result<BTreeSet<PathBuf>, FileProblem> {
    let bytes = file::map(index).map_err(FileProblem::Unreadable)?;
    let json = file::json(&bytes).map_err(|error| FileProblem::Damaged(error.to_string()))?;
    let map = json["weight_map"].as_object().filter(|map| !map.is_empty());
    let map = map.ok_or_else(|| FileProblem::Damaged("it has no weight_map".into()))?;
    let shard = |name: &serde_json::Value| match name.as_str() {
        // A bare name cannot lead out of the folder.
        Some(name) if Path::new(name).file_name() == Some(name.as_ref()) => Ok(index.with_file_name(name)),
        _ => Err(FileProblem::Damaged(format!("shard {} is not a file name", name.to_string().escape_debug()))),
    };
    map.values().map(shard).collect()
}
