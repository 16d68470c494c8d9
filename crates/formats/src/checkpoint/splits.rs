//! A GGUF model split into `STEM-00001-of-0000N.gguf` and its siblings.

use super::file::File;
use crate::{FileProblem, Result};
use std::path::{Path, PathBuf};

/// Opens a file and, if it is any one of a model's splits, all the others.
pub(super) fn open(path: &Path) -> Result<Vec<File>> {
    let file = File::open(path)?;
    let Some(count) = number(&file, "split.count").filter(|&count| count > 1) else { return Ok(vec![file]) };
    let tensor_count = number(&file, "split.tensors.count");
    let open_split = |index| {
        let path = sibling(path, index).ok_or_else(|| FileProblem::RenamedSplit(count).at(path))?;
        let split = File::open_part(&path)?;
        let claims = ["split.no", "split.count", "split.tensors.count"].map(|key| number(&split, key));
        if claims == [Some(index), Some(count), tensor_count] {
            Ok(split)
        } else {
            Err(FileProblem::ForeignSplit.at(path))
        }
    };
    let splits = (0..count).map(open_split).collect::<Result<Vec<_>>>()?;
    let found: u64 = splits.iter().map(|split| split.header.records.len() as u64).sum();
    match tensor_count {
        Some(promised) if promised != found => {
            Err(FileProblem::Damaged(format!("its splits hold {found} tensors, not {promised}")).at(path))
        }
        _ => Ok(splits),
    }
}

/// The path of the split numbered `index`, from 0, if `path` is named as a split.
pub(super) fn sibling(path: &Path, index: u64) -> Option<PathBuf> {
    let (start, end) = path.file_name()?.to_str()?.rsplit_once("-of-")?;
    let (stem, _) = start.rsplit_once('-').filter(|(_, number)| number.parse::<u64>().is_ok())?;
    Some(path.with_file_name(format!("{stem}-{:05}-of-{end}", index + 1)))
}

fn number(file: &File, key: &str) -> Option<u64> {
    file.header.metadata.get(key)?.as_u64()
}
