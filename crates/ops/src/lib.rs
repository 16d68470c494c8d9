//! The vocabulary that every backend shares: tensor views, operations and their validation.

mod error;
mod linear;
mod view;

pub use error::{Error, Result};
pub use linear::{Activation, LinearOp, LinearOptions, MAX_EXTENT, Precision};
pub use view::{View, View2};
