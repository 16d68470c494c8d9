//! Attention. A name such as `masks::holes_q150` ends in its count of queries.
//!
//! On CUDA each combination of head sizes, types, alignment and kinds of bias is a kernel to compile.

mod case;
mod determinism;
mod extremes;
mod large;
mod layout;
mod mask;
mod masks;
mod mma;
mod operands;
mod plain;
mod plans;
mod properties;
mod refusals;
mod shapes;
mod types;
mod views;

use crate::Suite;
use case::Case;
use std::fmt::Display;

pub fn register(suite: &mut Suite) {
    determinism::register(suite);
    extremes::register(suite);
    large::register(suite);
    masks::register(suite);
    mma::register(suite);
    plain::register(suite);
    plans::register(suite);
    properties::register(suite);
    refusals::register(suite);
    shapes::register(suite);
    types::register(suite);
    views::register(suite);
}

/// A short cache, a long one in splits, and tiles of queries.
pub fn each_kernel(device: &kukri::Device) -> crate::Outcome {
    let case =
        |queries, keys| Case::new(queries).dtype(kukri::DType::F16).heads(4, 1).keys(keys).causal().check(device);
    crate::case::all([case(1, 300), case(2, 2100), case(4, 1100), case(70, 300)])
}

/// Adds a check of each case against the reference, for each device.
fn add<N: Display>(suite: &mut Suite, group: &str, cases: impl IntoIterator<Item = (N, Case)>) {
    add_where(suite, |_| true, group, cases);
}

fn add_where<N: Display>(
    suite: &mut Suite,
    wanted: fn(&str) -> bool,
    group: &str,
    cases: impl IntoIterator<Item = (N, Case)>,
) {
    for (name, case) in cases {
        suite.add_where(wanted, format!("attention::{group}::{name}_q{}", case.queries), move |device| {
            case.check(device)
        });
    }
}
