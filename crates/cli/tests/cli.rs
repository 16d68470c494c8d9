//! The binary, run as a user runs it.

use kukri::Matrix;
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{fs, io};
use tempfile::TempDir;

const QUICK_BENCH: &str = "bench gemm --device cpu --iterations 1 --warmup 0";

/// The command with the words of `line`, and then `path` if there is one.
fn kukri(line: &str, path: Option<&Path>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kukri"));
    command.args(line.split_whitespace()).args(path);
    command
}

/// Standard output and standard error.
fn succeed(line: &str, path: Option<&Path>) -> [String; 2] {
    let Output { status, stdout, stderr } = kukri(line, path).output().unwrap();
    let streams = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(status.success(), "{line}: {}", streams[1]);
    streams
}

fn assert_fails(line: &str, path: Option<&Path>, phrase: &str) {
    let Output { status, stderr, .. } = kukri(line, path).output().unwrap();
    let message = String::from_utf8(stderr).unwrap();
    assert!(matches!(status.code(), Some(1 | 2)), "{line}: {status}: {message}");
    assert!(message.starts_with("error: ") && message.lines().count() == 1, "{line}: {message}");
    assert!(message.contains(phrase), "{line}: {message}");
}

/// Some columns of a table in JSON, as a list of lists.
fn columns(table: &str, names: &str) -> Value {
    let rows: Vec<Value> = serde_json::from_str(table).unwrap();
    rows.iter().map(|row| names.split(' ').map(|name| row.get(name).expect(name).clone()).collect::<Value>()).collect()
}

fn bench(flags: &str, names: &str) -> Value {
    columns(&succeed(&format!("{QUICK_BENCH} -o json {flags}"), None)[0], names)
}

fn write_safetensors(folder: &TempDir, tensors: &[(&str, &[usize])]) -> PathBuf {
    let (mut header, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
    for (name, shape) in tensors {
        let start = data.len();
        data.extend((0..shape.iter().product()).flat_map(|index: usize| (index as f32).sin().to_le_bytes()));
        header[name] = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
    }
    let (header, path) = (header.to_string().into_bytes(), folder.path().join("my model.safetensors"));
    fs::write(&path, [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()).unwrap();
    path
}

/// A file of one tensor named `w`, 64 x 256, of 144-byte blocks; ggml's type 12 is Q4_K.
fn write_gguf(folder: &TempDir, ggml_type: u32) -> PathBuf {
    let [version, axes, ggml_type] = [3, 2, ggml_type].map(u32::to_le_bytes);
    let [zero, one, n, k] = [0, 1, 64, 256].map(u64::to_le_bytes);
    let mut bytes = [&b"GGUF"[..], &version, &one, &zero, &one, b"w", &axes, &k, &n, &ggml_type, &zero].concat();
    bytes.resize(bytes.len().next_multiple_of(32), 0);
    bytes.extend(Matrix::random(kukri::Format::Q4_K, 64, 256, 0).unwrap().bytes());
    let path = folder.path().join("model.gguf");
    fs::write(&path, bytes).unwrap();
    path
}

#[test]
fn devices_ends_with_the_cpu() {
    let devices = columns(&succeed("devices -o json", None)[0], "device compute_capability");
    assert_eq!(devices.as_array().unwrap().last(), Some(&json!(["cpu", null])));
}

#[test]
fn bench_has_its_documented_defaults() {
    let row = bench("", "type g mode m n k dtype out_dtype precision launch passed");
    assert_eq!(row, json!([["int4", 128, 1, 1, 2048, 2048, "bf16", "bf16", "fast", null, true]]));
}

#[test]
fn lists_sweep() {
    let rows = bench("--type Q6_K,int4 --g -1,32 --mode 2 --m=1,17 --n 70 --k 256", "type g m");
    let expected = [("q6_k", None), ("int4", Some(-1)), ("int4", Some(32))];
    let expected: Value = expected.iter().flat_map(|(name, g)| [1, 17].map(|m| json!([name, g, m]))).collect();
    assert_eq!(rows, expected);
}

#[test]
fn every_named_type_runs() {
    let rows = bench("--type all,int4,affine,f16,bf16,f32 --shapes 70x256 --m 3", "type");
    let mut names: Vec<&str> = rows.as_array().unwrap().iter().map(|row| row[0].as_str().unwrap()).collect();
    let mut expected: Vec<String> = kukri::Format::named().map(|format| format.to_string()).collect();
    names.sort_unstable();
    expected.sort_unstable();
    assert_eq!(names, expected);
}

#[test]
fn affine_parameters_and_shapes_sweep() {
    let rows = bench("--type affine --g 32 --bits 3,8 --shift bias --shapes 64x32,70x96", "g bits shift n k");
    let expected: Value =
        [3, 8].iter().flat_map(|bits| [[64, 32], [70, 96]].map(|[n, k]| json!([32, bits, "bias", n, k]))).collect();
    assert_eq!(rows, expected);
}

#[test]
fn stacks_count_only_what_they_read() {
    // The matrices read, and the rows of X and of Y.
    for (flags, settings, [matrices, tokens, outputs]) in [
        ("--m 2 --batch 3", json!([3, null, null, null]), [3, 6, 6]),
        ("--m 1 --experts 9 --used 2", json!([null, 9, 2, null]), [2, 1, 2]),
        ("--m 40 --experts 3 --used 2 --raw", json!([null, 3, 2, true]), [3, 40, 80]),
    ] {
        let names = "batch experts used raw microseconds gb_per_s tflop_per_s";
        let row = bench(&format!("--type q8_0 --n 64 --k 32 {flags}"), names);
        let [microseconds, gb_per_s, tflop_per_s] = [4, 5, 6].map(|i| row[0][i].as_f64().unwrap());
        assert_eq!(json!(row[0].as_array().unwrap()[..4]), settings);
        assert_eq!(
            (gb_per_s * microseconds * 1e3).round(),
            f64::from(matrices * 64 * 34 + tokens * 64 + outputs * 128)
        );
        assert_eq!((tflop_per_s * microseconds * 1e6).round(), f64::from(2 * outputs * 64 * 32));
    }
}

#[test]
fn packing_is_timed_in_the_files_bytes() {
    let [table, _] = succeed("bench pack --device cpu --type q6_k --n 70 --k 512 -o json", None);
    let row = columns(&table, "microseconds gb_per_s passed");
    assert_eq!((row[0][0].as_f64().unwrap() * row[0][1].as_f64().unwrap() * 1e3).round(), f64::from(70 * 2 * 210));
    assert_eq!(row[0][2], true);
}

#[test]
fn a_row_is_consistent_with_its_flags() {
    let flags = "--type q8_0 --m 3 --n 64 --k 32 --dtype F16 --out-dtype f32 --precision exact";
    let line = format!("bench gemm --device cpu -o json --iterations 5000 {flags}");
    let row = columns(&succeed(&line, None)[0], "iterations microseconds gb_per_s tflop_per_s error");
    let [iterations, microseconds, gb_per_s, tflop_per_s, error] = [0, 1, 2, 3, 4].map(|i| row[0][i].as_f64().unwrap());
    assert!(iterations >= 5000.0 && error < 1e-5, "{row}");
    assert_eq!((gb_per_s * microseconds * 1e3).round(), f64::from(64 * 34 + 3 * 32 * 2 + 3 * 64 * 4));
    assert_eq!((tflop_per_s * microseconds * 1e6).round(), f64::from(2 * 3 * 64 * 32));
}

#[test]
fn dense_tensors_are_quantized_on_load_once_for_each_shape() {
    let folder = TempDir::new().unwrap();
    write_safetensors(&folder, &[("a", &[64, 128]), ("b", &[64, 128]), ("narrow", &[64, 96]), ("norm", &[128])]);
    let [table, notes] = succeed(&format!("{QUICK_BENCH} -o json --type int4,q4_0 --weights"), Some(folder.path()));
    assert_eq!(columns(&table, "tensor type"), json!([["a", "int4"], ["a", "q4_0"], ["narrow", "q4_0"]]));
    assert!(notes.lines().count() == 2 && notes.contains("multiple of 128") && notes.contains("\"norm\""), "{notes}");

    let [table, _] = succeed(&format!("{QUICK_BENCH} -o json --tensor b --weights"), Some(folder.path()));
    assert_eq!(columns(&table, "tensor n k"), json!([["b", 64, 128]]));
    assert_fails(&format!("{QUICK_BENCH} --tensor norm --weights"), Some(folder.path()), "two axes");
    assert_fails(&format!("{QUICK_BENCH} --tensor c --weights"), Some(folder.path()), "no tensor \"c\"");
}

#[test]
fn dense_tensors_run_as_they_are_and_stacks_as_batches_or_experts() {
    let folder = TempDir::new().unwrap();
    write_safetensors(&folder, &[("a", &[64, 256]), ("stack", &[3, 64, 256])]);
    let run = |flags| succeed(&format!("{QUICK_BENCH} -o json {flags} --weights"), Some(folder.path()));
    let [table, notes] = run("--type f32,iq2_s");
    assert_eq!(columns(&table, "tensor type batch"), json!([["a", "f32", null], ["stack", "f32", 3]]));
    assert!(notes.lines().count() == 2 && notes.contains("iq2_s"), "{notes}");
    let [table, _] = run("--type q8_0 --tensor stack --used 2");
    assert_eq!(columns(&table, "type experts used"), json!([["q8_0", 3, 2]]));
}

#[test]
fn quantized_tensors_run_as_they_are_stored() {
    let folder = TempDir::new().unwrap();
    let path = write_gguf(&folder, 12);
    let [table, _] = succeed(&format!("{QUICK_BENCH} -o json --weights"), Some(&path));
    assert_eq!(columns(&table, "tensor type n k passed"), json!([["w", "q4_k", 64, 256, true]]));
    assert_fails(&format!("{QUICK_BENCH} --type q8_0 --tensor w --weights"), Some(&path), "never requantized");
}

#[test]
fn a_row_outside_its_bound_is_printed_and_fails() {
    let folder = TempDir::new().unwrap();
    let path = write_gguf(&folder, 12);
    let mut bytes = fs::read(&path).unwrap();
    let last_block = bytes.len() - 144;
    bytes[last_block..][..2].fill(0xff);
    fs::write(&path, bytes).unwrap();
    let line = format!("{QUICK_BENCH} -o json --weights");
    assert_fails(&line, Some(&path), "above the bound");
    let table = String::from_utf8(kukri(&line, Some(&path)).output().unwrap().stdout).unwrap();
    assert_eq!(columns(&table, "passed"), json!([[false]]));
}

#[test]
fn an_unsupported_type_is_listed_but_not_run() {
    let folder = TempDir::new().unwrap();
    let path = write_gguf(&folder, 15);
    fs::write(&path, [fs::read(&path).unwrap(), vec![0; 64 * (292 - 144)]].concat()).unwrap();
    assert_eq!(
        succeed("inspect -o csv", Some(&path))[0],
        "tensor,type,shape,bytes,supported\nw,q8_k,\"[64,256]\",18688,false\n"
    );
    assert_fails(&format!("{QUICK_BENCH} --tensor w --weights"), Some(&path), "is q8_k");
}

#[test]
fn names_stay_inert() {
    let folder = TempDir::new().unwrap();
    let name = "=1|`<b>\u{1b}[2J\n\u{9b}\u{202e}";
    let path = write_safetensors(&folder, &[(name, &[2])]);
    let [markdown, csv, json] =
        ["md", "csv", "json"].map(|form| succeed(&format!("inspect -o {form}"), Some(&path))[0].clone());
    assert!(markdown.contains(r"| `=1\u{7c}\u{60}<b>\u{1b}[2J\n\u{9b}\u{202e}` |"), "{markdown}");
    assert!(csv.contains(r"'=1|`<b>\u{1b}[2J\n\u{9b}\u{202e},f32"), "{csv}");
    assert!(json.is_ascii() && columns(&json, "tensor") == json!([[name]]), "{json}");
}

#[test]
fn inspect_lists_metadata() {
    let folder = TempDir::new().unwrap();
    let [table, _] = succeed("inspect --metadata", Some(&write_safetensors(&folder, &[])));
    assert_eq!(table, "| key      | value |\n| -------- | ----- |\n| `format` | `pt`  |\n");
}

#[test]
fn mistakes_are_one_line_each() {
    for (flags, phrase) in [
        ("--type q9", "q4_0, q4_1"),
        ("--k 100", "multiple of 128"),
        ("--m 0", "--m"),
        ("--g 48", "32, 64, 128"),
        ("--launch plain", "CUDA"),
        ("--kernels mma", "CUDA"),
        ("--type affine --bits 7", "2, 3, 4, 5, 6, 8"),
        ("--shapes 64", "4096x14336"),
        ("--experts 4", "--used"),
        ("--used 4", "--experts"),
        ("--experts 4 --used 5", "lower --used"),
        ("--batch 2 --experts 4 --used 1", "cannot be used with"),
        ("--batch 1073741824 --n 1073741824", "memory"),
        ("--preset llama --n 64", "cannot be used with"),
        ("--tensor w", "--weights"),
        ("--n 1073741824 --k 1073741824", "memory"),
        ("--m 1073741824 --n 1 --k 65536", "memory"),
        ("--weights missing.gguf", "check the path"),
    ] {
        assert_fails(&format!("{QUICK_BENCH} {flags}"), None, phrase);
    }
    let folder = TempDir::new().unwrap();
    assert_fails("inspect", Some(&write_gguf(&folder, 99)), "type 99");
    assert_fails("inspect", Some(&write_gguf(&folder, 14)), "truncated");
}

#[test]
fn a_closed_pipe_is_no_error() {
    let folder = TempDir::new().unwrap();
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let output = kukri("inspect", Some(&write_gguf(&folder, 12))).stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
