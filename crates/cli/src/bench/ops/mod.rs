//! `kukri bench ops`: each layer operation is checked against the reference, then timed on cold operands.

mod args;
mod op;
mod operands;

pub use args::Args;

use super::{gemm::activations, measured::Measured, pace::Launch, timing};
use crate::table::{Cell, Column, Output};
use anyhow::{Result, bail, ensure};
use kukri::ops::layer::reference::BOUND;
use kukri::{Ceilings, Device, DeviceId, DeviceInfo, Tensor};
use op::{Call, Op, Subject};
use operands::Operands;
use rayon::prelude::*;

struct Row {
    subject: Subject,
    device: DeviceId,
    launch: Launch,
    measured: Measured,
}

const COLUMNS: &[Column<Row>] = &[
    ("op", |row| Cell::text(row.subject.op)),
    ("m", |row| Cell::integer(row.subject.m)),
    ("n", |row| Cell::integer(row.subject.n)),
    ("dtype", |row| Cell::text(row.subject.dtype)),
    ("top", |row| match (row.subject.op, row.subject.call) {
        (Op::TopK, Call::Sort(keep)) | (_, Call::Route(keep) | Call::Mix(keep)) => Cell::integer(keep),
        _ => Cell::default(),
    }),
    ("device", |row| Cell::text(row.device)),
    ("launch", |row| row.launch.cell(row.device)),
    ("iterations", |row| Cell::integer(row.measured.timing.iterations)),
    ("microseconds", |row| row.measured.microseconds()),
    ("gb_per_s", |row| row.measured.gb_per_s()),
    ("ceiling_share", |row| row.measured.ceiling_share()),
    ("error", |row| row.measured.error()),
    ("passed", |row| Cell::verdict(row.measured.passed())),
];

pub fn run(args: &Args, output: Output) -> Result<()> {
    let subjects = op::subjects(args)?;
    let device = args.pace.apply(args.device.map_or_else(Device::best, Device::open)?)?;
    let bench = Bench { args, info: device.info()?, device };
    for subject in &subjects {
        // The source, and a copy of the operands.
        let bytes = subject.bytes().saturating_add(2 * subject.m * subject.n * subject.dtype.size());
        ensure!(bytes as u64 <= bench.info.memory_bytes, kukri::Error::OutOfMemory { device: bench.info.id, bytes });
    }
    let sizes = || subjects.chunk_by(|a, b| (a.m, a.n, a.dtype) == (b.m, b.n, b.dtype));

    // A kernel that fails here fails again in its own row, after the rows before it are measured.
    let on_gpu = sizes().filter(|_| bench.info.id != DeviceId::Cpu);
    let compiled = on_gpu.map(|alike| bench.compile(alike)).collect::<Vec<_>>();
    if args.pace.compile_only {
        return compiled.into_iter().collect();
    }
    let ceilings = bench.device.measure_ceilings()?;
    let rows =
        output.print_as_far_as(COLUMNS, |rows| sizes().try_for_each(|alike| bench.measure(alike, ceilings, rows)))?;
    if let Some(Row { subject: Subject { op, m, n, .. }, measured, .. }) =
        rows.iter().find(|row| !row.measured.passed())
    {
        bail!(
            "{op} on {m} rows of {n} has an error of {:.1e}, above the bound of {:.1e}: \
             this is a bug in Kukri, please report it",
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

impl Bench<'_> {
    /// Runs subjects of one size and type once, on all cores, so that their kernels compile at the same time.
    fn compile(&self, subjects: &[Subject]) -> Result<()> {
        let Subject { m, n, dtype, .. } = subjects[0];
        let source = Tensor::zeros(&self.device, &[2, m, n], dtype)?;
        let compile = |&subject: &Subject| Ok(Operands::new(subject, &source)?.run()?);
        // One failure does not stop the others.
        subjects.par_iter().with_max_len(1).map(compile).reduce(|| Ok(()), Result::and)
    }

    /// Adds a row for each kind of launch of each subject of one size and type.
    fn measure(&self, subjects: &[Subject], ceilings: Ceilings, rows: &mut Vec<Row>) -> Result<()> {
        let (Subject { m, n, dtype, .. }, pace, device) = (subjects[0], &self.args.pace, self.info.id);
        let values = activations(2 * m, n, dtype);
        for &launch in &pace.launch {
            let source = Tensor::from_bytes(&launch.handle(&self.device), &values, &[2, m, n], dtype)?;
            for &subject in subjects {
                let bytes = subject.bytes();
                let count = timing::copies_to_stay_cold(bytes, self.info.cache_bytes)
                    .min(timing::copies_that_fit(bytes, self.info.memory_bytes));
                let copies = (0..count).map(|_| Operands::new(subject, &source)).collect::<Result<Vec<_>>>()?;
                copies[0].run()?;
                let error = copies[0].error()?;
                // As for one token, with no rest first: that is for arithmetic, which brings a GPU to its power limit.
                let timing = pace.timer(device, 1).time(source.device(), &copies, Operands::run)?;
                let is_exact = matches!(subject.call, Call::Scatter(Some(_)) | Call::Sort(_));
                let bound = if is_exact { 0.0 } else { BOUND };
                let measured = Measured { bytes, operations: 0.0, ceilings, timing, error, bound };
                rows.push(Row { subject, device, launch, measured });
            }
        }
        Ok(())
    }
}
