//! Dense products. Those of two vectors, or of a matrix and a vector, are also [`crate::layer::Kind::Inner`].

mod gemm;
pub mod reference;

pub use gemm::{BATCH_AXES, GemmOp, GemmOptions, GemmViews};
