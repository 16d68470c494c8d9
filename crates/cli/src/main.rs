//! The `kukri` command. It translates flags into calls of the library and results into tables.

mod bench;
mod check;
mod devices;
mod inspect;
mod model;
mod progress;
mod source;
mod table;
mod text;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, error::ErrorKind};
use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;
use table::Output;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// llama.cpp's flags of one dash and several letters, which clap knows with two dashes.
const LLAMA_CPP_FLAGS: [&str; 5] = ["-fa", "-nv", "-ctk", "-ctv", "-ub"];

/// Quantized LLM inference and its kernels, on CUDA, Metal, Vulkan and the CPU.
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
    /// The CPU's threads [default: every core]
    #[arg(short, long, global = true, value_parser = clap::value_parser!(u16).range(1..=1024), display_order = 100)]
    threads: Option<u16>,
}

#[derive(Subcommand)]
enum Command {
    /// Generate text from a model
    Run(Box<model::run::Args>),
    /// Measure a model's perplexity on a text, as llama.cpp does
    Perplexity(Box<model::perplexity::Args>),
    /// Time the verification of N tokens at once, as in speculative decoding; lists such as `-nv 4,8` sweep
    VerifyBench(Box<model::verify::Args>),
    /// Measure the choices of kernel for a model on this GPU, and keep the better ones for later runs
    Tune(Box<model::tune::Args>),
    /// Write a GGUF file with a real model's shapes and random weights
    Synth(model::synth::Args),
    /// List this machine's devices and the kernels that apply to each
    Devices,
    /// Test every kernel of a device against the reference
    Check(check::Args),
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
    let Cli { command, output, verbose, threads } = match parse() {
        Ok(cli) => cli,
        Err(error) => return usage_error(error),
    };
    for (threads, variable) in threads.iter().flat_map(|n| [(n, "KUKRI_THREADS"), (n, "RAYON_NUM_THREADS")]) {
        // SAFETY: no other thread has started.
        unsafe { env::set_var(variable, threads.to_string()) };
    }
    log_to_stderr(if verbose { LevelFilter::DEBUG } else { LevelFilter::WARN });
    let result = match command {
        Command::Run(args) => model::run::run(&args),
        Command::Perplexity(args) => model::perplexity::run(&args, output),
        Command::VerifyBench(args) => model::verify::run(&args, output),
        Command::Tune(args) => model::tune::run(&args, output),
        Command::Synth(args) => model::synth::run(&args),
        Command::Devices => devices::run(output),
        Command::Check(args) => check::run(&args, output),
        Command::Inspect(args) => inspect::run(&args, output),
        Command::Bench(benchmark) => bench::run(&benchmark, output),
        Command::Blas(command) => bench::blas::run(&command, output),
        Command::Roofline(args) => bench::roofline::run(&args, output),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            report("error", error);
            ExitCode::FAILURE
        }
    }
}

fn parse() -> Result<Cli, clap::Error> {
    let mut arguments: Vec<OsString> = env::args_os().collect();
    for index in 1..arguments.len() {
        let flag = arguments[index]
            .to_str()
            .filter(|text| text.split('=').next().is_some_and(|name| LLAMA_CPP_FLAGS.contains(&name)));
        if let Some(flag) = flag.filter(|_| arguments[index - 1] != "-p" && arguments[index - 1] != "--prompt") {
            arguments[index] = format!("-{flag}").into();
        }
    }
    let matches = Cli::command().try_get_matches_from(arguments)?;
    // In `synth`, `-o` names a file, which is no form of table.
    match Command::from_arg_matches(&matches)? {
        command @ Command::Synth(_) => {
            let (verbose, threads) = (matches.get_flag("verbose"), matches.get_one("threads").copied());
            Ok(Cli { command, output: Output::Md, verbose, threads })
        }
        _ => Cli::from_arg_matches(&matches),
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
