//! The layer operations, on short rows and on long ones.

use super::{Check, Finding, noise};
use crate::layer::{self, DeltaRule, Expression, Norm, Rope, Softmax};
use crate::{DType, Device, Indices, Result, Tensor};
use kukri_ops::layer::{NormKind, Order, RopeOptions, reference};

const ROWS: usize = 3;

/// Of `[ROWS, columns]` in that type, and its values.
type Operation = fn(&Tensor, &[f32], usize) -> Result<Finding>;

pub(super) fn checks() -> Vec<Check> {
    let operations: [(&str, Operation); 10] = [
        ("map", map),
        ("transposition", transposition),
        ("norm", norm),
        ("softmax", softmax),
        ("sum", sum),
        ("RoPE", rope),
        ("gather and scatter", rows),
        ("sort", sort),
        ("mix", mix),
        ("router", router),
    ];
    let mut checks = vec![Check::new("layer: delta rule", delta_rule)];
    for (name, operation) in operations {
        for (dtype, columns) in [(DType::F32, 96), (DType::F16, 1000), (DType::Bf16, 40_000)] {
            let is_short_only = ["RoPE", "router"].contains(&name);
            let columns = if is_short_only { columns.min(256) } else { columns };
            let check = Check::new(format!("layer: {name}, {columns} of {dtype}"), move |device| {
                let (x, values) = noise(device, &[ROWS, columns], dtype, 0)?;
                operation(&x, &values, columns)
            });
            checks.push(check.quick_if((name, dtype) == ("softmax", DType::F32)));
        }
    }
    checks
}

fn against(y: &Tensor, expected: impl IntoIterator<Item = f64>) -> Result<Finding> {
    let columns = y.shape().last().copied().unwrap_or(1);
    Ok(Finding {
        error: reference::error(&y.to_f32()?, &Vec::from_iter(expected), columns, y.dtype()),
        bound: reference::BOUND,
    })
}

fn map(x: &Tensor, values: &[f32], _: usize) -> Result<Finding> {
    let [a, b] = Expression::inputs();
    let expression = a.gelu().tanh() / b.softplus() + a.silu();
    against(&layer::map(expression, &[x, x])?, reference::map(&expression, &[values, values]))
}

fn transposition(x: &Tensor, values: &[f32], columns: usize) -> Result<Finding> {
    let y = layer::cast(&x.transpose(0, 1)?, DType::F32)?;
    against(&y, (0..values.len()).map(|at| values[at % ROWS * columns + at / ROWS].into()))
}

fn norm(x: &Tensor, values: &[f32], columns: usize) -> Result<Finding> {
    let expected = values.chunks(columns).flat_map(|row| reference::norm(NormKind::Layer, 1e-5, row, None, None));
    against(&Norm::layer(1e-5).apply(x)?, expected)
}

fn softmax(x: &Tensor, values: &[f32], columns: usize) -> Result<Finding> {
    let biases = Vec::from_iter((0..columns).map(|column| if column % 3 == 0 { f32::NEG_INFINITY } else { 0.0 }));
    let mask = Tensor::from_f32(x.device(), &biases, &[columns], DType::F32)?;
    let expected = values.chunks(columns).flat_map(|row| reference::softmax(1.0, row, Some(&biases), 1.0, None));
    against(&Softmax::new().mask(&mask).apply(x)?, expected)
}

fn sum(x: &Tensor, values: &[f32], columns: usize) -> Result<Finding> {
    against(&layer::sum_rows(x)?, values.chunks(columns).map(reference::sum))
}

fn rope(x: &Tensor, values: &[f32], columns: usize) -> Result<Finding> {
    let (positions, options) = ([0, 77, 100_000], RopeOptions::default());
    let heads = x.as_strided(&[ROWS, 1, columns], &[columns, columns, 1], 0)?;
    let y = Rope::new(&Indices::new(x.device(), &positions, &[ROWS])?, options).apply(&heads)?;
    against(
        &y,
        values.chunks(columns).zip(positions).flat_map(|(row, at)| reference::rope(&options, row, [at; 4], None)),
    )
}

/// The scatter undoes the gather.
fn rows(x: &Tensor, values: &[f32], columns: usize) -> Result<Finding> {
    let (ids, y) = (Indices::new(x.device(), &[2, 0, 1], &[ROWS])?, Tensor::zeros(x.device(), x.shape(), x.dtype())?);
    let gathered = layer::gather(x, &ids)?;
    layer::scatter(&gathered, &ids, &y)?;
    Ok(Finding::exact(gathered.to_f32()?[..columns] == values[2 * columns..] && y.to_f32()? == values))
}

fn sort(x: &Tensor, values: &[f32], columns: usize) -> Result<Finding> {
    let sorted = Vec::from_iter(values.chunks(columns).map(|row| reference::argsort(Order::Descending, row)));
    let first = |count: usize| Vec::from_iter(sorted.iter().flat_map(|row| row[..count].iter().copied()));
    let mut is_equal = layer::argsort(x, Order::Descending)?.to_vec()? == first(columns);
    for count in [1, 40] {
        is_equal &= layer::top_k(x, count)?.to_vec()? == first(count);
    }
    Ok(Finding::exact(is_equal))
}

fn mix(x: &Tensor, values: &[f32], columns: usize) -> Result<Finding> {
    let (weights, shares) = noise(x.device(), &[ROWS], DType::F32, 1)?;
    against(&layer::mix(x, &weights, None)?, reference::mix(values, &shares, &vec![0.0; columns]))
}

fn router(x: &Tensor, values: &[f32], columns: usize) -> Result<Finding> {
    let (ids, shares) = layer::route(x, 4, true)?;
    let (chosen, expected): (Vec<_>, Vec<_>) = values.chunks(columns).map(|row| reference::route(row, 4, true)).unzip();
    if ids.to_vec()? == chosen.concat() { against(&shares, expected.concat()) } else { Ok(Finding::exact(false)) }
}

fn delta_rule(device: &Device) -> Result<Finding> {
    const SIZE: usize = 64;
    let series = |seed| noise(device, &[1, ROWS, 1, SIZE], DType::F32, seed);
    let ([q, k, v, gate], rate) = ([series(0)?, series(1)?, series(2)?, series(3)?], 0.03);
    let (state, held) = noise(device, &[1, 1, SIZE, SIZE], DType::F32, 4)?;
    let rates = Tensor::from_f32(device, &[rate], &[1], DType::F32)?;
    let y = DeltaRule { q: &q.0, k: &k.0, v: &v.0, gate: &gate.0, rate: &rates }.apply(&state)?;
    let mut held = Vec::from_iter(held.into_iter().map(f64::from));
    let step =
        |token| reference::delta_rule(&mut held, [&q, &k, &v, &gate].map(|it| &it.1[token * SIZE..][..SIZE]), rate);
    against(&y, (0..ROWS).flat_map(step))
}
