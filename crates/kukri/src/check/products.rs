//! Weights: their way to the device and back, their quantizers, and their products.

use super::{Check, Finding, noise};
use crate::layer::Norm;
use crate::{
    Blocks, DType, Device, DeviceId, Format, Graph, Indices, Linear, Matrix, Precision, Result, Weight, linear,
};
use kukri_ops::QuantizeOp;
use kukri_ops::layer::{NormKind, reference::norm};
use kukri_ops::reference::{Arithmetic, Inputs, Product, error_bound};

const N: usize = 72;
const K: usize = 512;
/// For one token, a few, and a tile of them.
const TOKENS: [usize; 3] = [1, 2, 40];

pub(super) fn checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for (index, format) in Format::variety().enumerate() {
        // Several formats share a name.
        let is_shared = Format::variety().filter(|other| other.to_string() == format.to_string()).count() > 1;
        let name = if is_shared { format!("{format} #{index}") } else { format.to_string() };
        checks.push(Check::new(format!("weights: {name}"), move |device| round_trip(device, format)));
        for m in TOKENS {
            let check = move |device: &Device| product(device, format, m, Precision::Fast, false);
            checks.push(
                Check::new(format!("product: {name}, M = {m}"), check).quick_if(format == Format::Q4_K && m != 2),
            );
        }
    }
    for m in [1, 9, 200] {
        let format = Format::Q8_0;
        checks.extend([
            Check::new(format!("product: exact, M = {m}"), move |it| product(it, format, m, Precision::Exact, false)),
            Check::new(format!("product: raw blocks, M = {m}"), move |it| {
                product(it, format, m, Precision::Fast, true)
            }),
            Check::new(format!("product: experts, M = {m}"), move |device| experts(device, m)),
            Check::new(format!("product: in a graph, M = {m}"), move |device| fused(device, m)),
        ]);
    }
    checks.extend(
        QuantizeOp::FORMATS.map(|format| Check::new(format!("quantize: {format}"), move |it| quantize(it, format))),
    );
    checks
}

fn bound(device: &Device, format: Format, precision: Precision) -> f64 {
    let rounds =
        device.id() == DeviceId::Cpu || device.gpu().is_ok_and(|gpu| gpu.kernels.may_quantize(gpu.architecture));
    let arithmetic = if rounds { Arithmetic::on_cpu(precision) } else { Arithmetic::on_gpu(precision) };
    error_bound(arithmetic, format, DType::F32, DType::F32, Inputs::Gaussian)
}

fn round_trip(device: &Device, format: Format) -> Result<Finding> {
    let matrix = Matrix::random(format, N, K, 0)?;
    let weight = Weight::new(device, &matrix)?;
    Ok(Finding::exact(
        weight.to_matrix()?.bytes() == matrix.bytes() && weight.dequantize()?.to_f32()? == matrix.dequantize(),
    ))
}

fn product(device: &Device, format: Format, m: usize, precision: Precision, is_raw: bool) -> Result<Finding> {
    let (matrix, (x, values)) = (Matrix::random(format, N, K, 0)?, noise(device, &[m, K], DType::F32, 0)?);
    let weight =
        if is_raw { Blocks::new(device, &matrix, &[])?.as_weight().clone() } else { Weight::new(device, &matrix)? };
    let y = Linear::new(&weight).precision(precision).apply(&x)?.to_f32()?;
    Ok(Finding { error: Product::new(&matrix, &values).reference().error(&y), bound: bound(device, format, precision) })
}

/// Every token takes the last of three experts, and then the first.
fn experts(device: &Device, m: usize) -> Result<Finding> {
    let (matrix, (x, values)) = (Matrix::random(Format::Q8_0, 3 * N, K, 0)?, noise(device, &[m, K], DType::F32, 0)?);
    let (weight, ids) = (Weight::stacked(device, &matrix, &[3])?, Indices::new(device, &[2, 0].repeat(m), &[m, 2])?);
    let y = Linear::new(&weight).experts(&ids).apply(&x)?.to_f32()?;
    let stacked = Vec::from_iter(y.chunks(2 * N).flat_map(|both| [&both[N..], &[0.0; N], &both[..N]].concat()));
    let reference = Product::new(&matrix, &values).reference_for_rows((0..N).chain(2 * N..3 * N));
    Ok(Finding { error: reference.error(&stacked), bound: bound(device, Format::Q8_0, Precision::Fast) })
}

/// A norm and two products, which a graph joins.
fn fused(device: &Device, m: usize) -> Result<Finding> {
    let matrices = [Matrix::random(Format::Q4_K, N, K, 0)?, Matrix::random(Format::Q6_K, N, K, 1)?];
    let weights = [Weight::new(device, &matrices[0])?, Weight::new(device, &matrices[1])?];
    let ((x, values), (scales, factors)) =
        (noise(device, &[m, K], DType::F32, 0)?, noise(device, &[K], DType::F32, 1)?);
    let (graph, outputs) = Graph::record(device, || {
        let normed = Norm::rms(1e-6).weight(&scales).apply(&x)?;
        Ok([linear(&normed, &weights[0])?, linear(&normed, &weights[1])?])
    })?;
    // The second run is a replay.
    graph.run().and_then(|()| graph.run())?;
    let normed = values.chunks(K).flat_map(|token| norm(NormKind::Rms, 1e-6, token, Some(&factors), None));
    let (normed, mut error) = (Vec::from_iter(normed.map(|value| value as f32)), 0f64);
    for (matrix, y) in matrices.iter().zip(outputs) {
        error = error.max(Product::new(matrix, &normed).reference().error(&y.to_f32()?));
    }
    Ok(Finding { error, bound: bound(device, Format::Q4_K, Precision::Fast) })
}

/// A driver may round a tie otherwise, so the device's error is held to that of the host's own quantizer.
fn quantize(device: &Device, format: Format) -> Result<Finding> {
    let error_on = |device: &Device| -> Result<f64> {
        let ((x, values), blocks) = (noise(device, &[N, K], DType::F32, 0)?, Blocks::zeros(device, format, &[N, K])?);
        blocks.quantize_from(&x)?;
        let exact = Vec::from_iter(values.into_iter().map(f64::from));
        Ok(kukri_ops::blas::reference::error(&blocks.as_weight().to_matrix()?.dequantize(), &exact))
    };
    Ok(Finding { error: error_on(device)?, bound: 1.001 * error_on(&Device::cpu())? })
}
