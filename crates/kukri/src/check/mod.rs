//! A device's kernels against the references in f64, as `kukri check` runs them.

mod attention;
mod blas;
mod layers;
mod products;

use crate::rank::probe_value;
use crate::{DType, Device, Result, Tensor};
use std::fmt;

/// One kernel, or a few that work together, on small inputs.
pub struct Check {
    name: String,
    is_quick: bool,
    run: Box<Run>,
}

type Run = dyn Fn(&Device) -> Result<Finding> + Send + Sync;

/// A relative error, which is never NaN, and the most that it may be.
#[derive(Clone, Copy, Debug)]
pub struct Finding {
    /// What was measured.
    pub error: f64,
    /// What the device promises.
    pub bound: f64,
}

/// Every family of kernels, and the products in every format.
pub fn all() -> Vec<Check> {
    [products::checks(), attention::checks(), layers::checks(), blas::checks()].into_iter().flatten().collect()
}

impl Check {
    fn new(name: impl ToString, run: impl Fn(&Device) -> Result<Finding> + Send + Sync + 'static) -> Check {
        Check { name: name.to_string(), is_quick: false, run: Box::new(run) }
    }

    fn quick_if(self, is_quick: bool) -> Check {
        Check { is_quick, ..self }
    }

    /// What it checks, as `kukri check` lists it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether a Metal or Vulkan device must pass it before its first use.
    pub fn is_quick(&self) -> bool {
        self.is_quick
    }

    /// A wrong result is a finding. Only a failure to run is an error.
    pub fn run(&self, device: &Device) -> Result<Finding> {
        (self.run)(device)
    }
}

impl Finding {
    /// Whether the error is within its bound.
    pub fn passed(&self) -> bool {
        self.error <= self.bound
    }

    fn exact(is_equal: bool) -> Finding {
        Finding { error: if is_equal { 0.0 } else { f64::INFINITY }, bound: 0.0 }
    }
}

/// A tensor of seeded noise, and its values.
fn noise(device: &Device, shape: &[usize], dtype: DType, seed: usize) -> Result<(Tensor, Vec<f32>)> {
    let values =
        Vec::from_iter((0..shape.iter().product()).map(|at: usize| dtype.round(probe_value((seed << 24) + at))));
    Ok((Tensor::from_f32(device, &values, shape, dtype)?, values))
}

impl fmt::Debug for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Check({})", self.name)
    }
}
