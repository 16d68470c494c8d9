//! `kukri bench ops`, run as a user runs it.

use serde_json::{Value, json};
use std::process::{Command, Output};

fn kukri(flags: &str) -> Output {
    let line = format!("bench ops --device cpu --duration 1 --iterations 1 --warmup 0 -o json {flags}");
    Command::new(env!("CARGO_BIN_EXE_kukri")).args(line.split_whitespace()).output().unwrap()
}

fn rows(flags: &str) -> Vec<Value> {
    let Output { status, stdout, stderr } = kukri(flags);
    assert!(status.success(), "{flags}: {}", String::from_utf8_lossy(&stderr));
    serde_json::from_slice(&stdout).unwrap()
}

#[test]
fn every_op_passes_and_those_that_do_not_suit_the_rows_are_left_out() {
    let all = rows("--m 3 --n 128,50 --dtype bf16");
    assert!(all.iter().all(|row| row["passed"] == true && row["error"].as_f64().unwrap() <= 1e-5));
    let names = |n: u64| all.iter().filter(move |row| row["n"] == n).map(|row| row["op"].as_str().unwrap());
    let left_out: Vec<_> = names(128).filter(|name| !names(50).any(|other| other == *name)).collect();
    assert_eq!((names(128).count(), left_out), (35, vec!["rope", "rope-neox", "scatter-q8_0", "scatter-q4_0"]));
}

#[test]
fn it_counts_each_byte_once() {
    let all = rows("--op swiglu,rms-norm,scatter-q8_0,top-k --m 2 --top 5");
    let bytes = |row: &Value| row["gb_per_s"].as_f64().unwrap() * row["microseconds"].as_f64().unwrap() * 1e3;
    let row_bytes = 4096.0 * 4.0;
    let expected = [6.0 * row_bytes, 5.0 * row_bytes, 2.0 * (row_bytes + 128.0 * 34.0), 2.0 * (row_bytes + 20.0)];
    assert_eq!(all.iter().map(|row| bytes(row).round()).collect::<Vec<_>>(), expected);
    assert_eq!(json!([all[0]["n"], all[0]["dtype"], all[0]["top"], all[3]["top"]]), json!([4096, "f32", null, 5]));
}

#[test]
fn bad_flags_get_one_line() {
    let cases = [
        ("--op conv", "possible values"),
        ("--op rope --n 100", "multiple of 128"),
        ("--op rope --n 14 --head-size 7", "cannot turn 7 values"),
        ("--launch plain", "needs a CUDA device"),
        ("--m 1000000000 --n 1000000000", "too little free memory"),
    ];
    for (flags, phrase) in cases {
        let Output { status, stderr, .. } = kukri(flags);
        let message = String::from_utf8(stderr).unwrap();
        assert!(matches!(status.code(), Some(1 | 2)), "{flags}: {status}");
        assert!(message.lines().count() == 1 && message.contains(phrase), "{flags}: {message}");
    }
}
