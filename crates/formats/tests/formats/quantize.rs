//! Writing matrices: what comes back, and what is refused.

use crate::{assert_refused, seeded};
use kukri_formats::description::BlockMut;
use kukri_formats::{DType, Format, Group, Int4, Int4Mode, Matrix};
use proptest::{collection::vec, prelude::*, sample::select};

fn int4_formats() -> Vec<Int4> {
    Format::all().filter_map(|format| if let Format::Int4(int4) = format { Some(int4) } else { None }).collect()
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn writing_an_integer_changes_it_alone(format in select(Format::GGML.to_vec()), seed: u64, index: u32, stored: u32) {
        let description = format.description();
        let multipliers = description.factors().filter_map(|factor| factor.multiplier);
        let original = Matrix::random(format, 1, description.block_len as usize, seed)?;
        for integer in multipliers.chain([description.code]) {
            let weight = index % description.block_len;
            let value = (stored % (1 << integer.bits())) as i32 * integer.step() - integer.bias();
            let mut bytes = original.bytes().to_vec();
            let mut block = BlockMut { row_header: &mut [], bytes: &mut bytes };
            let before = integer.read(block.as_block(), weight);
            integer.write(&mut block, weight, value);
            prop_assert_eq!(integer.read(block.as_block(), weight), value);
            integer.write(&mut block, weight, before);
            prop_assert_eq!(bytes, original.bytes());
        }
    }

    #[test]
    fn a_users_own_int4_comes_back(
        int4 in select(int4_formats()),
        codes in vec(-8i8..8, 2 * 384),
        floats in vec(-9f32..9.0, 48),
    ) {
        let group = if int4.group == Group::Row { 384 } else { Format::Int4(int4).description().block_len as usize };
        let groups = codes.len() / group;
        let scales = &floats[..if int4.mode == Int4Mode::Plain { 0 } else { groups }];
        let zeros = &floats[24..][..if int4.mode == Int4Mode::Affine { groups } else { 0 }];
        let values = Matrix::from_int4(int4, 2, 384, &codes, scales, zeros)?.dequantize();
        for (index, (&code, value)) in codes.iter().zip(values).enumerate() {
            let factor = |given: &[f32], absent| given.get(index / group).map_or(absent, |&x| int4.scales.round(x));
            prop_assert_eq!(value, f32::from(code) * factor(scales, 1.0) + factor(zeros, 0.0));
        }
    }
}

#[test]
fn values_that_cannot_be_quantized_are_named() {
    for format in [Format::Q4_0, Format::Q8_0, Format::Int4(Int4::default())] {
        let with = |value| {
            let mut values = [1.0; 3 * 128];
            values[128 + 5] = value;
            values[2 * 128] = value;
            Matrix::quantize(format, 3, 128, &values)
        };
        assert_refused(with(f32::NAN), &["row 1, column 5 is NaN"]);
        assert_refused(with(f32::NEG_INFINITY), &["row 1, column 5 is -inf"]);
        assert_refused(with(1e30), &["row 1", "not finite in f16"]);
    }
    assert_refused(Matrix::quantize(Format::Q2_K, 1, 256, &[0.0; 256]), &["no quantizer for q2_k"]);
    assert_refused(Matrix::quantize(Format::Q4_0, 1, 33, &[0.0; 33]), &["multiple of 32"]);
    assert_refused(Matrix::quantize(Format::Q4_0, 2, 32, &[0.0; 32]), &["64 values, not 32"]);
}

#[test]
fn values_too_small_for_a_scale_become_zeros() {
    for format in [Format::Q4_0, Format::Q8_0] {
        assert_eq!(Matrix::quantize(format, 1, 32, &[1e-40; 32]).unwrap().dequantize(), [0.0; 32]);
    }
}

#[test]
fn wrong_int4_parts_are_named() {
    let build =
        |code, scales: &[f32], zeros: &[f32]| Matrix::from_int4(Int4::default(), 1, 128, &[code; 128], scales, zeros);
    assert_refused(build(8, &[1.0], &[]), &["is 8", "-8 to 7"]);
    assert_refused(build(0, &[], &[]), &["1 scales, not 0"]);
    assert_refused(build(0, &[1.0], &[0.0]), &["0 zeros, not 1"]);
    assert_refused(build(0, &[f32::NAN], &[]), &["NaN"]);
}

#[test]
fn a_matrix_larger_than_memory_is_an_error() {
    assert_refused(Matrix::random(Format::Q8_0, usize::MAX, 32, 0), &["memory"]);
}

#[test]
fn names_parse_in_either_case() {
    assert_eq!(
        ["Q4_K", "q8_0", "INT4"].map(|name| name.parse().ok()),
        [Format::Q4_K, Format::Q8_0, Format::Int4(Int4::default())].map(Some)
    );
    assert_eq!("BF16".parse().ok(), Some(DType::Bf16));
    assert_refused("q4_k_m".parse::<Format>(), &["\"q4_k_m\"", "q4_0, q4_1", "int4"]);
}
