//! The fixtures come from `fixtures/make.py`.

mod damage;
mod gguf;
mod layers;
mod quantize;
mod safetensors;
mod values;
mod writer;

use kukri_formats::Result;
use proptest::test_runner::{Config, RngSeed};
use std::fmt::Debug;
use std::path::{Path, PathBuf};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn real_weights(name: &str) -> PathBuf {
    Path::new(&std::env::var_os("KUKRI_REAL_WEIGHTS").expect("KUKRI_REAL_WEIGHTS should name a folder")).join(name)
}

/// NaN has no fixed bits, so all its forms count as one.
fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| if value.is_nan() { 0x7fc0_0000 } else { value.to_bits() }).collect()
}

/// FNV-1a over the words.
fn digest(values: &[f32]) -> u64 {
    let step = |digest: u64, word: u32| (digest ^ u64::from(word)).wrapping_mul(0x100_0000_01b3);
    bits(values).into_iter().fold(0xcbf2_9ce4_8422_2325, step)
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() }
}

/// The result is an error of one line that holds each phrase.
#[track_caller]
fn assert_refused(result: Result<impl Debug>, phrases: &[&str]) {
    let message = result.expect_err("it should be refused").to_string();
    assert!(!message.contains(char::is_control), "{message:?}");
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
}
