//! Shapes that end inside a tile, a block of K or a pipeline stage.

use crate::case::{Case, FEW_AND_MANY, FORMATS, INT4, check_all, gaussian_tensor, label, nan_tensor, whole_blocks};
use crate::{Outcome, Suite};
use kukri::{DType, Device, Format, Matrix, Tensor, Weight, linear};

const TOKENS: [usize; 13] = [1, 2, 3, 8, 9, 16, 17, 33, 64, 100, 129, 257, 777];

/// N and K; K is rounded up to the format's block.
const SHAPES: [(usize, usize); 8] =
    [(1, 576), (5, 128), (32, 2880), (321, 32), (127, 128), (129, 576), (257, 2880), (97, 10944)];

pub fn register(suite: &mut Suite) {
    for format in FORMATS {
        let cases = FEW_AND_MANY.map(|m| SHAPES.map(|(n, k)| Case::new(format, m).shape(n, k)));
        suite.add(format!("ragged::{}", label(format)), move |device| check_all(device, cases.concat()));
    }
    for format in [Format::Q4_K, INT4] {
        for m in TOKENS {
            let cases = [(5, 2880), (333, 576)].map(|(n, k)| Case::new(format, m).shape(n, k));
            suite.add(format!("ragged::tokens::{}_m{m}", label(format)), move |device| check_all(device, cases));
        }
    }
    // More tiles than any GPU has multiprocessors.
    let wide = FEW_AND_MANY.map(|m| Case::new(INT4, m).shape(40_001, 128));
    suite.add("ragged::many_outputs", move |device| check_all(device, wide));
    // 8,192 tokens with 8 experts each, and one more: past what a 16-bit grid dimension counts.
    suite.add("ragged::many_tokens", |device| Case::new(INT4, 65_537).shape(33, 128).check(device));

    for format in [Format::Q4_0, Format::Q8_0] {
        suite.add(format!("ragged::nan_after_operands::{format}"), move |device| nan_after_operands(device, format));
    }
    suite.add("ragged::no_tokens", no_tokens);
    suite.add("ragged::no_outputs", no_outputs);
}

/// K ends inside a tile, and whatever follows the weight and the activations decodes as NaN.
fn nan_after_operands(device: &Device, format: Format) -> Outcome {
    for (m, k) in [(9, 128), (9, 576), (100, 128), (100, 576)] {
        let case = Case::new(format, m).shape(100, k);
        let mut bytes = case.matrix()?.bytes().to_vec();
        let len = bytes.len();
        bytes.resize(2 * len, 0xff);
        let matrix = Matrix::new(format, case.n, k, &bytes[..len])?;

        // The weight is likely to be given this memory again.
        drop(nan_tensor(device, &[len], DType::F16)?);
        let weight = Weight::new(device, &matrix)?;
        let mut values = case.activations(device)?.to_f32()?;
        values.resize(2 * m * k, f32::NAN);
        let x = Tensor::from_f32(device, &values, &[2 * m, k], case.x)?.narrow(0, 0..m)?;
        case.judge(device, &case.reference(&matrix, &x, None, None)?, &linear(&x, &weight)?.to_f32()?)?;
    }
    Ok(())
}

fn no_tokens(device: &Device) -> Outcome {
    let weight = Weight::new(device, &Matrix::random(Format::Q4_K, 10, 256, 0)?)?;
    for leading in [&[0][..], &[3, 0], &[0, 3]] {
        let y = linear(&Tensor::zeros(device, &[leading, &[256]].concat(), DType::F16)?, &weight)?;
        assert_eq!(y.shape(), [leading, &[10]].concat());
        assert!(y.to_f32()?.is_empty());
    }
    Ok(())
}

fn no_outputs(device: &Device) -> Outcome {
    let matrix = Matrix::random(INT4, 0, whole_blocks(INT4, 1), 0)?;
    let weight = Weight::new(device, &matrix)?;
    let y = linear(&gaussian_tensor(device, &[3, matrix.columns()], DType::F16, 0)?, &weight)?;
    assert_eq!(y.shape(), [3, 0]);
    assert!(weight.dequantize()?.to_f32()?.is_empty());
    assert_eq!(weight.to_matrix()?, matrix);
    Ok(())
}
