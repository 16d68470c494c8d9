//! `kukri bench attention`: each call is checked against the reference, then timed on a cold cache.

mod args;
mod operands;
mod pool;
mod row;
mod subject;

pub use args::Args;

use super::{measured::Measured, timing};
use crate::table::Output;
use anyhow::{Result, bail, ensure};
use kukri::ops::attention_reference::{Arithmetic, error_bound};
use kukri::{Ceilings, Device, DeviceId, DeviceInfo};
use operands::{Operands, Pools};
use rayon::prelude::*;
use row::Row;
use subject::Subject;

pub fn run(args: &Args, output: Output) -> Result<()> {
    let subjects = subject::all(args)?;
    let device = args.pace.apply(args.device.map_or_else(Device::best, Device::open)?)?;
    let bench = Bench { args, info: device.info()?, device };
    for subject in &subjects {
        let bytes = subject.cache_bytes() + subject.other_bytes();
        ensure!(bytes as u64 <= bench.info.memory_bytes, kukri::Error::OutOfMemory { device: bench.info.id, bytes });
    }

    // A kernel that fails here fails again in its own row, after the rows before it are measured.
    let compiled = if bench.info.id == DeviceId::Cpu { Ok(()) } else { bench.compile(&subjects) };
    if args.pace.compile_only {
        return compiled;
    }
    let ceilings = bench.device.measure_ceilings()?;
    let rows = output.print_as_far_as(Row::COLUMNS, |rows| {
        subjects.iter().try_for_each(|&subject| bench.measure(subject, ceilings, rows))
    })?;
    if let Some(Row { subject: Subject { op, .. }, measured, .. }) = rows.iter().find(|row| !row.measured.passed()) {
        bail!(
            "{} queries on {} keys of {} have an error of {:.1e}, above the bound of {:.1e}: \
             try --kernels mma or --device cpu, and report the fault",
            op.queries,
            op.keys,
            op.k.format,
            measured.error,
            measured.bound
        );
    }
    Ok(())
}

struct Bench<'a> {
    args: &'a Args,
    device: Device,
    info: DeviceInfo,
}

impl<'a> Bench<'a> {
    /// Runs each call once, on all cores, so that their kernels compile at the same time.
    fn compile(&self, subjects: &[Subject]) -> Result<()> {
        let compile = |&subject: &Subject| {
            let operands = Operands::blank(&self.device, subject)?;
            Ok(operands.attend(&operands.caches[0])?)
        };
        // One failure does not stop the others.
        subjects.par_iter().with_max_len(1).map(compile).reduce(|| Ok(()), Result::and)
    }

    /// Adds a row for each kind of launch.
    fn measure(&self, subject: Subject, ceilings: Ceilings, rows: &mut Vec<Row<'a>>) -> Result<()> {
        let (args, device, op) = (self.args, self.info.id, &subject.op);
        let arithmetic = if device == DeviceId::Cpu { Arithmetic::F32 } else { Arithmetic::TensorCores };
        let bound = error_bound(arithmetic, op.q.dtype(), [op.k.format, op.v.format], op.y.dtype());
        let copies = timing::copies_to_stay_cold(subject.seen_bytes(), self.info.cache_bytes)
            .min(timing::copies_that_fit(subject.cache_bytes(), self.info.memory_bytes));
        let (bytes, operations) = (subject.seen_bytes() + subject.other_bytes(), subject.operations());
        let pools = Pools::new(&subject)?;

        for &launch in &args.pace.launch {
            let operands = Operands::new(&launch.handle(&self.device), subject, &pools, copies)?;
            operands.attend(&operands.caches[0])?;
            let error = operands.error(&pools)?;
            let timer = args.pace.timer(device, op.queries);
            let timing = timer.time(operands.q.device(), &operands.caches, |cache| operands.attend(cache))?;
            let measured = Measured { bytes, operations, ceilings, timing, error, bound };
            rows.push(Row { args, subject, device, launch, measured });
        }
        Ok(())
    }
}
