//! A byte-level tokenizer of any size, so that a synthetic model takes text and starts as slowly as a real one.

use crate::{Architecture, Config};
use kukri::formats::checkpoint::{Metadata, Value};

const CONTROLS: [&str; 2] = ["<|begin_of_text|>", "<|end_of_text|>"];
const NORMAL: i64 = 1;
const CONTROL: i64 = 3;

/// The 256 bytes, then every word of small letters after a space from the shortest on, then the controls.
pub fn metadata(config: &Config) -> Metadata {
    let ordinary = config.vocabulary.saturating_sub(CONTROLS.len());
    let (mut tokens, mut merges): (Vec<String>, _) =
        ((0..=u8::MAX).map(|byte| spelling(byte).into()).collect(), Vec::new());
    for stem in [usize::from(b' ')].into_iter().chain(tokens.len()..) {
        for letter in ('a'..='z').take(ordinary.saturating_sub(tokens.len())) {
            merges.push(Value::Text(format!("{} {letter}", tokens[stem])));
            tokens.push(format!("{}{letter}", tokens[stem]));
        }
        if tokens.len() >= ordinary {
            break;
        }
    }
    let types = tokens.iter().map(|_| NORMAL).chain(CONTROLS.map(|_| CONTROL)).map(Value::Signed).collect();
    let keys = [
        ("model", Value::Text("gpt2".into())),
        ("pre", Value::Text(if config.architecture == Architecture::Llama { "llama-bpe" } else { "qwen2" }.into())),
        ("bos_token_id", Value::Unsigned(tokens.len() as u64)),
        ("eos_token_id", Value::Unsigned(tokens.len() as u64 + 1)),
        ("token_type", Value::Array(types)),
        ("tokens", Value::Array(tokens.into_iter().chain(CONTROLS.map(String::from)).map(Value::Text).collect())),
        ("merges", Value::Array(merges)),
    ];
    keys.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)).collect()
}

/// A printable byte stands for itself, and the others take the characters from U+0100 on.
fn spelling(byte: u8) -> char {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let substitute = || char::from_u32(0x100 + (0..byte).filter(|other| !is_printable(other)).count() as u32);
    if is_printable(&byte) { byte.into() } else { substitute().expect("it is a Latin letter") }
}
