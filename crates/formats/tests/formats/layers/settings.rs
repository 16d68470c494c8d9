//! Settings, wherever and however people save them.

use super::{Model, assert_reads_as, folder};
use crate::assert_refused;
use kukri_formats::{Checkpoint, Result};
use serde_json::json;
use std::fs;
use tempfile::TempDir;

fn with_files(name: &str, files: &[(&str, &[u8])]) -> TempDir {
    let folder = Model { config: json!(null), ..Model::load(name) }.save();
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

#[test]
fn a_file_finds_the_settings_beside_it() {
    assert_reads_as(folder("awq").join("model.safetensors"), "awq");
}

#[test]
fn config_json_is_read_as_editors_and_python_write_it() {
    let text = "\u{feff}{\r\n\t\"limit\": [NaN, -Infinity],\r\n\t\"quantization_config\": {\"version\": \"GEMM\", \
                \"group_size\": 64.0, \"quant_method\": \"AWQ\", \"bits\": 4, \"backend\": \"autoawq\"}\r\n}\r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &utf16] {
        assert_reads_as(with_files("awq", &[("config.json", bytes)]), "awq");
    }
}

#[test]
fn settings_may_be_nested_or_in_a_file_of_their_own() {
    let nested = json!({"text_config": Model::load("awq").config}).to_string();
    assert_reads_as(with_files("awq", &[("config.json", nested.as_bytes())]), "awq");
    let early_awq = br#"{"w_bit": 4, "q_group_size": 64, "zero_point": true, "version": "GEMM"}"#;
    assert_reads_as(with_files("awq", &[("config.json", b"{}"), ("quant_config.json", early_awq)]), "awq");

    let own = ("quantize_config.json", &br#"{"bits": 4, "group_size": 128, "checkpoint_format": "gptq_v2"}"#[..]);
    assert_reads_as(with_files("gptq_v2", &[own]), "gptq_v2");
    let silent = br#"{"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}"#;
    assert_reads_as(with_files("gptq_v2", &[own, ("config.json", silent)]), "gptq_v2");
}

#[test]
fn missing_or_unusable_settings_refuse_only_the_quantized_layers() -> Result<()> {
    let both = br#"{"bits": 4, "group_size": 128, "format": "gptq", "checkpoint_format": "gptq_v2"}"#;
    for (file, text, phrase) in [
        ("README.md", &b""[..], "no file says how"),
        ("config.json", b"{}", "no file says how"),
        ("config.json", b"{\n\"a\": 1,}", "config.json: trailing comma at line 2"),
        ("config.json", b"", "config.json: EOF"),
        ("config.json", &[b'['; 100_000], "recursion limit"),
        ("quantize_config.json", br#"{"bits": "four", "group_size": 128}"#, "bits should be"),
        ("quantize_config.json", br#"{"bits": 4, "group_size": 0}"#, "group_size should be"),
        ("quantize_config.json", both, "both as gptq and as gptq_v2"),
    ] {
        let checkpoint = Checkpoint::open(with_files("gptq_v1", &[(file, text)]))?;
        assert_refused(checkpoint.tensor("bits4.weight"), &["\"bits4.weight\"", phrase]);
        assert_eq!(checkpoint.tensor("dense.weight")?.to_f32()?, [1.0; 64]);
    }
    Ok(())
}

#[test]
fn an_mlx_layer_without_its_entry_is_told_by_its_shapes_and_the_models_sizes() -> Result<()> {
    let model = Model::load("mlx");
    for layer in ["bits3", "bits5", "bits8"] {
        assert_eq!(model.clone().with(layer, ()).read(layer)?, model.read(layer)?, "{layer}");
    }
    assert_refused(model.clone().with("bits6", ()).read("bits6"), &["more than one width"]);
    // The defaults are then no guide, and only the wrong choice of K is one of the model's sizes.
    assert_refused(model.clone().with("mode", "mxfp4").read("experts"), &["more than one width"]);
    // 8 bits in groups of 64, or 4 in groups of 128.
    let mut model = model.with("bits8", ());
    model.config["intermediate_size"] = 256.into();
    assert_refused(model.read("bits8"), &["more than one width", "config.json"]);
    Ok(())
}
