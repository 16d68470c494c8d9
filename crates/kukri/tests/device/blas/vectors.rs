//! The first two levels. Lengths meet each kind of group, the ends of rounds, and rows that take two launches.

use super::case::Layout::{self, *};
use super::case::{Bias, Case, judge};
use super::gemm::add;
use crate::case::{all, assert_same_bits, gaussian};
use crate::{Outcome, Suite};
use kukri::DType::{self, Bf16, F16, F32};
use kukri::blas::{axpy, dot, gemv, nrm2, scal};
use kukri::ops::blas::reference;
use kukri::{Activation, Device, Tensor};

pub fn register(suite: &mut Suite) {
    let vectors = [(F32, RowMajor, 50_000), (F16, RowMajor, 70_008), (F32, Odd, 70_001), (Bf16, Scattered, 300)];
    for (dtype, layout, len) in vectors {
        let name = format!("{dtype}_{layout:?}_{len}").to_lowercase();
        suite.add(format!("blas::vectors::axpy_{name}"), move |device| updates(device, dtype, layout, len));
        suite.add(format!("blas::vectors::dot_{name}"), move |device| sums(device, dtype, layout, &[len]));
    }
    suite.add("blas::vectors::dot_of_rows", |device| {
        all([[2, 3, 9000], [7, 100, 64], [2, 0, 8], [2, 3, 0]].map(|shape| sums(device, F32, Padded, &shape)))
    });
    suite.add("blas::vectors::nrm2_over_the_whole_range", extremes);
    suite.add("blas::vectors::same_bits", same_bits);
    suite.add("blas::vectors::gemv", plain_gemv);

    let matrix_by_vector = |dtype, m, k| Case::new(dtype, [m, 1, k]).scales(0.5, 2.0);
    for dtype in DType::ALL {
        let case = matrix_by_vector(dtype, 67, 2056);
        add(suite, format!("vector_{dtype}"), [case]);
        let layouts = [ColumnMajor, RowMajor, RowMajor];
        add(
            suite,
            format!("vector_by_columns_{dtype}"),
            [Case { layouts, ..case }, Case { layouts, ..matrix_by_vector(dtype, 4104, 72) }],
        );
    }
    add(suite, "vector_of_many_rounds", [matrix_by_vector(F32, 2049, 4100).scales(1.0, 0.0)]);
    add(suite, "vector_with_few_rows", [matrix_by_vector(F32, 9, 20_000)]);
    let short = matrix_by_vector(F16, 30, 50).batch([2, 3]);
    add(
        suite,
        "vector_batches",
        [Case { layouts: [Scattered; 3], ..short }, Case { batches: [[1, 1], [2, 3], [2, 3]], ..short }],
    );
    let row = Case::new(F32, [1, 70, 128]).scales(0.125, 0.0).epilogue(Some(Bias::Row), Some(Activation::Gelu));
    add(suite, "vector_epilogue", [row, Case { layouts: [ColumnMajor; 3], ..row }]);
}

fn updates(device: &Device, dtype: DType, layout: Layout, len: usize) -> Outcome {
    let (x, y) = (layout.gaussian(device, &[len], dtype, 1)?, layout.place(device, &[len], dtype, Some(2))?);
    let pairs = x.to_f32()?.into_iter().zip(y.tensor.to_f32()?);
    axpy(-1.5, &x, &y.tensor)?;
    let added = y.judge(&Vec::from_iter(pairs.map(|(x, y)| f64::from(y) - 1.5 * f64::from(x))), false, "axpy");
    let tripled = Vec::from_iter(y.tensor.to_f32()?.into_iter().map(|y| 3.0 * f64::from(y)));
    scal(3.0, &y.tensor)?;
    all([added, y.judge(&tripled, false, "scal")])
}

fn sums(device: &Device, dtype: DType, layout: Layout, shape: &[usize]) -> Outcome {
    let (x, y) = (layout.gaussian(device, shape, dtype, 1)?, layout.gaussian(device, shape, dtype, 2)?);
    let ((&len, leading), x_values, y_values) = (shape.split_last().ok_or("no axis")?, x.to_f32()?, y.to_f32()?);
    let rows = (0..leading.iter().product()).map(|row: usize| row * len..(row + 1) * len);
    let products = Vec::from_iter(rows.clone().map(|row| reference::dot(&x_values[row.clone()], &y_values[row])));
    let lengths = Vec::from_iter(rows.map(|row| reference::nrm2(&x_values[row])));
    all([(dot(&x, &y)?, products, "dot"), (nrm2(&x)?, lengths, "nrm2")].map(|(result, expected, name)| {
        assert_eq!((result.shape(), result.dtype()), (leading, F32));
        judge(&result.to_f32()?, &expected, reference::error_bound(F32, false), (name, shape))
    }))
}

fn extremes(device: &Device) -> Outcome {
    const LEN: usize = 50_000;
    let length = |values: &[f32]| nrm2(&Tensor::from_f32(device, values, &[LEN], F32)?)?.to_f32();
    let scaled = |scale: &dyn Fn(usize) -> f32| -> Outcome {
        let values = Vec::from_iter(gaussian(LEN, 1).into_iter().enumerate().map(|(at, value)| value * scale(at)));
        judge(&length(&values)?, &[reference::nrm2(&values)], 1e-5, scale(0))
    };
    let subnormal = crate::keeps_subnormals(device).then_some(1e-39);
    all([0.0, 1e-30, 1e30, 1e36].into_iter().chain(subnormal).map(|scale| scaled(&|_| scale)))?;
    scaled(&|at| 10f32.powf(at as f32 / 1000.0 - 25.0))?;
    for special in [f32::MAX, f32::INFINITY, f32::NAN] {
        let result = length(&Vec::from_iter((0..LEN).map(|at| if at == 12_345 { -special } else { 1.0 })))?[0];
        assert!(result == special || result.is_nan() && special.is_nan(), "{result} in place of {special}");
    }
    Ok(())
}

fn same_bits(device: &Device) -> Outcome {
    let (x, y) = (RowMajor.gaussian(device, &[300_000], F32, 1)?, RowMajor.gaussian(device, &[300_000], F32, 2)?);
    let first = dot(&x, &y)?.to_f32()?;
    for round in 0..4 {
        assert_same_bits(&dot(&x, &y)?.to_f32()?, &first, round);
    }
    Ok(())
}

fn plain_gemv(device: &Device) -> Outcome {
    let tensor = |values: &[f32], shape: &[usize]| Tensor::from_f32(device, values, shape, F32);
    let (a, x) = (tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3])?, tensor(&[1.0, 0.0, -2.0], &[3])?);
    let y = tensor(&[10.0, 20.0], &[2])?;
    gemv(2.0, &a, &x, 1.0, &y)?;
    gemv(1.0, &a.transpose(0, 1)?, &y, 0.0, &x)?;
    assert_eq!((y.to_f32()?, x.to_f32()?), (vec![0.0, 4.0], vec![16.0, 20.0, 24.0]));
    Ok(())
}
