//! Products that a graph fuses give what the separate operations give, and a token keeps its bits in any small batch.

use crate::anisotropy::anisotropic;
use crate::case::{Case, INT4, assert_same_bits, gaussian_tensor};
use crate::formats::shuffled;
use crate::graph::{compare, weight};
use crate::{Outcome, Suite, on_portable};
use kukri::cuda::Kernels;
use kukri::layer::{Expression, Norm, map};
use kukri::{DType, Device, DeviceId, Format, Graph, Indices, Linear, Matrix, Tensor, Weight, linear, moe_linear};

/// Each side is within a product's bound of the truth, through up to two products.
const BOUND: f32 = 4e-3;
const MIXES: [(&str, [Format; 3]); 4] = [
    ("q4_k_m", [Format::Q4_K, Format::Q4_K, Format::Q6_K]),
    ("three_formats", [Format::Q4_0, Format::Q8_0, Format::IQ4_XS]),
    ("reordered", [Format::IQ2_XS, INT4, Format::IQ3_S]),
    ("dense", [Format::Dense(DType::Bf16); 3]),
];

pub fn register(suite: &mut Suite) {
    for (name, formats) in MIXES {
        for m in [1, 3, 16, 100] {
            suite.add(format!("fusions::projections::{name}_m{m}"), move |device| projections(device, formats, m));
            suite.add(format!("fusions::feed_forward::{name}_m{m}"), move |device| feed_forward(device, formats, m));
        }
    }
    for format in [Format::Q4_K, Format::Q1_0, Format::IQ2_XS, Format::Q8_0] {
        // Few rows slice K, and many make a block take several tiles.
        for [m, n, k] in [[20, 200, 4096], [75, 9001, 256], [600, 9000, 512]] {
            suite.add_where(crate::on_cuda, format!("fusions::gates::{format}_m{m}"), move |device| {
                gate(device, format, [m, n, k])
            });
        }
    }
    for m in [1, 70] {
        suite.add_where(crate::on_cpu, format!("fusions::roundings::m{m}"), move |device| roundings(device, m));
    }
    for m in [1, 5, 16, 200] {
        suite.add(format!("fusions::experts::m{m}"), move |device| experts(device, m));
    }
    for k in [96, 2080, 8192, 8224] {
        suite.add(format!("fusions::norms::k{k}"), move |device| norms(device, k));
    }
    suite.add_where(|it| !on_portable(it), "fusions::a_token_keeps_its_bits", a_token_keeps_its_bits);
    for kernels in [Kernels::Mma, Kernels::Int8] {
        suite.add_where(crate::on_cuda, format!("fusions::on_{kernels}"), move |device| {
            let device = device.with_kernels(kernels)?;
            for m in [1, 3, 100] {
                projections(&device, MIXES[0].1, m)?;
                feed_forward(&device, MIXES[0].1, m)?;
            }
            Ok(())
        });
    }
}

/// `compare`, which must also leave at most that many steps. On the CPU fusion changes no bit.
fn check(device: &Device, most_steps: usize, work: impl Fn() -> kukri::Result<Vec<Tensor>>) -> Outcome {
    let quantizes = device.gpu().is_ok_and(|gpu| gpu.kernels.may_quantize(gpu.architecture));
    let steps = compare(
        device,
        if device.id() == DeviceId::Cpu {
            0.0
        } else if quantizes {
            2e-2
        } else {
            BOUND
        },
        work,
    )?;
    assert!(steps <= most_steps, "{steps} steps");
    Ok(())
}

fn normed(x: &Tensor, scales: &Tensor) -> kukri::Result<Tensor> {
    Norm::rms(1e-5).weight(scales).apply(x)
}

fn swiglu(gate: &Tensor, up: &Tensor) -> kukri::Result<Tensor> {
    let [a, b] = Expression::inputs();
    map(a.silu() * b, &[gate, up])
}

fn add(a: &Tensor, b: &Tensor) -> kukri::Result<Tensor> {
    let [left, right] = Expression::inputs();
    map(left + right, &[a, b])
}

fn floats(device: &Device, shape: &[usize], seed: u64) -> Outcome<Tensor> {
    gaussian_tensor(device, shape, DType::F32, seed)
}

fn projections(device: &Device, [q, k, v]: [Format; 3], m: usize) -> Outcome {
    let weights =
        [weight(device, q, [520, 768], 0)?, weight(device, k, [130, 768], 1)?, weight(device, v, [77, 768], 2)?];
    let (x, scales, bias) = (floats(device, &[m, 768], 3)?, floats(device, &[768], 4)?, floats(device, &[130], 5)?);
    check(device, 1, || {
        let x = normed(&x, &scales)?;
        Ok(vec![linear(&x, &weights[0])?, Linear::new(&weights[1]).bias(&bias).apply(&x)?, linear(&x, &weights[2])?])
    })
}

struct FeedForward {
    scales: Tensor,
    weights: [Weight; 3],
}

impl FeedForward {
    fn new(device: &Device, [gate, up, down]: [Format; 3], k: usize, n: usize) -> Outcome<FeedForward> {
        let weights =
            [weight(device, gate, [n, k], 0)?, weight(device, up, [n, k], 1)?, weight(device, down, [k, n], 2)?];
        Ok(FeedForward { scales: floats(device, &[k], 3)?, weights })
    }

    fn inner(&self, x: &Tensor) -> kukri::Result<Tensor> {
        let ([gate, up, down], x) = (&self.weights, normed(x, &self.scales)?);
        linear(&swiglu(&linear(&x, gate)?, &linear(&x, up)?)?, down)
    }
}

fn feed_forward(device: &Device, formats: [Format; 3], m: usize) -> Outcome {
    let (layer, x) = (FeedForward::new(device, formats, 512, 1280)?, floats(device, &[m, 512], 4)?);
    check(device, 2, || Ok(vec![layer.inner(&x)?]))?;
    check(device, 2, || Ok(vec![add(&layer.inner(&x)?, &x)?]))
}

/// The two matrices differ in their gains.
fn gate(device: &Device, format: Format, [m, n, k]: [usize; 3]) -> Outcome {
    let up = Matrix::random(format, n, k, 1)?.map_floats(|_, scale| scale * 8.0);
    let (gate, up, x) = (weight(device, format, [n, k], 0)?, Weight::new(device, &up)?, floats(device, &[m, k], 2)?);
    let steps = if device.gpu()?.architecture.major == 9 { 1 } else { 2 };
    check(device, steps, || Ok(vec![swiglu(&linear(&x, &gate)?, &linear(&x, &up)?)?]))
}

/// Weights of one format that cannot share their tokens' rounding, as siblings and as the two halves of a gate.
fn roundings(device: &Device, m: usize) -> Outcome {
    let case = Case::new(INT4, m).shape(2051, 256);
    let matrices = [case.matrix()?, anisotropic(case, 1)?, shuffled(case.matrix()?)?];
    let weights = matrices.iter().map(|matrix| Weight::new(device, matrix)).collect::<kukri::Result<Vec<_>>>()?;
    let (x, other, scales) = (floats(device, &[m, 256], 0)?, floats(device, &[m, 256], 1)?, floats(device, &[256], 2)?);
    let all = |x: Tensor| weights.iter().map(|weight| linear(&x, weight)).collect();
    check(device, 1, || all(normed(&x, &scales)?))?;
    check(device, 3, || all(swiglu(&add(&x, &other)?, &add(&x, &x)?)?))?;
    for [gate, up] in [[0, 1], [1, 2], [2, 0]] {
        check(device, 1, || Ok(vec![swiglu(&linear(&x, &weights[gate])?, &linear(&x, &weights[up])?)?]))?;
    }
    Ok(())
}

fn experts(device: &Device, m: usize) -> Outcome {
    let (count, used, k, n) = (16, 3, 512, 256);
    let stack = |[n, k]: [usize; 2], seed| -> Outcome<Weight> {
        Ok(Weight::stacked(device, &Matrix::random(Format::Q4_K, count * n, k, seed)?, &[count])?)
    };
    let (gate, up, down) = (stack([n, k], 0)?, stack([n, k], 1)?, stack([k, n], 2)?);
    // Some are out of range.
    let ids: Vec<i32> = (0..m * used).map(|at| (at * 7 % (count + 1)) as i32).collect();
    let (ids, x, scales) =
        (Indices::new(device, &ids, &[m, used])?, floats(device, &[m, k], 3)?, floats(device, &[k], 4)?);
    let router = weight(device, Format::Dense(DType::F32), [64, k], 5)?;
    check(device, 4, || {
        let x = normed(&x, &scales)?;
        let (logits, gate) = (linear(&x, &router)?, moe_linear(&x, &gate, &ids)?);
        let inner = swiglu(&gate, &moe_linear(&x, &up, &ids)?)?;
        Ok(vec![logits, moe_linear(&inner, &down, &ids)?])
    })
}

/// Ragged, long and too long tokens, of any size, at an offset, with a weight of any type and alignment.
fn norms(device: &Device, k: usize) -> Outcome {
    let weight = weight(device, Format::Q8_0, [64, k], 0)?;
    let sizes = Tensor::from_f32(device, &[1.0, 1e15, 0.0, 1e-3, 1e-20], &[5, 1], DType::F32)?;
    let [a, b] = Expression::inputs();
    let x = map(a * b, &[&floats(device, &[5, k], 1)?, &sizes])?;
    let shifted = gaussian_tensor(device, &[k + 1], DType::Bf16, 2)?.narrow(0, 1..k + 1)?;
    for scales in [floats(device, &[k], 3)?, shifted] {
        let steps = if k <= 8192 { 1 } else { 2 };
        check(device, steps, || Ok(vec![linear(&normed(&x, &scales)?, &weight)?]))?;
        check(device, steps, || Ok(vec![linear(&normed(&x.narrow(0, 1..2)?, &scales)?, &weight)?]))?;
        check(device, steps, || Ok(vec![linear(&normed(&x, &scales)?.narrow(0, 3..4)?, &weight)?]))?;
    }
    Ok(())
}

fn a_token_keeps_its_bits(device: &Device) -> Outcome {
    let (layer, x) = (FeedForward::new(device, MIXES[0].1, 2048, 512)?, floats(device, &[16, 2048], 4)?);
    let siblings = [weight(device, Format::Q4_K, [256, 2048], 5)?, weight(device, Format::Q6_K, [64, 2048], 6)?];
    let last_token = |m: usize| -> Outcome<Vec<f32>> {
        let (graph, outputs) = Graph::record(device, || {
            let x = x.narrow(0, 16 - m..16)?;
            let x = normed(&add(&layer.inner(&x)?, &x)?, &layer.scales)?;
            siblings.iter().map(|weight| linear(&x, weight)?.narrow(0, m - 1..m)).collect::<kukri::Result<Vec<_>>>()
        })?;
        graph.run()?;
        Ok([outputs[0].to_f32()?, outputs[1].to_f32()?].concat())
    };
    let alone = last_token(1)?;
    for m in [2, 9, 16] {
        assert_same_bits(&last_token(m)?, &alone, format!("among {m}"));
    }
    Ok(())
}
