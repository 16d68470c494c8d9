//! What we do not read is named, and its file is still listed.

use super::{Model, Part, folder};
use crate::assert_refused;
use kukri_formats::checkpoint::Encoding;
use kukri_formats::{Checkpoint, Result};
use safetensors::Dtype;
use serde_json::{Value, json};

const NOT_READ: &str = "which Kukri does not read";

#[test]
fn the_libraries_other_layouts_are_listed_as_stored_and_refused() -> Result<()> {
    for (name, codes, phrase) in [
        ("awq_gemv", "layer.qweight", "AWQ with version \"gemv\""),
        ("gptq_p", "bits3.qweight", "GPTQ with checkpoint_format \"gptq_p\""),
        ("mlx_mxfp4", "layer.weight", "MLX with mode \"mxfp4\""),
    ] {
        let checkpoint = Checkpoint::open(folder(name))?;
        let mut listed: Vec<_> = checkpoint.tensors().map(|tensor| tensor.name()).collect();
        listed.sort_unstable();
        assert!(listed.iter().eq(Model::load(name).tensors.keys()), "{listed:?}");
        assert_refused(checkpoint.tensor(codes)?.matrix(), &[phrase, NOT_READ]);
        assert_refused(checkpoint.tensor(&codes.replace(".q", ".")).and_then(|tensor| tensor.to_f32()), &[phrase]);
    }
    Ok(())
}

#[test]
fn variants_are_named() {
    let online = json!({"config_groups": {"u": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}});
    let cases: [(&str, &str, Value, &str); 18] = [
        ("gptq_v2", "checkpoint_format", "marlin".into(), "\"marlin\""),
        ("gptq_v2", "format", "bitblas".into(), "\"bitblas\""),
        ("gptq_v2", "is_marlin_format", true.into(), "is_marlin_format"),
        ("gptq_v2", "pack_dtype", "int16".into(), "pack_dtype \"int16\""),
        ("gptq_v2", "rotation", "hadamard".into(), "rotation \"hadamard\""),
        ("gptq_v2", "bits", 5.into(), "5-bit GPTQ"),
        ("gptq_v2", "quant_method", "paroquant\n".into(), "\"paroquant\""),
        ("gptq_v2", "quant_method", "a\u{1b}b".into(), r#""a\u{1b}b""#),
        ("awq", "version", "gemv_fast".into(), "\"gemv_fast\""),
        ("awq", "backend", "llm-awq".into(), "\"llm-awq\""),
        ("awq", "bits", 8.into(), "8-bit AWQ"),
        ("awq", "group_size", 16.into(), "groups of 16"),
        ("compressed_tensors", "format", "marlin-24".into(), "\"marlin-24\""),
        ("compressed_tensors", "config_groups/group_2/input_activations", json!({}), "quantized activations"),
        ("compressed_tensors", "config_groups/group_2/weights/type", "float".into(), "type \"float\""),
        ("compressed_tensors", "config_groups/group_2/weights/strategy", "block".into(), "strategy \"block\""),
        ("compressed_tensors", "sparsity_config/format", "sparse-24-bitmask".into(), "sparse-24-bitmask"),
        ("compressed_tensors", "transform_config", online, "location \"input\""),
    ];
    for (name, path, value, phrase) in cases {
        let layer = if name == "awq" { "two_tiles" } else { "bits4" };
        assert_refused(Model::load(name).with(path, value).read(layer), &[phrase, NOT_READ]);
    }
    assert_refused(Model::load("mlx").with("mode", "other").read("default"), &["mode \"other\""]);
    let one_bit = Model::load("mlx").with("bits2", json!({"bits": 1, "group_size": 64}));
    assert_refused(one_bit.read("bits2"), &["1-bit MLX"]);

    let mut embedding = Model::load("gptq_v2");
    let renamed = |(name, part): (String, Part)| (name.replace("bits4", "model.embed_tokens"), part);
    embedding.tensors = embedding.tensors.into_iter().map(renamed).collect();
    assert_refused(embedding.read("model.embed_tokens"), &["embeddings"]);
}

#[test]
fn other_methods_weights_are_never_taken_for_dense() -> Result<()> {
    let part = |dtype: Dtype| Part { dtype, shape: vec![2, 32], bytes: vec![0; 8 * dtype.bitsize()] };
    let floats = json!({"quant_method": "compressed-tensors", "config_groups": {"a": {"format": "float-quantized"}}});
    for (settings, dtype, scales, phrase) in [
        (json!({"quant_method": "bitsandbytes"}), Dtype::BF16, "layer.weight.absmax", "\"bitsandbytes\""),
        (json!({"quant_method": "fp8"}), Dtype::F8_E4M3, "layer.weight_scale_inv", "\"fp8\""),
        (floats, Dtype::F8_E4M3, "layer.weight_scale", "\"float-quantized\""),
        (json!(null), Dtype::BF16, "layer.weight.absmax", "no file says how"),
        (json!(null), Dtype::I8, "other", "is i8"),
    ] {
        let tensors = [("layer.weight".into(), part(dtype)), (scales.into(), part(Dtype::F32))].into();
        let model = Model { config: json!({"quantization_config": settings}), tensors };
        assert_refused(model.read("layer"), &[phrase]);
        let listed = Checkpoint::open(model.save())?.tensor("layer.weight")?.encoding().clone();
        assert_eq!(listed, Encoding::Unsupported(dtype.to_string().to_lowercase()));
    }
    Ok(())
}

#[test]
fn parts_that_are_missing_or_disagree_are_named() -> Result<()> {
    let (gptq, packed) = (Model::load("gptq_v2_act_order"), Model::load("compressed_tensors_padded"));
    let set_group = |group: u8| move |part: &mut Part| part.bytes[0] = group;
    for (model, layer, phrase) in [
        (gptq.clone().without("bits4.g_idx"), "bits4", "lacks its `g_idx`"),
        (gptq.clone().changing("bits4.g_idx", set_group(2)), "bits4", "names group 2, of 2"),
        (gptq.clone().changing("sorted.g_idx", set_group(1)), "sorted", "groups of 127"),
        (gptq.clone().changing("bits4.scales", |part| part.shape.reverse()), "bits4", "[32, 2], not [2, 32]"),
        (gptq.changing("bits4.qweight", |part| part.dtype = Dtype::F32), "bits4", "holds f32"),
        (packed.clone().without("act_order.weight_g_idx"), "act_order", "lacks its `weight_g_idx`"),
        (packed.clone().without("bits5.weight_zero_point"), "bits5", "lacks its `weight_zero_point`"),
        (packed.changing("bits4.weight_shape", |part| part.bytes[0] = 14), "bits4", "`weight_shape`"),
        (Model::load("awq_gemv").with("version", "gemm"), "layer", "`qzeros` has shape"),
        (Model::load("mlx").with("bits4/bits", 8), "bits4", "16 words are not"),
        (Model::load("mlx").changing("bits2.biases", |part| part.dtype = Dtype::BF16), "bits2", "`biases` holds bf16"),
    ] {
        assert_refused(model.read(layer), &[phrase]);
    }
    let shard = Checkpoint::open(folder("mlx").join("model-00001-of-00002.safetensors"))?;
    assert_refused(shard.tensor("bits2.weight")?.matrix(), &["lacks its `scales`", "folder"]);
    Ok(())
}
