//! One line of the benchmark's table.

use super::{Args, subject::Subject};
use crate::bench::{measured::Measured, pace::Launch};
use crate::table::{Cell, Column};
use kukri::DeviceId;

pub struct Row<'a> {
    pub args: &'a Args,
    pub subject: Subject,
    pub device: DeviceId,
    pub launch: Launch,
    pub measured: Measured,
}

impl<'a> Row<'a> {
    pub const COLUMNS: &'a [Column<Row<'a>>] = &[
        ("cache", |row| Cell::text(row.subject.op.k.format)),
        ("value_cache", |row| Cell::text(row.subject.op.v.format)),
        ("dtype", |row| Cell::text(row.subject.op.q.dtype())),
        ("batch", |row| Cell::integer(row.subject.op.batch)),
        ("heads", |row| Cell::integer(row.subject.op.heads)),
        ("kv_heads", |row| Cell::integer(row.subject.op.kv_heads)),
        ("head_size", |row| Cell::integer(row.subject.op.key_size)),
        ("value_size", |row| Cell::integer(row.subject.op.value_size)),
        ("queries", |row| Cell::integer(row.subject.op.queries)),
        ("keys", |row| Cell::integer(row.subject.op.keys)),
        ("mask", |row| {
            let causal = row.args.causal.then_some("causal");
            Cell::optional(row.args.mask.then_some("dense").or(causal), Cell::text)
        }),
        ("window", |row| Cell::optional(row.args.window, Cell::integer)),
        ("device", |row| Cell::text(row.device)),
        ("launch", |row| row.launch.cell(row.device)),
        ("iterations", |row| Cell::integer(row.measured.timing.iterations)),
        ("microseconds", |row| row.measured.microseconds()),
        ("gb_per_s", |row| row.measured.gb_per_s()),
        ("tflop_per_s", |row| row.measured.tflop_per_s()),
        ("ceiling_share", |row| row.measured.ceiling_share()),
        ("error", |row| row.measured.error()),
        ("passed", |row| Cell::verdict(row.measured.passed())),
        ("kernels", |row| row.args.pace.kernels_cell()),
    ];
}
