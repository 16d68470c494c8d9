//! Dequantization and the quantizers, bit for bit against `gguf` and NumPy.

use crate::fixture;
use kukri_formats::checkpoint::Encoding;
use kukri_formats::{Checkpoint, Format, Group, Int4, Result};
use std::path::Path;

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

#[test]
fn ggml_types_dequantize_as_gguf_does() -> Result<()> {
    let file = Checkpoint::open(fixture("values.gguf"))?;
    for format in Format::GGML {
        let matrix = file.tensor(&format!("{format}.blocks"))?.matrix()?;
        let expected = file.tensor(&format!("{format}.values"))?.to_f32()?;
        assert_eq!((matrix.format(), matrix.rows(), matrix.columns()), (format, 2, 512));
        assert_eq!(bits(&matrix.dequantize()), bits(&expected), "{format}");
    }
    Ok(())
}

#[test]
fn ggml_types_quantize_as_gguf_does() -> Result<()> {
    let file = Checkpoint::open(fixture("values.gguf"))?;
    for format in [Format::Q4_0, Format::Q8_0] {
        let expected = file.tensor(&format!("{format}.quantized"))?;
        assert_eq!(file.tensor("input")?.quantize(format)?.bytes(), expected.bytes(), "{format}");
    }
    Ok(())
}

#[test]
fn int4_quantizes_and_dequantizes_as_numpy_does() -> Result<()> {
    let file = Checkpoint::open(fixture("values.gguf"))?;
    for format in Format::all() {
        let Format::Int4(Int4 { mode, group, scales }) = format else { continue };
        let group = if group == Group::Row { 256 } else { format.description().block_len };
        let expected = |what| file.tensor(&format!("int4.{}.{group}.{scales}.{what}", mode as u8));
        let matrix = file.tensor("input")?.quantize(format)?;
        assert_eq!(matrix.bytes(), expected("quantized")?.bytes(), "{format:?}");
        assert_eq!(bits(&matrix.dequantize()[..256]), bits(&expected("first_row")?.to_f32()?), "{format:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs KUKRI_REAL_WEIGHTS, a folder with slices.gguf"]
fn published_weights_dequantize_as_gguf_does() -> Result<()> {
    // FNV-1a over the words of `gguf.quants.dequantize`, for each type's tensor.
    const DIGESTS: [(Format, u64); 4] = [
        (Format::Q4_0, 0x5f04_520f_9c06_3f25),
        (Format::Q8_0, 0xa5d9_7b88_9f3e_eba5),
        (Format::Q4_K, 0xca94_5e10_17e1_ea5d),
        (Format::Q6_K, 0x9778_9f42_92d1_4687),
    ];
    let folder = std::env::var_os("KUKRI_REAL_WEIGHTS").expect("KUKRI_REAL_WEIGHTS should name a folder");
    let file = Checkpoint::open(Path::new(&folder).join("slices.gguf"))?;
    for (format, expected) in DIGESTS {
        let tensor = file.tensors().find(|tensor| *tensor.encoding() == Encoding::Quantized(format));
        let values = tensor.expect("there is a slice of each type").to_f32()?;
        let step = |digest: u64, word: u32| (digest ^ u64::from(word)).wrapping_mul(0x100_0000_01b3);
        assert_eq!(bits(&values).into_iter().fold(0xcbf2_9ce4_8422_2325, step), expected, "{format}");
    }
    Ok(())
}
