//! The tests' GPTQ, AWQ, compressed-tensors and MLX folders, with other settings, shapes, types and values.
//!
//! Changed bytes would seldom get past the container's own checks, so the edits keep it whole.

#![no_main]

use arbitrary::Arbitrary;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

const DTYPES: [Dtype; 7] = [Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::I32, Dtype::U32, Dtype::I64, Dtype::U8];
const MOST_BYTES: usize = 1 << 16;

#[derive(Clone, Default)]
struct Folder {
    /// With its file's name.
    settings: (String, Value),
    tensors: Vec<Tensor>,
}

#[derive(Clone)]
struct Tensor {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

/// Each starts with the number of the setting or of the tensor.
#[derive(Arbitrary, Debug)]
enum Edit {
    Number(u8, i64),
    Text(u8, String),
    Flag(u8, Option<bool>),
    /// From another folder's settings.
    Borrow(u8, u8, u8),
    Insert(u8, String, i16),
    Shape(u8, Vec<u8>),
    Side(u8, u8, usize),
    Type(u8, u8),
    Word(u8, u16, [u8; 4]),
    Suffix(u8, String),
    Remove(u8),
}

static FOLDERS: LazyLock<Vec<Folder>> = LazyLock::new(|| {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../crates/formats/tests/fixtures/checkpoints");
    entries(&fixtures).iter().filter(|path| path.is_dir()).map(|path| Folder::read(path)).collect()
});

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    paths
}

/// The JSON pointers of a value and of all within it.
fn pointers(value: &Value, own: String) -> Vec<String> {
    let below = |key: String, value| pointers(value, format!("{own}/{}", key.replace('~', "~0").replace('/', "~1")));
    let within: Vec<String> = match value {
        Value::Object(map) => map.iter().flat_map(|(key, value)| below(key.clone(), value)).collect(),
        Value::Array(list) => list.iter().enumerate().flat_map(|(at, value)| below(at.to_string(), value)).collect(),
        _ => Vec::new(),
    };
    [within, vec![own]].concat()
}

impl Folder {
    fn read(path: &Path) -> Folder {
        let mut folder = Folder::default();
        for file in entries(path) {
            let (name, bytes) = (file.file_name().unwrap().to_str().unwrap(), fs::read(&file).unwrap());
            if name.ends_with("config.json") {
                folder.settings = (name.to_owned(), serde_json::from_slice(&bytes).unwrap());
            }
            for (name, view) in SafeTensors::deserialize(&bytes).iter().flat_map(SafeTensors::tensors) {
                let (dtype, shape, bytes) = (view.dtype(), view.shape().to_vec(), view.data().to_vec());
                folder.tensors.push(Tensor { name, dtype, shape, bytes });
            }
        }
        folder.tensors.sort_by_key(|tensor| tensor.name.clone());
        folder
    }

    fn numbered(index: u8) -> Folder {
        FOLDERS[usize::from(index) % FOLDERS.len()].clone()
    }

    fn setting(&mut self, index: u8) -> &mut Value {
        let all = pointers(&self.settings.1, String::new());
        self.settings.1.pointer_mut(&all[usize::from(index) % all.len()]).unwrap()
    }

    fn tensor(&mut self, index: u8) -> &mut Tensor {
        let count = self.tensors.len();
        &mut self.tensors[usize::from(index) % count]
    }

    fn apply(&mut self, edit: Edit) -> Option<()> {
        match edit {
            Edit::Number(at, number) => *self.setting(at) = number.into(),
            Edit::Text(at, text) => *self.setting(at) = text.into(),
            Edit::Flag(at, flag) => *self.setting(at) = flag.into(),
            Edit::Borrow(at, folder, from) => *self.setting(at) = Folder::numbered(folder).setting(from).take(),
            Edit::Insert(at, key, number) => drop(self.setting(at).as_object_mut()?.insert(key, number.into())),
            Edit::Shape(at, shape) => self.tensor(at).shape = shape.into_iter().map(usize::from).collect(),
            Edit::Side(at, axis, len) => *self.tensor(at).shape.get_mut(usize::from(axis % 3))? = len,
            Edit::Type(at, dtype) => self.tensor(at).dtype = DTYPES[usize::from(dtype) % DTYPES.len()],
            Edit::Word(at, place, word) => *self.tensor(at).bytes.as_chunks_mut().0.get_mut(usize::from(place))? = word,
            Edit::Suffix(at, suffix) => {
                let name = &mut self.tensor(at).name;
                name.replace_range(name.rfind('.')? + 1.., &suffix);
            }
            Edit::Remove(at) => self.tensor(at).name.insert_str(0, "other."),
        }
        Some(())
    }

    /// A tensor that has grown too large, or whose name another has taken, is left out.
    fn write(mut self, path: &Path) -> Option<()> {
        let views = self.tensors.iter_mut().filter_map(|Tensor { name, dtype, shape, bytes }| {
            let len = shape.iter().try_fold(dtype.bitsize() / 8, |len, &side| len.checked_mul(side));
            bytes.resize(len.filter(|&len| len <= MOST_BYTES)?, 0);
            Some((name.clone(), TensorView::new(*dtype, shape.clone(), bytes).ok()?))
        });
        fs::write(path.join("model.safetensors"), safetensors::serialize(BTreeMap::from_iter(views), None).ok()?)
            .ok()?;
        fs::write(path.join(self.settings.0), self.settings.1.to_string()).ok()
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Edit>)| {
    let (mut folder, path) = (Folder::numbered(input.0), tempfile::tempdir().expect("there is a temporary folder"));
    for edit in input.1.into_iter().take(16) {
        folder.apply(edit);
    }
    if folder.write(path.path()).is_some() {
        kukri_fuzz::read_everything(path.path());
    }
});
