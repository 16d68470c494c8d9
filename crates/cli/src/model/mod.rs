//! The commands that run a whole model, and the flags that they share.

pub mod perplexity;
pub mod rates;
pub mod run;
mod samples;
pub mod synth;
pub mod tune;
pub mod verify;

use crate::bench::{PRECISIONS, choose};
use crate::progress::Progress;
use anyhow::Result;
use clap::builder::{BoolishValueParser, RangedU64ValueParser};
use kukri::formats::Mix;
use kukri::{Device, DeviceId, Format, Precision};
use kukri_models::{Config, Model, Options, Source, Tokenizer};
use std::path::PathBuf;
use std::thread;

#[derive(clap::Args)]
pub struct Flags {
    /// A GGUF file, a Hugging Face folder, or OWNER/NAME[:FILE] on the hub
    #[arg(short, long)]
    model: PathBuf,
    /// Quantize a dense model on load: q4_k_m, or one type such as q8_0 or int4
    #[arg(long, value_name = "TYPE")]
    quantize: Option<Mix>,
    /// -ctk: the type of the cache's keys: f16, bf16, f32, q8_0, q5_1, q5_0, q4_1, q4_0 or iq4_nl
    #[arg(long, alias = "ctk", value_name = "TYPE", default_value = "f16")]
    cache_type_k: Format,
    /// -ctv: the type of the cache's values
    #[arg(long, alias = "ctv", value_name = "TYPE", default_value = "f16")]
    cache_type_v: Format,
    /// -fa: 1 for flash attention, 0 for plain attention
    #[arg(long, alias = "fa", value_name = "0|1", default_value = "1", action = clap::ArgAction::Set)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    flash_attn: bool,
    /// exact is true f32 in every product, and slower
    #[arg(long, value_parser = |text: &str| choose(&PRECISIONS, text), default_value = "fast")]
    precision: Precision,
    /// -ub: the most tokens in one step [default: 4096 on a GPU, 512 on the CPU, or what fits in memory]
    #[arg(long, alias = "ub", value_name = "TOKENS", value_parser = tokens(1))]
    ubatch_size: Option<usize>,
    /// cpu, cuda[:INDEX], metal or vulkan[:INDEX] [default: the first GPU, or else the CPU]
    #[arg(long)]
    device: Option<DeviceId>,
}

/// A model that is ready to be loaded.
struct Opened<'a> {
    flags: &'a Flags,
    source: Source,
    device: Device,
}

/// Reads a model's tokenizer, which not every command needs.
type ReadTokenizer<'a> = &'a dyn Fn() -> kukri_models::Result<Tokenizer>;

impl Flags {
    /// Runs `read` before any weight is downloaded, and while the device starts, which takes a GPU a while.
    fn open<T>(&self, read: impl Fn(&Config, ReadTokenizer) -> Result<T>) -> Result<(Opened<'_>, T)> {
        thread::scope(|scope| {
            let device = scope.spawn(|| self.device.map_or_else(Device::best, Device::open));
            let from_settings = |folder: PathBuf| read(&Config::in_folder(&folder)?, &|| Tokenizer::open(&folder));
            let early = crate::source::settings(&self.model)?.map(from_settings).transpose()?;
            let source = Source::new(crate::source::open(&self.model)?)?;
            let read = early.map_or_else(|| read(source.config(), &|| source.tokenizer()), Ok)?;
            Ok((Opened { flags: self, source, device: device.join().expect("opening a device does not panic")? }, read))
        })
    }
}

impl Opened<'_> {
    fn options(&self, context: usize) -> Options {
        let Flags { quantize, cache_type_k: keys, cache_type_v: values, flash_attn, precision, ubatch_size, .. } =
            *self.flags;
        Options { context, quantize, keys, values, flash_attention: flash_attn, precision, chunk: ubatch_size }
    }

    fn load(&self, context: usize) -> Result<Model> {
        let progress =
            Progress::of_bytes(if self.flags.quantize.is_some() { "loading and quantizing" } else { "loading" });
        Ok(Model::load(&self.source, &self.device, &self.options(context), |done, total| progress.update(done, total))?)
    }
}

/// A count of tokens, small enough that a few can be added.
fn tokens(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=1 << 24)
}
