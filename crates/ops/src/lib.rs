//! The vocabulary that every backend shares: tensor views, operations, their validation and their f64 reference.

mod attention;
pub mod attention_reference;
mod batch;
pub mod blas;
mod error;
pub mod layer;
mod linear;
pub mod reference;
mod rows;
mod view;
mod weight;

pub use attention::{Alibi, AttentionOp, AttentionOptions, AttentionViews, Rows};
pub use batch::Axis;
pub use error::{Error, Result};
pub use linear::{Activation, LinearOp, LinearOptions, LinearViews, MAX_EXTENT, Precision};
pub use rows::{LookupOp, QuantizeOp};
pub use view::{View, View2};
pub use weight::WeightView;
