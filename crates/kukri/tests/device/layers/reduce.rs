//! Norms, softmax and sums.

use super::Layout::{self, Gaps, Odd, Plain, Transposed};
use super::{judge, repeated};
use crate::case::{assert_same_bits, gaussian};
use crate::{Outcome, Suite};
use kukri::DType::{Bf16, F16, F32};
use kukri::layer::{Norm, NormKind, Softmax, sum_rows, sum_rows_into};
use kukri::ops::layer::reference;
use kukri::{DType, Device, Tensor};

const EPSILON: f32 = 1e-6;
const KINDS: [NormKind; 3] = [NormKind::Rms, NormKind::Layer, NormKind::L2];
/// For part of a plane, a few planes, many planes, and two launches. The odd ones hold no whole pieces.
const ROWS: [(usize, DType); 7] =
    [(1, F32), (128, Bf16), (1001, F16), (2880, F32), (5120, Bf16), (14336, F32), (50_257, F32)];

pub fn register(suite: &mut Suite) {
    for (index, (columns, dtype)) in ROWS.into_iter().enumerate() {
        suite.add(format!("layers::norm::rows_of_{columns}"), move |device| {
            let x = Plain.gaussian(device, &[3, columns], dtype, 0)?;
            let (weight, bias) =
                (Plain.gaussian(device, &[columns], F32, 1)?, Plain.gaussian(device, &[columns], dtype, 2)?);
            check_norm(NormKind::Layer, &x, [Some(&weight), Some(&bias)], dtype, Plain)?;
            check_norm([NormKind::Rms, NormKind::L2][index % 2], &x, [Some(&weight), None], dtype, Plain)
        });
        suite.add(format!("layers::softmax::rows_of_{columns}"), move |device| masked(device, columns, dtype));
    }
    suite.add("layers::norm::layouts", layouts);
    suite.add("layers::norm::f16_values_near_1000", |device| shifted(device, 512, F16, 1000.0, 30.0));
    suite.add("layers::norm::a_mean_far_above_the_spread", |device| {
        [512, 20_000].into_iter().try_for_each(|columns| shifted(device, columns, F32, 1e5, 1.0))
    });
    suite.add("layers::norm::values_of_1e15", |device| shifted(device, 512, F32, 5e14, 1e14));
    suite.add("layers::norm::zeros_and_tiny_values", |device| {
        [0.0, 1e-10].into_iter().try_for_each(|spread| shifted(device, 512, F32, 0.0, spread))
    });
    suite.add("layers::softmax::sinks_and_slopes", sinks_and_slopes);
    suite.add("layers::softmax::extremes", extremes);
    suite.add("layers::sum::rows", sums);
    suite.add("layers::reduce::a_row_has_the_same_bits_alone_and_in_place", alone);
}

fn row(values: &Option<Vec<f32>>, index: usize, columns: usize) -> Option<&[f32]> {
    values.as_ref().map(|values| &values[index * columns..][..columns])
}

fn check_norm(kind: NormKind, x: &Tensor, [weight, bias]: [Option<&Tensor>; 2], dtype: DType, to: Layout) -> Outcome {
    let (shape, columns) = (x.shape(), x.shape()[x.shape().len() - 1]);
    let (y, norm) = (to.output(x.device(), shape, dtype)?, Norm::new(kind, EPSILON));
    let norm = weight.map_or(norm, |weight| norm.weight(weight));
    bias.map_or(norm, |bias| norm.bias(bias)).apply_into(x, &y.tensor)?;
    let (weight, bias) = (repeated(weight, shape)?, repeated(bias, shape)?);
    let truth = |(i, x)| reference::norm(kind, EPSILON, x, row(&weight, i, columns), row(&bias, i, columns));
    y.judge(&x.to_f32()?.chunks(columns).enumerate().flat_map(truth).collect::<Vec<_>>(), (kind, x))
}

fn layouts(device: &Device) -> Outcome {
    let shape = [2, 37, 3, 64];
    let weight = Gaps.gaussian(device, &[3, 64], F32, 3)?;
    for (from, to) in [(Gaps, Gaps), (Odd, Plain), (Plain, Odd), (Transposed, Transposed)] {
        check_norm(NormKind::Rms, &from.gaussian(device, &shape, F32, 4)?, [Some(&weight), None], F16, to)?;
    }
    Ok(())
}

fn shifted(device: &Device, columns: usize, dtype: DType, mean: f32, spread: f32) -> Outcome {
    let values: Vec<f32> = gaussian(2 * columns, 5).iter().map(|normal| mean + spread * normal).collect();
    let x = Tensor::from_f32(device, &values, &[2, columns], dtype)?;
    KINDS.into_iter().try_for_each(|kind| check_norm(kind, &x, [None; 2], dtype, Plain))
}

fn check_softmax(x: &Tensor, scale: f32, mask: Option<&Tensor>, per_row: Option<[&Tensor; 2]>) -> Outcome {
    let (&columns, leading) = x.shape().split_last().ok_or("no axis")?;
    let (y, softmax) = (Gaps.output(x.device(), x.shape(), x.dtype())?, Softmax::new().scale(scale));
    let softmax = mask.map_or(softmax, |mask| softmax.mask(mask));
    per_row.map_or(softmax, |[sinks, slopes]| softmax.sinks(sinks).slopes(slopes)).apply_into(x, &y.tensor)?;
    let (mask, rows) = (repeated(mask, x.shape())?, [leading, &[1]].concat());
    let (sinks, slopes) =
        (repeated(per_row.map(|both| both[0]), &rows)?, repeated(per_row.map(|both| both[1]), &rows)?);
    let one = |values, i| row(values, i, 1).map(|row| row[0]);
    let truth =
        |(i, x)| reference::softmax(scale, x, row(&mask, i, columns), one(&slopes, i).unwrap_or(1.0), one(&sinks, i));
    y.judge(&x.to_f32()?.chunks(columns).enumerate().flat_map(truth).collect::<Vec<_>>(), x)
}

/// Scores of `[2, 4, columns]` and their mask. The queries see none of the keys, a third, two thirds and all.
fn scores(device: &Device, columns: usize, dtype: DType) -> Outcome<[Tensor; 2]> {
    let hiding = |len, hidden, seed| -> Vec<f32> {
        let is_seen = |index: usize| index % columns < index / columns % 4 * columns / 3;
        gaussian(len, seed).into_iter().enumerate().map(|(i, x)| if is_seen(i) { 4.0 * x } else { hidden }).collect()
    };
    let x = Tensor::from_f32(device, &hiding(8 * columns, f32::NAN, 6), &[2, 4, columns], dtype)?;
    Ok([x, Tensor::from_f32(device, &hiding(4 * columns, f32::NEG_INFINITY, 7), &[4, columns], F16)?])
}

fn masked(device: &Device, columns: usize, dtype: DType) -> Outcome {
    let [x, mask] = scores(device, columns, dtype)?;
    check_softmax(&x, 0.7, Some(&mask), None)
}

fn sinks_and_slopes(device: &Device) -> Outcome {
    let heads = |values: &[f32], dtype| Tensor::from_f32(device, values, &[2, 1, 1], dtype);
    let (sinks, slopes) = (heads(&[14.0, -3.0], Bf16)?, heads(&[0.5, 0.0], F32)?);
    for columns in [200, 20_000] {
        let [x, mask] = scores(device, columns, F32)?;
        check_softmax(&x, 0.3, Some(&mask), Some([&sinks, &slopes]))?;
    }
    Ok(())
}

fn extremes(device: &Device) -> Outcome {
    let shaped = |(index, normal): (usize, f32)| match (index / 128, index % 128) {
        (0, _) => normal * 2e14,
        (1, _) => normal - 1e4,
        (2, 5) => f32::NAN,
        (3, 1..) => f32::NEG_INFINITY,
        _ => normal,
    };
    let values: Vec<f32> = gaussian(5 * 128, 8).into_iter().enumerate().map(shaped).collect();
    check_softmax(&Tensor::from_f32(device, &values, &[5, 128], F32)?, 1.0, None, None)
}

fn sums(device: &Device) -> Outcome {
    for (columns, dtype, layout) in [(8, F32, Plain), (4096, Bf16, Gaps), (777, F16, Odd), (70_000, F32, Plain)] {
        let x = layout.gaussian(device, &[3, 5, columns], dtype, 9)?;
        let y = layout.output(device, &[3, 5, 1], dtype)?;
        sum_rows_into(&x, &y.tensor)?;
        y.judge(&x.to_f32()?.chunks(columns).map(reference::sum).collect::<Vec<_>>(), x)?;
    }
    judge(&sum_rows(&Tensor::zeros(device, &[2, 0], F32)?)?, &[0.0; 2], "empty rows")
}

/// The rows of an odd layout start at every alignment.
fn alone(device: &Device) -> Outcome {
    let operations: [fn(&Tensor, &Tensor) -> kukri::Result<()>; 2] =
        [|x, y| Norm::layer(EPSILON).apply_into(x, y), |x, y| Softmax::new().apply_into(x, y)];
    for (operation, columns) in operations.into_iter().zip([512, 20_000]) {
        let x = Odd.gaussian(device, &[5, columns], F32, 10)?;
        let among = Tensor::zeros(device, x.shape(), F32)?;
        operation(&x, &among)?;
        for index in 0..5 {
            let row = x.narrow(0, index..index + 1)?;
            operation(&row, &row)?;
        }
        assert_same_bits(&x.to_f32()?, &among.to_f32()?, columns);
    }
    Ok(())
}
