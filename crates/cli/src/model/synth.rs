//! `kukri synth`.

use crate::progress::Progress;
use anyhow::Result;
use clap::builder::PossibleValuesParser;
use kukri::DeviceId;
use kukri::formats::Mix;
use kukri_models::synth;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// The model whose shapes to take
    #[arg(value_parser = PossibleValuesParser::new(synth::names()), ignore_case = true)]
    model: String,
    /// q4_k_m, or one of ggml's types such as q8_0, iq4_xs or f16
    #[arg(long = "type", value_name = "TYPE", default_value = "q4_k_m")]
    mix: Mix,
    /// Write four narrow layers with the same kind of heads, for tests
    #[arg(long)]
    small: bool,
    /// The file to write
    #[arg(short, long, value_name = "FILE.gguf")]
    output: PathBuf,
    /// Taken so that a script can give every command the same flags. The CPU writes the file.
    #[arg(long, hide = true)]
    device: Option<DeviceId>,
}

pub fn run(args: &Args) -> Result<()> {
    let progress = Progress::of_bytes("writing");
    Ok(synth::write_named(&args.model, args.small, args.mix, &args.output, |done, total| progress.update(done, total))?)
}
