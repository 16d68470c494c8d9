//! The product on raw blocks.

use crate::Shape;
use cubecl::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel;

impl Kernel {
    pub(crate) fn shape(&self) -> Shape {
        todo!()
    }

    pub(crate) fn define(&self, _: &mut KernelBuilder) {
        todo!()
    }
}
