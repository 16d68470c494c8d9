//! The product with a weight as it stands.

use crate::blocks::Spacing;
use crate::case::{assert_refused, gaussian};
use crate::formats::shuffled;
use crate::{Outcome, Suite, on_cpu};
use kukri::{DType, Format, Matrix, Tensor, Weight, linear_transposed};

pub fn register(suite: &mut Suite) {
    for dtype in DType::ALL {
        suite.add(format!("transposed::{dtype}"), move |device| {
            let matrix = Matrix::random(Format::Q4_K, 72, 512, 0)?;
            let weight = Weight::new(device, &matrix)?;
            [&[][..], &[0], &[2, 3]].into_iter().try_for_each(|tokens| check(&weight, &matrix, tokens, dtype))
        });
    }
    suite.add("transposed::raw_and_act_order", |device| {
        let matrix = Matrix::random(Format::Q8_0, 37, 96, 0)?;
        check(Spacing::ODD.place(device, &matrix, &[])?.as_weight(), &matrix, &[5], DType::F32)?;
        let matrix = shuffled(matrix)?;
        check(&Weight::new(device, &matrix)?, &matrix, &[5], DType::F32)
    });
    suite.add_where(on_cpu, "transposed::several_runs", |device| {
        let matrix = Matrix::random(Format::Q4_0, 1100, 4096, 0)?;
        check(&Weight::new(device, &matrix)?, &matrix, &[2], DType::Bf16)
    });
    suite.add("transposed::refusals", |device| {
        let (matrix, y) = (Matrix::random(Format::Q8_0, 8, 32, 0)?, Tensor::zeros(device, &[1, 4], DType::F32)?);
        assert_refused(linear_transposed(&y, &Weight::new(device, &matrix)?), "y is [1, 4]");
        assert_refused(linear_transposed(&y, &Weight::stacked(device, &matrix, &[2])?), "one matrix");
        Ok(())
    });
}

fn check(weight: &Weight, matrix: &Matrix, tokens: &[usize], dtype: DType) -> Outcome {
    let ([n, k], count) = (weight.shape(), tokens.iter().product::<usize>());
    let y = Tensor::from_f32(weight.device(), &gaussian(count * n, 1), &[tokens, &[n]].concat(), dtype)?;
    let (x, weights) = (linear_transposed(&y, weight)?, matrix.dequantize());
    assert_eq!((x.shape(), x.dtype()), (&[tokens, &[k]].concat()[..], dtype));
    for (y, x) in y.to_f32()?.chunks(n).zip(x.to_f32()?.chunks(k)) {
        let exact = |column| (0..n).map(|row| f64::from(y[row]) * f64::from(weights[row * k + column])).sum::<f64>();
        let squares = |term: &dyn Fn(usize) -> f64| (0..k).map(|column| term(column).powi(2)).sum::<f64>();
        let error = (squares(&|column| f64::from(x[column]) - exact(column)) / squares(&exact)).sqrt();
        assert!(error < if dtype == DType::Bf16 { 6e-3 } else { 2e-3 }, "{weight:?} is off by {error}");
    }
    Ok(())
}
