//! Expressions, broadcasting, copies and casts.

use super::Layout::{self, Gaps, Odd, Plain, Transposed};
use super::{judge, widened};
use crate::case::{assert_same_bits, gaussian};
use crate::{Outcome, Suite, on_cpu};
use kukri::DType::{Bf16, F16, F32};
use kukri::layer::{Expression, cast, copy, map, map_into};
use kukri::ops::layer::reference;
use kukri::{DType, Device, Tensor};
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::SliceRandom};

pub fn register(suite: &mut Suite) {
    let [a, b] = Expression::inputs();
    let functions = [
        ("silu", a.silu()),
        ("gelu", a.gelu()),
        ("relu", a.relu()),
        ("sigmoid", a.sigmoid()),
        ("tanh", a.tanh()),
        ("softplus", a.softplus()),
        ("exp", (-a).exp()),
        ("scale_and_clamp", (a * 0.3 - 0.1).clamp(-1.0, 2.0)),
        ("div", a / b),
        ("geglu", a.gelu() * b),
        ("clamped_swiglu", a.clamped_swiglu(b, 1.702, 7.0)),
    ];
    for (name, expression) in functions {
        suite.add(format!("layers::map::{name}"), move |device| at_every_size(device, expression));
    }
    suite.add("layers::map::known_values", known_values);
    suite.add("layers::map::broadcasting", broadcasting);
    suite.add("layers::map::casts", casts);
    suite.add("layers::map::layouts", layouts);
    suite.add("layers::map::transposes", transposes);
    suite.add("layers::map::fusing_changes_no_bit", fusing);
    suite.add("layers::map::a_million_values", a_million_values);
    suite.add_where(on_cpu, "layers::map::random_views", random_views);
}

fn expected(expression: Expression, inputs: &[&Tensor], shape: &[usize]) -> Outcome<Vec<f64>> {
    let values = inputs.iter().map(|input| input.broadcast(shape)?.to_f32()).collect::<Result<Vec<_>, _>>()?;
    Ok(reference::map(&expression, &values.iter().map(Vec::as_slice).collect::<Vec<_>>()))
}

fn check(expression: Expression, inputs: &[&Tensor], shape: &[usize], dtype: DType, layout: Layout) -> Outcome {
    let y = layout.output(inputs[0].device(), shape, dtype)?;
    map_into(expression, inputs, &y.tensor)?;
    y.judge(&expected(expression, inputs, shape)?, (inputs, layout))
}

/// Each row has a size or a centre of its own, so that small results cannot hide behind large ones.
fn at_every_size(device: &Device, expression: Expression) -> Outcome {
    let sizes = [1e-12, 1e-4, 0.01, 0.2, 1.0, 5.0, 15.0, 1e4, 2e14].map(|size| (size, 0.0));
    let rows = [&sizes[..], &[(0.3, -6.0), (0.3, -2.5), (0.01, 0.25), (1.0, 20.0)]].concat();
    let shape = [rows.len(), 128];
    let input = |seed| {
        let shaped = |(index, normal): (usize, f32)| normal * rows[index / 128].0 + rows[index / 128].1;
        let mut values: Vec<f32> = gaussian(rows.len() * 128, seed).into_iter().enumerate().map(shaped).collect();
        values[4 * 128] = if seed == 0 { f32::NAN } else { 1.0 };
        Tensor::from_f32(device, &values, &shape, F32)
    };
    check(expression, &[&input(0)?, &input(1)?], &shape, F32, Plain)
}

/// The reference reads the same steps as the devices, so the making of those steps is checked here.
fn known_values(device: &Device) -> Outcome {
    let tensor = |values: &[f32]| Tensor::from_f32(device, values, &[4], F32);
    let (x, y) = (tensor(&[9.0, -1.0, 0.5, 2.0])?, tensor(&[1.0, -8.0, 8.0, 4.0])?);
    let [a, b] = Expression::inputs();
    let unit = |gate: f64, up: f64| gate / (1.0 + (-1.702 * gate).exp()) * (up + 1.0);
    let gated = [unit(7.0, 1.0), unit(-1.0, -7.0), unit(0.5, 7.0), unit(2.0, 4.0)];
    judge(&map(a.clamped_swiglu(b, 1.702, 7.0), &[&x, &y])?, &gated, "clamped_swiglu")?;
    judge(&map((3.0 - b) * (a * 2.0 - 3.0) / (a * 2.0).max(b), &[&x, &y])?, &[5.0 / 3.0, 27.5, 1.25, -0.25], "a mix")?;
    map_into(2.5.into(), &[], &x)?;
    judge(&x, &[2.5; 4], "a constant")
}

fn broadcasting(device: &Device) -> Outcome {
    let ([a, b, c, d], shape) = (Expression::inputs(), [2, 3, 5, 40]);
    let x = Plain.gaussian(device, &shape, F32, 0)?;
    for other in [&[40][..], &[3, 1, 40], &[2, 1, 5, 1], &[]] {
        let other = Plain.gaussian(device, other, F16, 1)?;
        judge(&map(b - a, &[&x, &other])?, &expected(b - a, &[&x, &other], &shape)?, other)?;
    }
    let parts = [(&[2, 1, 1, 40][..], Bf16), (&[5, 1], F32), (&[3, 5, 40], F16), (&[40], F32)];
    let parts =
        (0..4).map(|i| Plain.gaussian(device, parts[i].0, parts[i].1, i as u64)).collect::<Outcome<Vec<_>>>()?;
    let parts: Vec<&Tensor> = parts.iter().collect();
    let y = map(a * b + c * d, &parts)?;
    assert_eq!((y.shape(), y.dtype()), (&shape[..], Bf16));
    judge(&y, &expected(a * b + c * d, &parts, &shape)?, "four inputs")
}

fn casts(device: &Device) -> Outcome {
    let mut values = gaussian(1024, 2);
    let edges = [0.0, -0.0, 65519.0, 65520.0, 3e-8, 6e-8, 1e-40, 1.0 + 2f32.powi(-11), 1.0 + 2f32.powi(-8), f32::MAX];
    values[..edges.len()].copy_from_slice(&edges);
    values[edges.len()] = f32::NEG_INFINITY;
    for (from, to) in DType::ALL.into_iter().flat_map(|from| DType::ALL.map(|to| (from, to))) {
        let y = cast(&Tensor::from_f32(device, &values, &[4, 256], from)?, to)?;
        let rounded: Vec<f32> = values.iter().map(|&value| to.round(from.round(value))).collect();
        assert_same_bits(&y.to_f32()?, &rounded, format_args!("{from} to {to}"));
    }
    Ok(())
}

fn layouts(device: &Device) -> Outcome {
    let [gate, up] = Expression::inputs();
    let cases = [
        (&[2, 3, 2, 3, 48][..], Gaps, Gaps),
        (&[3, 520], Gaps, Plain),
        (&[3, 520], Odd, Plain),
        (&[3, 520], Plain, Odd),
        (&[3, 1001], Plain, Plain),
        (&[300, 3], Gaps, Odd),
        (&[1], Odd, Odd),
    ];
    for (shape, from, to) in cases {
        let (x, other) = (from.gaussian(device, shape, F16, 3)?, from.gaussian(device, shape, F16, 4)?);
        check(gate.silu() * up, &[&x, &other], shape, F16, to)?;
        let truth = expected(gate.silu() * up, &[&x, &other], shape)?;
        map_into(gate.silu() * up, &[&x, &other], &other)?;
        judge(&other, &truth, ("in place", from))?;
    }
    Ok(())
}

fn transposes(device: &Device) -> Outcome {
    let [a, b] = Expression::inputs();
    for (shape, from, to) in [([2, 136, 264], Bf16, Bf16), ([3, 68, 12], F32, F16), ([1, 37, 50], F16, F16)] {
        check(a, &[&Transposed.gaussian(device, &shape, from, 5)?], &shape, to, Gaps)?;
        check(a, &[&Plain.gaussian(device, &shape, from, 6)?], &shape, to, Transposed)?;
    }
    let shape = [24, 3, 40];
    let x = Gaps.gaussian(device, &[40, 3, 24], F16, 7)?.transpose(0, 2)?;
    let others = [Plain.gaussian(device, &shape, F16, 8)?, Plain.gaussian(device, &[24, 1, 1], F32, 9)?];
    check(a + b * Expression::input(2), &[&x, &others[0], &others[1]], &shape, F16, Plain)?;
    check(a + b, &[&others[0], &Plain.gaussian(device, &[40, 3, 24], F32, 10)?.transpose(0, 2)?], &shape, F16, Plain)
}

fn fusing(device: &Device) -> Outcome {
    let [a, b] = Expression::inputs();
    let (x, y) = (Plain.gaussian(device, &[1024], F32, 11)?, Plain.gaussian(device, &[1024], F32, 12)?);
    let apart = map(a + b, &[&map(a * b, &[&map(a.silu(), &[&x])?, &y])?, &x])?;
    assert_same_bits(&map(a.silu() * b + a, &[&x, &y])?.to_f32()?, &apart.to_f32()?, "fused");
    Ok(())
}

/// A GPU's threads then take several turns.
fn a_million_values(device: &Device) -> Outcome {
    let [a, b] = Expression::inputs();
    let x = Plain.gaussian(device, &[259, 8208], Bf16, 13)?;
    let halves = [x.narrow(1, 0..4104)?, x.narrow(1, 4104..8208)?];
    check(a.silu() * b, &[&halves[0], &halves[1]], &[259, 4104], Bf16, Plain)?;
    let last = |x: &Tensor| x.narrow(0, 258..259);
    let (among, alone) = (map(a.gelu(), &[&halves[0]])?, map(a.gelu(), &[&last(&halves[0])?])?);
    assert_same_bits(&last(&among)?.to_f32()?, &alone.to_f32()?, "alone");
    check(a, &[&x.as_strided(&[8300, 128], &[136, 1], 0)?], &[8300, 128], F32, Plain)?;
    check(a, &[&x.narrow(1, 1..4100)?], &[259, 4099], Bf16, Odd)
}

fn random_views(device: &Device) -> Outcome {
    let mut random = SmallRng::seed_from_u64(0);
    let source = Plain.gaussian(device, &[1 << 12], F32, 14)?;
    for _ in 0..200 {
        let shape: Vec<usize> = (0..random.random_range(0..5)).map(|_| random.random_range(0..6)).collect();
        let strides: Vec<usize> = shape.iter().map(|_| [0, 1, 2, 5, 10, 25][random.random_range(0..6)]).collect();
        let x = source.as_strided(&shape, &strides, random.random_range(0..9))?;
        let mut steps = [1, 5, 25, 125];
        steps.shuffle(&mut random);
        let y = Tensor::zeros(device, &[625], F32)?.as_strided(&shape, &steps[..shape.len()], 0)?;
        copy(&x, &y)?;
        judge(&y, &widened(&x.to_f32()?), (strides, steps))?;
    }
    Ok(())
}
