//! `kukri roofline`: a device's ceilings, and where Kukri's operations lie under them.

mod plot;

use super::blas::{self, Op, Subject};
use super::pace::Pace;
use super::{gemm, measured::Measured};
use crate::table::{Cell, Column, Output};
use anyhow::{Result, anyhow, ensure};
use kukri::{DType, Device, DeviceId};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// Also draw the chart
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// cpu, cuda[:INDEX], metal or vulkan[:INDEX] [default: the first GPU, or else the CPU]
    #[arg(long)]
    device: Option<DeviceId>,
    #[command(flatten)]
    pace: Pace,
}

enum Entry {
    /// In bytes per second.
    Bandwidth(f64),
    /// In operations per second.
    Arithmetic(f64),
    Point(Measured),
}

type Row = (String, Entry);

impl Entry {
    fn point(&self) -> Option<&Measured> {
        if let Entry::Point(measured) = self { Some(measured) } else { None }
    }
}

const COLUMNS: &[Column<Row>] = &[
    ("name", |(name, _)| Cell::text(name)),
    ("flop_per_byte", |(_, entry)| Cell::optional(entry.point(), |point| Cell::decimal(point.intensity(), 2))),
    ("gb_per_s", |(_, entry)| match entry {
        Entry::Bandwidth(rate) => Cell::decimal(rate / 1e9, 1),
        _ => Cell::optional(entry.point(), Measured::gb_per_s),
    }),
    ("tflop_per_s", |(_, entry)| match entry {
        Entry::Arithmetic(rate) => Cell::decimal(rate / 1e12, 3),
        _ => Cell::optional(entry.point(), Measured::tflop_per_s),
    }),
    ("ceiling_share", |(_, entry)| Cell::optional(entry.point(), Measured::ceiling_share)),
];

pub fn run(args: &Args, output: Output) -> Result<()> {
    let is_svg = |path: &PathBuf| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
    ensure!(args.plot.as_ref().is_none_or(is_svg), "the plot is an SVG file: end its name with .svg");
    ensure!(args.pace.launch.len() == 1, "a roofline shows one kind of launch: give --launch one value");
    ensure!(!args.pace.compile_only, "a roofline is all measurements: leave out --compile-only");
    let device = args.pace.apply(args.device.map_or_else(Device::best, Device::open)?)?;
    let bench = blas::Bench::new(device.clone(), &args.pace)?;
    let on_gpu = device.id() != DeviceId::Cpu;

    let rows = output.print_as_far_as(COLUMNS, |rows| {
        let fast = if on_gpu { "tensor core ceiling" } else { "int8 ceiling" };
        rows.push(("memory ceiling".into(), Entry::Bandwidth(bench.ceilings.bytes_per_second)));
        rows.push(("f32 ceiling".into(), Entry::Arithmetic(bench.f32_ceiling)));
        rows.push((fast.into(), Entry::Arithmetic(bench.ceilings.operations_per_second)));
        let mut add = |name: String, measured: Measured| {
            ensure!(measured.passed(), "{name} gave a wrong result: this is a bug in Kukri, please report it");
            rows.push((name, Entry::Point(measured)));
            Ok(())
        };
        let (side, tokens) = if on_gpu { (8192, "1,16,128,2048") } else { (2048, "1,8,128") };
        let flags = format!("--type q4_k --n {side} --k {side} --m {tokens}");
        for (m, measured) in gemm::points(&flags, &args.pace, &device, bench.ceilings)? {
            add(format!("q4_k {side}x{side}, M = {m}"), measured)?;
        }
        let launch = args.pace.launch[0];
        dense(side, on_gpu).try_for_each(|subject| {
            add(
                format!("{} {} {}", subject.op, subject.shape(), subject.dtype),
                bench.measure(subject, launch)?.measured,
            )
        })
    })?;
    let Some(path) = &args.plot else { return Ok(()) };
    let written = std::fs::write(path, plot::svg(&bench.info.name, &rows)?);
    written.map_err(|cause| anyhow!("cannot write {} ({cause}): choose another --plot", path.display()))
}

/// The three levels. Only a GPU multiplies halves faster than f32.
fn dense(side: usize, on_gpu: bool) -> impl Iterator<Item = Subject> {
    let (vector, gemm) = ([1, 1, side * side], (Op::Gemm { tf32: false }, [side / 2; 3]));
    let levels = [(Op::Axpy(0.5), vector), (Op::Dot, vector), (Op::Gemv, [side, 1, side]), gemm];
    let all = levels.into_iter().map(|level| (level, DType::F32)).chain(on_gpu.then_some((gemm, DType::Bf16)));
    all.map(|((op, sizes), dtype)| Subject { op, sizes, batch: 1, dtype, transposed: false })
}
