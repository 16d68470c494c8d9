//! The `kukri` command. It translates flags into calls of the library and results into tables.

mod bench;
mod devices;
mod inspect;
mod source;
mod table;
mod text;

use clap::{Parser, Subcommand, error::ErrorKind};
use std::io::{self, Write};
use std::process::ExitCode;
use table::Output;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// Quantized matrix products for LLM inference, on CUDA and the CPU.
#[derive(Parser)]
#[command(name = "kukri", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The form of the table on standard output
    #[arg(short, long, global = true, default_value = "md", ignore_case = true, display_order = 100)]
    output: Output,
    /// Log to standard error, including the plan chosen for each product
    #[arg(short, long, global = true, display_order = 100)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// List this machine's devices and the kernels that apply to each
    Devices,
    /// List the tensors or the metadata of a GGUF or safetensors checkpoint
    Inspect(inspect::Args),
    /// Check and time kernels
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Check and time dense linear algebra; lists such as `gemv 1024,4096 1024,4096` pair up
    #[command(subcommand)]
    Blas(Box<bench::blas::Command>),
    /// Measure a device's ceilings, and place dense and quantized products under them
    Roofline(bench::roofline::Args),
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage_error(error),
    };
    log_to_stderr(if cli.verbose { LevelFilter::DEBUG } else { LevelFilter::WARN });
    let result = match cli.command {
        Command::Devices => devices::run(cli.output),
        Command::Inspect(args) => inspect::run(&args, cli.output),
        Command::Bench(benchmark) => bench::run(&benchmark, cli.output),
        Command::Blas(command) => bench::blas::run(&command, cli.output),
        Command::Roofline(args) => bench::roofline::run(&args, cli.output),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            report("error", error);
            ExitCode::FAILURE
        }
    }
}

/// Writes one line to standard error. If that is closed, nobody is left to tell.
fn report(kind: &str, message: impl ToString) {
    let _ = writeln!(io::stderr(), "{kind}: {}", text::printable(&message.to_string()));
}

fn usage_error(error: clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let message = error.to_string();
    let lines = message.trim_start_matches("error:").lines().map(str::trim).filter(|line| !line.is_empty());
    let cause = lines.take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    report("error", format!("{}; see --help", cause.collect::<Vec<_>>().join(" ")));
    ExitCode::from(2)
}

fn log_to_stderr(level: LevelFilter) {
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let kukri_only = Targets::new().with_target("kukri", level);
    tracing_subscriber::registry().with(lines.with_ansi(false).without_time()).with(kukri_only).init();
}
