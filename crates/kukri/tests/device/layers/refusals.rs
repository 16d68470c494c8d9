//! What an operation cannot take is an error that names it.

use crate::case::assert_refused;
use crate::{Outcome, Suite, on_cuda};
use kukri::DType::F32;
use kukri::layer::*;
use kukri::{Blocks, Device, Format, Indices, Tensor};

pub fn register(suite: &mut Suite) {
    suite.add("layers::refusals::shapes", shapes);
    suite.add("layers::refusals::settings", settings);
    suite.add("layers::refusals::overlaps", overlaps);
    suite.add_where(on_cuda, "layers::refusals::devices", |gpu| {
        let (x, other) = (Tensor::zeros(gpu, &[8], F32)?, Tensor::zeros(&Device::cpu(), &[8], F32)?);
        assert_refused(Norm::rms(0.0).weight(&other).apply(&x), "the weight is on cpu");
        assert_refused(copy(&x, &other), "the output is on cpu");
        Ok(())
    });
}

fn shapes(device: &Device) -> Outcome {
    let zeros = |shape: &[usize]| Tensor::zeros(device, shape, F32);
    let ([a, b], x, ids) = (Expression::inputs(), zeros(&[3, 2, 64])?, Indices::new(device, &[0; 4], &[4])?);
    assert_refused(map(a + b, &[&x, &zeros(&[3, 64])?]), "an input is [3, 64] but needs a shape that repeats");
    assert_refused(Norm::rms(0.0).weight(&zeros(&[63])?).apply(&x), "the weight is [63]");
    assert_refused(Norm::rms(0.0).apply_into(&x, &zeros(&[6, 64])?), "the output is [6, 64]");
    assert_refused(Norm::rms(0.0).apply(&zeros(&[])?), "an axis for its rows");
    assert_refused(Softmax::new().sinks(&zeros(&[2])?).apply(&x), "repeats to [3, 2, 1]");
    assert_refused(top_k(&x, 65), "at least the 65 values");
    assert_refused(argmax(&zeros(&[2, 0])?), "at least the 1 values");
    assert_refused(Rope::new(&ids, RopeOptions::default()).apply(&x), "the tensor of positions is [4]");
    assert_refused(Rope::new(&ids, RopeOptions::default()).apply(&zeros(&[4, 64])?), "[tokens, heads, size]");
    assert_refused(Rope::new(&ids, RopeOptions::default()).factors(&zeros(&[31])?).apply(&zeros(&[4, 1, 64])?), "[32]");
    assert_refused(gather(&x, &ids), "the table is [3, 2, 64]");
    assert_refused(gather(&zeros(&[64])?, &ids), "the table is [64]");
    assert_refused(scatter(&x, &ids, &zeros(&[9, 64])?), "the tensor of ids is [4]");
    assert_refused(scatter(&zeros(&[4, 32])?, &ids, &x), "rows as long as");
    assert_refused(scatter_blocks(&zeros(&[4, 32])?, &ids, &Blocks::zeros(device, Format::Q8_0, &[9, 64])?), "[4, 32]");
    assert_refused(scatter_blocks(&zeros(&[4, 256])?, &ids, &Blocks::zeros(device, Format::Q4_K, &[9, 256])?), "q4_k");
    assert_refused(cast(&zeros(&[2; 6])?.as_strided(&[2; 6], &[1, 2, 4, 8, 16, 32], 0)?, F32), "do not merge");
    assert_refused(sum_rows(&zeros(&[1])?.broadcast(&[1 << 31])?), "the length of a row");
    Ok(())
}

fn settings(device: &Device) -> Outcome {
    let (x, positions) = (Tensor::zeros(device, &[4, 2, 64], F32)?, Indices::new(device, &[0; 4], &[4])?);
    let [a, b] = Expression::inputs();
    assert_refused(map(a + b, &[&x]), "reads 2 inputs but has 1");
    assert_refused(map(a, &[&x; 5]), "at most 4 inputs");
    assert_refused(map(a, &[]), "no input");
    assert_refused(map(b - (0..24).fold(a, |a, _| a.tanh()), &[&x, &x]), "at most 24 steps");
    assert_refused(map((0..9).fold(a, |a, step| a + step as f32), &[&x]), "8 constants");
    assert_refused(Norm::layer(-1.0).apply(&x), "epsilon is -1");
    assert_refused(Softmax::new().scale(f32::NAN).apply(&x), "scale is NaN");
    assert_refused(Softmax::new().slopes(&x).apply(&x), "slopes scale a mask");
    let (plain, sections) = (RopeOptions::default(), |pairs| Some(Sections { pairs, interleaved: false }));
    let rope = |options| Rope::new(&positions, options).apply(&x);
    assert_refused(rope(RopeOptions { rotated: Some(7), ..plain }), "cannot turn 7 values");
    assert_refused(rope(RopeOptions { rotated: Some(64), offset: 2, ..plain }), "from 2 on in heads of 64");
    assert_refused(rope(RopeOptions { base: 0.0, ..plain }), "base is 0");
    assert_refused(rope(RopeOptions { yarn: Some(Yarn::new(0)), ..plain }), "original context is 0");
    assert_refused(rope(RopeOptions { sections: sections([8; 4]), ..plain }), "[4, tokens]");
    let (coordinates, empty) =
        (Indices::new(device, &[0; 4], &[4, 1])?, RopeOptions { sections: sections([0; 4]), ..plain });
    assert_refused(Rope::new(&coordinates, empty).apply(&x), "all empty");
    Ok(())
}

fn overlaps(device: &Device) -> Outcome {
    let (x, ids) = (Tensor::zeros(device, &[8, 8], F32)?, Indices::new(device, &[0; 8], &[8])?);
    let first = x.narrow(0, 0..1)?;
    assert_refused(copy(&x.transpose(0, 1)?, &x), "overlaps an input");
    assert_refused(copy(&first, &x), "overlaps an input");
    assert_refused(copy(&Tensor::zeros(device, &[8], F32)?, &first.broadcast(&[8, 8])?), "elements overlap");
    assert_refused(Norm::rms(0.0).weight(&first).apply_into(&x, &x), "overlaps the weight");
    assert_refused(sum_rows_into(&x, &x.narrow(1, 0..1)?), "overlaps x");
    assert_refused(sum_rows_into(&x.narrow(1, 0..1)?.broadcast(&[8, 8])?, &x.narrow(1, 0..1)?), "overlaps x");
    assert_refused(gather_into(&x, &ids, &x), "overlaps the table");
    assert_refused(scatter(&x, &ids, &x), "overlaps x");
    Ok(())
}
