//! Packing loses nothing, and dequantization is exact.

use crate::case::{assert_same_bits, label, whole_blocks};
use crate::{Outcome, Suite, keeps_subnormals, on_cpu};
use kukri::{Device, Format, Matrix, Weight};
use rand::{Rng, SeedableRng, rngs::SmallRng};

/// N and K; K is rounded up to the format's block.
const SHAPES: [(usize, usize); 4] = [(1, 32), (5, 576), (128, 1024), (131, 2880)];

pub fn register(suite: &mut Suite) {
    for format in Format::all() {
        // A GPU would compile a kernel for each.
        let is_chosen = Format::variety().any(|chosen| chosen == format);
        suite.add_where(
            |target| is_chosen || on_cpu(target),
            format!("weights::{}", label(format)),
            move |device| {
                for (n, k) in SHAPES {
                    let k = whole_blocks(format, k);
                    check(device, &Matrix::random(format, n, k, 0)?)?;
                    check(device, &any_bytes(device, format, n, k, 0)?)?;
                }
                Ok(())
            },
        );
    }
}

/// Its scales take every kind of value: negative, subnormal, infinite and NaN.
///
/// Where the device may flush, none is so small that a weight would be a subnormal f32. No f16 is.
pub fn any_bytes(device: &Device, format: Format, n: usize, k: usize, seed: u64) -> Outcome<Matrix<'static>> {
    let mut bytes = vec![0; n * format.row_bytes(k)?];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    let (matrix, is_tiny) = (Matrix::new(format, n, k, bytes)?, |value: f32| value != 0.0 && value.abs() < 1e-30);
    Ok(if keeps_subnormals(device) {
        matrix
    } else {
        matrix.map_floats(|_, value| if is_tiny(value) { 1.0 } else { value })
    })
}

pub fn check(device: &Device, matrix: &Matrix) -> Outcome {
    let weight = Weight::new(device, matrix)?;
    assert_eq!((weight.format(), weight.shape()), (matrix.format(), [matrix.rows(), matrix.columns()]));
    check_weight(&weight, matrix)
}

/// `weight` holds the rows of `matrix`.
pub fn check_weight(weight: &Weight, matrix: &Matrix) -> Outcome {
    assert!(weight.to_matrix()? == *matrix, "{matrix:?} changed on its way through the device");

    // Processors disagree on a NaN's payload.
    let canonical = |values: Vec<f32>| values.into_iter().map(|v| if v.is_nan() { f32::NAN } else { v }).collect();
    let [actual, expected]: [Vec<f32>; 2] = [weight.dequantize()?.to_f32()?, matrix.dequantize()].map(canonical);
    assert_same_bits(&actual, &expected, format_args!("{matrix:?}"));
    Ok(())
}
