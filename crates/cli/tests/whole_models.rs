//! The commands that run a model, run as a user runs them.

use kukri_models::synth;
use serde_json::{Value, json};
use std::fs;
use std::process::{Command, Output};
use tempfile::TempDir;

/// A folder with `m.gguf`, a tiny model whose context is 64, and `text`, of 39 tokens with the one that starts it.
fn folder() -> TempDir {
    let (folder, mut config) = (tempfile::tempdir().unwrap(), synth::config("llama-3.2-1b").unwrap());
    config.layers.truncate(1);
    (config.vocabulary, config.width, config.inner_width, config.context) = (300, 64, 64, 64);
    (config.heads, config.kv_heads, config.tied) = (2, 1, false);
    synth::write(&config, "f16".parse().unwrap(), &folder.path().join("m.gguf"), |_, _| ()).unwrap();
    fs::write(folder.path().join("text"), "0123456789012345678901234567890123456!\n").unwrap();
    folder
}

fn kukri(folder: &TempDir, line: &str) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kukri"));
    let Output { status, stdout, stderr } = command.current_dir(folder).args(line.split_whitespace()).output().unwrap();
    (status.code(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
}

/// Standard output and standard error.
fn succeed(folder: &TempDir, line: &str) -> [String; 2] {
    let (status, stdout, stderr) = kukri(folder, &format!("{line} -m m.gguf --device cpu -t 1"));
    assert_eq!(status, Some(0), "{line}: {stderr}");
    [stdout, stderr]
}

fn columns(table: &str, names: &[&str]) -> Value {
    let rows: Vec<Value> = serde_json::from_str(table).unwrap();
    rows.iter().map(|row| names.iter().map(|&name| row[name].clone()).collect::<Value>()).collect()
}

#[test]
fn run_streams_text_and_reports_its_times() {
    let folder = folder();
    let [greedy, log] = succeed(&folder, "run -p -fa -n 6 --quantize q8_0 -ctk q8_0 -ctv=q4_0");
    assert!(greedy.len() > 1 && log.contains("prompt: 4 tokens") && log.contains("decode: 5 tokens"), "{log}");

    let sampled = |seed| succeed(&folder, &format!("run -p hi -n 20 --raw --temp 1 --seed {seed}"))[0].clone();
    assert!(sampled(1) == sampled(1) && sampled(1) != sampled(2));
    assert!(succeed(&folder, "run -p hi -c 5")[1].contains("filled the context of 5"));
}

#[test]
fn perplexity_ends_with_its_figure() {
    let folder = folder();
    let row = columns(&succeed(&folder, "perplexity -f text -c 10 -o json")[0], &["chunks", "predicted", "perplexity"]);
    assert_eq!([&row[0][0], &row[0][1]], [3, 12]);
    let [text, _] = succeed(&folder, "perplexity -f text -c 10");
    assert_eq!(text.lines().last().unwrap(), format!("perplexity: {:.4}", row[0][2].as_f64().unwrap()));
}

#[test]
fn perplexity_is_the_same_for_a_file_saved_on_windows() {
    let (folder, lines) = (folder(), ["The first line of a text,", "and the second,", "and a third."]);
    let figures = [("", "\n"), ("\u{feff}", "\r\n")].map(|(mark, line_break)| {
        std::fs::write(folder.path().join("lines"), [mark, &lines.join(line_break), line_break].concat()).unwrap();
        succeed(&folder, "perplexity -f lines -c 10")[0].clone()
    });
    assert_eq!(figures[0], figures[1]);
}

#[test]
fn bench_model_has_a_row_for_each_test_and_depth() {
    let [table, _] = succeed(&folder(), "bench model -p 8,0 -n 3 -d 0,5 -r 2 -fa 0 -o json");
    assert_eq!(columns(&table, &["n_prompt", "n_gen", "depth"]), json!([[8, 0, 0], [0, 3, 0], [8, 0, 5], [0, 3, 5]]));
    let first = &columns(&table, &["tokens_per_second", "avg_ms"])[0];
    assert!((first[0].as_f64().unwrap() * first[1].as_f64().unwrap() - 8e3).abs() < 1e-6);
}

#[test]
fn verify_bench_has_its_columns_its_plot_and_its_advice() {
    let folder = folder();
    let [text, _] = succeed(&folder, "verify-bench -fa 1 -d 4,9 -nv 1,4 -r 2 --profile --plot curve.svg");
    let names: Vec<_> = text.lines().next().unwrap().split(['|', ' ']).filter(|name| !name.is_empty()).collect();
    assert!(names.starts_with(&["depth", "n_verify", "avg_ms", "t/s"]) && names.contains(&"attention_ms"), "{text}");
    assert!(text.lines().last().unwrap().starts_with("- depth 9, acceptance 90%: draft "), "{text}");
    assert!(fs::read_to_string(folder.path().join("curve.svg")).unwrap().contains("depth 9: the hardware"));

    let [table, _] = succeed(&folder, "verify-bench -d 0 -nv 3,2 -r 1 -o json");
    assert_eq!(columns(&table, &["depth", "n_verify", "products_ms"]), json!([[0, 3, null], [0, 2, null]]));
}

#[test]
fn mistakes_get_one_line_before_anything_is_loaded() {
    let (folder, long) = (folder(), format!("run -m m.gguf -p {}", "7".repeat(64)));
    for (line, phrase) in [
        (long.as_str(), "65 tokens, more than the context of 64"),
        ("run -m m.gguf -p hi --temp -1", "temperature"),
        ("run -m m.gguf -p hi -ctk q6_k", "cannot be q6_k"),
        ("run -m m.gguf -p hi -t 0", "--threads"),
        ("run -m none.gguf -p hi", "check the path"),
        ("perplexity -m m.gguf -f text", "39 tokens fill no window of 512"),
        ("perplexity -m m.gguf -f m.gguf", "not UTF-8"),
        ("bench model -m m.gguf", "at most 64 tokens, not 512"),
        ("bench model -m m.gguf -p 0 -n 0", "nothing to measure"),
        ("verify-bench -m m.gguf -nv 0", "--n-verify"),
        ("verify-bench -m m.gguf -d 0 -nv 1 --plot none/curve.svg", "cannot write"),
        ("synth gpt-5 -o new.gguf", "llama-3.1-8b"),
        ("synth llama-3.2-1b --type f16 -o none/new.gguf", "cannot write"),
    ] {
        let (status, _, message) = kukri(&folder, line);
        assert!(matches!(status, Some(1 | 2)) && message.lines().count() == 1, "{line}: {message}");
        assert!(message.starts_with("error: ") && message.contains(phrase), "{line}: {message}");
    }
}
