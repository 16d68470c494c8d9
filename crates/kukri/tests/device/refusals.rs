//! Stacks, experts and raw blocks that do not fit give a one-line error, before any launch.

use crate::case::assert_refused;
use crate::formats::shuffled;
use crate::{Outcome, Suite, on_cuda};
use kukri::DType::F32;
use kukri::{Blocks, Device, Format, Indices, Linear, Matrix, Tensor, Weight, linear, moe_linear};

pub fn register(suite: &mut Suite) {
    suite.add("refusals::stacks", stacks);
    suite.add("refusals::experts", experts);
    suite.add("refusals::indices", indices);
    suite.add("refusals::blocks", blocks);
    suite.add_where(on_cuda, "refusals::wrong_device", wrong_device);
}

/// Its rows take 68 bytes.
fn matrix() -> Outcome<Matrix<'static>> {
    Ok(Matrix::random(Format::Q8_0, 12, 64, 0)?)
}

fn stacks(device: &Device) -> Outcome {
    let (matrix, zeros) = (matrix()?, |shape: &[usize]| Tensor::zeros(device, shape, F32));
    for stack in [&[5][..], &[0], &[usize::MAX, 2]] {
        assert_refused(Weight::stacked(device, &matrix, stack), "12 rows do not divide");
    }
    assert_refused(Weight::stacked(device, &matrix, &[2, 2, 3]), "up to two axes in front");
    let weight = Weight::stacked(device, &matrix, &[3])?;
    assert_refused(linear(&zeros(&[3, 64])?, &weight), "multiples of the stack's");
    assert_refused(linear(&zeros(&[4, 1, 64])?, &weight), "multiples of the stack's");
    assert_refused(linear(&zeros(&[3, 1, 32])?, &weight), "x is [3, 1, 32]");
    assert_refused(Linear::new(&weight).bias(&zeros(&[3, 4])?).apply(&zeros(&[3, 1, 64])?), "the bias is [3, 4]");
    Ok(())
}

fn experts(device: &Device) -> Outcome {
    let (matrix, zeros) = (matrix()?, |shape: &[usize]| Tensor::zeros(device, shape, F32));
    let (weight, x) = (Weight::stacked(device, &matrix, &[3])?, zeros(&[5, 64])?);
    let ids = Indices::new(device, &[0; 10], &[5, 2])?;
    for unsuited in [Weight::new(device, &matrix)?, Weight::stacked(device, &matrix, &[2, 3])?] {
        assert_refused(moe_linear(&x, &unsuited, &ids), "a weight of [experts, N, K]");
    }
    assert_refused(moe_linear(&x, &weight, &Indices::new(device, &[0; 5], &[5])?), "ids of [tokens, used]");
    for shape in [&[4, 64][..], &[5, 3, 64], &[64]] {
        assert_refused(moe_linear(&zeros(shape)?, &weight, &ids), "[tokens, K] or [tokens, used, K]");
    }
    let product = Linear::new(&weight).experts(&ids);
    assert_refused(product.bias(&zeros(&[4])?).apply(&x), "the bias is [4]");
    assert_refused(product.residual(&zeros(&[5, 2, 4])?).apply(&x), "experts take no residual");
    assert_refused(product.apply_into(&x, &zeros(&[5, 4])?), "the output is [5, 4]");
    assert_refused(product.apply_into(&x, &zeros(&[5, 4])?.as_strided(&[5, 2, 4], &[4, 0, 1], 0)?), "elements overlap");
    Ok(())
}

fn indices(device: &Device) -> Outcome {
    assert_refused(Indices::new(device, &[0; 5], &[2, 3]), "takes 24 bytes, not 20");
    let ids = Indices::new(device, &[0; 6], &[2, 3])?;
    assert_refused(ids.write(&[0; 5]), "takes 24 bytes, not 20");
    assert_refused(ids.narrow(1, 0..2)?.write(&[0; 4]), "these ids have gaps");
    assert_refused(ids.narrow(1, 2..4), "outside shape");
    Ok(())
}

fn blocks(device: &Device) -> Outcome {
    let (blocks, zeros) = (Blocks::new(device, &matrix()?, &[])?, |shape: &[usize]| Tensor::zeros(device, shape, F32));
    assert_refused(Blocks::new(device, &shuffled(matrix()?)?, &[]), "no order of columns");
    assert_refused(Blocks::zeros(device, Format::Q8_0, &[4, 48]), "32");
    assert_refused(Blocks::zeros(device, Format::Q8_0, &[1 << 30, 1 << 30, 1 << 30]), "address space");
    assert_refused(Blocks::zeros(device, Format::Q8_0, &[1 << 25, 1 << 25]), "too little free memory");
    assert_refused(blocks.as_strided(&[12, 64], &[68], 1), "reaches past");
    assert_refused(blocks.as_strided(&[12, 64], &[68, 1], 0), "each axis but the last");
    assert_refused(blocks.as_strided(&[2, 64], &[usize::MAX], 0), "address space");
    assert_refused(blocks.as_strided(&[1, 64], &[68], usize::MAX), "address space");
    assert_refused(blocks.as_strided(&[1 << 22, 1 << 22, 64], &[0, 0], 0)?.pack(), "too little free memory");
    assert_refused(blocks.narrow(1, 0..32), "no run of whole rows");
    assert_refused(blocks.narrow(0, 4..13), "no run of whole rows");

    assert_refused(blocks.quantize_from(&zeros(&[11, 64])?), "the blocks' shape");
    assert_refused(blocks.as_strided(&[2, 64], &[34], 0)?.quantize_from(&zeros(&[2, 64])?), "overlap");
    assert_refused(Blocks::zeros(device, Format::Q4_K, &[1, 256])?.quantize_from(&zeros(&[1, 256])?), "not q4_k");
    Ok(())
}

fn wrong_device(gpu: &Device) -> Outcome {
    let (cpu, weight) = (&Device::cpu(), Weight::stacked(gpu, &matrix()?, &[3])?);
    let (ids, x) = (Indices::new(cpu, &[0], &[1, 1])?, Tensor::zeros(gpu, &[1, 64], F32)?);
    assert_refused(moe_linear(&x, &weight, &ids), "ids is on cpu");
    assert_refused(weight.rows(&ids, F32), "ids is on cpu");
    assert_refused(Blocks::zeros(cpu, Format::Q8_0, &[1, 64])?.quantize_from(&x), "x is on cuda:0");
    Ok(())
}
