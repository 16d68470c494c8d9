//! Operands and settings that do not fit give a one-line error, before any launch.

use crate::case::assert_refused;
use crate::{Outcome, Suite, on_cuda};
use kukri::DType::F16;
use kukri::{Alibi, Attention, Blocks, Device, Format, Indices, Tensor, attention};

pub fn register(suite: &mut Suite) {
    suite.add("attention::refusals::shapes", shapes);
    suite.add("attention::refusals::sizes_and_types", sizes_and_types);
    suite.add("attention::refusals::settings", settings);
    suite.add("attention::refusals::outputs", outputs);
    suite.add_where(on_cuda, "attention::refusals::wrong_device", wrong_device);
}

/// 3 queries of 4 heads, and 5 keys of 2.
fn operands(device: &Device) -> Outcome<(Tensor, Tensor)> {
    Ok((Tensor::zeros(device, &[4, 3, 64], F16)?, Tensor::zeros(device, &[2, 5, 64], F16)?))
}

fn shapes(device: &Device) -> Outcome {
    let ((q, cache), zeros) = (operands(device)?, |shape: &[usize]| Tensor::zeros(device, shape, F16));
    for shape in [&[][..], &[3, 64], &[1, 1, 4, 3, 64]] {
        assert_refused(attention(&zeros(shape)?, &cache, &cache), &format!("q is {shape:?}"));
    }
    for shape in [&[5, 64][..], &[1, 2, 5, 64], &[2, 5, 128], &[3, 5, 64], &[0, 5, 64]] {
        assert_refused(attention(&q, &zeros(shape)?, &cache), &format!("k is {shape:?}"));
    }
    for shape in [&[1, 5, 64][..], &[2, 6, 64], &[1, 2, 5, 64]] {
        assert_refused(attention(&q, &cache, &zeros(shape)?), &format!("v is {shape:?}"));
    }
    let two = zeros(&[2, 2, 5, 64])?;
    assert_refused(attention(&zeros(&[3, 4, 3, 64])?, &two, &two), "a batch and heads that divide");
    assert_refused(attention(&q, &cache, &zeros(&[2, 64, 5])?.transpose(1, 2)?), "no gaps in a row");

    let plain = Attention::new(&cache, &cache);
    for shape in [&[][..], &[3, 6], &[3, 1], &[2, 5], &[2, 3, 5], &[2, 4, 3, 5], &[1, 1, 1, 3, 5]] {
        assert_refused(plain.mask(&zeros(shape)?).apply(&q), &format!("the mask is {shape:?}"));
    }
    assert_refused(plain.mask(&zeros(&[5, 3])?.transpose(0, 1)?).apply(&q), "the rows of the mask have gaps");
    assert_refused(plain.sinks(&zeros(&[2])?).apply(&q), "sinks is [2]");
    let lengths = Indices::new(device, &[1, 1], &[2])?;
    assert_refused(plain.key_lengths(&lengths).apply(&q), "key lengths is [2]");
    assert_refused(plain.query_lengths(&lengths).apply(&q), "query lengths is [2]");
    Ok(())
}

fn sizes_and_types(device: &Device) -> Outcome {
    let zeros = |size: usize| Tensor::zeros(device, &[1, 1, size], F16);
    for (keys, values) in [(32, 32), (100, 100), (264, 264), (576, 576), (128, 64), (128, 192)] {
        let cause = format!("no heads of {keys} for keys and {values} for values");
        assert_refused(attention(&zeros(keys)?, &zeros(keys)?, &zeros(values)?), &cause);
    }
    let (dense, blocks) = (zeros(256)?, Blocks::zeros(device, Format::Q4_K, &[1, 1, 256])?);
    assert_refused(attention(&dense, &blocks, &dense), "no cache of q4_k");
    assert_refused(attention(&dense, &dense, &blocks), "no cache of q4_k");
    Ok(())
}

fn settings(device: &Device) -> Outcome {
    let (q, cache) = operands(device)?;
    let plain = Attention::new(&cache, &cache);
    for value in [0.0, -1.0, f32::NAN, f32::INFINITY] {
        assert_refused(plain.scale(value).apply(&q), &format!("scale is {value}"));
        assert_refused(plain.soft_cap(value).apply(&q), &format!("soft cap is {value}"));
        assert_refused(plain.alibi(Alibi::Distance(value)).apply(&q), &format!("ALiBi bias is {value}"));
    }
    assert_refused(plain.window(0).apply(&q), "a window of 0");
    assert_refused(plain.alibi(Alibi::Mask(8.0)).apply(&q), "scales a mask");
    Ok(())
}

fn outputs(device: &Device) -> Outcome {
    let ((q, cache), zeros) = (operands(device)?, |shape: &[usize]| Tensor::zeros(device, shape, F16));
    let (plain, y) = (Attention::new(&cache, &cache), zeros(&[4, 3, 64])?);
    assert_refused(plain.apply_into(&q, &zeros(&[3, 4, 64])?), "the output is [3, 4, 64]");
    assert_refused(plain.apply_into(&q, &y.as_strided(&[4, 3, 64], &[0, 64, 1], 0)?), "elements overlap");
    assert_refused(plain.apply_into(&q, &q), "the output overlaps q");
    let inside = y.as_strided(&[2, 5, 64], &[320, 64, 1], 0)?;
    assert_refused(Attention::new(&inside, &cache).apply_into(&q, &y), "the output overlaps k");
    assert_refused(Attention::new(&cache, &inside).apply_into(&q, &y), "the output overlaps v");
    assert_refused(plain.mask(&y.as_strided(&[5], &[1], 9)?).apply_into(&q, &y), "the output overlaps the mask");
    Ok(())
}

fn wrong_device(gpu: &Device) -> Outcome {
    let ((q, cache), (cpu_q, cpu_cache)) = (operands(gpu)?, operands(&Device::cpu())?);
    assert_refused(attention(&cpu_q, &cache, &cache), "is on cpu");
    assert_refused(attention(&q, &cache, &cpu_cache), "v is on cpu");
    let lengths = Indices::new(&Device::cpu(), &[1], &[1])?;
    assert_refused(Attention::new(&cache, &cache).key_lengths(&lengths).apply(&q), "key lengths is on cpu");
    Ok(())
}
