//! Random shapes and layouts. The seed is fixed, so a failure repeats; `PROPTEST_CASES` asks for more.

use crate::case::{Case, FORMATS, INT4, whole_blocks};
use crate::views::{self, Layout};
use crate::{Outcome, Suite, weights};
use kukri::Format;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

pub fn register(suite: &mut Suite) {
    suite.add("properties::products_meet_their_bound", |device| for_all(cases(), |case| case.check(device)));
    suite.add("properties::views_equal_copies", |device| {
        let layouts = || select(&Layout::WRITABLE);
        for_all((cases(), layouts(), layouts()), |(case, inputs, output)| views::check(device, case, inputs, output))
    });
    suite.add("properties::any_bytes_survive_packing", |device| {
        for_all((select(&FORMATS), 1..300usize, 1..1500usize, any::<u64>()), |(format, n, k, seed)| {
            weights::check(device, &weights::any_bytes(format, n, whole_blocks(format, k), seed)?)
        })
    });
}

/// These formats' kernels are compiled for every token count anyway.
fn cases() -> impl Strategy<Value = Case> {
    let tokens = prop_oneof![1..=16usize, 17..=300usize];
    (select(&[Format::Q4_K, INT4]), tokens, 1..400usize, 1..2000usize)
        .prop_map(|(format, m, n, k)| Case::new(format, m).shape(n, k))
}

fn for_all<S: Strategy>(values: S, property: impl Fn(S::Value) -> Outcome) -> Outcome {
    let defaults = Config::default();
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() { defaults.cases } else { 32 };
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, max_shrink_iters: 64, ..defaults };
    let test = |value| property(value).map_err(|error| TestCaseError::fail(error.to_string()));
    Ok(TestRunner::new(config).run(&values, test).map_err(|error| error.to_string())?)
}
