//! The binary, on checkpoints that their own libraries wrote.

use serde_json::{Value, json};
use std::path::Path;
use std::process::{Command, Output};

/// Exact products have the tightest bound, and layers of a few rows are too small to average out rounding.
const QUICK_BENCH: &str =
    "bench gemm --device cpu --iterations 1 --warmup 0 --m 1,17 --precision exact --dtype f32 -o json";

/// Whether the command succeeded, its table, and its standard error.
fn kukri(line: &str, checkpoint: &str) -> (bool, Vec<Value>, String) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../formats/tests/fixtures/checkpoints").join(checkpoint);
    let mut command = Command::new(env!("CARGO_BIN_EXE_kukri"));
    let Output { status, stdout, stderr } = command.args(line.split_whitespace()).arg(path).output().unwrap();
    (status.success(), serde_json::from_slice(&stdout).unwrap_or_default(), String::from_utf8(stderr).unwrap())
}

#[test]
fn inspect_shows_a_layer_as_one_tensor() {
    let (succeeded, rows, notes) = kukri("inspect -o json", "awq");
    assert!(succeeded && notes.is_empty(), "{notes}");
    let layer = json!({
        "tensor": "two_tiles.weight",
        "type": "affine 4-bit g=64 f16 zero-point",
        "shape": [96, 256],
        "bytes": 96 * 256 / 2 + 96 * 4 / 2 + 96 * 4 * 2,
        "supported": true,
    });
    assert!(rows.len() == 4 && rows.contains(&layer), "{rows:?}");
}

#[test]
fn a_variant_is_listed_with_a_note_but_not_run() {
    let (succeeded, rows, notes) = kukri("inspect -o json", "awq_gemv");
    assert!(succeeded && rows.len() == 3, "{rows:?}");
    assert!(notes.starts_with("note: ") && notes.contains("\"gemv\"") && notes.lines().count() == 1, "{notes}");
    for tensor in ["layer.weight", "layer.qweight"] {
        let (succeeded, _, error) = kukri(&format!("{QUICK_BENCH} --tensor {tensor} --weights"), "awq_gemv");
        assert!(!succeeded && error.starts_with("error: ") && error.contains("\"gemv\""), "{error}");
    }
}

/// The bench checks each product against the f64 reference, and fails if one is out of bounds.
#[test]
fn each_method_multiplies() {
    for checkpoint in ["gptq_v1", "gptq_v2_act_order", "compressed_tensors", "compressed_tensors_padded", "mlx"] {
        let line = format!("{QUICK_BENCH} --tensor bits3.weight --tensor bits4.weight --weights");
        let (succeeded, rows, error) = kukri(&line, checkpoint);
        assert!(succeeded && rows.len() == 4, "{checkpoint}: {error}");
    }
    let (succeeded, rows, error) = kukri(&format!("{QUICK_BENCH} --weights"), "awq/model.safetensors");
    assert!(succeeded && rows.len() == 4, "{error}");
}
