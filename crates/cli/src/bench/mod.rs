//! `kukri bench gemm`: each product is checked against the reference, then timed with cold weights.

mod args;
mod check;
mod row;
mod subject;
mod timing;

pub use args::Args;

use crate::{source, table::Output};
use anyhow::{Result, bail, ensure};
use args::Launch;
use kukri::ops::reference::{Arithmetic, Inputs, error_bound};
use kukri::{Ceilings, DType, Device, DeviceId, DeviceInfo, Linear, Tensor, Weight};
use row::Row;
use std::{panic, thread};
use subject::Subject;
use timing::Timer;

pub fn run(args: &Args, output: Output) -> Result<()> {
    let device = args.device.map_or_else(Device::best, Device::open)?;
    let is_cuda = matches!(device.id(), DeviceId::Cuda(_));
    ensure!(is_cuda || !args.launch.contains(&Launch::Plain), "--launch plain needs a CUDA device: leave it out");
    let checkpoint = args.weights.as_deref().map(source::open).transpose()?;
    let subjects = match &checkpoint {
        Some(checkpoint) => subject::stored(args, checkpoint)?,
        None => subject::synthetic(args)?,
    };
    let bench = Bench { args, info: device.info()?, ceilings: device.measure_ceilings()?, device };

    // The rows that were measured are worth printing even if a later one cannot run.
    let mut rows = Vec::new();
    let outcome = subjects.into_iter().try_for_each(|subject| bench.measure(subject, &mut rows));
    if !rows.is_empty() {
        output.print(Row::COLUMNS, &rows)?;
    }
    outcome?;
    if let Some(Row { subject: Subject { format, shape: [n, k], .. }, m, error, bound, .. }) =
        rows.iter().find(|row| !row.passed())
    {
        bail!(
            "{format} at M = {m}, N = {n}, K = {k} has an error of {error:.1e}, above the bound of {bound:.1e}: \
             check that the weights are finite, and try --precision exact --dtype f32 to rule out rounding"
        );
    }
    Ok(())
}

struct Bench<'a> {
    args: &'a Args,
    device: Device,
    info: DeviceInfo,
    ceilings: Ceilings,
}

/// The operands of one row.
struct Case {
    launch: Launch,
    x: Tensor,
    y: Tensor,
}

impl Bench<'_> {
    /// Adds a row for each M and each kind of launch.
    fn measure<'a>(&self, subject: Subject<'a>, rows: &mut Vec<Row<'a>>) -> Result<()> {
        let Args { precision, iterations, warmup, .. } = *self.args;
        let Subject { format, shape: [n, k], dtype, .. } = subject;
        let (device, out_dtype) = (self.device.id(), self.args.out_dtype.unwrap_or(dtype));
        let arithmetic =
            if device == DeviceId::Cpu { Arithmetic::on_cpu(precision) } else { Arithmetic::on_gpu(precision) };
        let bound = error_bound(arithmetic, format, dtype, out_dtype, Inputs::Gaussian);

        let matrix = subject.matrix()?;
        let cases = self.cases(subject, out_dtype)?;
        let copies = timing::copies_to_stay_cold(matrix.bytes().len(), self.info.cache_bytes);
        let copies = (0..copies).map(|_| Weight::new(&self.device, &matrix)).collect::<Result<Vec<_>, _>>()?;
        let product =
            |case: &Case, weight: &Weight| Linear::new(weight).precision(precision).apply_into(&case.x, &case.y);

        // A thread each, so that the kernels they need compile at the same time.
        thread::scope(|scope| {
            let threads: Vec<_> = cases.iter().map(|case| scope.spawn(|| product(case, &copies[0]))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        })?;
        for case in &cases {
            let error = check::error(&matrix, dtype, &case.y)?;
            let (m, launch, ceilings) = (case.x.shape()[0], case.launch, self.ceilings);
            let timing =
                Timer::new(device, m, iterations, warmup).time(case.x.device(), &copies, |w| product(case, w))?;
            let bytes = matrix.bytes().len() + m * (k * dtype.size() + n * out_dtype.size());
            rows.push(Row { subject, m, out_dtype, precision, device, launch, bytes, ceilings, timing, error, bound });
        }
        Ok(())
    }

    fn cases(&self, Subject { shape: [n, k], dtype, .. }: Subject, out_dtype: DType) -> Result<Vec<Case>> {
        let token_counts = self.args.token_counts();
        let most = token_counts.iter().copied().max().unwrap_or_default();
        let bytes = most * k * dtype.size();
        ensure!(bytes as u64 <= self.info.memory_bytes, kukri::Error::OutOfMemory { device: self.device.id(), bytes });
        let activations = check::activations(most, k, dtype);

        // A product is launched as the handle of its activations says.
        let upload = |&launch| {
            let handle = if launch == Launch::Plain { self.device.with_plain_launches() } else { self.device.clone() };
            Ok((launch, Tensor::from_bytes(&handle, &activations, &[most, k], dtype)?))
        };
        let uploads = self.args.launch.iter().map(upload).collect::<Result<Vec<_>>>()?;
        let case = |m, (launch, x): &(Launch, Tensor)| {
            Ok(Case { launch: *launch, x: x.narrow(0, 0..m)?, y: Tensor::zeros(&self.device, &[m, n], out_dtype)? })
        };
        token_counts.iter().flat_map(|&m| uploads.iter().map(move |upload| case(m, upload))).collect()
    }
}
