//! `kukri bench pack`: how fast [`Blocks::pack`] is, and whether it keeps every bit.

use super::flags::{Flags, Parameters, extent};
use super::median;
use crate::table::{Cell, Column, Output};
use anyhow::{Result, bail};
use kukri::{Blocks, DType, Device, DeviceId, Format, Matrix};
use rayon::prelude::*;
use std::time::Instant;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    /// Calls to time, after one that is not timed
    #[arg(long, value_parser = extent(), default_value = "9")]
    iterations: usize,
}

struct Row {
    format: Format,
    shape: [usize; 2],
    device: DeviceId,
    /// In the layout of a file.
    bytes: usize,
    iterations: usize,
    seconds: f64,
    passed: bool,
}

const COLUMNS: &[Column<Row>] = &[
    ("type", |row| Cell::text(row.format)),
    ("g", |row| Parameters::of(row.format).g),
    ("mode", |row| Parameters::of(row.format).mode),
    ("bits", |row| Parameters::of(row.format).bits),
    ("shift", |row| Parameters::of(row.format).shift),
    ("n", |row| Cell::integer(row.shape[0])),
    ("k", |row| Cell::integer(row.shape[1])),
    ("device", |row| Cell::text(row.device)),
    ("iterations", |row| Cell::integer(row.iterations)),
    ("microseconds", |row| Cell::decimal(row.seconds * 1e6, 2)),
    ("gb_per_s", |row| Cell::decimal(row.bytes as f64 / row.seconds / 1e9, 1)),
    ("passed", |row| Cell::verdict(row.passed)),
];

pub fn run(args: &Args, output: Output) -> Result<()> {
    let (devices, weights) = (args.flags.devices()?, args.flags.random_weights(DType::F16)?);
    let cases = Vec::from_iter(weights.iter().flat_map(|&weight| devices.iter().map(move |device| (weight, device))));
    // On all cores, so that the kernels compile at the same time.
    let check = |&((format, [n, k]), device): &((Format, [usize; 2]), &Device)| -> Result<bool> {
        let matrix = Matrix::random(format, n, k, 0)?;
        Ok(Blocks::new(device, &matrix, &[])?.pack()?.to_matrix()? == matrix)
    };
    let verdicts: Vec<Result<bool>> = cases.par_iter().map(check).collect();
    let rows = output.print_as_far_as(COLUMNS, |rows| {
        for (((format, shape @ [n, k]), device), passed) in cases.into_iter().zip(verdicts) {
            let (passed, matrix) = (passed?, Matrix::random(format, n, k, 0)?);
            let (bytes, seconds) = (matrix.bytes().len(), time(device, &matrix, args.iterations)?);
            rows.push(Row { format, shape, device: device.id(), bytes, iterations: args.iterations, seconds, passed });
        }
        Ok(())
    })?;
    if let Some(Row { format, shape: [n, k], .. }) = rows.iter().find(|row| !row.passed) {
        bail!("packing changed the bytes of {format} at N = {n}, K = {k}: this is a bug in Kukri, please report it");
    }
    Ok(())
}

/// The median seconds by the host's clock, since packing may wait for the device and so cannot be recorded.
fn time(device: &Device, matrix: &Matrix, iterations: usize) -> Result<f64> {
    let blocks = Blocks::new(device, matrix, &[])?;
    let call = |_| {
        let start = Instant::now();
        let _weight = blocks.pack()?;
        device.synchronize()?;
        Ok(start.elapsed())
    };
    let mut times = (0..=iterations).map(call).collect::<Result<Vec<_>>>()?;
    Ok(median(&mut times[1..]).as_secs_f64())
}
