//! `kukri bench`: each kernel is checked, then timed.

mod attention;
pub mod blas;
mod flags;
mod gemm;
mod measured;
mod ops;
mod pace;
mod pack;
pub mod roofline;
mod timing;

pub use flags::choose;
pub use gemm::PRECISIONS;

use crate::model::rates;
use crate::table::Output;
use anyhow::Result;
use std::time::Duration;

#[derive(clap::Subcommand)]
pub enum Benchmark {
    /// The quantized product Y[M,N] = X[M,K] · W[N,K]ᵀ, with cold weights; lists such as `--m 1,16,512` sweep
    Gemm(Box<gemm::Args>),
    /// Attention on a cold cache of keys and values; lists such as `--queries 1,16` sweep
    Attention(Box<attention::Args>),
    /// The layer operations: norms, RoPE, softmax, activations, copies and sorting
    Ops(Box<ops::Args>),
    /// Packing a file's blocks, already on the device, into the layout of the kernels
    Pack(Box<pack::Args>),
    /// A whole model's rates on prompts and in decoding; lists such as `-p 512,4096` sweep
    Model(Box<rates::Args>),
}

pub fn run(benchmark: &Benchmark, output: Output) -> Result<()> {
    match benchmark {
        Benchmark::Gemm(args) => gemm::run(args, output),
        Benchmark::Attention(args) => attention::run(args, output),
        Benchmark::Ops(args) => ops::run(args, output),
        Benchmark::Pack(args) => pack::run(args, output),
        Benchmark::Model(args) => rates::run(args, output),
    }
}

pub fn median(times: &mut [Duration]) -> Duration {
    times.sort_unstable();
    (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2
}
