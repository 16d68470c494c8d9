//! Dense products.

use super::{Check, Finding, noise};
use crate::blas::{Int8Tensor, matmul, matmul_int8};
use crate::rank::scramble;
use crate::{DType, Device, Result};
use kukri_ops::blas::reference;

const N: usize = 72;
const K: usize = 200;

pub(super) fn checks() -> Vec<Check> {
    let floats = |dtype, m| Check::new(format!("BLAS: {dtype}, M = {m}"), move |device| floats(device, dtype, m));
    let checks = DType::ALL.into_iter().flat_map(|dtype| [1, 70].map(|m| floats(dtype, m)));
    checks.chain([Check::new("BLAS: int8", integers)]).collect()
}

fn floats(device: &Device, dtype: DType, m: usize) -> Result<Finding> {
    let ((a, rows), (b, columns)) = (noise(device, &[m, K], dtype, 0)?, noise(device, &[N, K], dtype, 1)?);
    let expected =
        Vec::from_iter(rows.chunks(K).flat_map(|row| columns.chunks(K).map(|column| reference::dot(row, column))));
    let error = reference::error(&matmul(&a, &b.transpose(0, 1)?)?.to_f32()?, &expected);
    Ok(Finding { error, bound: reference::error_bound(dtype, false) })
}

fn integers(device: &Device) -> Result<Finding> {
    let values = Vec::from_iter((0..N * K).map(|at| scramble(at) as i8));
    let a = Int8Tensor::new(device, &values, &[N, K])?;
    let expected =
        values.chunks(K).flat_map(|row| values.chunks(K).map(|column| reference::int8_output(row, column, 0)));
    Ok(Finding::exact(matmul_int8(&a, &a.transpose(0, 1)?)?.to_vec()?.into_iter().eq(expected)))
}
