//! `kukri bench attention`, run as a user runs it.

use serde_json::{Value, json};
use std::process::{Command, Output};

fn kukri(flags: &str) -> Output {
    let line = format!("bench attention --device cpu --duration 1 --iterations 1 --warmup 0 -o json {flags}");
    Command::new(env!("CARGO_BIN_EXE_kukri")).args(line.split_whitespace()).output().unwrap()
}

/// Some columns of the table, as a list of lists.
fn bench(flags: &str, names: &str) -> Value {
    let Output { status, stdout, stderr } = kukri(flags);
    assert!(status.success(), "{flags}: {}", String::from_utf8_lossy(&stderr));
    let rows: Vec<Value> = serde_json::from_slice(&stdout).unwrap();
    rows.iter().map(|row| names.split(' ').map(|name| row.get(name).expect(name).clone()).collect::<Value>()).collect()
}

#[test]
fn it_has_its_documented_defaults() {
    let row = bench("", "cache value_cache dtype batch heads kv_heads head_size value_size queries keys mask passed");
    assert_eq!(row, json!([["f16", "f16", "f16", 1, 32, 8, 128, 128, 1, 4096, null, true]]));
    let rows = bench("--queries 16,17 --heads 1 --kv-heads 1 --head-size 40", "queries keys");
    assert_eq!(rows, json!([[16, 4096], [17, 17]]));
}

#[test]
fn lists_sweep() {
    let small = "--heads 2 --kv-heads 1";
    let flags =
        format!("{small} --shapes 3x40 --dtype bf16 --cache q8_0,bf16 --value-cache iq4_nl --head-size 64,192/128");
    let expected = json!([["q8_0", 64, 64], ["q8_0", 192, 128], ["bf16", 64, 64], ["bf16", 192, 128]]);
    assert_eq!(bench(&flags, "cache head_size value_size"), expected);
    let rows = bench(&format!("{small} --queries 1,20 --keys 9,70 --causal"), "queries keys");
    assert_eq!(rows, json!([[1, 9], [1, 70], [20, 9], [20, 70]]));
}

#[test]
fn only_what_is_seen_counts() {
    // The keys that some query sees, the scores of a head, and the mask's bytes.
    for (flags, settings, [keys, scores, mask_bytes]) in [
        ("", json!([null, null]), [50, 200, 0]),
        ("--causal", json!(["causal", null]), [50, 47 + 48 + 49 + 50, 0]),
        ("--mask --window 10", json!(["dense", 10]), [13, 40, 400]),
    ] {
        let shape = "--shapes 4x50 --batch 2 --heads 3 --kv-heads 1 --head-size 64 --cache q8_0 --dtype f32";
        let row = bench(&format!("{shape} {flags}"), "mask window microseconds gb_per_s tflop_per_s");
        let [microseconds, gb_per_s, tflop_per_s] = [2, 3, 4].map(|i| row[0][i].as_f64().unwrap());
        assert_eq!(json!(row[0].as_array().unwrap()[..2]), settings);
        let bytes = 2 * keys * 2 * 68 + 2 * 3 * 4 * 2 * 256 + mask_bytes;
        assert_eq!((gb_per_s * microseconds * 1e3).round(), f64::from(bytes));
        assert_eq!((tflop_per_s * microseconds * 1e6).round(), f64::from(2 * 3 * scores * 4 * 64));
    }
}

#[test]
fn bad_flags_give_one_line_and_no_table() {
    for (flags, phrase) in [
        ("--head-size 128,100", "no heads of 100"),
        ("--head-size 128/", "write it as 128"),
        ("--cache q4_k --head-size 256", "no cache of q4_k"),
        ("--cache q8_0 --head-size 72", "32"),
        ("--heads 12", "heads that divide"),
        ("--window 0", "--window"),
        ("--causal --mask", "cannot be used with"),
        ("--shapes 1x1073741824", "too little free memory"),
        ("--shapes 1073741824x1073741824 --batch 1073741824", "address space"),
        ("--launch plain", "needs a CUDA device"),
    ] {
        let Output { status, stdout, stderr } = kukri(flags);
        let message = String::from_utf8(stderr).unwrap();
        assert!(matches!(status.code(), Some(1 | 2)) && stdout.is_empty(), "{flags}: {status}: {message}");
        assert!(message.contains(phrase) && message.lines().count() == 1, "{flags}: {message}");
    }
}
