//! The quantizers and mixes against ggml and llama.cpp. The fixtures come from `fixtures/quantizers/record.py`.

use kukri_formats::{Affine, Checkpoint, DType, Format, Group, Int4, Int4Mode, Matrix, Mix, Result, Shift};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, Instant};

const LEGACY: [Format; 5] = [Format::Q4_0, Format::Q4_1, Format::Q5_0, Format::Q5_1, Format::Q8_0];
const SEARCHED: [Format; 4] = [Format::IQ4_NL, Format::Q4_K, Format::Q5_K, Format::Q6_K];
const RANDOM: [&str; 4] = ["gaussian", "heavy_tailed", "off_centre", "small"];

/// Int4 in groups of 32 has the size and the grid of these types of ggml's.
const INT4: [(Format, Format); 2] = [(int4(Int4Mode::Scaled), Format::Q4_0), (int4(Int4Mode::Affine), Format::Q4_1)];

const fn int4(mode: Int4Mode) -> Format {
    Format::Int4(Int4 { mode, group: Group::Of32, scales: DType::F16 })
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/quantizers").join(name)
}

/// Every format that has a quantizer and a scale.
fn scaled_formats() -> impl Iterator<Item = Format> {
    Format::all().filter(|format| format.has_quantizer() && format.description().scale.is_some())
}

fn round_trip(format: Format, values: &[f32]) -> Result<Vec<f32>> {
    Ok(Matrix::quantize(format, 1, values.len(), values)?.dequantize())
}

/// ‖actual − values‖ / ‖values‖.
fn error(actual: &[f32], values: &[f32]) -> f64 {
    let square = |value: f32| f64::from(value).powi(2);
    let misses: f64 = actual.iter().zip(values).map(|(actual, value)| square(actual - value)).sum();
    (misses / values.iter().copied().map(square).sum::<f64>()).sqrt()
}

/// NaN if any is.
fn worst_miss(actual: &[f32], values: &[f32]) -> f32 {
    actual.iter().zip(values).map(|(actual, value)| (actual - value).abs()).max_by(f32::total_cmp).unwrap()
}

/// Ours with `format`, and ggml's with `peer`.
fn errors(file: &Checkpoint, rows: &str, format: Format, peer: Format) -> Result<[f64; 2]> {
    let (input, theirs) = (file.tensor(rows)?, file.tensor(&format!("{rows}.{peer}"))?);
    let values = input.to_f32()?;
    Ok([input.quantize(format)?.dequantize(), theirs.to_f32()?].map(|actual| error(&actual, &values)))
}

#[test]
fn legacy_types_have_the_bits_of_ggml() -> Result<()> {
    let file = Checkpoint::open(fixture("rows.gguf"))?;
    for rows in RANDOM.into_iter().chain(["edges"]) {
        for format in LEGACY {
            let expected = file.tensor(&format!("{rows}.{format}"))?;
            assert!(file.tensor(rows)?.quantize(format)?.bytes() == expected.bytes(), "{format}, {rows}");
        }
    }
    Ok(())
}

#[test]
fn searches_beat_those_of_ggml() -> Result<()> {
    let file = Checkpoint::open(fixture("rows.gguf"))?;
    for rows in RANDOM {
        for format in SEARCHED {
            let [ours, theirs] = errors(&file, rows, format, format)?;
            assert!(ours < theirs, "{format}, {rows}: {ours} against {theirs}");
        }
    }
    Ok(())
}

#[test]
fn int4_is_as_good_as_ggml_with_the_same_grid() -> Result<()> {
    let file = Checkpoint::open(fixture("rows.gguf"))?;
    for rows in RANDOM {
        // Mode 2 stores the middle of the grid where Q4_1 stores its end, so the two round differently.
        for ((format, peer), slack) in INT4.into_iter().zip([1.0, 1.002]) {
            let [ours, theirs] = errors(&file, rows, format, peer)?;
            assert!(ours <= theirs * slack, "{format:?}, {rows}: {ours} against {theirs}");
        }
    }
    Ok(())
}

#[test]
fn affine_weights_are_within_half_a_step() -> Result<()> {
    let values = Checkpoint::open(fixture("rows.gguf"))?.tensor("off_centre")?.to_f32()?;
    for format in Format::all() {
        let Format::Affine(Affine { bits, group, scales, shift }) = format else { continue };
        let len = if group == Group::Row { values.len() } else { format.description().block_len as usize };
        for (actual, values) in round_trip(format, &values)?.chunks(len).zip(values.chunks(len)) {
            let (low, high) = values.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
            let (peak, codes) = (high.max(-low), (1 << bits as u32) as f32);
            let bound = match shift {
                // The side opposite the peak has one code fewer.
                Shift::Symmetric => (peak / codes).max(high.min(-low) - peak * (1.0 - 2.0 / codes)),
                Shift::ZeroPoint => (high.max(0.0) - low.min(0.0)) / (codes - 1.0) / 2.0,
                Shift::Bias => (high - low) / (codes - 1.0) / 2.0,
            };
            // Rounding the floats moves the grid's ends.
            let rounding = 3.0 * peak * if scales == DType::Bf16 { 2f32.powi(-8) } else { 2f32.powi(-11) };
            let worst = worst_miss(actual, values);
            assert!(worst <= bound + rounding, "{format:?}: {worst} against {bound}");
        }
    }
    Ok(())
}

#[test]
fn dense_weights_are_rounded() -> Result<()> {
    let values = [1.0 + 2f32.powi(-11), 1.0 + 3.0 * 2f32.powi(-8), -65519.0];
    assert_eq!(round_trip(Format::Dense(DType::F16), &values)?, [1.0, values[1], -65504.0]);
    assert_eq!(round_trip(Format::Dense(DType::Bf16), &values)?, [1.0, 1.0 + 2f32.powi(-6), -65536.0]);
    assert_eq!(round_trip(Format::Dense(DType::F32), &values)?, values);
    assert!(round_trip(Format::Dense(DType::F16), &[65520.0]).is_err());
    Ok(())
}

#[test]
fn degenerate_groups_behave() -> Result<()> {
    for format in scaled_formats() {
        assert_eq!(round_trip(format, &[0.0; 256])?, [0.0; 256], "{format:?}");
        for constant in [0.3, -0.3, 6e4, -6e4] {
            let mut alone = [0.0; 256];
            alone[77] = constant;
            for values in [[constant; 256], alone] {
                let worst = worst_miss(&round_trip(format, &values)?, &values);
                // IQ4_NL's level nearest to zero is 1/127 of its largest, and bf16 scales are as coarse.
                assert!(worst < 0.01 * constant.abs(), "{format:?}, {constant}: {worst}");
            }
        }
        for size in [1e-44, 1e-38, 1e-30, 1e-20, 1e-12, 1e-8, 1e-6] {
            let values: Vec<f32> = (0..256).map(|i| size * (i as f32).sin()).collect();
            let actual = round_trip(format, &values)?;
            // Among the last subnormals not even f32 has a scale.
            let is_negligible = actual.iter().all(|weight| weight.abs() < 1e-42);
            assert!(is_negligible || error(&actual, &values) <= 1.0, "{format:?}, {size}: worse than zeros");
        }
    }
    Ok(())
}

#[test]
fn a_bad_value_spoils_its_block_of_a_row_and_fails_a_matrix() -> Result<()> {
    for format in LEGACY.into_iter().chain(SEARCHED).chain([int4(Int4Mode::Affine), Format::Dense(DType::F16)]) {
        let len = format.description().block_len as usize;
        let good: Vec<f32> = (0..3 * len).map(|i| (i as f32).sin()).collect();
        let expected = round_trip(format, &good)?;
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e10, -1e10, 1e19, 1e30, f32::MAX, f32::MIN] {
            let (mut values, mut bytes) = (good.clone(), vec![0xa5; format.row_bytes(3 * len)?]);
            values[len + len / 3] = bad;
            Matrix::quantize_row(format, &values, &mut bytes)?;
            let weights = Matrix::new(format, 1, 3 * len, bytes)?.dequantize();
            for (index, (weight, expected)) in weights.into_iter().zip(&expected).enumerate() {
                let is_right = if index / len == 1 { !weight.is_finite() } else { weight == *expected };
                assert!(is_right, "{format}, {bad}: weight {index} is {weight}");
            }
            assert!(round_trip(format, &values).is_err(), "{format}, {bad}");
        }
    }
    Ok(())
}

#[test]
fn a_row_of_the_wrong_size_is_refused() {
    let refusal = |format, values, bytes| {
        Matrix::quantize_row(format, &vec![0.0; values], &mut vec![0; bytes]).unwrap_err().to_string()
    };
    assert!(refusal(Format::Q4_0, 32, 17).contains("18 bytes, not 17"));
    assert!(refusal(Format::Q4_0, 0, 0).contains("multiple of 32"));
    assert!(refusal(Format::Q2_K, 256, 84).contains("no quantizer for q2_k"));
}

#[test]
fn mixes_choose_as_llama_cpp_does() -> Result<()> {
    let text = std::fs::read_to_string(fixture("mixes.txt")).unwrap().replace('\r', "");
    for paragraph in text.split("\n\n") {
        let (mix, lines) = paragraph.split_once('\n').unwrap();
        for naming in 0..2 {
            let mut tensors = Vec::new();
            for words in lines.lines().map(|line| line.split(' ').collect::<Vec<_>>()) {
                let shape: Vec<usize> = words[2].split('x').map(|len| len.parse().unwrap()).collect();
                for (layer, &name) in words[3..].iter().enumerate() {
                    let expected = (name != "f32").then(|| name.parse::<Format>()).transpose()?;
                    tensors.push((words[naming].replace('#', &layer.to_string()) + ".weight", shape.clone(), expected));
                }
            }
            // As in a safetensors file, where layer 10 comes before layer 2.
            tensors.sort_by(|a, b| a.0.cmp(&b.0));
            let chosen = Mix::from_str(mix)?.formats(tensors.iter().map(|(name, shape, _)| (&name[..], &shape[..])));
            assert_eq!(chosen.len(), tensors.len());
            for ((name, shape, expected), chosen) in tensors.iter().zip(chosen) {
                assert_eq!(chosen, *expected, "{mix}: {name} of {shape:?}");
            }
        }
    }
    Ok(())
}

/// Later versions of llama.cpp do this; the one that made the fixture fails.
#[test]
fn rows_that_are_no_multiple_of_32_become_f16() -> Result<()> {
    for mix in ["q4_k_m", "q4_0", "q8_0", "int4"] {
        let tensors = ["output.weight", "blk.0.attn_q.weight"].map(|name| (name, &[8, 200][..]));
        assert_eq!(Mix::from_str(mix)?.formats(tensors), [Some(Format::Dense(DType::F16)); 2], "{mix}");
    }
    Ok(())
}

#[test]
fn int4_falls_back_to_smaller_groups() -> Result<()> {
    let tensors = [("a.weight", &[8, 256][..]), ("b.weight", &[8, 576]), ("b.bias", &[8, 576]), ("c.weight", &[])];
    let expected = [Some(Format::Int4(Int4::default())), Some(int4(Int4Mode::Scaled)), None, None];
    assert_eq!(Mix::from_str("int4")?.formats(tensors), expected);
    Ok(())
}

#[test]
fn mixes_parse_from_what_they_display() -> Result<()> {
    for name in Format::named().map(|format| format.to_string()).chain(["q4_k_m".into()]) {
        assert_eq!(Mix::from_str(&name.to_uppercase())?.to_string(), name);
    }
    assert!(Mix::from_str("q4_k_s").unwrap_err().to_string().contains("\"q4_k_s\": use one of q4_k_m, "));
    Ok(())
}

/// Prints the tables of docs/quantizers.md.
#[test]
#[ignore = "needs KUKRI_GGML_ROWS, a file from `record.py measure`"]
fn errors_and_speeds_beat_those_of_ggml() -> Result<()> {
    let file = Checkpoint::open(std::env::var_os("KUKRI_GGML_ROWS").expect("KUKRI_GGML_ROWS should name a file"))?;
    let mut losses = Vec::new();
    for (format, peer) in LEGACY.into_iter().chain(SEARCHED).map(|format| (format, format)).chain(INT4) {
        print!("| `{format}` |");
        for rows in RANDOM.into_iter().chain(["real"]) {
            let [ours, theirs] = errors(&file, rows, format, peer)?;
            print!(" {:.3}% ({:.3}) |", 100.0 * ours, ours / theirs);
            losses.extend((format == peer && ours > theirs).then(|| format!("{format} on {rows} rows")));
        }
        let real = file.tensor("real")?;
        let (values, columns) = (real.to_f32()?, real.shape()[1]);
        let mut out = vec![0; format.row_bytes(columns)?];
        let time = |_| {
            let start = Instant::now();
            values.chunks(columns).for_each(|row| Matrix::quantize_row(format, row, &mut out).unwrap());
            start.elapsed()
        };
        let theirs = Duration::from_nanos(file.metadata()[&format!("real.{peer}")].as_u64().unwrap());
        let [ours, theirs] = [(0..15).map(time).min().unwrap(), theirs].map(|t| values.len() as f64 / t.as_secs_f64());
        println!(" {:.0} | {:.0} |", ours / 1e6, theirs / 1e6);
        losses.extend((format == peer && ours < theirs).then(|| format!("the speed of {format}")));
    }
    assert!(losses.is_empty(), "ggml is better: {losses:?}");
    Ok(())
}
