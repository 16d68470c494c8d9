//! The vocabulary that every backend shares: tensor views, operations, their validation and their f64 reference.

mod error;
mod linear;
pub mod reference;
mod view;

pub use error::{Error, Result};
pub use linear::{Activation, LinearOp, LinearOptions, MAX_EXTENT, Precision};
pub use view::{View, View2};
