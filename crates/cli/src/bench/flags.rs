//! The flags that every benchmark has, and the formats and shapes that they spell.

use crate::table::Cell;
use clap::builder::RangedU64ValueParser;
use kukri::formats::{Affine, Bits, Group, Int4, Int4Mode, Shift};
use kukri::ops::MAX_EXTENT;
use kukri::{DType, Device, DeviceId, Format};
use std::mem::discriminant;

#[derive(clap::Args)]
pub struct Flags {
    /// Outputs: the weight's rows
    #[arg(long, value_delimiter = ',', value_parser = extent(), default_value = "2048")]
    n: Vec<usize>,
    /// Inputs: the weight's columns
    #[arg(long, value_delimiter = ',', value_parser = extent(), default_value = "2048")]
    k: Vec<usize>,
    /// Pairs such as 4096x14336, in place of every --n with every --k
    #[arg(long, value_name = "NxK", value_delimiter = ',', value_parser = shape, conflicts_with_all = ["n", "k"])]
    shapes: Vec<[usize; 2]>,
    /// A set of shapes, in place of --n and --k
    #[arg(long, ignore_case = true, conflicts_with_all = ["n", "k", "shapes"])]
    pub preset: Option<Preset>,

    /// Weight types: int4, affine, f16, bf16, f32, one of ggml's such as q4_k, or all for its 25 [default: int4]
    #[arg(long = "type", value_name = "TYPE", value_delimiter = ',', value_parser = types)]
    types: Vec<Types>,
    /// int4 or affine weights that share a scale: 32, 64, 128, or a whole row (-1 or row)
    #[arg(long, value_delimiter = ',', value_parser = group, default_value = "128", allow_hyphen_values = true)]
    g: Vec<Group>,
    /// int4 decoding: 0 is q, 1 is q * scale, 2 is q * scale + zero
    #[arg(long, value_delimiter = ',', value_parser = |text: &str| choose(&MODES, text), default_value = "1")]
    mode: Vec<Int4Mode>,
    /// The width of an affine code: 2, 3, 4, 5, 6 or 8
    #[arg(long, value_delimiter = ',', value_parser = bits, default_value = "4")]
    bits: Vec<Bits>,
    /// affine decoding: symmetric, zero-point or bias
    #[arg(long, value_delimiter = ',', value_parser = |text: &str| choose(&SHIFTS, text), default_value = "zero-point")]
    shift: Vec<Shift>,

    /// cpu, cuda[:INDEX], metal or vulkan[:INDEX] [default: the first GPU, or else the CPU]. Several are compared side by side
    #[arg(long, value_delimiter = ',')]
    device: Vec<DeviceId>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Preset {
    /// Square weights of 2048, 4096 and 8192
    Sweep,
    /// LLaMA-7B's 11008 x 4096 and 4096 x 11008
    Llama,
}

/// What one word of `--type` names.
#[derive(Clone)]
struct Types(Vec<Format>);

/// Each setting beside its spelling in flags and in tables.
const GROUPS: [(i64, Group); 4] = [(32, Group::Of32), (64, Group::Of64), (128, Group::Of128), (-1, Group::Row)];
const MODES: [(i64, Int4Mode); 3] = [(0, Int4Mode::Plain), (1, Int4Mode::Scaled), (2, Int4Mode::Affine)];
const SHIFTS: [(&str, Shift); 3] =
    [("symmetric", Shift::Symmetric), ("zero-point", Shift::ZeroPoint), ("bias", Shift::Bias)];

impl Flags {
    pub fn devices(&self) -> kukri::Result<Vec<Device>> {
        if self.device.is_empty() {
            Ok(vec![Device::best()?])
        } else {
            self.device.iter().copied().map(Device::open).collect()
        }
    }

    /// The formats in which to make weights for activations of `dtype`.
    pub fn formats(&self, dtype: DType) -> Vec<Format> {
        let scales = if dtype == DType::Bf16 { DType::Bf16 } else { DType::F16 };
        let variants = |format| match format {
            Format::Int4(_) => {
                pairs(&self.g, &self.mode).map(|(group, mode)| Format::Int4(Int4 { mode, group, scales })).collect()
            }
            Format::Affine(_) => pairs(&self.g, &pairs(&self.bits, &self.shift).collect::<Vec<_>>())
                .map(|(group, (bits, shift))| Format::Affine(Affine { bits, group, scales, shift }))
                .collect(),
            format => vec![format],
        };
        let default = self.types.is_empty().then(|| Format::Int4(Int4::default()));
        self.named().chain(default).flat_map(variants).collect()
    }

    /// The format and `[N, K]` of each random weight. A K that a format cannot have fails before any is made.
    pub fn random_weights(&self, dtype: DType) -> kukri::Result<Vec<(Format, [usize; 2])>> {
        let shapes = match self.preset {
            None if self.shapes.is_empty() => pairs(&self.n, &self.k).map(Into::into).collect(),
            None => self.shapes.clone(),
            Some(Preset::Sweep) => vec![[2048; 2], [4096; 2], [8192; 2]],
            Some(Preset::Llama) => vec![[11008, 4096], [4096, 11008]],
        };
        let possible = |(format, [n, k]): (Format, [usize; 2])| Ok(format.row_bytes(k).map(|_| (format, [n, k]))?);
        pairs(&self.formats(dtype), &shapes).map(possible).collect()
    }

    /// Whether to run a tensor that is stored in a quantized `format`, whatever its parameters.
    pub fn admits(&self, format: Format) -> bool {
        self.types.is_empty() || self.named().any(|named| discriminant(&named) == discriminant(&format))
    }

    fn named(&self) -> impl Iterator<Item = Format> {
        self.types.iter().flat_map(|Types(formats)| formats).copied()
    }
}

/// A format's parameters as the flags spell them, each empty where the format has none.
#[derive(Default)]
pub struct Parameters {
    pub g: Cell,
    pub mode: Cell,
    pub bits: Cell,
    pub shift: Cell,
}

impl Parameters {
    pub fn of(format: Format) -> Parameters {
        let g = |group| Cell::optional(spelling(&GROUPS, group), Cell::integer);
        match format {
            Format::Int4(Int4 { mode, group, .. }) => Parameters {
                g: g(group),
                mode: Cell::optional(spelling(&MODES, mode), Cell::integer),
                ..Parameters::default()
            },
            Format::Affine(Affine { bits, group, shift, .. }) => Parameters {
                g: g(group),
                bits: Cell::integer(bits as u32),
                shift: Cell::optional(spelling(&SHIFTS, shift), Cell::text),
                ..Parameters::default()
            },
            _ => Parameters::default(),
        }
    }
}

pub fn extent() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_EXTENT as u64)
}

pub fn choose<T: Copy>(choices: &[(impl ToString, T)], text: &str) -> Result<T, String> {
    let spellings: Vec<String> = choices.iter().map(|(spelling, _)| spelling.to_string()).collect();
    let index = spellings.iter().position(|spelling| spelling.eq_ignore_ascii_case(text));
    index.map(|index| choices[index].1).ok_or_else(|| format!("use one of {}", spellings.join(", ")))
}

pub fn spelling<S: Copy, T: PartialEq>(choices: &[(S, T)], chosen: T) -> Option<S> {
    choices.iter().find(|(_, choice)| *choice == chosen).map(|&(spelling, _)| spelling)
}

pub fn shape(text: &str) -> Result<[usize; 2], String> {
    let side = |side: &str| side.parse().ok().filter(|side| (1..=MAX_EXTENT).contains(side));
    let sides = text.split_once('x').and_then(|(n, k)| Some([side(n)?, side(k)?]));
    sides.ok_or_else(|| format!("write it as 4096x14336, with sides from 1 to {MAX_EXTENT}"))
}

fn types(text: &str) -> Result<Types, kukri::formats::Error> {
    Ok(Types(if text.eq_ignore_ascii_case("all") { Format::GGML.into() } else { vec![text.parse()?] }))
}

fn group(text: &str) -> Result<Group, String> {
    choose(&GROUPS, if text.eq_ignore_ascii_case("row") { "-1" } else { text })
}

fn bits(text: &str) -> Result<Bits, String> {
    choose(&Bits::ALL.map(|bits| (bits as u32, bits)), text)
}

pub fn pairs<A: Copy, B: Copy>(outer: &[A], inner: &[B]) -> impl Iterator<Item = (A, B)> {
    outer.iter().flat_map(move |&a| inner.iter().map(move |&b| (a, b)))
}
