//! `kukri blas` and `kukri roofline`, run as a user runs them.

use serde_json::{Value, json};
use std::process::{Command, Output};

fn kukri(line: &str) -> Output {
    let line = format!("{line} --device cpu --duration 1 --iterations 1 --warmup 0 -o json");
    Command::new(env!("CARGO_BIN_EXE_kukri")).args(line.split_whitespace()).output().unwrap()
}

fn rows(line: &str) -> Vec<Value> {
    let Output { status, stdout, stderr } = kukri(line);
    assert!(status.success(), "{line}: {}", String::from_utf8_lossy(&stderr));
    serde_json::from_slice(&stdout).unwrap()
}

#[test]
fn each_level_passes_and_counts_each_byte_once() {
    let cases = [
        ("axpy 1000 -2.5", 2.0 / 12.0, 8),
        ("dot 600000 --fp16", 1.2e6 / 2_400_004.0, 1),
        ("gemv 5 70 --transpose --batch 3", 700.0 / (4.0 * 425.0), 8),
        ("gemm 20 30 40 --bf16 --transpose", 48_000.0 / (2.0 * 2600.0), 8),
    ];
    for (line, intensity, shown) in cases {
        let [row] = &rows(&format!("blas {line}"))[..] else { panic!("{line}: not one row") };
        assert!(row["passed"] == true && row["wall_microseconds"].as_f64() > Some(0.0), "{row}");
        assert!((row["flop_per_byte"].as_f64().unwrap() / intensity - 1.0).abs() < 1e-9, "{row}");
        assert_eq!(row["first_values"].as_array().unwrap().len(), shown);
    }
}

#[test]
fn lists_pair_up_and_types_add_rows() {
    let all = rows("blas gemm 8,16 24 32,40 --batch 1,2 --fp32 --fp16 --naive");
    let seen = all.iter().map(|row| json!([row["shape"], row["batch"], row["dtype"], row["naive_shape"]]));
    let expected = ["f32", "f16"]
        .map(|dtype| [json!(["8x24x32", 1, dtype, "8x24x32"]), json!(["16x24x40", 2, dtype, "16x24x40"])]);
    assert_eq!(Vec::from_iter(seen), expected.concat());
}

#[test]
fn the_roofline_has_its_ceilings_and_plots_every_point() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("roof.svg");
    let (all, svg) = (rows(&format!("roofline --plot {}", path.display())), std::fs::read_to_string(&path).unwrap());
    let names = Vec::from_iter(all.iter().map(|row| row["name"].as_str().unwrap()));
    let kinds = Vec::from_iter(names.iter().filter_map(|name| name.split(' ').next()));
    assert_eq!(kinds, ["memory", "f32", "int8", "q4_k", "q4_k", "q4_k", "axpy", "dot", "gemv", "gemm"]);
    assert!(names[1..].iter().all(|name| svg.contains(name)) && svg.trim_end().ends_with("</svg>"), "{svg}");
}

#[test]
fn bad_flags_get_one_line() {
    let cases = [
        ("blas dot 0", "give a size from 1"),
        ("blas axpy 10 nan", "finite"),
        ("blas gemm 4 4", "<K>"),
        ("blas gemv 1,2 1,2,3", "differ in length"),
        ("blas gemm 1000000000 1000000000 1000000000 --batch 1000000000", "too little free memory"),
        ("roofline --plot roof.png", ".svg"),
    ];
    for (line, phrase) in cases {
        let Output { status, stderr, .. } = kukri(line);
        let message = String::from_utf8(stderr).unwrap();
        assert!(matches!(status.code(), Some(1 | 2)), "{line}: {status}");
        assert!(message.lines().count() == 1 && message.contains(phrase), "{line}: {message}");
    }
}
