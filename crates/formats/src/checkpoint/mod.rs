//! Model files, mapped into memory: GGUF and safetensors behind one interface.
//!
//! A container's reader turns a file into a header: metadata, and where each tensor lies. Mapping, bounds and
//! look-up are shared, so a new container needs only that function.

mod file;
mod folder;
mod ggml_types;
mod gguf;
mod safetensors;
mod splits;
mod tensor;
mod value;

pub use tensor::{Encoding, StoredTensor};
pub use value::Value;

use crate::{Error, FileProblem, Result};
use file::File;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

/// The most tensors in one file.
pub const MAX_TENSORS: usize = 1 << 20;
/// The most bytes before a GGUF file's tensor data.
pub const MAX_HEADER_BYTES: usize = 1 << 30;
/// The most metadata values in one GGUF file, counting each element of an array.
pub const MAX_VALUES: usize = 1 << 23;
/// How deep GGUF arrays may nest.
pub const MAX_DEPTH: usize = 8;

pub type Metadata = BTreeMap<String, Value>;

/// The tensors and metadata of one model, which may span several files.
#[derive(Debug)]
pub struct Checkpoint {
    files: Vec<File>,
    /// Each tensor's file, and its position there.
    places: HashMap<String, (usize, usize)>,
}

impl Checkpoint {
    /// Opens a GGUF file with its other splits, a safetensors file, or a folder that holds one model.
    ///
    /// Only headers are read. The files must not change while the checkpoint is open.
    pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
        let path = path.as_ref();
        let files = if path.is_dir() { folder::open(path)? } else { splits::open(path)? };
        let mut places = HashMap::new();
        for (file_index, file) in files.iter().enumerate() {
            for (index, record) in file.header.records.iter().enumerate() {
                if places.insert(record.name.clone(), (file_index, index)).is_some() {
                    return Err(FileProblem::DuplicateTensor(record.name.clone()).at(&file.path));
                }
            }
        }
        Ok(Checkpoint { files, places })
    }

    /// The files, in order; there is at least one.
    pub fn paths(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.files.iter().map(|file| file.path.as_path())
    }

    /// The metadata of the first file, where a model's keys are.
    pub fn metadata(&self) -> &Metadata {
        &self.files[0].header.metadata
    }

    /// Every tensor, in the order of the files.
    pub fn tensors(&self) -> impl Iterator<Item = StoredTensor<'_>> {
        self.files.iter().flat_map(|file| (0..file.header.records.len()).map(|index| file.tensor(index)))
    }

    pub fn tensor(&self, name: &str) -> Result<StoredTensor<'_>> {
        let &(file, index) = self.places.get(name).ok_or_else(|| Error::NoTensor(name.to_owned()))?;
        Ok(self.files[file].tensor(index))
    }
}
