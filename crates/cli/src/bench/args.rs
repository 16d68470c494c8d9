//! The flags of `kukri bench gemm`, and the formats and shapes that they spell.

use clap::builder::RangedU64ValueParser;
use kukri::formats::{Group, Int4, Int4Mode};
use kukri::ops::MAX_EXTENT;
use kukri::{DType, DeviceId, Format, Precision};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// Tokens [default: 1, or with a preset the powers of two up to 4096]
    #[arg(long, value_delimiter = ',', value_parser = extent())]
    m: Vec<usize>,
    /// Outputs: the weight's rows
    #[arg(long, value_delimiter = ',', value_parser = extent(), default_value = "2048")]
    n: Vec<usize>,
    /// Inputs: the weight's columns
    #[arg(long, value_delimiter = ',', value_parser = extent(), default_value = "2048")]
    k: Vec<usize>,
    /// A set of shapes, in place of --n and --k
    #[arg(long, ignore_case = true, conflicts_with_all = ["n", "k"])]
    preset: Option<Preset>,
    /// Real tensors: a GGUF or safetensors file, a folder, or a hub id (OWNER/NAME or OWNER/NAME:FILE)
    #[arg(long, value_name = "FILE_OR_HUB_ID", conflicts_with_all = ["n", "k", "preset"])]
    pub weights: Option<PathBuf>,
    /// A tensor of --weights; may be repeated [default: one of each type and shape]
    #[arg(long = "tensor", value_name = "NAME", requires = "weights")]
    pub tensors: Vec<String>,

    /// Weight types: int4, q4_0, q8_0, q4_k, q6_k [default: int4, and quantized tensors as they are stored]
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',')]
    types: Vec<Format>,
    /// int4 weights that share a scale: 32, 64, 128, or a whole row (-1 or row)
    #[arg(long, value_delimiter = ',', value_parser = group, default_value = "128", allow_hyphen_values = true)]
    g: Vec<Group>,
    /// int4 decoding: 0 is q, 1 is q * scale, 2 is q * scale + zero
    #[arg(long, value_delimiter = ',', value_parser = mode, default_value = "1")]
    mode: Vec<Int4Mode>,
    /// Activation types: bf16, f16, f32
    #[arg(long, value_delimiter = ',', default_value = "bf16")]
    pub dtype: Vec<DType>,
    /// The output's type [default: that of the activations]
    #[arg(long, value_name = "DTYPE")]
    pub out_dtype: Option<DType>,
    /// fast, or exact for true f32 arithmetic
    #[arg(long, value_parser = precision, default_value = "fast")]
    pub precision: Precision,

    /// cpu, cuda or cuda:INDEX [default: the first GPU, or else the CPU]
    #[arg(long)]
    pub device: Option<DeviceId>,
    /// How each CUDA kernel follows the one before
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "dependent")]
    pub launch: Vec<Launch>,
    /// Products to time, at least [default: 100, stretched to 40 ms; cut to 40 ms on a GPU and 2 s on the CPU]
    #[arg(long, value_parser = extent())]
    pub iterations: Option<usize>,
    /// Products to run untimed first, at least [default: 10, fewer if they are slow]
    #[arg(long, value_parser = extent().range(0..=MAX_EXTENT as u64))]
    pub warmup: Option<usize>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Preset {
    /// Square weights of 2048, 4096 and 8192
    Sweep,
    /// LLaMA-7B's 11008 x 4096 and 4096 x 11008
    Llama,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Launch {
    /// It may start loading weights before the one before has ended, as in a model
    Dependent,
    /// It starts once the one before has ended
    Plain,
}

/// Each setting beside its spelling in flags and in tables.
pub const GROUPS: [(i64, Group); 4] = [(32, Group::Of32), (64, Group::Of64), (128, Group::Of128), (-1, Group::Row)];
pub const MODES: [(i64, Int4Mode); 3] = [(0, Int4Mode::Plain), (1, Int4Mode::Scaled), (2, Int4Mode::Affine)];
pub const PRECISIONS: [(&str, Precision); 2] = [("fast", Precision::Fast), ("exact", Precision::Exact)];

impl Args {
    pub fn token_counts(&self) -> Vec<usize> {
        match (self.m.is_empty(), self.preset) {
            (false, _) => self.m.clone(),
            (true, None) => vec![1],
            (true, Some(_)) => (0..=12).map(|power| 1 << power).collect(),
        }
    }

    /// `[N, K]` of each synthetic weight.
    pub fn shapes(&self) -> Vec<[usize; 2]> {
        match self.preset {
            None => self.n.iter().flat_map(|&n| self.k.iter().map(move |&k| [n, k])).collect(),
            Some(Preset::Sweep) => vec![[2048; 2], [4096; 2], [8192; 2]],
            Some(Preset::Llama) => vec![[11008, 4096], [4096, 11008]],
        }
    }

    /// The formats in which to make weights for activations of `dtype`.
    pub fn formats(&self, dtype: DType) -> Vec<Format> {
        let scales = if dtype == DType::Bf16 { DType::Bf16 } else { DType::F16 };
        let with_group = |&group| self.mode.iter().map(move |&mode| Format::Int4(Int4 { mode, group, scales }));
        let int4: Vec<Format> = self.g.iter().flat_map(with_group).collect();
        let expand = |&format| if matches!(format, Format::Int4(_)) { int4.clone() } else { vec![format] };
        if self.types.is_empty() { int4 } else { self.types.iter().flat_map(expand).collect() }
    }

    /// Whether to run a tensor that is stored as `format`.
    pub fn admits(&self, format: Format) -> bool {
        self.types.is_empty() || self.types.contains(&format)
    }
}

fn extent() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_EXTENT as u64)
}

fn group(text: &str) -> Result<Group, String> {
    choose(&GROUPS, if text.eq_ignore_ascii_case("row") { "-1" } else { text })
}

fn mode(text: &str) -> Result<Int4Mode, String> {
    choose(&MODES, text)
}

fn precision(text: &str) -> Result<Precision, String> {
    choose(&PRECISIONS, text)
}

fn choose<T: Copy>(choices: &[(impl ToString, T)], text: &str) -> Result<T, String> {
    let spellings: Vec<String> = choices.iter().map(|(spelling, _)| spelling.to_string()).collect();
    let index = spellings.iter().position(|spelling| spelling.eq_ignore_ascii_case(text));
    index.map(|index| choices[index].1).ok_or_else(|| format!("use one of {}", spellings.join(", ")))
}

pub fn spelling<S: Copy, T: PartialEq>(choices: &[(S, T)], chosen: T) -> Option<S> {
    choices.iter().find(|(_, choice)| *choice == chosen).map(|&(spelling, _)| spelling)
}
