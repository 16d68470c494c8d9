//! The kernels of the layer operations.

use crate::{Shape, Target};
use cubecl::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {}

impl Kernel {
    pub(crate) fn shape(self) -> Shape {
        match self {}
    }

    pub(crate) fn is_portable(self) -> bool {
        match self {}
    }

    pub(crate) fn define(self, _builder: &mut KernelBuilder, _target: Target) {}
}
