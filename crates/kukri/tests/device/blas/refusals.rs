//! A mistake in a shape or a layout is an error, before any launch.

use crate::case::assert_refused;
use crate::{Outcome, Suite, on_cuda};
use kukri::DType::{F16, F32};
use kukri::blas::*;
use kukri::{Device, Tensor};

pub fn register(suite: &mut Suite) {
    suite.add("blas::refusals::operands", operands);
    suite.add_where(on_cuda, "blas::refusals::devices", |gpu| {
        let (near, far) = (Tensor::zeros(gpu, &[4, 4], F32)?, Tensor::zeros(&Device::cpu(), &[4, 4], F32)?);
        assert_refused(matmul(&near, &far), "same device");
        assert_refused(dot(&near, &far), "same device");
        Ok(())
    });
}

fn operands(device: &Device) -> Outcome {
    let zeros = |shape: &[usize]| Tensor::zeros(device, shape, F32);
    let (a, b, c, square) = (zeros(&[2, 3])?, zeros(&[3, 5])?, zeros(&[2, 5])?, zeros(&[4, 4])?);
    assert_refused(matmul(&a, &b.transpose(0, 1)?), "b is [5, 3] but needs [3, N]");
    assert_refused(matmul(&zeros(&[3])?, &b), "a is [3] but needs [M, K]");
    assert_refused(matmul(&zeros(&[2, 2, 3])?, &zeros(&[3, 3, 5])?), "b is [3, 3, 5]");
    assert_refused(matmul(&a, &Tensor::zeros(device, &[3, 5], F16)?), "layer::cast");
    assert_refused(gemm(1.0, &a, &b, 0.0, &c.transpose(0, 1)?), "the output is [5, 2] but needs [2, 5]");
    assert_refused(gemm(1.0, &zeros(&[7, 2, 3])?, &b, 0.0, &c), "a is [7, 2, 3]");
    assert_refused(gemm(1.0, &a, &b, 0.0, &c.as_strided(&[2, 5], &[4, 1], 0)?), "elements overlap");
    assert_refused(gemm(1.0, &zeros(&[4, 4])?, &square, 0.0, &square), "overlaps b");
    assert_refused(Gemm::new().bias(&zeros(&[2])?).apply(&a, &b), "the bias is [2]");
    assert_refused(Gemm::new().bias(&c).apply_into(&a, &b, &c), "overlaps the bias");
    assert_refused(gemv(1.0, &a, &zeros(&[2])?, 0.0, &zeros(&[2])?), "x is [2] but needs 3 values");
    let long = zeros(&[1])?.broadcast(&[2, (1 << 30) + 1])?;
    assert_refused(matmul(&long, &long.transpose(0, 1)?), "split the operation");

    let line = zeros(&[8])?;
    assert_refused(axpy(1.0, &zeros(&[1])?, &line), "the shape of y");
    assert_refused(axpy(1.0, &line.narrow(0, 0..7)?, &line.narrow(0, 1..8)?), "overlaps");
    assert_refused(dot(&line, &zeros(&[7])?), "the shape of x");
    assert_refused(nrm2(&zeros(&[])?), "an axis");
    assert_refused(nrm2_into(&line, &line.as_strided(&[], &[], 3)?), "overlaps x");
    assert_refused(Int8Tensor::new(device, &[0; 5], &[2, 3]), "takes 6 bytes, not 5");
    assert_refused(Int8Tensor::new(device, &[0; 6], &[2, 3])?.as_strided(&[2, 3], &[4, 1], 0), "reaches past");
    Ok(())
}
