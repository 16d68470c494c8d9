//! Random shapes and layouts. The seed is fixed, so a failure repeats; `PROPTEST_CASES` asks for more.

use crate::case::{Case, INT4, label, whole_blocks};
use crate::views::{self, Layout};
use crate::{Outcome, Suite, on_cpu, weights};
use kukri::{DType, Format, Precision};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

pub fn register(suite: &mut Suite) {
    suite.add("properties::products_meet_their_bound", |device| for_all(32, cases(), |case| case.check(device)));
    suite.add("properties::views_equal_copies", |device| {
        let layouts = || select(&Layout::WRITABLE);
        for_all(32, (cases(), layouts(), layouts()), |(case, inputs, output)| {
            views::check(device, case, inputs, output)
        })
    });
    for format in Format::all() {
        // A GPU would compile a kernel for each format, and for most shapes of a product.
        let is_chosen = Format::variety().any(|chosen| chosen == format);
        let count = if is_chosen { 12 } else { 3 };
        let name = |property| format!("properties::{}::{property}", label(format));
        suite.add_where(
            |target| is_chosen || on_cpu(target),
            name("any_bytes_survive_packing"),
            move |device| {
                for_all(count, (1..100usize, 1..1500usize, any::<u64>()), |(n, k, seed)| {
                    weights::check(device, &weights::any_bytes(device, format, n, whole_blocks(format, k), seed)?)
                })
            },
        );
        suite.add_where(on_cpu, name("ragged_products_meet_their_bound"), move |device| {
            let precisions = select(&[Precision::Fast, Precision::Exact]);
            for_all(count, (1..20usize, 1..100usize, 1..1500usize, precisions), |(m, n, k, precision)| {
                Case { precision, ..Case::new(format, m).dtype(DType::F32).shape(n, k) }.check(device)
            })
        });
    }
}

/// These formats' kernels are compiled for every token count anyway.
fn cases() -> impl Strategy<Value = Case> {
    let tokens = prop_oneof![1..=16usize, 17..=300usize];
    (select(&[Format::Q4_K, INT4]), tokens, 1..400usize, 1..2000usize)
        .prop_map(|(format, m, n, k)| Case::new(format, m).shape(n, k))
}

pub fn for_all<S: Strategy>(count: u32, values: S, property: impl Fn(S::Value) -> Outcome) -> Outcome {
    let defaults = Config::default();
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() { defaults.cases } else { count };
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(0), failure_persistence: None, max_shrink_iters: 64, ..defaults };
    let test = |value| property(value).map_err(|error| TestCaseError::fail(error.to_string()));
    Ok(TestRunner::new(config).run(&values, test).map_err(|error| error.to_string())?)
}
