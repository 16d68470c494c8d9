//! The flags of `kukri bench gemm`.

use crate::bench::flags::{Flags, choose, extent};
use crate::bench::pace::Pace;
use kukri::{DType, Precision};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("stacks").args(["experts", "weights"]))]
pub struct Args {
    /// Tokens [default: 1, or with a preset the powers of two up to 4096]
    #[arg(long, value_delimiter = ',', value_parser = extent())]
    m: Vec<usize>,
    #[command(flatten)]
    pub flags: Flags,
    /// Real tensors: a GGUF or safetensors file, a folder, or a hub id (OWNER/NAME or OWNER/NAME:FILE)
    #[arg(long, value_name = "FILE_OR_HUB_ID", conflicts_with_all = ["n", "k", "shapes", "preset"])]
    pub weights: Option<PathBuf>,
    /// A tensor of --weights; may be repeated [default: one of each type and shape]
    #[arg(long = "tensor", value_name = "NAME", requires = "weights", conflicts_with_all = ["experts", "batch"])]
    pub tensors: Vec<String>,

    /// Multiply blocks in the layout of a file, without packing them
    #[arg(long)]
    pub raw: bool,
    /// A stack of this many matrices, each with M tokens of its own
    #[arg(long, value_parser = extent(), conflicts_with_all = ["stacks", "used"])]
    pub batch: Option<usize>,
    /// A stack of this many experts
    #[arg(long, value_parser = extent(), requires = "used")]
    pub experts: Option<usize>,
    /// The experts that each token uses, of --experts or of a tensor with three axes
    #[arg(long, value_parser = extent(), requires = "stacks")]
    pub used: Option<usize>,

    /// Activation types: bf16, f16, f32
    #[arg(long, value_delimiter = ',', default_value = "bf16")]
    pub dtype: Vec<DType>,
    /// The output's type [default: that of the activations]
    #[arg(long, value_name = "DTYPE")]
    pub out_dtype: Option<DType>,
    /// fast, or exact for true f32 arithmetic
    #[arg(long, value_parser = |text: &str| choose(&PRECISIONS, text), default_value = "fast")]
    pub precision: Precision,
    #[command(flatten)]
    pub pace: Pace,
}

pub const PRECISIONS: [(&str, Precision); 2] = [("fast", Precision::Fast), ("exact", Precision::Exact)];

impl Args {
    pub fn token_counts(&self) -> Vec<usize> {
        match (self.m.is_empty(), self.flags.preset) {
            (false, _) => self.m.clone(),
            (true, None) => vec![1],
            (true, Some(_)) => (0..=12).map(|power| 1 << power).collect(),
        }
    }
}
