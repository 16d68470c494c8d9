//! A device writes raw blocks with the very bits of the host's quantizers, and writes nothing else.

use crate::case::{assert_refused, gaussian, gaussian_tensor};
use crate::{Outcome, Suite, keeps_subnormals, on_cuda};
use kukri::ops::QuantizeOp;
use kukri::{Blocks, DType, Device, Format, Matrix, Tensor};

const CANARY: u8 = 0xa5;

pub fn register(suite: &mut Suite) {
    for (index, format) in QuantizeOp::FORMATS.into_iter().enumerate() {
        suite.add(format!("quantize::bits::{format}"), move |device| {
            DType::ALL.into_iter().try_for_each(|dtype| has_the_hosts_bits(device, format, dtype))
        });
        // Each pair of views is a kernel of its own on CUDA, so the formats share out the types.
        suite.add(format!("quantize::views::{format}"), move |device| views(device, format, DType::ALL[index % 3]));
        suite.add(format!("quantize::bad_values::{format}"), move |device| bad_values(device, format));
    }
    suite.add("quantize::a_cache_fills_token_by_token", token_by_token);
    suite.add("quantize::refusals", refusals);
    suite.add_where(on_cuda, "quantize::offsets_past_2_to_the_31", very_many_blocks);
}

/// Runs of 32 values, each of its own size, from subnormal to near the end of f16. Some are coarse, so that they tie.
fn varied(device: &Device, len: usize) -> Vec<f32> {
    const SIZES: [f32; 11] = [1.0, 0.02, 1e4, 3e-5, 1e-7, 1e-20, 1e-35, 1e-37, 1e-39, 1e-44, 0.0];
    let vary = |(index, normal): (usize, f32)| {
        let run = index / 32;
        let shaped = [normal, normal.powi(3) / 20.0, (normal * 2.0).round(), normal.abs().floor(), -1.0][run % 5];
        shaped * Some(SIZES[run % SIZES.len()]).filter(|&size| size > 1e-30 || keeps_subnormals(device)).unwrap_or(0.0)
    };
    gaussian(len, 0).into_iter().enumerate().map(vary).collect()
}

/// Quantizes `x` into a view of a buffer of canaries, and checks every byte of the buffer.
fn check(format: Format, x: &Tensor, strides: &[usize], offset: usize) -> Outcome {
    let view = kukri::ops::WeightView::raw(format, x.shape(), strides, offset)?;
    let (columns, row_bytes) = (view.columns(), view.row_bytes());
    let rows = view.byte_span().end / row_bytes + 2;
    let mut expected = vec![CANARY; rows * row_bytes];
    let buffer = Blocks::new(x.device(), &Matrix::new(format, rows, columns, &expected[..])?, &[])?;
    buffer.as_strided(x.shape(), strides, offset)?.quantize_from(x)?;

    for (row, values) in x.to_f32()?.chunks(columns).enumerate() {
        Matrix::quantize_row(format, values, &mut expected[view.row_span(row)])?;
    }
    let actual = buffer.as_weight().to_matrix()?;
    let wrong = actual.bytes().iter().zip(&expected).position(|(actual, expected)| actual != expected);
    assert_eq!(wrong, None, "the first wrong byte of {x:?} with strides {:?} in {view:?}", x.strides());
    Ok(())
}

fn has_the_hosts_bits(device: &Device, format: Format, dtype: DType) -> Outcome {
    for (rows, columns) in [(1, 32), (1, 1024), (129, 32), (7, 576), (301, 4096)] {
        let x = Tensor::from_f32(device, &varied(device, rows * columns), &[rows, columns], dtype)?;
        check(format, &x, &[format.row_bytes(columns)?], 0)?;
    }
    Ok(())
}

fn views(device: &Device, format: Format, dtype: DType) -> Outcome {
    let (shape, row) = ([2, 3, 11, 96], format.row_bytes(96)?);
    let all = Tensor::from_f32(device, &varied(device, 1 << 15), &[1 << 15], dtype)?;
    // Contiguous; heads and tokens swapped, with gaps; broadcast; misaligned; transposed.
    let inputs = [
        ([3168, 1056, 96, 1], 0),
        ([4000, 104, 320, 1], 8),
        ([0, 96, 0, 1], 16),
        ([3300, 1100, 97, 1], 1),
        ([3168, 1056, 1, 11], 0),
    ];
    // Contiguous, off a word and off a half; heads and tokens swapped, with gaps of two bytes and of one.
    let contiguous = [33 * row, 11 * row, row];
    let gapped = |gap| [33 * (row + gap), row + gap, 3 * (row + gap)];
    let outputs = [(contiguous, 2), (contiguous, 1), (gapped(2), 0), (gapped(1), 4)];
    for (x_strides, x_offset) in inputs {
        let x = all.as_strided(&shape, &x_strides, x_offset)?;
        outputs.iter().try_for_each(|(strides, offset)| check(format, &x, strides, *offset))?;
    }
    Ok(())
}

fn bad_values(device: &Device, format: Format) -> Outcome {
    let bad = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e10, -1e30, f32::MAX];
    let mut values = gaussian(32 * bad.len() * 64, 1);
    // The first block of each row has one, at each place in turn.
    for (row, values) in values.chunks_mut(64).enumerate() {
        values[row % 32] = bad[row / 32];
    }
    // The distance between these two overflows.
    values[..2].copy_from_slice(&[f32::MAX, f32::MIN]);
    let x = Tensor::from_f32(device, &values, &[values.len() / 64, 64], DType::F32)?;
    check(format, &x, &[format.row_bytes(64)?], 0)?;

    let blocks = Blocks::zeros(device, format, x.shape())?;
    blocks.quantize_from(&x)?;
    for (index, weight) in blocks.as_weight().to_matrix()?.dequantize().into_iter().enumerate() {
        assert_eq!(weight.is_finite(), index % 64 >= 32, "weight {index} is {weight}");
    }
    Ok(())
}

/// Rows of 34 bytes share words with their neighbours, which other calls write.
fn token_by_token(device: &Device) -> Outcome {
    let shape @ [heads, tokens, columns] = [3, 40, 32];
    let x = gaussian_tensor(device, &shape, DType::F16, 2)?;
    let cache = Blocks::zeros(device, Format::Q8_0, &shape)?;
    for token in (0..tokens).map(|step| step * 7 % tokens) {
        cache.narrow(1, token..token + 1)?.quantize_from(&x.narrow(1, token..token + 1)?)?;
    }
    cache.narrow(1, 5..5)?.quantize_from(&x.narrow(1, 0..0)?)?;
    assert!(cache.as_weight().to_matrix()? == Matrix::quantize(Format::Q8_0, heads * tokens, columns, &x.to_f32()?)?);
    Ok(())
}

fn refusals(device: &Device) -> Outcome {
    let x = gaussian_tensor(device, &[2, 256], DType::F16, 3)?;
    let zeros = |format, shape: &[usize]| Blocks::zeros(device, format, shape);
    assert_refused(zeros(Format::Q4_K, &[2, 256])?.quantize_from(&x), "not q4_k");
    assert_refused(zeros(Format::Q4_0, &[4, 128])?.quantize_from(&x), "[2, 256]");
    let blocks = zeros(Format::Q4_0, &[2, 256])?;
    assert_refused(blocks.as_strided(&[2, 256], &[143], 0)?.quantize_from(&x), "overlap");
    assert!(blocks.as_weight().to_matrix()?.bytes().iter().all(|&byte| byte == 0));
    Ok(())
}

/// More than 2³¹ values, from a few rows that are broadcast.
fn very_many_blocks(device: &Device) -> Outcome {
    let shape @ [matrices, rows, columns] = [175_000, 3, 4096];
    let x = gaussian_tensor(device, &[rows, columns], DType::F16, 4)?;
    let blocks = Blocks::zeros(device, Format::Q8_0, &shape)?;
    blocks.quantize_from(&x.as_strided(&shape, &[0, columns, 1], 0)?)?;
    let expected = Matrix::quantize(Format::Q8_0, rows, columns, &x.to_f32()?)?;
    for matrix in (0..matrices).step_by(9973).chain([matrices - 1]) {
        assert!(blocks.narrow(0, matrix..matrix + 1)?.as_weight().to_matrix()? == expected, "matrix {matrix}");
    }
    Ok(())
}
