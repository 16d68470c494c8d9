//! What can be wrong with a matrix or a file.

use crate::{DType, Format};
use std::path::PathBuf;

/// With this crate's [`Error`] by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is one line that names the cause and the cure. Text from a file is quoted and escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(
        "{format} needs rows of a positive multiple of {block} values, not {columns}: use a smaller group or another format, or pad the rows"
    )]
    Columns { format: Format, block: u32, columns: usize },
    #[error("{rows} x {columns} {format} weights take {expected} bytes, not {actual}: check the shape and the format")]
    Length { format: Format, rows: usize, columns: usize, expected: u128, actual: usize },
    #[error("{rows} x {columns} {format} weights do not fit in memory: use a smaller matrix")]
    OutOfMemory { format: Format, rows: usize, columns: usize },
    #[error("the order of columns is no permutation of 0..{0}: list each column once")]
    Order(usize),
    #[error("unknown {what} {name:?}: use one of {known}")]
    UnknownName { what: &'static str, name: String, known: String },

    #[error("the matrix takes {expected} {what}, not {actual}: check the shape and the format")]
    Count { what: &'static str, expected: u128, actual: usize },
    #[error(
        "there is no quantizer for {0}: choose a type that has one, such as q4_k or int4, or load weights that are already {0}"
    )]
    NoQuantizer(Format),
    #[error("the weight at row {row}, column {column} is {value}: only finite values can be quantized, so replace it")]
    NonFinite { row: usize, column: usize, value: f32 },
    #[error(
        "row {row} has a scale, zero or weight of {value:e}, which is not finite in {dtype}: use smaller, finite weights"
    )]
    Scale { row: usize, value: f32, dtype: DType },
    #[error("the code at row {row}, column {column} is {code}: int4 codes are signed, from -8 to 7")]
    Code { row: usize, column: usize, code: i8 },

    #[error("{path:?}: {problem}")]
    File { path: PathBuf, problem: FileProblem },
    #[error("the checkpoint has no tensor {0:?}: `kukri inspect` lists the names")]
    NoTensor(String),
    #[error("tensor {name:?} is {encoding}, which Kukri cannot read: use weights in one of {supported}")]
    Unsupported { name: String, encoding: String, supported: String },
    #[error("tensor {name:?} {problem}")]
    Layer { name: String, problem: LayerProblem },
    #[error("tensor {name:?} has shape {shape:?}, not that of a matrix: choose one with two axes")]
    NotAMatrix { name: String, shape: Vec<usize> },
    #[error("tensor {name:?} is already {format}, and weights are never requantized: use it as {format}")]
    AlreadyQuantized { name: String, format: Format },
    #[error("a GGUF file cannot hold {0}: choose one of ggml's types, such as q4_k or q8_0")]
    NotInGguf(Format),
}

/// Why a file or folder is no usable checkpoint.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum FileProblem {
    #[error("{0}: check the path and its permissions")]
    Unreadable(std::io::Error),
    #[error("cannot write it ({0}): check the path, its permissions and the free space")]
    Unwritable(std::io::Error),
    #[error("this is a Git LFS pointer, not the weights: run `git lfs pull`, or download the file itself")]
    LfsPointer,
    #[error("wrong magic number \"{}\": give a GGUF or safetensors file, converting other kinds first", .0.escape_ascii())]
    Magic(Vec<u8>),
    #[error("the file is truncated, ending inside {0}: download it again")]
    Truncated(String),
    #[error("the file is damaged ({0}): download or convert it again")]
    Damaged(String),
    #[error("the file exceeds the limit of {limit} {what}: it is probably damaged, so download it again")]
    Limit { what: &'static str, limit: usize },
    #[error("GGUF version {0} is not supported: convert the model again, to version 2 or 3")]
    Version(u32),
    #[error("the file is big-endian: convert it with `gguf-convert-endian FILE little`")]
    BigEndian,
    #[error("tensor {name:?} has the unknown or retired ggml type {id}: quantize the model again, to a standard type")]
    UnknownType { name: String, id: u32 },
    #[error("this part of the checkpoint is missing: download every part into one folder")]
    MissingPart,
    #[error("this is one of {0} splits, but not named STEM-00001-of-{0:05}.gguf or the like: restore its name")]
    RenamedSplit(u64),
    #[error("this split belongs to another model or position: download all the splits again")]
    ForeignSplit,
    #[error("tensor {0:?} occurs twice in the checkpoint: give one model's files alone")]
    DuplicateTensor(String),
    #[error("the folder holds no safetensors or GGUF file: give the model's own folder or file")]
    EmptyFolder,
    #[error("the folder holds several models, such as {0:?} and {1:?}: give the path of one")]
    SeveralModels(PathBuf, PathBuf),
}

/// Why a quantized layer of a safetensors checkpoint cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum LayerProblem {
    #[error(
        "uses {0}, which Kukri does not read: use a GGUF, GPTQ, AWQ gemm, pack-quantized or MLX affine copy of the model"
    )]
    Variant(String),
    #[error("is quantized, but no file says how: put the model's config.json or quantize_config.json beside it")]
    NoSettings,
    #[error("has unusable quantization settings ({0}): correct them, or download them again")]
    Settings(String),
    #[error("lacks its `{0}`: open the model's folder, with all its shards")]
    MissingPart(&'static str),
    #[error("disagrees with itself or its settings ({0}): download the model and its config.json again")]
    Mismatch(String),
    #[error("fits more than one width and group size: make config.json name only the right ones for it")]
    Ambiguous,
    #[error(
        "is symmetric, but read as {format} its zero points are all {zero}, not {mid_range}: correct checkpoint_format (gptq or gptq_v2) in the settings"
    )]
    ZeroPoints { format: &'static str, zero: u8, mid_range: u8 },
}

impl LayerProblem {
    pub(crate) fn of(&self, name: &str) -> Error {
        Error::Layer { name: name.to_owned(), problem: self.clone() }
    }
}

impl FileProblem {
    pub(crate) fn at(self, path: impl Into<PathBuf>) -> Error {
        Error::File { path: path.into(), problem: self }
    }
}
