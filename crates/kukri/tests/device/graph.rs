//! A graph gives what its operations give one by one, in fewer steps and less memory.

use crate::case::{assert_refused, assert_same_bits, gaussian_tensor};
use crate::{Outcome, Suite};
use kukri::layer::{Expression, Norm, copy, map, map_into};
use kukri::{DType, Device, Format, Graph, HostBuffer, Indices, Matrix, Tensor, Weight, linear};

const K: usize = 256;

pub fn register(suite: &mut Suite) {
    suite.add("graph::runs_only_when_asked_and_on_new_inputs", runs_only_when_asked);
    suite.add("graph::temporaries_share_memory", temporaries_share_memory);
    suite.add("graph::epilogues_join_their_product", epilogues_join_their_product);
    suite.add("graph::a_held_tensor_is_not_fused_away", a_held_tensor_stays);
    suite.add("graph::nothing_moves_past_a_write", nothing_moves_past_a_write);
    suite.add("graph::refusals", refusals);
    suite.add("graph::profile", profile);
    suite.add("graph::reading_into_a_host_buffer", reading_into_a_host_buffer);
    suite.add("graph::running_and_reading", running_and_reading);
}

pub fn weight(device: &Device, format: Format, [n, k]: [usize; 2], seed: u64) -> Outcome<Weight> {
    Ok(Weight::new(device, &Matrix::random(format, n, k, seed)?)?)
}

fn add(a: &Tensor, b: &Tensor) -> kukri::Result<Tensor> {
    let [left, right] = Expression::inputs();
    map(left + right, &[a, b])
}

/// Checks a graph's result against the eager one, and returns its steps.
pub fn compare(device: &Device, bound: f32, work: impl Fn() -> kukri::Result<Vec<Tensor>>) -> Outcome<usize> {
    let (graph, outputs) = Graph::record(device, &work)?;
    graph.run()?;
    for (actual, expected) in outputs.iter().zip(work()?) {
        let (len, actual, expected) = (*expected.shape().last().unwrap(), actual.to_f32()?, expected.to_f32()?);
        for (actual, expected) in actual.chunks(len).zip(expected.chunks(len)) {
            let square = |value: f32| f64::from(value).powi(2);
            let error: f64 = actual.iter().zip(expected).map(|(a, b)| square(a - b)).sum();
            let size: f64 = expected.iter().copied().map(square).sum();
            assert!(error <= square(bound) * size, "the error is {:e}", (error / size).sqrt());
        }
    }
    Ok(graph.step_count())
}

fn runs_only_when_asked(device: &Device) -> Outcome {
    let (table, ids) = (weight(device, Format::Q8_0, [50, K], 0)?, Indices::new(device, &[1, 2], &[2])?);
    let total = Tensor::zeros(device, &[2, K], DType::F32)?;
    let [a, b] = Expression::inputs();
    let (graph, ()) = Graph::record(device, || map_into(a + b, &[&total, &table.rows(&ids, DType::F32)?], &total))?;
    assert_eq!(total.to_f32()?, [0.0; 2 * K]);
    graph.run()?;
    ids.write(&[7, 49])?;
    graph.run()?;
    let rows = table.dequantize()?.to_f32()?;
    let sum = |a: usize, b: usize| (0..K).map(|column| rows[a * K + column] + rows[b * K + column]).collect::<Vec<_>>();
    assert_same_bits(&total.to_f32()?, &[sum(1, 7), sum(2, 49)].concat(), "the total");
    Ok(())
}

fn temporaries_share_memory(device: &Device) -> Outcome {
    let x = gaussian_tensor(device, &[4, K], DType::F32, 0)?;
    let chain = || {
        let early = add(&x, &x)?;
        let late = (0..20).try_fold(add(&early, &x)?, |sum, _| add(&sum, &x))?;
        Ok(vec![add(&late, &early)?])
    };
    compare(device, 0.0, chain)?;
    assert_eq!(Graph::record(device, chain)?.0.temporary_bytes(), 3 * 4 * K * 4);
    Ok(())
}

fn epilogues_join_their_product(device: &Device) -> Outcome {
    let (weight, bias) = (weight(device, Format::Q4_K, [K, K], 0)?, gaussian_tensor(device, &[K], DType::F32, 1)?);
    let [a, b] = Expression::inputs();
    for m in [1, 3, 100] {
        let x = gaussian_tensor(device, &[m, K], DType::F32, 2)?;
        let layer = || Ok(vec![add(&x, &map(a.silu(), &[&add(&linear(&x, &weight)?, &bias)?])?)?]);
        assert_eq!(compare(device, 1e-5, layer)?, 1, "M = {m}");
        assert_eq!(compare(device, 1e-5, || Ok(vec![map(a * b, &[&bias, &Norm::rms(1e-6).apply(&x)?])?]))?, 1);
    }
    Ok(())
}

fn a_held_tensor_stays(device: &Device) -> Outcome {
    let (weight, x) = (weight(device, Format::Q4_K, [K, K], 0)?, gaussian_tensor(device, &[3, K], DType::F32, 1)?);
    let both = || linear(&x, &weight).and_then(|y| Ok(vec![add(&y, &x)?, y]));
    assert_eq!(compare(device, 0.0, both)?, 2);
    Ok(())
}

fn nothing_moves_past_a_write(device: &Device) -> Outcome {
    let weight = weight(device, Format::Q4_K, [K, K], 0)?;
    let [first, second] = [1, 2].map(|seed| gaussian_tensor(device, &[3, K], DType::F32, seed).unwrap());
    let [a, b] = Expression::inputs();
    compare(device, 2e-3, || {
        let x = add(&first, &first)?;
        let (y, normed) = (linear(&x, &weight)?, Norm::rms(1e-6).apply(&x)?);
        copy(&second, &x)?;
        let (sum, again) = (add(&y, &first)?, linear(&x, &weight)?);
        map_into(a + b, &[&linear(&x, &weight)?, &x], &x)?;
        Ok(vec![sum, again, linear(&normed, &weight)?, x])
    })?;
    Ok(())
}

fn refusals(device: &Device) -> Outcome {
    let (x, ids) = (gaussian_tensor(device, &[4], DType::F32, 0)?, Indices::new(device, &[0], &[1])?);
    assert_refused(Graph::record(device, || x.to_f32()), "reading a tensor cannot be part of a graph");
    assert_refused(Graph::record(device, || ids.write(&[1])), "writing ids cannot be part of a graph");
    assert_refused(Graph::record(device, || Graph::record(device, || Ok(()))), "another graph");

    let mut escaped = None;
    let failed = Graph::record(device, || {
        escaped = Some(add(&x, &x)?);
        device.synchronize()
    });
    assert_refused(failed, "waiting for the device");
    let escaped = escaped.unwrap();
    assert_refused(escaped.to_f32(), "whose recording failed");
    assert_refused(add(&escaped, &x), "whose recording failed");
    assert_refused(Graph::record(device, || add(&escaped, &x)), "whose recording failed");
    assert_eq!(add(&x, &x)?.to_f32()?[0], 2.0 * x.to_f32()?[0]);
    Ok(())
}

fn profile(device: &Device) -> Outcome {
    let (weight, x) = (weight(device, Format::Q4_K, [K, K], 0)?, gaussian_tensor(device, &[3, K], DType::F32, 1)?);
    let profile = Graph::record(device, || Norm::layer(1e-6).apply(&linear(&x, &weight)?))?.0.profile()?;
    assert!(!profile.products.is_zero() && profile.attention.is_zero() && !profile.rest.is_zero(), "{profile:?}");
    Ok(())
}

fn reading_into_a_host_buffer(device: &Device) -> Outcome {
    let (x, mut host) = (gaussian_tensor(device, &[5, 7], DType::F32, 0)?, HostBuffer::new());
    let halves = gaussian_tensor(device, &[9, 9], DType::F16, 1)?;
    for tensor in [x.narrow(0, 2..3)?, x.clone(), x.transpose(0, 1)?, x.narrow(1, 1..3)?, halves, x.narrow(0, 0..0)?] {
        assert_same_bits(tensor.read(&mut host)?, &tensor.to_f32()?, format!("{tensor:?}"));
    }
    Ok(())
}

/// One buffer serves graphs of several sizes, and results that the last product does not write or does not fill.
fn running_and_reading(device: &Device) -> Outcome {
    let (table, head) = (weight(device, Format::Q8_0, [50, K], 0)?, weight(device, Format::Q6_K, [20_001, K], 1)?);
    let record = |m: usize| -> Outcome<_> {
        let ids = Indices::new(device, &vec![0; m], &[m])?;
        let (graph, [x, y]) = Graph::record(device, || {
            let x = table.rows(&ids, DType::F32)?;
            Ok([x.clone(), linear(&x, &head)?])
        })?;
        Ok((graph, ids, [y.clone(), y.transpose(0, 1)?, y.narrow(1, 1..9)?, x]))
    };
    let (graphs, mut host) = ([record(1)?, record(20)?, record(60)?], HostBuffer::new());
    for (round, (graph, ids, results)) in graphs.iter().cycle().take(6).enumerate() {
        for (index, result) in results.iter().enumerate() {
            ids.write(&Vec::from_iter((0..ids.shape()[0]).map(|token| ((token + 4 * round + index) % 50) as i32)))?;
            let read = graph.run_and_read(result, &mut host)?.to_vec();
            graph.run()?;
            assert_same_bits(&read, &result.to_f32()?, format!("{result:?}"));
        }
    }
    Ok(())
}
