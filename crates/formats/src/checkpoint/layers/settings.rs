//! The JSON files beside a checkpoint that say how it was quantized.

use super::super::file;
use super::{Result, variant};
use crate::LayerProblem;
use serde_json::Value;
use std::io::ErrorKind;
use std::path::Path;

/// The files beside a safetensors checkpoint that may hold its quantization settings.
pub const CONFIG_FILES: [&str; 3] = ["config.json", "quantize_config.json", "quant_config.json"];

const MAX_CONFIG_BYTES: usize = 64 << 20;

/// Each of [`CONFIG_FILES`], null where absent.
pub struct Config([Value; 3]);

/// JSON objects, of which the first to have a key counts. Each look-up takes all the spellings of its key.
#[derive(Clone)]
pub struct Settings<'a>(Vec<&'a Value>);

impl Config {
    pub fn beside(weights: &Path) -> Result<Config> {
        let [model, gptq, awq] = CONFIG_FILES.map(|name| {
            read_settings(&weights.with_file_name(name))
                .map_err(|cause| LayerProblem::Settings(format!("{name}: {cause}")))
        });
        Ok(Config([model?, gptq?, awq?]))
    }

    /// The method's name in lower case, and its settings.
    pub fn method(&self) -> Result<(String, Settings<'_>)> {
        let [_, gptq, awq] = &self.0;
        let in_model = |key| self.models().map(move |model| &model[key]);
        // A model converted to MLX may keep the `quantization_config` of its source.
        if let Some(mlx) = in_model("quantization").find(|settings| settings.get("bits").is_some()) {
            return Ok(("mlx".into(), Settings::of(mlx)));
        }
        let sources = in_model("quantization_config").chain(in_model("compression_config")).chain([gptq, awq]);
        let settings =
            Settings(sources.filter(|source| source.as_object().is_some_and(|map| !map.is_empty())).collect());
        let named = settings.names(&["quant_method", "method"]).next();
        // Early writers did not name themselves.
        let method = match named {
            Some(name) => name.replace('_', "-"),
            None if settings.0.is_empty() => return Err(LayerProblem::NoSettings),
            None if settings.has(&["w_bit"]) => "awq".into(),
            None if settings.has(&["load_in_4bit", "load_in_8bit"]) => "bitsandbytes".into(),
            None if gptq.is_object() || settings.has(&["desc_act"]) => "gptq".into(),
            None if settings.has(&["bits"]) => "mlx".into(),
            None => return Err(LayerProblem::Settings("they name no quant_method".into())),
        };
        Ok((method, settings))
    }

    /// The lengths that the model's settings mention, among which a layer's K should be.
    pub fn sizes(&self) -> Vec<usize> {
        let mut sizes = Vec::new();
        for model in self.models() {
            let is_length = |key: &str| ["_size", "_dim", "_rank"].iter().any(|suffix| key.ends_with(suffix));
            let entries = model.as_object().into_iter().flatten().filter(|(key, _)| is_length(key));
            sizes.extend(entries.filter_map(|(_, value)| count(value)));
            let heads = count(&model["num_attention_heads"]).unwrap_or(0);
            sizes.extend(["head_dim", "v_head_dim"].iter().filter_map(|key| count(&model[key])?.checked_mul(heads)));
        }
        sizes
    }

    /// A multimodal model nests its language model's settings.
    fn models(&self) -> impl Iterator<Item = &Value> {
        [&self.0[0], &self.0[0]["text_config"]].into_iter()
    }
}

/// A JSON file as editors and Python write it, or the cause of its refusal. Null where there is no such file.
pub fn read_settings(path: &Path) -> std::result::Result<Value, String> {
    match file::map(path) {
        Ok(bytes) if bytes.len() > MAX_CONFIG_BYTES => Err(format!("more than {MAX_CONFIG_BYTES} bytes")),
        Ok(bytes) => file::json(&bytes).map_err(|error| error.to_string()),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Value::Null),
        Err(error) => Err(error.to_string()),
    }
}

fn count(value: &Value) -> Option<usize> {
    value.as_f64().filter(|number| number.fract() == 0.0 && *number >= 1.0).map(|number| number as usize)
}

impl<'a> Settings<'a> {
    pub fn of(object: &'a Value) -> Settings<'a> {
        Settings(vec![object])
    }

    pub fn overridden_by(&self, object: &'a Value) -> Settings<'a> {
        Settings([&[object], &self.0[..]].concat())
    }

    /// Every value that any source gives the key.
    pub fn all(&self, keys: &[&str]) -> impl Iterator<Item = &'a Value> {
        let values = self.0.iter().flat_map(|source| keys.iter().map(|key| &source[*key]));
        values.filter(|value| !value.is_null())
    }

    pub fn get(&self, keys: &[&str]) -> &'a Value {
        self.all(keys).next().unwrap_or(&Value::Null)
    }

    pub fn has(&self, keys: &[&str]) -> bool {
        !self.get(keys).is_null()
    }

    /// Every value of the key, as text in lower case.
    pub fn names(&self, keys: &[&str]) -> impl Iterator<Item = String> {
        self.all(keys).map(|value| value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_lowercase()))
    }

    /// Refuses by name any value of the key but those that are `known`.
    pub fn expect(&self, method: &str, keys: &[&str], known: &[&str]) -> Result<()> {
        match self.names(keys).find(|name| !known.contains(&name.as_str())) {
            Some(name) => Err(variant(format!("{method} with {} {name:?}", keys[0]))),
            None => Ok(()),
        }
    }

    pub fn flag(&self, keys: &[&str], default: bool) -> Result<bool> {
        if self.has(keys) { self.parse(keys, "true or false", Value::as_bool) } else { Ok(default) }
    }

    pub fn bits(&self) -> Result<usize> {
        self.parse(&["bits", "w_bit", "wbits", "num_bits"], "a number of bits", |bits| count(bits).filter(|&n| n <= 32))
    }

    /// A group size of -1 is a whole row, however long.
    pub fn group_len(&self) -> Result<usize> {
        let whole_row = |len: &Value| (len.as_f64() == Some(-1.0)).then_some(usize::MAX);
        self.parse(&["group_size", "q_group_size"], "a positive integer or -1", |len| count(len).or(whole_row(len)))
    }

    fn parse<T>(&self, keys: &[&str], wanted: &str, parse: impl Fn(&Value) -> Option<T>) -> Result<T> {
        parse(self.get(keys)).ok_or_else(|| LayerProblem::Settings(format!("{} should be {wanted}", keys[0])))
    }
}
