//! The formats that Kukri knows, each described once.

mod fields;
mod ggml;
mod grouped;

pub use grouped::{Affine, Bits, Group, Int4, Int4Mode, Shift};

use crate::DType;
use crate::description::{Description, Meaning};
use std::fmt;

/// Declares [`Format`] from ggml's types, each with its id in a GGUF file and a description of the same name.
macro_rules! formats {
    ($($name:ident = $id:literal),* $(,)?) => {
        /// A weight format.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types)]
        #[non_exhaustive]
        pub enum Format {
            $(#[doc = concat!("ggml's type ", $id, ".")] $name,)*
            /// Signed 4-bit codes in groups.
            Int4(Int4),
            /// The weights of GPTQ, AWQ, compressed-tensors and MLX.
            Affine(Affine),
            /// Weights that are not quantized.
            Dense(DType),
        }

        impl Format {
            /// ggml's quantized types.
            pub const GGML: [Format; [$($id),*].len()] = [$(Format::$name),*];

            /// The format's number in ggml and in GGUF files, if it has one.
            pub const fn ggml_id(self) -> Option<u32> {
                match self {
                    $(Format::$name => Some($id),)*
                    Format::Dense(DType::F32) => Some(0),
                    Format::Dense(DType::F16) => Some(1),
                    Format::Dense(DType::Bf16) => Some(30),
                    Format::Int4(_) | Format::Affine(_) => None,
                }
            }

            /// Where the format keeps its numbers, and what they mean.
            pub const fn description(self) -> Description {
                match self {
                    $(Format::$name => ggml::$name,)*
                    Format::Int4(int4) => int4.description(),
                    Format::Affine(affine) => affine.description(),
                    Format::Dense(dtype) => dense(dtype),
                }
            }
        }
    };
}

formats! {
    Q1_0 = 41, Q2_0 = 42, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
    Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14,
    TQ1_0 = 34, TQ2_0 = 35,
    IQ4_NL = 20, IQ4_XS = 23, MXFP4 = 39, NVFP4 = 40,
    IQ1_S = 19, IQ1_M = 29, IQ2_XXS = 16, IQ2_XS = 17, IQ2_S = 22, IQ3_XXS = 18, IQ3_S = 21,
}

const fn dense(dtype: DType) -> Description {
    let size = dtype.size() as u32;
    fields::unscaled(1, size, fields::unsigned(1, 0, fields::stream(8 * size))).read_as(Meaning::Float(dtype))
}

impl Format {
    /// A format for each name: those with parameters have their defaults.
    pub fn named() -> impl Iterator<Item = Format> + Clone {
        let others = [Format::Int4(Int4::default()), Format::Affine(Affine::default())];
        Format::GGML.into_iter().chain(others).chain(DType::ALL.map(Format::Dense))
    }

    /// Every format, with every choice of its parameters.
    pub fn all() -> impl Iterator<Item = Format> {
        let mut all: Vec<Format> = Format::GGML.into_iter().chain(DType::ALL.map(Format::Dense)).collect();
        for (group, scales) in Group::ALL.into_iter().flat_map(|group| DType::ALL.map(|scales| (group, scales))) {
            all.extend(Int4Mode::ALL.map(|mode| Format::Int4(Int4 { mode, group, scales })));
            for bits in Bits::ALL {
                all.extend(Shift::ALL.map(|shift| Format::Affine(Affine { bits, group, scales, shift })));
            }
        }
        all.into_iter()
    }

    /// Every format without parameters, and a few that between them have each value of each parameter.
    pub fn variety() -> impl Iterator<Item = Format> {
        let turn = |i: usize| (Group::ALL[i % 4], DType::ALL[i % 3]);
        let int4 = (0..4).map(move |i| Int4 { mode: Int4Mode::ALL[(i + 1) % 3], group: turn(i).0, scales: turn(i).1 });
        let affine = (0..12).map(move |i| {
            let (group, scales) = turn(i);
            Affine { bits: Bits::ALL[i / 2], group, scales, shift: Shift::ALL[(i + i / 3) % 3] }
        });
        let plain = Format::GGML.into_iter().chain(DType::ALL.map(Format::Dense));
        plain.chain(int4.map(Format::Int4)).chain(affine.map(Format::Affine))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Format::Int4(_) => f.pad("int4"),
            Format::Affine(_) => f.pad("affine"),
            Format::Dense(dtype) => dtype.fmt(f),
            ggml => f.pad(&format!("{ggml:?}").to_ascii_lowercase()),
        }
    }
}
