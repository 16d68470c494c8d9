//! One line of the benchmark's table.

use super::args::{Args, PRECISIONS};
use super::subject::Subject;
use crate::bench::flags::{Parameters, spelling};
use crate::bench::{measured::Measured, pace::Launch};
use crate::table::{Cell, Column};
use kukri::{DType, DeviceId};

pub struct Row<'a> {
    pub args: &'a Args,
    pub subject: Subject<'a>,
    pub m: usize,
    pub out_dtype: DType,
    pub device: DeviceId,
    pub launch: Launch,
    pub measured: Measured,
    pub peak_bytes: Option<usize>,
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
        ("launch", |row| row.launch.cell(row.device)),
        ("iterations", |row| Cell::integer(row.measured.timing.iterations)),
        ("microseconds", |row| row.measured.microseconds()),
        ("gb_per_s", |row| row.measured.gb_per_s()),
        ("tflop_per_s", |row| row.measured.tflop_per_s()),
        ("ceiling_share", |row| row.measured.ceiling_share()),
        ("error", |row| row.measured.error()),
        ("passed", |row| Cell::verdict(row.measured.passed())),
        ("bits", |row| Parameters::of(row.subject.format).bits),
        ("shift", |row| Parameters::of(row.subject.format).shift),
        ("batch", |row| Cell::optional(row.subject.stack.batch(), Cell::integer)),
        ("experts", |row| Cell::optional(row.subject.stack.experts(), Cell::integer)),
        ("used", |row| Cell::optional(row.subject.stack.used(), Cell::integer)),
        ("raw", |row| Cell::optional(row.args.raw.then_some(true), Cell::verdict)),
        ("kernels", |row| row.args.pace.kernels_cell()),
        ("peak_mib", |row| Cell::optional(row.peak_bytes, |bytes| Cell::decimal(bytes as f64 / f64::from(1 << 20), 2))),
    ];
}
