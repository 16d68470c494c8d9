//! Dense linear algebra against its reference. Shapes are not square, so that a transposed result cannot pass.

mod case;
mod gemm;
mod int8;
mod refusals;
mod vectors;

use crate::Suite;

pub fn register(suite: &mut Suite) {
    gemm::register(suite);
    int8::register(suite);
    refusals::register(suite);
    vectors::register(suite);
}
