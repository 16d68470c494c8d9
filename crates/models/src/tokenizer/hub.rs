//! The tokenizer in the files beside a model's weights.

use super::{ChatTemplate, Tokenizer, ids, unusable};
use crate::source::settings_in;
use crate::{Error, Result};
use serde_json::Value;
use std::{fs, io, path::Path};
use tokenizers::EncodeOptions;

/// The files beside a safetensors checkpoint that its tokenizer may read.
pub const TOKENIZER_FILES: [&str; 4] = [VOCABULARY, SETTINGS, TEMPLATE, GENERATION];
const VOCABULARY: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const GENERATION: &str = "generation_config.json";

pub fn read(folder: &Path) -> Result<Tokenizer> {
    let vocabulary = text_in(folder, VOCABULARY)?;
    let vocabulary = vocabulary.ok_or_else(|| Error::NoTokenizer(format!("its folder has no {VOCABULARY}")))?;
    let inner = tokenizers::from_str(&vocabulary).map_err(|cause| unusable(format!("{VOCABULARY}: {cause}")))?;
    let settings = settings_in(folder, SETTINGS)?;
    // A token is named by a string, or by an object that holds one.
    let name = |key: &str| settings[key].as_str().or(settings[key]["content"].as_str()).unwrap_or_default();

    let mut ends = Vec::from_iter(inner.token_to_id(name("eos_token")));
    for file in [GENERATION, "config.json"] {
        let given = settings_in(folder, file)?["eos_token_id"].clone();
        let one_or_many = given.as_array().into_iter().flatten().chain([&given]);
        ends.extend(one_or_many.filter_map(|id| u32::try_from(id.as_u64()?).ok()));
    }
    let source = text_in(folder, TEMPLATE)?.or_else(|| default_template(&settings["chat_template"]));
    let template = |source| ChatTemplate { source, start: name("bos_token").into(), end: name("eos_token").into() };
    let start = ids(&inner, "", EncodeOptions::default())?.first().copied();
    Ok(Tokenizer { inner, start, ends, template: source.map(template) })
}

/// One template, or a list of named ones.
fn default_template(templates: &Value) -> Option<String> {
    let named = || templates.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
    templates.as_str().or_else(named).map(String::from)
}

fn text_in(folder: &Path, name: &str) -> Result<Option<String>> {
    match fs::read(folder.join(name)) {
        // Jinja reads every kind of line break as a line feed.
        Ok(bytes) => Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n"))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unusable(format!("{name}: {error}"))),
    }
}
