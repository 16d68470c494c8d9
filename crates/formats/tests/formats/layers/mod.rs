//! GPTQ, AWQ, compressed-tensors and MLX checkpoints. `fixtures/checkpoints` has the scripts that made them.

mod damage;
mod refusals;
mod settings;
mod values;

use crate::{digest, fixture};
use kukri_formats::checkpoint::Encoding;
use kukri_formats::{Checkpoint, Result};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

const READABLE: [&str; 9] = [
    "gptq_v1",
    "gptq_v2",
    "gptq_v1_asymmetric",
    "gptq_v1_early_3_bit",
    "gptq_v2_act_order",
    "awq",
    "compressed_tensors",
    "compressed_tensors_padded",
    "mlx",
];

fn folder(name: &str) -> PathBuf {
    fixture("checkpoints").join(name)
}

fn read_json(path: PathBuf) -> Value {
    fs::read(path).map_or(Value::Null, |bytes| serde_json::from_slice(&bytes).unwrap())
}

/// The quantized tensors at `path` are just those of the fixture `name`, with the values that its library reads.
#[track_caller]
fn assert_reads_as(path: impl AsRef<Path>, name: &str) {
    let checkpoint = Checkpoint::open(path).unwrap();
    let mut found = json!({});
    for tensor in checkpoint.tensors().filter(|tensor| !matches!(tensor.encoding(), Encoding::Dense(_))) {
        let values = tensor.to_f32().unwrap_or_else(|error| panic!("{name}: {error}"));
        found[tensor.name()] = format!("{:?} {:016x}", tensor.shape(), digest(&values)).into();
    }
    assert_eq!(found, read_json(folder(name).join("expected.json")), "{name}");
}

/// A fixture in memory, to change and save again.
#[derive(Clone, Debug)]
struct Model {
    config: Value,
    tensors: BTreeMap<String, Part>,
}

#[derive(Clone, Debug)]
struct Part {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Model {
    fn load(name: &str) -> Model {
        let mut tensors = BTreeMap::new();
        for path in Checkpoint::open(folder(name)).unwrap().paths() {
            for (name, view) in SafeTensors::deserialize(&fs::read(path).unwrap()).unwrap().tensors() {
                tensors
                    .insert(name, Part { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() });
            }
        }
        Model { config: read_json(folder(name).join("config.json")), tensors }
    }

    /// The same, with the setting at `path`, whose keys are parted by slashes, changed.
    fn with(mut self, path: &str, value: impl Into<Value>) -> Model {
        let top = if self.config["quantization"].is_object() { "quantization" } else { "quantization_config" };
        *path.split('/').fold(&mut self.config[top], |object, key| &mut object[key]) = value.into();
        self
    }

    fn without(mut self, tensor: &str) -> Model {
        self.tensors.remove(tensor).expect(tensor);
        self
    }

    fn changing(mut self, tensor: &str, change: impl FnOnce(&mut Part)) -> Model {
        change(self.tensors.get_mut(tensor).expect(tensor));
        self
    }

    fn save(&self) -> TempDir {
        let folder = TempDir::new().unwrap();
        let views = self
            .tensors
            .iter()
            .map(|(name, Part { dtype, shape, bytes })| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
        fs::write(folder.path().join("model.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
        if !self.config.is_null() {
            fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        }
        folder
    }

    fn read(&self, layer: &str) -> Result<Vec<f32>> {
        Checkpoint::open(self.save())?.tensor(&format!("{layer}.weight"))?.to_f32()
    }
}
