//! Safetensors files and folders.

use crate::{assert_refused, gguf::open_bytes};
use kukri_formats::checkpoint::Value;
use kukri_formats::{Checkpoint, DType, Format, Matrix, Result};
use safetensors::{Dtype, tensor::TensorView};
use std::fs;
use tempfile::TempDir;

fn ramp() -> Vec<f32> {
    (0..64u8).map(f32::from).collect()
}

/// A file in which each named tensor is [`ramp`], as 2 x 32 bf16.
pub fn file_of(names: &[&str]) -> Vec<u8> {
    let mut data = [0; 128];
    data.chunks_mut(2).zip(ramp()).for_each(|(bytes, value)| DType::Bf16.write(value, bytes));
    let tensors = names.iter().map(|name| (name, TensorView::new(Dtype::BF16, vec![2, 32], &data).unwrap()));
    safetensors::serialize(tensors, Some([("format".into(), "pt".into())].into())).unwrap()
}

fn open_folder(files: &[(&str, &[u8])]) -> Result<Vec<String>> {
    let folder = TempDir::new().unwrap();
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    Ok(Checkpoint::open(&folder)?.tensors().map(|tensor| tensor.name().to_owned()).collect())
}

#[test]
fn a_dense_tensor_is_read_and_quantized() -> Result<()> {
    let file = open_bytes(&file_of(&["w"]))?;
    assert_eq!(file.metadata()["format"], Value::Text("pt".into()));
    assert_eq!(file.tensor("w")?.to_f32()?, ramp());
    assert_eq!(file.tensor("w")?.quantize(Format::Q8_0)?, Matrix::quantize(Format::Q8_0, 2, 32, &ramp())?);
    Ok(())
}

#[test]
fn a_folder_without_an_index_is_all_its_files() -> Result<()> {
    let (a, b) = (file_of(&["a"]), file_of(&["b", "c"]));
    let files = [("1.safetensors", &a[..]), ("2.safetensors", &b), ("._1.safetensors", b"\0"), ("config.json", b"{}")];
    assert_eq!(open_folder(&files)?, ["a", "b", "c"]);
    assert_refused(open_folder(&[("1.safetensors", &a), ("2.safetensors", &a)]), &["\"a\" occurs twice"]);
    Ok(())
}

#[test]
fn an_index_chooses_the_shards() -> Result<()> {
    let (a, b, both) = (file_of(&["a"]), file_of(&["b"]), file_of(&["a", "b"]));
    let with_index = |text: &str| {
        let index = ("model.safetensors.index.json", text.as_bytes());
        open_folder(&[index, ("1.safetensors", &a), ("2.safetensors", &b), ("consolidated.safetensors", &both)])
    };
    let index = |second| format!("\u{feff}{{\r\n\"weight_map\": {{\"a\": \"1.safetensors\", \"b\": \"{second}\"}}}}");
    assert_eq!(with_index(&index("2.safetensors"))?, ["a", "b"]);
    assert_refused(with_index(&index("3.safetensors")), &["3.safetensors", "missing"]);
    assert_refused(with_index(&index("../2.safetensors")), &["not a file name"]);
    assert_refused(with_index("{"), &["index.json", "damaged"]);
    assert_refused(with_index(r#"{"weight_map": {}}"#), &["no weight_map"]);
    Ok(())
}
