//! Where a checkpoint comes from: a path, or the Hugging Face hub.

use crate::progress::Download;
use anyhow::{Result, anyhow, ensure};
use hf_hub::{HFClientSync, HFResult};
use kukri::formats::checkpoint::{CONFIG_FILES, Checkpoint};
use kukri_models::TOKENIZER_FILES;
use std::path::{Path, PathBuf};

pub fn open(source: &Path) -> Result<Checkpoint> {
    let Some(id) = HubId::parse(source) else { return Ok(Checkpoint::open(source)?) };
    let path = id.download(source, id.patterns())?;
    ensure!(path.exists(), "the hub has no such weights in {source:?}: name a file of it, as OWNER/NAME:FILE.gguf");
    Ok(Checkpoint::open(path)?)
}

/// For a repository of safetensors on the hub, its folder once all but the weights are there.
pub fn settings(source: &Path) -> Result<Option<PathBuf>> {
    let Some(id @ HubId { file: None, .. }) = HubId::parse(source) else { return Ok(None) };
    let folder = id.download(source, (beside_weights().map(String::from).collect(), vec![]))?;
    Ok(folder.join("config.json").exists().then_some(folder))
}

fn beside_weights() -> impl Iterator<Item = &'static str> {
    CONFIG_FILES.into_iter().chain(TOKENIZER_FILES)
}

/// `OWNER/NAME`, for a repository's safetensors, or `OWNER/NAME:FILE`.
#[derive(Debug, PartialEq)]
struct HubId<'a> {
    owner: &'a str,
    name: &'a str,
    file: Option<&'a str>,
}

impl HubId<'_> {
    /// What looks like a mistyped path is not sent to the hub.
    fn parse(source: &Path) -> Option<HubId<'_>> {
        let text = source.to_str()?;
        let (repository, file) = text.split_once(':').map_or((text, None), |(start, file)| (start, Some(file)));
        let (owner, name) = repository.split_once('/')?;
        let is_name = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_local = Path::new(owner).exists() || name.ends_with(".gguf") || name.ends_with(".safetensors");
        (is_name(owner) && is_name(name) && !is_local).then_some(HubId { owner, name, file })
    }

    /// Which of the repository's files to fetch, and which of those to leave. Safetensors need their settings and tokenizer.
    fn patterns(&self) -> (Vec<String>, Vec<String>) {
        let Some(file) = self.file else {
            // Mistral's repositories have the weights a second time, under other names.
            let wanted = ["*.safetensors", "*.safetensors.index.json"].into_iter().chain(beside_weights());
            return (wanted.map(String::from).collect(), ["*/*", "consolidated*"].map(String::from).into());
        };
        let mut wanted = vec![file.replace("-00001-of-", "-*-of-")];
        if file.ends_with(".safetensors") {
            let folder = &file[..file.rfind('/').map_or(0, |slash| slash + 1)];
            wanted.extend(beside_weights().map(|name| format!("{folder}{name}")));
        }
        (wanted, vec![])
    }

    /// Fills the hub's usual cache and returns the file or folder there. Offline, the cache alone serves.
    fn download(&self, source: &Path, (wanted, unwanted): (Vec<String>, Vec<String>)) -> Result<PathBuf> {
        self.fetch(wanted, unwanted).map_err(|error| {
            anyhow!(
                "{source:?} is no path here, and the hub says \"{error}\": check the name, the network and HF_TOKEN"
            )
        })
    }

    fn fetch(&self, wanted: Vec<String>, unwanted: Vec<String>) -> HFResult<PathBuf> {
        let repository = HFClientSync::new()?.model(self.owner, self.name);
        let fetched = repository.snapshot_download().allow_patterns(wanted).ignore_patterns(unwanted);
        let fetched = fetched.progress(Download::default()).send();
        let cached = || repository.snapshot_download().local_files_only(true).send();
        let folder = fetched.or_else(|error| cached().map_err(|_| error))?;
        Ok(folder.join(self.file.unwrap_or_default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hub_ids_go_to_the_hub() {
        let parse = |text| HubId::parse(Path::new(text));
        assert_eq!(parse("Qwen/Qwen2.5-7B"), Some(HubId { owner: "Qwen", name: "Qwen2.5-7B", file: None }));
        assert_eq!(parse("a/b:q4/m.gguf"), Some(HubId { owner: "a", name: "b", file: Some("q4/m.gguf") }));
        for path in ["model", "models/typo.gguf", "a/b/c", "/a/b", "./a", "../a", "my models/a", "src/typo"] {
            assert_eq!(parse(path), None, "{path}");
        }
    }

    #[test]
    fn safetensors_come_with_their_settings() {
        let wanted = |text| HubId::parse(Path::new(text)).unwrap().patterns().0;
        assert!(wanted("a/b").contains(&"quantize_config.json".into()));
        assert_eq!(wanted("a/b:q4/m.safetensors")[..2], ["q4/m.safetensors", "q4/config.json"]);
        assert_eq!(wanted("a/b:m.gguf"), ["m.gguf"]);
    }
}
