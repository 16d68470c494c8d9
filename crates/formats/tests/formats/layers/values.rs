//! What the layers hold.

use super::{Model, READABLE, assert_reads_as, folder};
use crate::{assert_refused, bits, real_weights};
use kukri_formats::checkpoint::Encoding;
use kukri_formats::{Affine, Bits, Checkpoint, DType, Format, Group, Result, Shift};
use safetensors::Dtype;

#[test]
fn every_layer_has_the_bits_that_its_library_reads() {
    for name in READABLE {
        assert_reads_as(folder(name), name);
    }
}

#[test]
fn a_layer_takes_the_simplest_format_that_holds_it() -> Result<()> {
    use {Bits::*, DType::*, Group::*, Shift::*};
    for (name, layer, bits, group, scales, shift) in [
        ("gptq_v1", "bits3", Three, Of128, F16, Symmetric),
        ("gptq_v1_asymmetric", "bits8", Eight, Of64, F16, ZeroPoint),
        ("gptq_v2_act_order", "row", Three, Row, F16, ZeroPoint),
        ("gptq_v2_act_order", "wide_groups", Two, Of128, F16, ZeroPoint),
        ("gptq_v2_act_order", "short_last_group", Four, Of64, F16, ZeroPoint),
        ("awq", "mid_range", Four, Of64, F16, Symmetric),
        ("compressed_tensors", "wide_groups", Two, Of32, F16, ZeroPoint),
        ("compressed_tensors", "channel", Eight, Row, F32, Symmetric),
        ("mlx", "embed_tokens", Four, Row, Bf16, Bias),
        ("mlx", "bits6", Six, Of32, Bf16, Bias),
    ] {
        let (checkpoint, format) = (Checkpoint::open(folder(name))?, Affine { bits, group, scales, shift });
        let tensor = checkpoint.tensor(&format!("{layer}.weight"))?;
        assert_eq!(*tensor.encoding(), Encoding::Quantized(Format::Affine(format)), "{name} {layer}");
        assert_eq!(tensor.matrix()?.format(), Format::Affine(format));
    }
    Ok(())
}

#[test]
fn a_layer_is_listed_once_and_its_parts_answer_to_their_names() -> Result<()> {
    let checkpoint = Checkpoint::open(folder("awq"))?;
    let mut names: Vec<_> = checkpoint.tensors().map(|tensor| tensor.name()).collect();
    names.sort_unstable();
    assert_eq!(names, ["mid_range.bias", "mid_range.weight", "two_tiles.bias", "two_tiles.weight"]);
    let part = |name| checkpoint.tensor(&format!("two_tiles.{name}")).unwrap();
    assert_eq!((part("qweight").shape(), part("scales").to_f32()?.len()), (&[256, 12][..], 4 * 96));
    let stored: usize = ["qweight", "qzeros", "scales"].map(|name| part(name).bytes().len()).iter().sum();
    assert_eq!(part("weight").stored_len(), stored);
    assert_refused(part("weight").quantize(Format::Q4_0), &["never requantized"]);
    Ok(())
}

#[test]
fn experts_are_one_matrix_and_a_stack() -> Result<()> {
    for name in ["mlx", "compressed_tensors"] {
        let checkpoint = Checkpoint::open(folder(name))?;
        let (matrix, stack) = checkpoint.tensor("experts.weight")?.stacked()?;
        assert_eq!((stack, matrix.rows(), matrix.columns()), (&[3][..], 15, 64));
        assert_refused(checkpoint.tensor("experts.weight")?.matrix(), &["[3, 5, 64]"]);
    }
    Ok(())
}

#[test]
fn one_is_added_to_the_zero_points_of_v1_only() -> Result<()> {
    for (name, stored, other) in [("gptq_v1", 0x77, "gptq_v2"), ("gptq_v2", 0x88, "gptq")] {
        let model = Model::load(name);
        assert!(model.tensors["bits4.qzeros"].bytes.iter().all(|&byte| byte == stored));
        // The first row's first code, and the first scale.
        let code = model.tensors["bits4.qweight"].bytes[0] & 15;
        let scale = DType::F16.read(&model.tensors["bits4.scales"].bytes);
        assert_eq!(model.read("bits4")?[0], (f32::from(code) - 8.0) * scale);
        let mislabelled = model.with("format", other).with("checkpoint_format", other);
        assert_refused(mislabelled.read("bits4"), &["symmetric", "not 8", "checkpoint_format"]);
    }
    Ok(())
}

#[test]
fn each_column_of_a_shuffled_g_idx_has_its_own_scale() -> Result<()> {
    // With codes of 1 and zero points of 0, each weight is its scale.
    let model = Model::load("gptq_v2_act_order")
        .changing("bits4.qweight", |part| part.bytes.fill(0x11))
        .changing("bits4.qzeros", |part| part.bytes.fill(0));
    let (index, scales) = (&model.tensors["bits4.g_idx"].bytes, &model.tensors["bits4.scales"].bytes);
    let scale = |row: usize, column: usize| DType::F16.read(&scales[2 * (usize::from(index[4 * column]) * 32 + row)..]);
    assert_eq!(model.read("bits4")?, (0..32 * 128).map(|at| scale(at / 128, at % 128)).collect::<Vec<_>>());

    let checkpoint = Checkpoint::open(model.save())?;
    assert!(checkpoint.tensor("bits4.weight")?.matrix()?.order().is_some());
    assert!(checkpoint.tensor("sorted.weight")?.matrix()?.order().is_none());
    Ok(())
}

#[test]
fn gptq_without_g_idx_has_consecutive_groups() {
    let model = [2, 3, 4, 8].iter().fold(Model::load("gptq_v1"), |model, n| model.without(&format!("bits{n}.g_idx")));
    assert_reads_as(model.save(), "gptq_v1");
}

#[test]
fn asymmetric_v1_from_another_writer_is_read_unless_a_zero_point_underflowed() -> Result<()> {
    let model = Model::load("gptq_v1_asymmetric");
    assert_refused(model.clone().with("meta", ()).read("bits4"), &["zero points of 0", "GPTQModel 0.9"]);
    let model = model.changing("bits4.qzeros", |part| part.bytes.iter_mut().for_each(|byte| *byte &= 0xee));
    assert_eq!(model.clone().with("meta", ()).read("bits4")?, model.read("bits4")?);
    assert_refused(model.with("meta/quantizer", "gptqmodel:5.0.0").read("bits3"), &["3-bit", "before 7.0"]);
    Ok(())
}

#[test]
fn parts_that_say_nothing_change_nothing() {
    let mut model = Model::load("compressed_tensors");
    for (name, dtype, shape, bytes) in [
        ("symmetric.weight_zero_point", Dtype::I8, vec![67, 1], vec![0; 67]),
        ("bits4.weight_g_idx", Dtype::I32, vec![128], vec![0xff; 512]),
    ] {
        model.tensors.insert(name.into(), super::Part { dtype, shape, bytes });
    }
    assert_reads_as(model.save(), "compressed_tensors");
}

#[test]
#[ignore = "needs KUKRI_REAL_WEIGHTS, a folder with gptq/ and awq/"]
fn published_layers_dequantize_as_their_libraries_do() -> Result<()> {
    for name in ["gptq", "awq"] {
        let values = Checkpoint::open(real_weights(name))?.tensor("layer.weight")?.to_f32()?;
        // A NumPy file of f32 ends with its values.
        let file = std::fs::read(real_weights(name).join("expected.npy")).unwrap();
        let expected: Vec<f32> = file[file.len() - 4 * 256 * 256..].chunks(4).map(|b| DType::F32.read(b)).collect();
        assert!(bits(&values) == bits(&expected), "{name}");
    }
    Ok(())
}
