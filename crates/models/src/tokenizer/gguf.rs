//! The tokenizer in a GGUF file's metadata: byte-level BPE, or SentencePiece's BPE.

use super::{ChatTemplate, Tokenizer, unusable};
use crate::{Error, Result};
use kukri::formats::checkpoint::{Metadata, Value};
use serde_json::{Value as Json, json};
use std::collections::HashMap;

/// The types of tokens that are not made by merges, in `tokenizer.ggml.token_type`.
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;

/// Converters record one end, where a model may have several.
const END_NAMES: [&str; 6] = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "</s>"];

/// The expressions that cut a text into words, as the models' own `tokenizer.json` spell them.
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy)]
struct Keys<'a>(&'a Metadata);

/// A `tokenizer.json` less its tokens, and whether a text starts with a token unless the file says otherwise.
struct Scheme {
    json: Json,
    has_start: bool,
}

pub fn has_tokenizer(metadata: &Metadata) -> bool {
    Keys(metadata).text("model").is_some_and(|model| !matches!(model, "none" | "no_vocab"))
}

pub fn read(metadata: &Metadata) -> Result<Tokenizer> {
    let keys = Keys(metadata);
    let names = keys.list("tokens", Value::as_text)?;
    // Of two tokens with one name, llama.cpp finds the later.
    let ids: HashMap<&str, usize> = names.iter().copied().zip(0..).collect();
    let model = keys.text("model").unwrap_or_default();
    let Scheme { mut json, has_start } = match model {
        "gpt2" => byte_level(keys)?,
        "llama" => sentence_piece(keys, &names, &ids)?,
        other => return Err(Error::Unsupported(format!("the tokenizer {other:?}"))),
    };

    let types = keys.get("token_type").and_then(Value::as_array).unwrap_or_default();
    let added = names.iter().zip(types).enumerate().filter_map(|(id, (name, kind))| {
        let kind = kind.as_u64().filter(|kind| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind) && !name.is_empty())?;
        Some(json!({
            "id": id, "content": name, "special": kind != USER_DEFINED,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }))
    });
    json["version"] = "1.0".into();
    json["added_tokens"] = added.collect();
    json["model"]["vocab"] = ids.iter().map(|(&name, &id)| (name, id)).collect();
    tokenizers::canonicalize_value(&mut json).map_err(unusable)?;
    let inner = tokenizers::from_json(&json.to_string()).map_err(unusable)?;

    let is_sentence_piece = model == "llama";
    let id = |key: &str, usual: Option<u32>| {
        keys.get(key).map_or(usual, |id| id.as_u64()?.try_into().ok()).filter(|&id| (id as usize) < names.len())
    };
    let (start, end) =
        (id("bos_token_id", is_sentence_piece.then_some(1)), id("eos_token_id", is_sentence_piece.then_some(2)));
    let is_control = |&id: &usize| types.get(id).and_then(Value::as_u64) == Some(CONTROL);
    let named_ends = END_NAMES.iter().filter_map(|name| ids.get(name).copied()).filter(is_control).map(|id| id as u32);
    let name = |id: Option<u32>| id.map_or("", |id| names[id as usize]).to_owned();
    let source = metadata.get("tokenizer.chat_template").and_then(Value::as_text);
    Ok(Tokenizer {
        inner,
        start: start.filter(|_| keys.flag("add_bos_token").unwrap_or(has_start)),
        ends: [end, id("eot_token_id", None), id("eom_token_id", None)]
            .into_iter()
            .flatten()
            .chain(named_ends)
            .collect(),
        template: source.map(|source| ChatTemplate { source: source.into(), start: name(start), end: name(end) }),
    })
}

fn byte_level(keys: Keys) -> Result<Scheme> {
    // The families that start a text with a token are also those that take a whole word before they try merges.
    let (splits, is_like_llama3): (&[&str], bool) = match keys.text("pre").unwrap_or("default") {
        "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "pixtral" => (&[LLAMA3], true),
        "tekken" => (&[TEKKEN], true),
        "dbrx" | "smaug-bpe" => (&[LLAMA3], false),
        "qwen2" | "deepseek-r1-qwen" => (&[QWEN2], false),
        "smollm" | "starcoder" | "refact" | "command-r" => (&[r"\p{N}", GPT2], false),
        "gpt-2" | "olmo" | "mpt" => (&[GPT2], false),
        other => return Err(Error::Unsupported(format!("the pre-tokenizer {other:?}"))),
    };
    let split =
        |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let json = json!({
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": Vec::from_iter(splits.iter().map(split).chain([bytes.clone()]))},
        "decoder": bytes,
        "model": {"type": "BPE", "ignore_merges": is_like_llama3, "merges": keys.list("merges", Value::as_text)?},
    });
    Ok(Scheme { json, has_start: is_like_llama3 })
}

/// SentencePiece joins the neighbours that make the token of highest score, so each way to cut a token is a merge.
fn sentence_piece(keys: Keys, names: &[&str], ids: &HashMap<&str, usize>) -> Result<Scheme> {
    let mut ranked: Vec<(&str, f64)> = names.iter().copied().zip(keys.list("scores", Value::as_f64)?).collect();
    ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let cuts = ranked
        .iter()
        .flat_map(|(name, _)| name.char_indices().rev().filter(|&(at, _)| at > 0).map(|(at, _)| name.split_at(at)));
    let merges: Vec<_> = cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)).collect();

    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if keys.flag("add_space_prefix").unwrap_or(true) {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    let json = json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": true, "merges": merges},
    });
    Ok(Scheme { json, has_start: true })
}

impl<'a> Keys<'a> {
    fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(&format!("tokenizer.ggml.{key}"))
    }

    fn text(self, key: &str) -> Option<&'a str> {
        self.get(key)?.as_text()
    }

    fn flag(self, key: &str) -> Option<bool> {
        self.get(key).map(|value| *value == Value::Bool(true))
    }

    fn list<T>(self, key: &str, read: fn(&'a Value) -> Option<T>) -> Result<Vec<T>> {
        let items = self.get(key).and_then(|list| list.as_array()?.iter().map(read).collect());
        items.ok_or_else(|| unusable(format!("tokenizer.ggml.{key} is missing or has the wrong type")))
    }
}
