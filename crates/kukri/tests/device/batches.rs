//! Stacks of matrices, times activations with axes in front of `[M, K]`.

use crate::case::{Case, FEW_AND_MANY, all, assert_same_bits, gaussian, gaussian_tensor, label, nan_tensor};
use crate::formats::shuffled;
use crate::stack::{KINDS, Rows, Stack};
use crate::{Outcome, Suite};
use kukri::DType::{Bf16, F32};
use kukri::{Activation, Blocks, Device, Linear, Precision, Tensor, Weight, linear};

pub fn register(suite: &mut Suite) {
    for (format, m) in KINDS.into_iter().flat_map(|format| FEW_AND_MANY.map(|m| (format, m))) {
        let case = Case::new(format, m).dtype(F32).shape(75, 256);
        let mut add = |name: &str, test: fn(&Device, Case) -> Outcome| {
            suite.add(format!("batches::{}::{name}_m{m}", label(format)), move |device| test(device, case));
        };
        add("broadcast", broadcast);
        add("permuted", permuted);
        add("stride_0", stride_0);
        if format == KINDS[0] {
            add("permuted_bf16", |device, case| permuted(device, case.dtype(Bf16)));
            add("exact", |device, case| permuted(device, Case { precision: Precision::Exact, ..case }));
            add("in_place", in_place);
            add("act_order", act_order);
        }
    }
    let case = Case::new(KINDS[0], 1).dtype(F32).shape(75, 256);
    suite.add("batches::many_small_products", move |device| plain(device, case, &[300], &[600]));
    suite.add("batches::no_tokens", move |device| {
        let weight = Weight::stacked(device, &Stack::new(case, 2)?.matrix, &[2])?;
        for [batch, m] in [[0, 3], [2, 0]] {
            assert_eq!(linear(&Tensor::zeros(device, &[batch, m, case.k], F32)?, &weight)?.shape(), [batch, m, case.n]);
        }
        Ok(())
    });
}

/// ggml's rule: along each axis, consecutive entries of `batch` share a matrix of `stack`. Further axes are in front.
fn route(stack: &[usize], batch: &[usize], m: usize) -> impl Fn(usize) -> Option<usize> {
    move |row| {
        let (mut entry, mut matrix, mut step) = (row / m, 0, 1);
        for (&matrices, &entries) in stack.iter().rev().zip(batch.iter().rev()) {
            matrix += entry % entries / (entries / matrices) * step;
            (entry, step) = (entry / entries, step * matrices);
        }
        Some(matrix)
    }
}

fn no_epilogue(x: &[f32]) -> Rows<'_> {
    Rows { x, bias: None, residual: None }
}

fn plain(device: &Device, case: Case, axes: &[usize], batch: &[usize]) -> Outcome {
    check(device, &Stack::new(case, axes.iter().product())?, axes, batch)
}

fn check(device: &Device, stack: &Stack, axes: &[usize], batch: &[usize]) -> Outcome {
    let Case { m, n, k, x, y, .. } = stack.case;
    let weight = Weight::stacked(device, &stack.matrix, axes)?;
    assert_eq!((weight.stack(), weight.shape()), (axes, [n, k]));
    let x = gaussian_tensor(device, &[batch, &[m, k]].concat(), x, 2)?;
    let y = nan_tensor(device, &[batch, &[m, n]].concat(), y)?;
    Linear::new(&weight).apply_into(&x, &y)?;
    let outcome = stack.judge(device, no_epilogue(&x.to_f32()?), &y, route(axes, batch, m));
    outcome.map_err(|error| format!("{axes:?} times {batch:?}: {error}").into())
}

fn broadcast(device: &Device, case: Case) -> Outcome {
    let shapes: [(&[usize], &[usize]); 6] =
        [(&[3], &[3]), (&[2], &[6]), (&[1], &[2]), (&[3], &[2, 3]), (&[2, 3], &[4, 6]), (&[2, 1], &[2, 3])];
    all(shapes.map(|(axes, batch)| plain(device, case, axes, batch)))
}

fn act_order(device: &Device, case: Case) -> Outcome {
    let stack = Stack { case, matrix: shuffled(Stack::new(case, 2)?.matrix)? };
    check(device, &stack, &[2], &[4])
}

/// As attention has them: heads lie inside tokens. Rows have gaps, with NaNs in `x` and values to keep in `y`.
fn permuted(device: &Device, case: Case) -> Outcome {
    const UNTOUCHED: f32 = -24576.0;
    const GAP: usize = 8;
    let (Case { m, n, k, .. }, axes, batch) = (case, [2, 2], [2, 4]);
    let rows = batch[0] * batch[1] * m;
    let spread = |values: Vec<f32>, len: usize, gap: f32, dtype| -> Outcome<[Tensor; 2]> {
        let values: Vec<f32> = values.chunks(len).flat_map(|row| [row, &[gap; GAP]].concat()).collect();
        let buffer = Tensor::from_f32(device, &values, &[batch[0], m, batch[1], len + GAP], dtype)?.transpose(1, 2)?;
        Ok([buffer.narrow(3, 0..len)?, buffer.narrow(3, len..len + GAP)?])
    };
    let [x, _] = spread(gaussian(rows * k, 2), k, f32::NAN, case.x)?;
    let [y, gaps] = spread(vec![f32::NAN; rows * n], n, UNTOUCHED, case.y)?;

    let stack = Stack::new(case, 4)?;
    case.linear(&Weight::stacked(device, &stack.matrix, &axes)?, None, None).apply_into(&x, &y)?;
    assert_same_bits(&gaps.to_f32()?, &vec![UNTOUCHED; rows * GAP], "the gaps");
    let values = x.to_f32()?;
    stack.judge(device, no_epilogue(&values), &y, route(&axes, &batch, m))?;

    // With one matrix, all three axes count tokens, and no two of them merge.
    let single = Stack::new(case, 1)?;
    let y = case.linear(&Weight::new(device, &single.matrix)?, None, None).apply(&x)?;
    single.judge(device, no_epilogue(&values), &y, |_| Some(0))
}

/// One matrix seen three times, and then one entry of the activations seen three times.
fn stride_0(device: &Device, case: Case) -> Outcome {
    let Case { m, n, k, .. } = case;
    let (single, x) = (Stack::new(case, 1)?, gaussian_tensor(device, &[3, m, k], case.x, 2)?);
    let blocks =
        Blocks::new(device, &single.matrix, &[])?.as_strided(&[3, n, k], &[0, single.matrix.row_bytes()], 0)?;
    single.judge(device, no_epilogue(&x.to_f32()?), &linear(&x, blocks.as_weight())?, |_| Some(0))?;

    let (stack, x) = (Stack::new(case, 3)?, x.as_strided(&[3, m, k], &[0, k, 1], 0)?);
    let y = linear(&x, &Weight::stacked(device, &stack.matrix, &[3])?)?;
    stack.judge(device, no_epilogue(&x.to_f32()?), &y, route(&[3], &[3], m))
}

/// The whole epilogue, added to a permuted output. All the matrices share the bias.
fn in_place(device: &Device, case: Case) -> Outcome {
    let case @ Case { m, n, k, .. } = Case { activation: Some(Activation::Silu), ..case };
    let stack = Stack::new(case, 2)?;
    let (x, bias) = (gaussian_tensor(device, &[4, m, k], case.x, 2)?, gaussian_tensor(device, &[n], F32, 3)?);
    let y = gaussian_tensor(device, &[m, 4, n], case.y, 4)?.transpose(0, 1)?;
    let (values, biases, residual) = (x.to_f32()?, bias.to_f32()?.repeat(2), y.to_f32()?);
    let weight = Weight::stacked(device, &stack.matrix, &[2])?;
    let linear = case.linear(&weight, Some(&bias), Some(&y));
    let apart = linear.apply(&x)?;
    linear.apply_into(&x, &y)?;
    assert_same_bits(&y.to_f32()?, &apart.to_f32()?, "in place");
    let rows = Rows { x: &values, bias: Some(&biases), residual: Some(&residual) };
    stack.judge(device, rows, &y, route(&[2], &[4], m))
}
