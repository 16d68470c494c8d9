//! Model files, mapped into memory: GGUF and safetensors behind one interface.
//!
//! A container's reader turns a file into a header: metadata, and where each tensor lies. Mapping, bounds and
//! look-up are shared, so a new container needs only that function.

mod file;
mod folder;
mod ggml_types;
mod gguf;
mod layers;
mod safetensors;
mod splits;
mod tensor;
mod value;
mod writer;

pub use layers::{CONFIG_FILES, read_settings};
pub use tensor::{Encoding, StoredTensor};
pub use value::Value;
pub use writer::{NewTensor, Piece, write_gguf};

use crate::{Error, Result};
use file::{Files, Place};
use layers::Found;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use tensor::Source;

/// The most tensors in one file.
pub const MAX_TENSORS: usize = 1 << 20;
/// The most bytes before a GGUF file's tensor data.
pub const MAX_HEADER_BYTES: usize = 1 << 30;
/// The most metadata values in one GGUF file, counting each element of an array.
pub const MAX_VALUES: usize = 1 << 23;
/// How deep GGUF arrays may nest.
pub const MAX_DEPTH: usize = 8;

/// A checkpoint's settings, by their keys.
pub type Metadata = BTreeMap<String, Value>;

/// The tensors and metadata of one model, which may span several files.
#[derive(Debug)]
pub struct Checkpoint {
    files: Files,
    layers: Vec<Found>,
    /// The index of the layer that has a name, and of the one that a stored tensor belongs to.
    layer_named: HashMap<String, usize>,
    layer_at: HashMap<Place, usize>,
}

impl Checkpoint {
    /// Opens a GGUF file with its other splits, a safetensors file, or a folder that holds one model.
    ///
    /// No weight is read: only headers, and the settings, zero points and group indices of quantized layers.
    /// The files must not change while the checkpoint is open.
    pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
        let path = path.as_ref();
        let files = Files::new(if path.is_dir() { folder::open(path)? } else { splits::open(path)? })?;
        let layers = if files.first().is_gguf() { Vec::new() } else { layers::find(&files) };
        let (mut layer_named, mut layer_at) = (HashMap::new(), HashMap::new());
        for (index, found) in layers.iter().enumerate() {
            layer_named.insert(found.name.clone(), index);
            layer_at.extend(found.parts.iter().chain([&found.place]).map(|&place| (place, index)));
        }
        Ok(Checkpoint { files, layers, layer_named, layer_at })
    }

    /// The files, in order; there is at least one.
    pub fn paths(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.files.all().iter().map(|file| file.path.as_path())
    }

    /// Takes a tensor's pages out of the process's resident memory, once it has been copied. It can still be read.
    pub fn release(&self, tensor: &StoredTensor) {
        self.files.release(tensor.bytes());
    }

    /// Otherwise it is safetensors.
    pub fn is_gguf(&self) -> bool {
        self.files.first().is_gguf()
    }

    /// The metadata of the first file, where a model's keys are.
    pub fn metadata(&self) -> &Metadata {
        &self.files.first().header.metadata
    }

    /// Every tensor, in the order of the files. A quantized layer that Kukri reads is one tensor, `LAYER.weight`.
    pub fn tensors(&self) -> impl Iterator<Item = StoredTensor<'_>> {
        self.files.places().filter_map(|place| match self.layer_at.get(&place).map(|&index| &self.layers[index]) {
            Some(found) => (found.place == place).then(|| self.layer(found)),
            None => Some(self.files.tensor(place)),
        })
    }

    /// Any tensor that [`Checkpoint::tensors`] lists, or a part of a quantized layer by its name in the file.
    pub fn tensor(&self, name: &str) -> Result<StoredTensor<'_>> {
        let named = self.layer_named.get(name).map(|&index| &self.layers[index]);
        let Some(place) = self.files.find(name) else {
            let found = named.ok_or_else(|| Error::NoTensor(name.to_owned()))?;
            return found.layer.as_ref().map(|_| self.layer(found)).map_err(|problem| problem.of(name));
        };
        let listed = self.layer_at.get(&place).map(|&index| self.layer(&self.layers[index]));
        Ok(listed.filter(|tensor| tensor.name == name).unwrap_or_else(|| self.files.tensor(place)))
    }

    /// A refused layer shows as its tensor of codes.
    fn layer<'a>(&'a self, found: &'a Found) -> StoredTensor<'a> {
        let codes = StoredTensor { encoding: &found.encoding, ..self.files.tensor(found.place) };
        match &found.layer {
            Ok(layer) => {
                let stored_len = found.parts.iter().map(|&place| self.files.record(place).bytes.len()).sum();
                StoredTensor {
                    name: &found.name,
                    shape: &layer.shape,
                    stored_len,
                    source: Source::Layer(layer),
                    ..codes
                }
            }
            Err(problem) => StoredTensor { source: Source::Refused(problem), ..codes },
        }
    }
}
