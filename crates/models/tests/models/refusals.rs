//! Models that cannot run are refused before any weight is read.

use crate::{Outcome, Suite, assert_refused, fixture};
use kukri::formats::checkpoint::{Checkpoint, Metadata, NewTensor, Value, write_gguf};
use kukri::{DType, Device, Format};
use kukri_models::{Model, Options, Source};
use serde_json::json;
use std::fs;
use tempfile::NamedTempFile;

pub fn register(suite: &mut Suite) {
    suite.add("bad_settings_are_named", || {
        for (key, value, phrase) in [
            ("model_type", json!("gemma3"), "llama.cpp backend"),
            ("model_type", json!("qwen3"), "lacks the tensor \"model.layers.0.self_attn.q_norm.weight\""),
            ("hidden_act", json!("gelu"), "the activation \"gelu\""),
            ("hidden_size", json!(null), "hidden_size is missing"),
            ("hidden_size", json!(64), "has shape [64, 32]"),
            ("num_hidden_layers", json!(3), "lacks the tensor \"model.layers.2."),
            ("num_hidden_layers", json!(u64::MAX), "num_hidden_layers is not a count"),
            ("num_attention_heads", json!(0), "num_attention_heads is missing"),
            ("num_key_value_heads", json!(3), "3 KV heads do not divide 2"),
            ("head_dim", json!(16), "heads of 16"),
            ("rms_norm_eps", json!("small"), "rms_norm_eps is not a positive number"),
            ("rope_scaling", json!({"type": "longrope"}), "the RoPE scaling \"longrope\""),
        ] {
            assert_refused(edited_folder(|config| config[key] = value)?, phrase);
        }
        Ok(())
    });
    suite.add("the_settings_of_transformers_4_read_the_same", || {
        let old = edited_folder(|config| {
            config["rope_scaling"] = config["rope_parameters"].take();
            config["rope_theta"] = config["rope_scaling"]["rope_theta"].take();
        })??;
        assert_eq!(old.config(), Source::open(fixture("llama"))?.config());
        Ok(())
    });
    suite.add("a_gguf_file_has_its_tensors_and_no_others", || {
        let without = edited_gguf(|_, tensors| tensors.retain(|tensor| tensor.name != "blk.1.attn_v.weight"))?;
        assert_refused(Source::open(without.path()), "lacks the tensor \"blk.1.attn_v.weight\"");
        let scale = NewTensor { name: "blk.0.ffn_up.scale".into(), shape: vec![1], format: Format::Dense(DType::F32) };
        assert_refused(Source::open(edited_gguf(|_, tensors| tensors.push(scale))?.path()), "the extra tensor");
        Ok(())
    });
    suite.add("a_missing_tokenizer", || {
        assert_refused(Source::open(fixture("llama"))?.tokenizer(), "has no tokenizer");
        assert_refused(Source::open(fixture("llama.gguf"))?.tokenizer(), "has no tokenizer");
        Ok(())
    });
    suite.add("options_that_the_model_cannot_have", || {
        let refused = |source: &Source, options, phrase| assert_refused(source.check(&Device::cpu(), &options), phrase);
        let (dense, usual) = (Source::open(fixture("llama"))?, Options::with_context(8));
        refused(&dense, Options::with_context(129), "at most 128 tokens");
        refused(&dense, Options { keys: Format::Q4_K, ..usual }, "cannot be q4_k");
        refused(&dense, Options { quantize: Some("iq2_s".parse()?), ..usual }, "no quantizer for iq2_s");
        let quantized = Source::open(crate::synth::small("llama-3.2-1b", "q8_0")?.path())?;
        refused(&quantized, Options { quantize: Some("q4_0".parse()?), ..usual }, "already q8_0");
        Ok(())
    });
    suite.add_for_each_device("a_model_too_large_for_the_device", |device| {
        // A thousand tiny layers, whose cache takes four terabytes.
        let file = edited_gguf(|metadata, tensors| {
            metadata.insert("llama.context_length".into(), Value::Unsigned(1 << 24));
            metadata.insert("llama.block_count".into(), Value::Unsigned(1000));
            let layer: Vec<_> = tensors.iter().filter(|tensor| tensor.name.starts_with("blk.0.")).cloned().collect();
            let renamed = |index, old: &NewTensor| NewTensor {
                name: old.name.replace(".0.", &format!(".{index}.")),
                ..old.clone()
            };
            tensors.extend((2..1000).flat_map(|index| layer.iter().map(move |tensor| renamed(index, tensor))));
        })?;
        let loading = |_, _| panic!("a weight was read");
        assert_refused(
            Model::load(&Source::open(file.path())?, device, &Options::with_context(1 << 24), loading),
            "MiB free",
        );
        Ok(())
    });
}

fn edited_folder(edit: impl FnOnce(&mut serde_json::Value)) -> Outcome<kukri_models::Result<Source>> {
    let (folder, mut config) =
        (tempfile::tempdir()?, serde_json::from_slice(&fs::read(fixture("llama/config.json"))?)?);
    edit(&mut config);
    fs::write(folder.path().join("config.json"), config.to_string())?;
    fs::copy(fixture("llama/model.safetensors"), folder.path().join("model.safetensors"))?;
    Ok(Source::open(folder.path()))
}

/// With zeros for weights.
fn edited_gguf(edit: impl FnOnce(&mut Metadata, &mut Vec<NewTensor>)) -> Outcome<NamedTempFile> {
    let (original, file) = (Checkpoint::open(fixture("llama.gguf"))?, NamedTempFile::new()?);
    let (mut metadata, mut tensors) = (original.metadata().clone(), Vec::new());
    for tensor in original.tensors() {
        tensors.push(NewTensor { name: tensor.name().into(), shape: tensor.shape().into(), format: tensor.format()? });
    }
    edit(&mut metadata, &mut tensors);
    write_gguf(file.path(), &metadata, &tensors, |_, bytes| bytes.fill(0))?;
    Ok(file)
}
