//! Dequantization and the quantizers, bit for bit against ggml, `gguf` and NumPy.

use crate::{bits, digest, fixture, real_weights};
use kukri_formats::checkpoint::{Encoding, Value};
use kukri_formats::description::{FloatKind, Integer, Meaning};
use kukri_formats::{Checkpoint, Format, Group, Int4, Matrix, Result};
use std::collections::BTreeSet;

fn ggml_types() -> impl Iterator<Item = Format> {
    Format::named().filter(|format| format.ggml_id().is_some())
}

/// The blocks of random bytes that the fixtures' script makes, one to a row.
fn noise(format: Format) -> Result<Matrix<'static>> {
    const BLOCKS: usize = 4096;
    let (description, mut state) = (format.description(), 0u64);
    let bytes = (0..BLOCKS * description.block_bytes as usize).map(|_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 56) as u8
    });
    Matrix::new(format, BLOCKS, description.block_len as usize, bytes.collect::<Vec<_>>())
}

#[test]
fn ggml_types_dequantize_as_ggml_does() -> Result<()> {
    let file = Checkpoint::open(fixture("types.gguf"))?;
    for format in ggml_types() {
        let matrix = file.tensor(&format!("{format}.blocks"))?.matrix()?;
        let expected = file.tensor(&format!("{format}.values"))?.to_f32()?;
        assert_eq!((matrix.format(), matrix.rows(), matrix.columns()), (format, 2, 256));
        assert_eq!(bits(&matrix.dequantize()), bits(&expected), "{format}");
        let digest = Value::Unsigned(digest(&noise(format)?.dequantize()));
        assert_eq!(digest, file.metadata()[&format!("{format}.digest")], "{format}");
    }
    Ok(())
}

/// So the digests vouch for each whole codebook, and for scale bytes such as 0, 1, 0x7f and 0xff.
#[test]
fn the_noise_holds_every_code_and_every_byte_as_a_scale() -> Result<()> {
    for format in Format::GGML {
        let (description, matrix) = (format.description(), noise(format)?);
        let distinct = |integer: Integer| {
            let weights = (0..description.block_len).step_by(integer.every as usize);
            let blocks = (0..matrix.rows()).flat_map(|row| matrix.blocks(row));
            let numbers = blocks.flat_map(|block| weights.clone().map(move |weight| integer.read_bits(block, weight)));
            numbers.collect::<BTreeSet<_>>().len()
        };
        assert_eq!(distinct(description.code), 1 << description.code.bits(), "{format}");
        if let Meaning::Grid(grid) = description.meaning {
            assert_eq!(grid.entries.len(), (description.code.every as usize) << description.code.bits(), "{format}");
        }
        for factor in description.factors().filter(|factor| !matches!(factor.float.kind, FloatKind::Ieee(_))) {
            assert_eq!(distinct(factor.float.bits), 256, "{format}");
        }
    }
    Ok(())
}

#[test]
fn experts_are_one_matrix_and_a_stack() -> Result<()> {
    let file = Checkpoint::open(fixture("types.gguf"))?;
    let (matrix, stack) = file.tensor("experts.blocks")?.stacked()?;
    assert_eq!((stack, matrix.rows(), matrix.columns()), (&[3][..], 6, 32));
    assert_eq!(matrix.dequantize(), file.tensor("experts.values")?.to_f32()?);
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
    // Of `gguf.quants.dequantize`, for each type's tensor.
    const DIGESTS: [(Format, u64); 19] = [
        (Format::IQ1_M, 0x9a54_0574_86a8_7ee5),
        (Format::IQ1_S, 0xd4c8_fabe_36e4_5a45),
        (Format::IQ2_XS, 0xaf3a_264f_2e92_0465),
        (Format::IQ2_XXS, 0xc3c5_86e0_4c80_5771),
        (Format::IQ3_S, 0xec21_60b1_6cea_9dc5),
        (Format::IQ3_XXS, 0xbe39_3bb4_684a_9c85),
        (Format::IQ2_S, 0x742a_8bcd_ec8a_0e3d),
        (Format::IQ4_NL, 0xf667_a8a5_79aa_8d65),
        (Format::IQ4_XS, 0xf6d7_665d_cf2f_636d),
        (Format::Q3_K, 0x5a53_e73f_54b4_0c65),
        (Format::Q4_0, 0x5f04_520f_9c06_3f25),
        (Format::Q4_1, 0x0dfc_19ad_63f0_c525),
        (Format::Q4_K, 0xca94_5e10_17e1_ea5d),
        (Format::Q5_1, 0xe2f3_14d8_1c80_dd25),
        (Format::Q5_K, 0x1d77_61b0_e5b5_bb49),
        (Format::Q6_K, 0x9778_9f42_92d1_4687),
        (Format::Q8_0, 0xa5d9_7b88_9f3e_eba5),
        (Format::Q2_K, 0x2943_d2db_1cfa_6825),
        (Format::Q5_0, 0x61b2_5b9f_841b_3325),
    ];
    let file = Checkpoint::open(real_weights("slices.gguf"))?;
    assert_eq!(file.tensors().count(), DIGESTS.len());
    for (format, expected) in DIGESTS {
        let tensor = file.tensors().find(|tensor| *tensor.encoding() == Encoding::Quantized(format));
        assert_eq!(digest(&tensor.expect("there is a slice of each type").to_f32()?), expected, "{format}");
    }
    Ok(())
}
