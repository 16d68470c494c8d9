//! NaN where no query looks, huge values, and the inputs that have broken other kernels.

use super::add;
use super::case::{Case, FEW_AND_MANY};
use super::mask::{Mask, Pattern};
use crate::Suite;
use kukri::DType::{Bf16, F16, F32};
use kukri::Format::{Dense, Q4_0, Q8_0};

/// Gaussian values of this deviation come close to 1e15.
const HUGE: f32 = 2e14;

pub fn register(suite: &mut Suite) {
    for case in FEW_AND_MANY.map(Case::new) {
        add(suite, "nan", hidden_nans(case.poisoned()));
        add(suite, "huge", huge(case.heads(2, 1).keys(203)));
    }
    for case in [16, 40].map(|queries| Case::new(queries).keys(136).cache(Dense(F16))) {
        let cases = [
            ("blind_rows_with_sinks", case.heads(2, 1).sizes(512, 512).mask(Pattern::BlindRows(14)).sinks()),
            ("heads_of_512_in_groups_of_16", case.heads(16, 1).sizes(512, 512).mask(Pattern::Causal)),
            ("heads_of_192_in_groups_of_5", case.heads(10, 2).sizes(192, 128).mask(Pattern::Causal)),
        ];
        add(suite, "hard", cases);
    }
}

fn hidden_nans(case: Case) -> [(&'static str, Case); 12] {
    let ragged = case.batch(4, 4).heads(2, 1).keys(200).key_lengths([131, 0, 64, 7]);
    let spare = case.keys(512).mask(Pattern::CausalWithSpare(170));
    let each_head = Mask { varies: [false, true, true], ..Mask::new(Pattern::Single) };
    [
        ("past_the_lengths", ragged),
        ("past_the_lengths_in_q8_0", ragged.cache(Q8_0).causal()),
        ("past_the_lengths_in_f32", ragged.dtype(F32).causal()),
        ("past_the_queries", ragged.query_lengths([2, 1, 0, case.queries as i32 - 1]).causal().window(20)),
        ("before_the_window", case.causal().window(37)),
        ("before_the_window_in_q4_0", case.cache(Q4_0).causal().window(37)),
        ("in_spare_slots", spare),
        ("in_spare_slots_in_q8_0", spare.cache(Q8_0)),
        ("in_holes", case.mask(Pattern::Holes).causal()),
        ("in_holes_in_q8_0", case.cache(Q8_0).mask(Pattern::Holes)),
        ("in_hidden_tiles", case.keys(584).mask(Pattern::Tiles)),
        ("around_single_keys", Case { mask: Some(each_head), ..case }),
    ]
}

fn huge(case: Case) -> [(&'static str, Case); 12] {
    let aimed = |case: Case| Case { aimed: true, ..case };
    // Q8_0's largest scale makes values of 8e6.
    let (f32, bf16, q8_0) = (case.dtype(F32), case.dtype(Bf16), case.cache(Q8_0));
    [
        ("f32_queries_on_f16", aimed(case.cache(Dense(F16)).magnitudes(HUGE, 1.0, 1.0))),
        ("f32_queries_on_f16_scaled", case.cache(Dense(F16)).magnitudes(1e7, 1.0, 1.0).scale(1e-8)),
        ("f16_everything", aimed(case.magnitudes(1e4, 1e4, 1e4))),
        ("f32_queries", f32.magnitudes(HUGE, HUGE.recip(), 1.0)),
        ("f32_caches", f32.magnitudes(HUGE.recip(), HUGE, HUGE)),
        ("f32_everything", aimed(f32.magnitudes(HUGE, HUGE, HUGE))),
        ("bf16_queries", bf16.magnitudes(HUGE, HUGE.recip(), 1.0)),
        ("bf16_caches", bf16.magnitudes(HUGE.recip(), HUGE, HUGE)),
        ("bf16_everything", aimed(bf16.magnitudes(HUGE, HUGE, HUGE))),
        ("q8_0_keys", q8_0.magnitudes(1e-6, 1e6, 1.0)),
        ("q8_0_values", q8_0.magnitudes(1.0, 1.0, 1e6)),
        ("q8_0_everything", aimed(q8_0.magnitudes(HUGE, 1e6, 1e6))),
    ]
}
