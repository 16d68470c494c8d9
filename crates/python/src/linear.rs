//! The operations on a weight.

use crate::blocks::Blocks;
use crate::call::{Call, Object, Optionally, with_last};
use crate::{names, weight::Weight};
use kukri::{DType, DeviceId, Linear, Precision};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use std::borrow::Cow;

/// With the first array, which `weight` is to meet.
fn start<'py>(name: &'static str, array: &Object<'py>, weight: &Object<'py>) -> PyResult<Call<'py>> {
    let device = weight.cast_exact::<Weight>().map_or(DeviceId::Cpu, |packed| packed.get().device_id());
    Call::new(name, array)?.reaching(device)
}

fn operand<'a, 'py>(call: &mut Call<'py>, weight: &'a Object<'py>) -> PyResult<Cow<'a, kukri::Weight>> {
    if let Ok(packed) = weight.cast_exact::<Weight>() {
        return packed.get().operand(call).map(Cow::Borrowed);
    }
    let Ok(blocks) = weight.cast_exact::<Blocks>() else {
        let actual = weight.get_type().name()?;
        return Err(PyTypeError::new_err(format!("weight is a {actual}: give a kukri.Weight or kukri.Blocks")));
    };
    Ok(Cow::Owned(blocks.get().wrap(call, "weight")?.as_weight().clone()))
}

fn product<'a>(
    weight: &'a kukri::Weight,
    bias: Option<&'a kukri::Tensor>,
    activation: Option<&str>,
    exact: bool,
) -> PyResult<Linear<'a>> {
    let precision = if exact { Precision::Exact } else { Precision::Fast };
    let product = Linear::new(weight).precision(precision).with(bias, Linear::bias);
    Ok(product.with(names::activation(activation)?, Linear::activation))
}

/// `activation(x @ weight.T + bias) + residual` for `x` of `[..., K]`, in one kernel and in the type of `x`.
///
/// `exact` computes in true float32, and is slower.
#[pyfunction]
#[pyo3(signature = (x, weight, bias=None, *, activation=None, residual=None, exact=false))]
pub fn linear<'py>(
    x: &Object<'py>,
    weight: &Object<'py>,
    bias: Option<&Object<'py>>,
    activation: Option<&str>,
    residual: Option<&Object<'py>>,
    exact: bool,
) -> PyResult<Object<'py>> {
    let mut call = start("x", x, weight)?;
    let (x, weight) = (call.as_tensor()?, operand(&mut call, weight)?);
    let (bias, residual) = (call.optional("bias", bias)?, call.optional("residual", residual)?);
    let product = product(&weight, bias.as_ref(), activation, exact)?.with(residual.as_ref(), Linear::residual);
    call.produce(&with_last(x.shape(), weight.shape()[0]), x.dtype(), |y| product.apply_into(&x, y))
}

/// Each token times the experts that its row of `ids` names, as `[tokens, used, N]`.
///
/// `x` is `[tokens, K]` or `[tokens, used, K]`, `weight` is `[experts, N, K]`, `ids` is `[tokens, used]` and `bias`
/// is `[experts, N]`. An id out of range gives zeros.
#[pyfunction]
#[pyo3(signature = (x, weight, ids, bias=None, *, activation=None, exact=false))]
pub fn moe_linear<'py>(
    x: &Object<'py>,
    weight: &Object<'py>,
    ids: &Object<'py>,
    bias: Option<&Object<'py>>,
    activation: Option<&str>,
    exact: bool,
) -> PyResult<Object<'py>> {
    let mut call = start("x", x, weight)?;
    let (x, weight) = (call.as_tensor()?, operand(&mut call, weight)?);
    let (ids, bias) = (call.add("ids", ids)?.as_indices()?, call.optional("bias", bias)?);
    let product = product(&weight, bias.as_ref(), activation, exact)?.experts(&ids);
    call.produce(&[ids.shape(), &weight.shape()[..1]].concat(), x.dtype(), |y| product.apply_into(&x, y))
}

/// `y @ weight` for `y` of `[..., N]`: the gradient of the input of `linear`.
#[pyfunction]
pub fn linear_transposed<'py>(y: &Object<'py>, weight: &Object<'py>) -> PyResult<Object<'py>> {
    let mut call = start("y", y, weight)?;
    let (y, weight) = (call.as_tensor()?, operand(&mut call, weight)?);
    let shape = with_last(y.shape(), weight.shape()[1]);
    call.produce(&shape, y.dtype(), |x| kukri::linear_transposed_into(&y, &weight, x))
}

/// The rows that `ids` name, as `[..., K]` in float32, or in the float type `dtype`. An id out of range gives zeros.
#[pyfunction]
#[pyo3(signature = (ids, weight, dtype=None))]
pub fn embedding<'py>(ids: &Object<'py>, weight: &Object<'py>, dtype: Option<&Object<'py>>) -> PyResult<Object<'py>> {
    let mut call = start("ids", ids, weight)?;
    let (ids, weight) = (call.as_indices()?, operand(&mut call, weight)?);
    let shape = [ids.shape(), &weight.shape()[1..]].concat();
    call.produce(&shape, dtype.map_or(Ok(DType::F32), names::dtype)?, |y| weight.rows_into(Some(&ids), y))
}
