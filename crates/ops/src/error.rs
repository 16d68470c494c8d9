//! Why an operation cannot take its operands.

/// With this crate's [`Error`] by default.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is one line that names the cause and the cure.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(
        "shape mismatch: {operand} is {actual:?} but the {rows} x {columns} weight needs {expected:?}; check the operands' order and layout"
    )]
    Shape { operand: &'static str, actual: Vec<usize>, expected: Vec<usize>, rows: usize, columns: usize },
    #[error(
        "the leading axes of {operand} (shape {shape:?}, strides {strides:?}) do not merge into few enough: pass one matrix at a time"
    )]
    Unmergeable { operand: &'static str, shape: Vec<usize>, strides: Vec<usize> },
    #[error("the output's strides {0:?} make its elements overlap: give it a row-major or column-major layout")]
    OverlappingOutput(Vec<usize>),
    #[error("{what} is {extent}, above the limit of {limit}: split the operation")]
    TooLarge { what: &'static str, extent: usize, limit: usize },
    #[error("{operand} is {actual:?}, which does not suit a weight of {weight:?}: {needs}")]
    Stack { operand: &'static str, actual: Vec<usize>, weight: Vec<usize>, needs: &'static str },
    #[error("a device quantizes to q4_0, q4_1, q5_0, q5_1, q8_0 and iq4_nl, not {0}: use Matrix::quantize on the host")]
    NoDeviceQuantizer(kukri_formats::Format),
    #[error("shape mismatch: {operand} is {actual:?} but needs {needs}")]
    Mismatch { operand: &'static str, actual: Vec<usize>, needs: String },
    #[error("the rows of {0} have gaps between their values: copy it to a contiguous tensor")]
    Gaps(&'static str),
    #[error(
        "attention has no heads of {keys} for keys and {values} for values: use 40 to 256 in steps of 8, 512, 192 with 128, or 576 with 512"
    )]
    HeadSize { keys: usize, values: usize },
    #[error("attention reads no cache of {0}: use f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1 or iq4_nl")]
    CacheFormat(kukri_formats::Format),
    /// A number or an option that the operation cannot take.
    #[error("{0}")]
    Setting(String),
    #[error(transparent)]
    Format(#[from] kukri_formats::Error),
    #[error("invalid view: {0}")]
    View(String),
}
