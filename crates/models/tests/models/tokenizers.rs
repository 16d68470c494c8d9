//! Tokens against those of the libraries that trained the tokenizers.

use crate::{Outcome, Suite, assert_refused, fixture};
use kukri_models::Tokenizer;
use serde_json::Value;
use std::fs;

pub fn register(suite: &mut Suite) {
    for name in ["llama-bpe", "qwen2", "smollm", "sentencepiece"] {
        suite.add(format!("{name}_from_gguf"), move || {
            check(&Tokenizer::open(fixture(&format!("tokenizers/{name}.gguf")))?, name)
        });
    }
    suite.add("llama-bpe_from_a_folder", || {
        let folder = tempfile::tempdir()?;
        for file in fs::read_dir(fixture("tokenizers/hub"))? {
            // As an editor on Windows saves them.
            let path = file?.path();
            let text = format!("\u{feff}{}", fs::read_to_string(&path)?.replace('\n', "\r\n"));
            fs::write(folder.path().join(path.file_name().ok_or("no name")?), text)?;
        }
        check(&Tokenizer::open(folder.path())?, "llama-bpe")
    });
    suite.add("special_tokens_are_text_in_prose", || {
        let tokenizer = Tokenizer::open(fixture("tokenizers/qwen2.gguf"))?;
        assert!(tokenizer.encode("</s>")? == [1] && tokenizer.is_end(1) && !tokenizer.is_end(0));
        assert!(!tokenizer.encode_prose("</s>")?.contains(&1));
        assert_refused(tokenizer.encode_chat(" "), "say something");
        Ok(())
    });
}

fn check(tokenizer: &Tokenizer, name: &str) -> Outcome {
    let expected: Value = serde_json::from_slice(&fs::read(fixture("tokenizers/expected.json"))?)?;
    let (texts, own): (Vec<String>, _) = (serde_json::from_value(expected["texts"].clone())?, &expected["files"][name]);
    for (index, text) in texts.iter().enumerate() {
        let tokens = tokenizer.encode(text)?;
        assert_eq!(Value::from(tokens.clone()), own["tokens"][index], "{text:?}");
        let mut stream = tokenizer.stream(&[]);
        assert_eq!(&tokens.into_iter().map(|token| stream.push(token)).collect::<Result<String, _>>()?, text);
    }
    let chat = tokenizer.has_chat_template().then(|| tokenizer.encode_chat(&texts[1])).transpose()?;
    assert_eq!(Value::from(chat), own["chat"]);
    Ok(())
}
