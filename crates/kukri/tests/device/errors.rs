//! Bad operands give a one-line error that names the cause, and leave the device usable.

use crate::case::{Case, INT4, assert_refused};
use crate::{Outcome, Suite, on_cuda};
use kukri::DType::{Bf16, F32};
use kukri::{Device, Linear, Matrix, Tensor, Weight, linear};

pub fn register(suite: &mut Suite) {
    suite.add("errors::shape_mismatch", shape_mismatch);
    suite.add("errors::bad_views", bad_views);
    suite.add("errors::aliasing", aliasing);
    suite.add("errors::too_little_memory", too_little_memory);
    suite.add_where(on_cuda, "errors::wrong_device", wrong_device);
}

fn weight(device: &Device, n: usize) -> Outcome<Weight> {
    Ok(Weight::new(device, &Matrix::random(INT4, n, 128, 0)?)?)
}

fn shape_mismatch(device: &Device) -> Outcome {
    let zeros = |shape: &[usize]| Tensor::zeros(device, shape, Bf16);
    let (weight, x) = (weight(device, 10)?, zeros(&[3, 128])?);
    let product = Linear::new(&weight);
    assert_refused(product.apply(&zeros(&[128, 3])?), "x is [128, 3] but the 10 x 128 weight needs [128, 128]");
    assert_refused(product.apply(&zeros(&[])?), "x is []");
    assert_refused(product.apply(&zeros(&[0, 64])?), "x is [0, 64]");
    assert_refused(product.bias(&zeros(&[11])?).apply(&x), "the bias is [11]");
    assert_refused(product.residual(&zeros(&[10])?).apply(&x), "the residual is [10]");
    assert_refused(product.apply_into(&x, &zeros(&[4, 10])?), "the output is [4, 10]");
    assert_refused(Tensor::from_f32(device, &[0.0; 5], &[2, 3], F32), "takes 24 bytes, not 20");
    Ok(())
}

fn bad_views(device: &Device) -> Outcome {
    let (weight, x) = (weight(device, 10)?, Tensor::zeros(device, &[2, 3, 128], Bf16)?);
    assert_refused(x.narrow(1, 2..4), "outside shape");
    assert_refused(x.transpose(0, 3), "no axis 3");
    assert_refused(x.as_strided(&[6, 128], &[128, 1], 1), "reaches past");
    assert_refused(x.as_strided(&[2, 2], &[usize::MAX, 1], 0), "address space");
    assert_refused(Tensor::zeros(device, &[usize::MAX, 2], F32), "address space");
    let scattered = x.as_strided(&[2, 2, 2, 2, 128], &[1, 3, 9, 27, 1], 0)?;
    assert_refused(linear(&scattered, &weight), "do not merge");

    let overlapping = Tensor::zeros(device, &[60], Bf16)?.as_strided(&[2, 3, 10], &[15, 5, 1], 0)?;
    assert_refused(Linear::new(&weight).apply_into(&x, &overlapping), "elements overlap");
    Ok(())
}

fn aliasing(device: &Device) -> Outcome {
    let (weight, buffer) = (weight(device, 128)?, Tensor::zeros(device, &[4, 128], Bf16)?);
    let (x, y, shifted) = (Tensor::zeros(device, &[3, 128], Bf16)?, buffer.narrow(0, 0..3)?, buffer.narrow(0, 1..4)?);
    let product = Linear::new(&weight);
    assert_refused(product.apply_into(&y, &y), "overlaps x");
    assert_refused(product.apply_into(&shifted, &y), "overlaps x");
    assert_refused(product.residual(&shifted).apply_into(&x, &y), "overlaps the residual");
    assert_refused(product.bias(&y.as_strided(&[128], &[1], 0)?).apply_into(&x, &y), "overlaps the bias");
    Ok(())
}

/// Each request is for a pebibyte, which not even a system that overcommits will grant.
fn too_little_memory(device: &Device) -> Outcome {
    let cause = format!("{} has too little free memory", device.id());
    assert_refused(Tensor::zeros(device, &[1 << 24, 1 << 24], F32), &cause);
    let x = Tensor::zeros(device, &[128], F32)?.as_strided(&[1 << 30, 128], &[0, 1], 0)?;
    assert_refused(linear(&x, &weight(device, 1 << 18)?), &cause);
    assert_refused(x.as_strided(&[1 << 24, 1 << 24], &[0, 0], 0)?.to_f32(), "cpu has too little free memory");
    Case::new(INT4, 3).check(device)
}

fn wrong_device(gpu: &Device) -> Outcome {
    let cpu = &Device::cpu();
    let (on_gpu, x) = (weight(gpu, 128)?, Tensor::zeros(gpu, &[128], Bf16)?);
    let (product, stray) = (Linear::new(&on_gpu), Tensor::zeros(cpu, &[128], Bf16)?);
    assert_refused(product.apply(&stray), "x is on cpu but another operand is on cuda:0");
    assert_refused(product.bias(&stray).apply(&x), "the bias is on cpu");
    assert_refused(product.residual(&stray).apply(&x), "the residual is on cpu");
    assert_refused(product.apply_into(&x, &stray), "the output is on cpu");
    assert_refused(linear(&x, &weight(cpu, 128)?), "x is on cuda:0 but another operand is on cpu");
    Ok(())
}
