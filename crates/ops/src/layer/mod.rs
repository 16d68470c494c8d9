//! The operations of a layer besides its products and attention.

mod expression;

pub use expression::{Binary, Expression, LOG_SERIES, Program, Step, TANH_SERIES, TANH_SERIES_END, Unary};

/// The most inputs of one operation.
pub const INPUTS: usize = 4;

#[derive(Clone, Debug)]
pub enum LayerOp {}
