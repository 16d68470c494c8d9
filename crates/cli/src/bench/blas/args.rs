//! The flags of `kukri blas`.

use super::subject::{Op, Subject};
use crate::bench::pace::Pace;
use anyhow::{Result, ensure};
use kukri::{DType, DeviceId, ops::MAX_EXTENT};

#[derive(clap::Subcommand)]
pub enum Command {
    /// y = ALPHA · x + y, for N values
    Axpy {
        #[arg(value_name = "N", value_parser = sizes)]
        n: Sizes,
        #[arg(value_parser = finite, allow_negative_numbers = true)]
        alpha: f32,
        #[command(flatten)]
        flags: Flags,
    },
    /// The inner product of two vectors of N values
    Dot {
        #[arg(value_name = "N", value_parser = sizes)]
        n: Sizes,
        #[command(flatten)]
        flags: Flags,
    },
    /// y[M] = A[M,N] · x[N]
    Gemv {
        #[arg(value_name = "M", value_parser = sizes)]
        m: Sizes,
        #[arg(value_name = "N", value_parser = sizes)]
        n: Sizes,
        /// Store A in column-major order
        #[arg(long)]
        transpose: bool,
        #[command(flatten)]
        flags: Flags,
    },
    /// C[M,N] = A[M,K] · B[K,N]
    Gemm {
        #[arg(value_name = "M", value_parser = sizes)]
        m: Sizes,
        #[arg(value_name = "N", value_parser = sizes)]
        n: Sizes,
        #[arg(value_name = "K", value_parser = sizes)]
        k: Sizes,
        /// Store B in column-major order, as a layer's weight is
        #[arg(long)]
        transpose: bool,
        /// Let a GPU round f32 inputs to 11 bits, for its tensor cores
        #[arg(long)]
        tf32: bool,
        #[command(flatten)]
        flags: Flags,
    },
}

#[derive(clap::Args)]
pub struct Flags {
    /// Run in f32, which is the default; each type that is named adds rows
    #[arg(long)]
    fp32: bool,
    /// Run in f16, with sums in f32
    #[arg(long)]
    fp16: bool,
    /// Run in bf16, with sums in f32
    #[arg(long)]
    bf16: bool,
    /// Independent problems in one call
    #[arg(long, value_parser = sizes, default_value = "1")]
    batch: Sizes,
    /// Also time the plain loop, on one core and at a size that takes under a second
    #[arg(long)]
    pub naive: bool,
    /// cpu, cuda[:INDEX], metal or vulkan[:INDEX] [default: the first GPU, or else the CPU]
    #[arg(long)]
    pub device: Option<DeviceId>,
    #[command(flatten)]
    pub pace: Pace,
}

/// One size, or a list with one for each row.
#[derive(Clone)]
pub struct Sizes(Vec<usize>);

impl Command {
    pub fn subjects(&self) -> Result<(Vec<Subject>, &Flags)> {
        let one = &Sizes(vec![1]);
        let (op, [m, n, k], transposed, flags) = match self {
            Command::Axpy { n, alpha, flags } => (Op::Axpy(*alpha), [one, one, n], false, flags),
            Command::Dot { n, flags } => (Op::Dot, [one, one, n], false, flags),
            Command::Gemv { m, n, transpose, flags } => (Op::Gemv, [m, one, n], *transpose, flags),
            Command::Gemm { m, n, k, transpose, tf32, flags } => {
                (Op::Gemm { tf32: *tf32 }, [m, n, k], *transpose, flags)
            }
        };
        let lists = [m, n, k, &flags.batch].map(|Sizes(sizes)| sizes);
        let rows = lists.iter().map(|sizes| sizes.len()).max().unwrap_or(1);
        ensure!(
            lists.iter().all(|sizes| [1, rows].contains(&sizes.len())),
            "the lists of sizes differ in length: give each one size, or {rows}"
        );
        let named = [
            (flags.fp32 || !flags.fp16 && !flags.bf16, DType::F32),
            (flags.fp16, DType::F16),
            (flags.bf16, DType::Bf16),
        ];
        let subject = |dtype, row: usize| {
            let [m, n, k, batch] = lists.map(|sizes| sizes[row % sizes.len()]);
            Subject { op, sizes: [m, n, k], batch, dtype, transposed }
        };
        let dtypes = named.into_iter().filter_map(|(is_named, dtype)| is_named.then_some(dtype));
        Ok((dtypes.flat_map(|dtype| (0..rows).map(move |row| subject(dtype, row))).collect(), flags))
    }
}

fn sizes(text: &str) -> Result<Sizes, String> {
    let size = |text: &str| text.parse().ok().filter(|size| (1..=MAX_EXTENT).contains(size));
    let sizes = text.split(',').map(size).collect::<Option<_>>();
    sizes.map(Sizes).ok_or_else(|| format!("give a size from 1 to {MAX_EXTENT}, or a list of them"))
}

fn finite(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|value: &f32| value.is_finite()).ok_or("give a finite number")
}
