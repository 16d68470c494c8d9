//! A model's files, checked against its settings before any weight is read.

use crate::budget::Budget;
use crate::tensors::{ROPE_FACTORS, Slot};
use crate::{Config, Error, Options, Result, Tokenizer};
use kukri::formats::checkpoint::{Checkpoint, StoredTensor, read_settings};
use kukri::formats::{self, Mix};
use kukri::{Device, Format};
use std::collections::HashSet;
use std::path::Path;

/// A checkpoint that has every tensor of a model that Kukri runs.
#[derive(Debug)]
pub struct Source {
    pub(crate) checkpoint: Checkpoint,
    config: Config,
}

/// A tensor of the model, and where its values are.
pub(crate) struct Entry<'a> {
    pub slot: Slot,
    /// One, or one for each expert.
    pub parts: Vec<StoredTensor<'a>>,
    /// What it has once loaded.
    pub format: Format,
}

impl Source {
    /// Opens a GGUF file, or a folder of safetensors with their `config.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Source> {
        Source::new(Checkpoint::open(path)?)
    }

    /// Checks that the checkpoint has every tensor of its model, and reads none.
    pub fn new(checkpoint: Checkpoint) -> Result<Source> {
        let source = Source { config: Config::of(&checkpoint)?, checkpoint };
        let entries = source.entries(None)?;
        // In GGUF, a tensor that is left over is a part of the model that would be silently lost.
        if source.checkpoint.is_gguf() {
            let used: HashSet<_> = entries.iter().map(|entry| entry.slot.name.as_str()).chain([ROPE_FACTORS]).collect();
            if let Some(extra) = source.checkpoint.tensors().find(|tensor| !used.contains(tensor.name())) {
                return Err(Error::Unsupported(format!("the extra tensor {:?}", extra.name())));
            }
        }
        Ok(source)
    }

    /// The model's shapes and settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Builds the model's tokenizer, which takes a moment.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::of(&self.checkpoint)
    }

    /// Refuses what [`crate::Model::load`] would, such as a model too large for the device, and loads nothing.
    pub fn check(&self, device: &Device, options: &Options) -> Result<()> {
        Budget::new(&self.config, &self.entries(options.quantize)?, device, options).map(drop)
    }

    pub(crate) fn entries(&self, quantize: Option<Mix>) -> Result<Vec<Entry<'_>>> {
        let found = self.config.slots().into_iter().filter_map(|slot| self.entry(slot).transpose());
        let mut entries = found.collect::<Result<Vec<_>>>()?;
        let Some(mix) = quantize else { return Ok(entries) };
        if let Mix::Only(format) = mix
            && !format.has_quantizer()
        {
            return Err(formats::Error::NoQuantizer(format).into());
        }

        let formats = mix.formats(entries.iter().map(|Entry { slot, .. }| (slot.name.as_str(), &slot.shape[..])));
        for (entry, format) in entries.iter_mut().zip(formats).filter_map(|(entry, format)| Some((entry, format?))) {
            if !matches!(entry.format, Format::Dense(_)) {
                let name = entry.parts[0].name().to_owned();
                return Err(formats::Error::AlreadyQuantized { name, format: entry.format }.into());
            }
            entry.format = format;
        }
        Ok(entries)
    }

    /// `None` for an optional tensor that the model lacks.
    fn entry(&self, slot: Slot) -> Result<Option<Entry<'_>>> {
        // MLX keeps a layer's experts in one tensor, as GGUF does.
        let stacked = slot.hub_name.replace("experts.{}", "switch_mlp");
        let (names, shape) = if self.checkpoint.is_gguf() {
            (vec![slot.name.clone()], &slot.shape[..])
        } else if stacked == slot.hub_name || self.find(&stacked)?.is_some() {
            (vec![stacked], &slot.shape[..])
        } else {
            let name = |expert: usize| slot.hub_name.replace("{}", &expert.to_string());
            ((0..slot.shape[0]).map(name).collect(), &slot.shape[1..])
        };

        let mut parts: Vec<StoredTensor> = Vec::new();
        for name in names {
            let Some(part) = self.find(&name)? else {
                return if slot.is_required { Err(Error::MissingTensor(name)) } else { Ok(None) };
            };
            if part.format()? != parts.first().unwrap_or(&part).format()? {
                return Err(Error::UnevenExperts(name));
            }
            if part.shape() != shape {
                return Err(Error::Shape { name, actual: part.shape().to_vec(), expected: shape.to_vec() });
            }
            parts.push(part);
        }
        Ok(Some(Entry { format: parts[0].format()?, slot, parts }))
    }

    fn find(&self, name: &str) -> Result<Option<StoredTensor<'_>>> {
        match self.checkpoint.tensor(name) {
            Err(formats::Error::NoTensor(_)) => Ok(None),
            found => Ok(Some(found?)),
        }
    }
}

pub(crate) fn folder_of(checkpoint: &Checkpoint) -> &Path {
    checkpoint.paths().next().and_then(Path::parent).expect("a checkpoint has a file")
}

/// A JSON file; null where there is none.
pub(crate) fn settings_in(folder: &Path, name: &str) -> Result<serde_json::Value> {
    read_settings(&folder.join(name)).map_err(|cause| Error::Settings(format!("{name}: {cause}")))
}
