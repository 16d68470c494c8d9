//! The kernels of the cards other than Hopper, on whichever card there is.

use crate::Suite;

pub fn register(_suite: &mut Suite) {}
