//! One line of the benchmark's table.

use super::args::{GROUPS, Launch, MODES, PRECISIONS, spelling};
use super::{subject::Subject, timing::Timing};
use crate::table::{Cell, Column};
use clap::ValueEnum;
use kukri::formats::Int4;
use kukri::{Ceilings, DType, DeviceId, Format, Precision};

pub struct Row<'a> {
    pub subject: Subject<'a>,
    pub m: usize,
    pub out_dtype: DType,
    pub precision: Precision,
    pub device: DeviceId,
    pub launch: Launch,
    /// The weight, the activations and the output, once each.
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
        ("g", |row| Cell::optional(row.int4().and_then(|int4| spelling(&GROUPS, int4.group)), Cell::integer)),
        ("mode", |row| Cell::optional(row.int4().and_then(|int4| spelling(&MODES, int4.mode)), Cell::integer)),
        ("m", |row| Cell::integer(row.m)),
        ("n", |row| Cell::integer(row.subject.shape[0])),
        ("k", |row| Cell::integer(row.subject.shape[1])),
        ("dtype", |row| Cell::text(row.subject.dtype)),
        ("out_dtype", |row| Cell::text(row.out_dtype)),
        ("precision", |row| Cell::optional(spelling(&PRECISIONS, row.precision), Cell::text)),
        ("device", |row| Cell::text(row.device)),
        ("launch", |row| {
            let launch = row.launch.to_possible_value().filter(|_| matches!(row.device, DeviceId::Cuda(_)));
            Cell::optional(launch, |launch| Cell::text(launch.get_name()))
        }),
        ("iterations", |row| Cell::integer(row.timing.iterations)),
        ("microseconds", |row| decimal(row.timing.seconds * 1e6, 2)),
        ("gb_per_s", |row| decimal(row.bytes_per_second() / 1e9, 1)),
        ("tflop_per_s", |row| decimal(row.operations_per_second() / 1e12, 3)),
        ("ceiling_share", |row| Cell::shown_as(row.ceiling_share(), format!("{:.0}%", row.ceiling_share() * 100.0))),
        ("error", |row| Cell::shown_as(row.error, format!("{:.1e}", row.error))),
        ("passed", |row| Cell::shown_as(row.passed(), if row.passed() { "yes" } else { "NO" }.into())),
    ];

    pub fn passed(&self) -> bool {
        self.error <= self.bound
    }

    fn int4(&self) -> Option<Int4> {
        if let Format::Int4(int4) = self.subject.format { Some(int4) } else { None }
    }

    fn bytes_per_second(&self) -> f64 {
        self.bytes as f64 / self.timing.seconds
    }

    fn operations_per_second(&self) -> f64 {
        let [n, k] = self.subject.shape;
        2.0 * self.m as f64 * n as f64 * k as f64 / self.timing.seconds
    }

    /// The share of whichever ceiling is nearer.
    fn ceiling_share(&self) -> f64 {
        let memory = self.bytes_per_second() / self.ceilings.bytes_per_second;
        memory.max(self.operations_per_second() / self.ceilings.operations_per_second)
    }
}

fn decimal(value: f64, places: usize) -> Cell {
    Cell::shown_as(value, format!("{value:.places$}"))
}
