//! Products of several matrices in one launch: batches, and layers of experts.
//!
//! Every token that meets a matrix is a *row*. `route` stages the rows matrix by matrix and lists the jobs,
//! on the device; the ordinary kernels then take those jobs and scatter their outputs.

mod batch;
mod launches;
mod plan;
pub(crate) mod route;

pub(crate) use batch::Batch;
pub use plan::Groups;
pub use route::{MAX_EXPERTS, Routing};
