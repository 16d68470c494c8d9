//! `kukri blas`: each call is checked against the reference, then timed on cold operands.

mod args;
mod operands;
mod subject;

pub use args::Command;
pub(super) use subject::{Op, Subject};

use super::pace::{Launch, Pace};
use super::{measured::Measured, median, timing};
use crate::table::{Cell, Column, Output};
use anyhow::{Result, bail, ensure};
use kukri::ops::blas::reference::error_bound;
use kukri::{Ceilings, DType, Device, DeviceId, DeviceInfo};
use operands::{Operands, Source};
use std::time::{Duration, Instant};

const SHOWN_VALUES: usize = 8;
const WALL_SAMPLES: usize = 9;

pub(super) struct Row {
    subject: Subject,
    device: DeviceId,
    launch: Launch,
    first_values: Vec<f32>,
    /// For one call and the wait for it.
    wall: Duration,
    pub measured: Measured,
    naive: Option<(Subject, f64)>,
}

const COLUMNS: &[Column<Row>] = &[
    ("op", |row| Cell::text(row.subject.op)),
    ("shape", |row| Cell::text(row.subject.shape())),
    ("batch", |row| Cell::integer(row.subject.batch)),
    ("dtype", |row| Cell::text(row.subject.dtype)),
    ("device", |row| Cell::text(row.device)),
    ("launch", |row| row.launch.cell(row.device)),
    ("microseconds", |row| row.measured.microseconds()),
    ("wall_microseconds", |row| Cell::decimal(row.wall.as_secs_f64() * 1e6, 2)),
    ("gb_per_s", |row| row.measured.gb_per_s()),
    ("tflop_per_s", |row| row.measured.tflop_per_s()),
    ("flop_per_byte", |row| Cell::decimal(row.measured.intensity(), 2)),
    ("ceiling_share", |row| row.measured.ceiling_share()),
    ("naive_shape", |row| Cell::optional(row.naive, |(small, _)| Cell::text(small.shape()))),
    ("naive_microseconds", |row| Cell::optional(row.naive, |(_, seconds)| Cell::decimal(seconds * 1e6, 2))),
    ("rate_over_naive", |row| {
        let rate = row.measured.operations / row.measured.timing.seconds;
        Cell::optional(row.naive, |(small, seconds)| Cell::decimal(rate * seconds / small.operations(), 1))
    }),
    ("error", |row| row.measured.error()),
    ("passed", |row| Cell::verdict(row.measured.passed())),
    ("first_values", |row| {
        let shown = Vec::from_iter(row.first_values.iter().map(|value| format!("{value:.3}")));
        Cell::shown_as(row.first_values.as_slice(), shown.join(" "))
    }),
];

pub fn run(command: &Command, output: Output) -> Result<()> {
    let (subjects, flags) = command.subjects()?;
    let device = flags.pace.apply(flags.device.map_or_else(Device::best, Device::open)?)?;
    let info = device.info()?;
    for bytes in subjects.iter().map(Subject::bytes) {
        ensure!(bytes as u64 <= info.memory_bytes, kukri::Error::OutOfMemory { device: info.id, bytes });
    }
    if flags.pace.compile_only {
        let compile = |&subject: &Subject| Ok(Source::new(&device, subject.dtype)?.copies(subject, 1)?[0].run()?);
        return subjects.iter().try_for_each(compile);
    }
    let bench = Bench::new(device, &flags.pace)?;
    let rows = output.print_as_far_as(COLUMNS, |rows| {
        for (subject, launch) in super::flags::pairs(&subjects, &flags.pace.launch) {
            rows.push(Row { naive: flags.naive.then(|| subject.naive()), ..bench.measure(subject, launch)? });
        }
        Ok(())
    })?;
    if let Some(Row { subject, measured, .. }) = rows.iter().find(|row| !row.measured.passed()) {
        let (op, shape, Measured { error, bound, .. }) = (subject.op, subject.shape(), measured);
        bail!(
            "{op} of {shape} has an error of {error:.1e}, above the bound of {bound:.1e}: if {} cannot hold the result, use a wider type",
            subject.dtype
        );
    }
    Ok(())
}

pub(super) struct Bench<'a> {
    device: Device,
    pub info: DeviceInfo,
    pace: &'a Pace,
    pub ceilings: Ceilings,
    pub f32_ceiling: f64,
}

impl<'a> Bench<'a> {
    pub fn new(device: Device, pace: &'a Pace) -> Result<Self> {
        let (info, ceilings, f32_ceiling) = (device.info()?, device.measure_ceilings()?, device.measure_f32_ceiling()?);
        Ok(Bench { device, info, pace, ceilings, f32_ceiling })
    }

    pub fn measure(&self, subject: Subject, launch: Launch) -> Result<Row> {
        let (device, bytes, handle) = (self.info.id, subject.bytes(), launch.handle(&self.device));
        let count = timing::copies_to_stay_cold(bytes, self.info.cache_bytes)
            .min(timing::copies_that_fit(bytes, self.info.memory_bytes));
        let source = Source::new(&handle, subject.dtype)?;
        let copies = source.copies(subject, count)?;
        copies[0].run()?;
        let (error, c) = (source.error(&copies[0])?, &copies[0].c);
        let first_values = c.as_strided(&[SHOWN_VALUES.min(c.shape().iter().product())], &[1], 0)?.to_f32()?;

        // Only a product of matrices brings a GPU to its power limit, and so needs a rest first.
        let rows = if matches!(subject.op, Op::Gemm { .. }) { subject.sizes[0] } else { 1 };
        let timing = self.pace.timer(device, rows).time(&handle, &copies, Operands::run)?;
        let wall = |copy: &Operands| {
            let start = Instant::now();
            copy.run().and_then(|()| handle.synchronize()).map(|()| start.elapsed())
        };
        let samples = copies.iter().cycle().take(WALL_SAMPLES.min(timing.iterations));
        let wall = median(&mut samples.map(wall).collect::<Result<Vec<_>, _>>()?);

        let on_gpu = device != DeviceId::Cpu;
        let tf32 = on_gpu && subject.dtype == DType::F32 && subject.op == Op::Gemm { tf32: true };
        let operations_per_second = match subject.op {
            // Tensor cores take TF32 at half the rate of halves.
            _ if tf32 => self.ceilings.operations_per_second / 2.0,
            Op::Gemm { .. } if on_gpu && subject.dtype != DType::F32 => self.ceilings.operations_per_second,
            _ => self.f32_ceiling,
        };
        let (ceilings, bound) = (Ceilings { operations_per_second, ..self.ceilings }, error_bound(c.dtype(), tf32));
        let measured = Measured { bytes, operations: subject.operations(), ceilings, timing, error, bound };
        Ok(Row { subject, device, launch, first_values, wall, measured, naive: None })
    }
}
