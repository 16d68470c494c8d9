//! Dense linear algebra.

use crate::call::{Call, Object, Optionally, leading};
use crate::error::{detached, raise};
use crate::names;
use kukri::blas::{self, Gemm};
use kukri::ops::{View, blas::GemmOp};
use kukri::{DType, Tensor};
use pyo3::prelude::*;

/// `activation(a @ b + bias)`, summed in float32. `tf32` lets a GPU round float32 inputs to 11 bits.
#[pyfunction]
#[pyo3(signature = (a, b, bias=None, *, activation=None, tf32=false))]
pub fn matmul<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    bias: Option<&Object<'py>>,
    activation: Option<&str>,
    tf32: bool,
) -> PyResult<Object<'py>> {
    let (mut call, a) = Call::of_tensor("a", a)?;
    let (b, bias) = (call.tensor("b", b)?, call.optional("bias", bias)?);
    let view = |tensor: &Tensor| View::contiguous(tensor.dtype(), tensor.shape()).map_err(raise);
    let shape = GemmOp::output_shape(&view(&a)?, &view(&b)?).map_err(raise)?;
    let product = Gemm::new().tf32(tf32).with(bias.as_ref(), Gemm::bias);
    let product = product.with(names::activation(activation)?, Gemm::activation);
    call.produce(&shape, a.dtype(), |c| product.apply_into(&a, &b, c))
}

/// Runs `work` on the named arrays, and lets it write to the last.
fn in_place<const N: usize>(
    named: [(&'static str, &Object); N],
    work: impl FnOnce(&[Tensor]) -> kukri::Result<()> + Send,
) -> PyResult<()> {
    let (mut call, first) = Call::of_tensor(named[0].0, named[0].1)?;
    let others = named[1..].iter().map(|(name, object)| call.tensor(name, object));
    let tensors = [Ok(first)].into_iter().chain(others).collect::<PyResult<Vec<_>>>()?;
    detached(call.for_writing()?.py(), || work(&tensors))
}

/// `c = alpha * a @ b + beta * c`, in place.
#[pyfunction]
pub fn gemm<'py>(alpha: f32, a: &Object<'py>, b: &Object<'py>, beta: f32, c: &Object<'py>) -> PyResult<()> {
    in_place([("a", a), ("b", b), ("c", c)], |it| blas::gemm(alpha, &it[0], &it[1], beta, &it[2]))
}

/// `y = alpha * a @ x + beta * y`, in place.
#[pyfunction]
pub fn gemv<'py>(alpha: f32, a: &Object<'py>, x: &Object<'py>, beta: f32, y: &Object<'py>) -> PyResult<()> {
    in_place([("a", a), ("x", x), ("y", y)], |it| blas::gemv(alpha, &it[0], &it[1], beta, &it[2]))
}

/// `y += alpha * x`, in place.
#[pyfunction]
pub fn axpy<'py>(alpha: f32, x: &Object<'py>, y: &Object<'py>) -> PyResult<()> {
    in_place([("x", x), ("y", y)], |it| blas::axpy(alpha, &it[0], &it[1]))
}

/// `x *= alpha`, in place.
#[pyfunction]
pub fn scal(alpha: f32, x: &Object) -> PyResult<()> {
    in_place([("x", x)], |it| blas::scal(alpha, &it[0]))
}

/// The inner product along the last axis, as float32.
#[pyfunction]
pub fn dot<'py>(x: &Object<'py>, y: &Object<'py>) -> PyResult<Object<'py>> {
    let (mut call, x) = Call::of_tensor("x", x)?;
    let y = call.tensor("y", y)?;
    call.produce(leading(x.shape()), DType::F32, |result| blas::dot_into(&x, &y, result))
}

/// The Euclidean length along the last axis, as float32.
#[pyfunction]
pub fn nrm2<'py>(x: &Object<'py>) -> PyResult<Object<'py>> {
    let (call, x) = Call::of_tensor("x", x)?;
    call.produce(leading(x.shape()), DType::F32, |result| blas::nrm2_into(&x, result))
}
