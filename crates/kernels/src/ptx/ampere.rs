//! What a main loop needs on architectures other than Hopper.

use cubecl::prelude::*;

/// Dependent launch came with clusters, which is the feature that CubeCL has a name for.
#[cube]
pub fn has_dependent_launch() -> comptime_type!(bool) {
    intrinsic!(|scope| scope.state().device_properties.as_ref().is_some_and(|device| device.features.cube_cluster))
}
