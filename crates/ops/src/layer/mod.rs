//! The operations of a layer besides its products and attention.

mod delta;
mod experts;
mod expression;
mod op;
pub mod reference;
mod rope;
mod space;

pub use delta::{DeltaOp, DeltaViews, Series};
pub use experts::{Mixture, Router};
pub use expression::{Binary, Expression, LOG_SERIES, Program, Step, TANH_SERIES, TANH_SERIES_END, Unary};
pub use op::{INPUTS, Inner, Kind, LayerOp, NormKind, Order, Reduction, Table, Terms};
pub use rope::{Pairing, Ramp, RopeOptions, Rotation, Sections, Yarn};
pub use space::{AXES, MAX_ELEMENTS, Operand, broadcast_shape};
