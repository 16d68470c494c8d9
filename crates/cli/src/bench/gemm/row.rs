//! One line of the benchmark's table.

use super::args::{Args, Launch, PRECISIONS};
use super::subject::Subject;
use crate::bench::flags::{Parameters, spelling};
use crate::bench::timing::Timing;
use crate::table::{Cell, Column};
use clap::ValueEnum;
use kukri::cuda::Kernels;
use kukri::{Ceilings, DType, DeviceId};

pub struct Row<'a> {
    pub args: &'a Args,
    pub subject: Subject<'a>,
    pub m: usize,
    pub out_dtype: DType,
    pub device: DeviceId,
    pub launch: Launch,
    /// The matrices that are read, the activations and the output, once each.
    pub bytes: usize,
    pub ceilings: Ceilings,
    pub timing: Timing,
    pub error: f64,
    pub bound: f64,
}

impl<'a> Row<'a> {
    pub const COLUMNS: &'a [Column<Row<'a>>] = &[
        ("tensor", |row| Cell::optional(row.subject.tensor, |tensor| Cell::foreign(tensor.name()))),
        ("type", |row| Cell::text(row.subject.format)),
        ("g", |row| Parameters::of(row.subject.format).g),
        ("mode", |row| Parameters::of(row.subject.format).mode),
        ("m", |row| Cell::integer(row.m)),
        ("n", |row| Cell::integer(row.subject.shape[0])),
        ("k", |row| Cell::integer(row.subject.shape[1])),
        ("dtype", |row| Cell::text(row.subject.dtype)),
        ("out_dtype", |row| Cell::text(row.out_dtype)),
        ("precision", |row| Cell::optional(spelling(&PRECISIONS, row.args.precision), Cell::text)),
        ("device", |row| Cell::text(row.device)),
        ("launch", |row| {
            let launch = row.launch.to_possible_value().filter(|_| matches!(row.device, DeviceId::Cuda(_)));
            Cell::optional(launch, |launch| Cell::text(launch.get_name()))
        }),
        ("iterations", |row| Cell::integer(row.timing.iterations)),
        ("microseconds", |row| Cell::decimal(row.timing.seconds * 1e6, 2)),
        ("gb_per_s", |row| Cell::decimal(row.bytes_per_second() / 1e9, 1)),
        ("tflop_per_s", |row| Cell::decimal(row.operations_per_second() / 1e12, 3)),
        ("ceiling_share", |row| Cell::shown_as(row.ceiling_share(), format!("{:.0}%", row.ceiling_share() * 100.0))),
        ("error", |row| Cell::shown_as(row.error, format!("{:.1e}", row.error))),
        ("passed", |row| Cell::verdict(row.passed())),
        ("bits", |row| Parameters::of(row.subject.format).bits),
        ("shift", |row| Parameters::of(row.subject.format).shift),
        ("batch", |row| Cell::optional(row.subject.stack.batch(), Cell::integer)),
        ("experts", |row| Cell::optional(row.subject.stack.experts(), Cell::integer)),
        ("used", |row| Cell::optional(row.subject.stack.used(), Cell::integer)),
        ("raw", |row| Cell::optional(row.args.raw.then_some(true), Cell::verdict)),
        ("kernels", |row| Cell::optional(Some(row.args.kernels).filter(|&k| k != Kernels::Auto), Cell::text)),
    ];

    pub fn passed(&self) -> bool {
        self.error <= self.bound
    }

    fn bytes_per_second(&self) -> f64 {
        self.bytes as f64 / self.timing.seconds
    }

    fn operations_per_second(&self) -> f64 {
        let [n, k] = self.subject.shape;
        2.0 * self.subject.stack.outputs(self.m) as f64 * n as f64 * k as f64 / self.timing.seconds
    }

    /// The share of whichever ceiling is nearer.
    fn ceiling_share(&self) -> f64 {
        let memory = self.bytes_per_second() / self.ceilings.bytes_per_second;
        memory.max(self.operations_per_second() / self.ceilings.operations_per_second)
    }
}
