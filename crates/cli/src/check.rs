//! `kukri check`.

use crate::progress::Progress;
use crate::table::{Cell, Column, Output};
use anyhow::{Result, ensure};
use kukri::check::{self, Check, Finding};
use kukri::{Device, DeviceId};
use rayon::prelude::*;

#[derive(clap::Args)]
pub struct Args {
    /// Only the checks whose names have one of these words, such as `attention` or `q4_k`
    words: Vec<String>,
    /// cpu, cuda[:INDEX], metal or vulkan[:INDEX] [default: the first GPU, or else the CPU]
    #[arg(long)]
    device: Option<DeviceId>,
}

type Row = (Check, kukri::Result<Finding>);

const COLUMNS: &[Column<Row>] = &[
    ("check", |(check, _)| Cell::text(check.name())),
    ("error", |(_, found)| Cell::optional(found.as_ref().ok(), |found| relative(found.error))),
    ("bound", |(_, found)| Cell::optional(found.as_ref().ok(), |found| relative(found.bound))),
    ("passed", |row| Cell::verdict(passed(row))),
    ("failure", |(_, found)| Cell::optional(found.as_ref().err(), Cell::text)),
];

fn relative(error: f64) -> Cell {
    Cell::shown_as(error, format!("{error:.1e}"))
}

fn passed((_, found): &Row) -> bool {
    found.as_ref().is_ok_and(Finding::passed)
}

pub fn run(args: &Args, output: Output) -> Result<()> {
    let has = |check: &Check, word: &String| check.name().to_lowercase().contains(&word.to_lowercase());
    let is_wanted = |check: &Check| args.words.is_empty() || args.words.iter().any(|word| has(check, word));
    let checks = Vec::from_iter(check::all().into_iter().filter(is_wanted));
    ensure!(!checks.is_empty(), "no check has those words in its name: leave them out to run all");
    let device = Device::open_unchecked(args.device.map_or_else(Device::best_id, Ok)?)?;
    let run = |check: Check| {
        let found = check.run(&device);
        (check, found)
    };
    let rows: Vec<Row> = Progress::during("compiling and checking", || checks.into_par_iter().map(run).collect());
    output.print(COLUMNS, &rows)?;
    let (failed, name) = (rows.iter().filter(|row| !passed(row)).count(), device.info()?.name);
    ensure!(
        failed == 0,
        "{failed} of {} checks failed on {name}: report the table, and use another device",
        rows.len()
    );
    output.append(&format!("All {} checks passed on {}.", rows.len(), crate::text::printable(&name)))
}
