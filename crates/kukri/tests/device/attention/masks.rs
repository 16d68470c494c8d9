//! Dense masks, and all else that changes a score.

use super::add;
use super::case::{Case, FEW_AND_MANY};
use super::mask::{Mask, Pattern};
use crate::Suite;
use kukri::{Alibi, DType, Format};

pub fn register(suite: &mut Suite) {
    for case in FEW_AND_MANY.map(Case::new) {
        add(suite, "masks", patterns(case));
        add(suite, "masks", broadcasts(case.batch(2, 2).keys(136)));
        for dtype in [DType::Bf16, DType::F32] {
            let masked = |pattern| Case { mask: Some(Mask { dtype, ..Mask::new(pattern) }), ..case };
            let patterns = [("holes", Pattern::Holes), ("lowest", Pattern::Lowest)];
            add(suite, "masks", patterns.map(|(name, pattern)| (format!("{dtype}_{name}"), masked(pattern))));
        }
        add(suite, "scores", scores(case));
        let sinks = |dtype| (format!("{dtype}_sinks"), Case { sinks: Some(dtype), ..case.causal() });
        add(suite, "scores", DType::ALL.map(sinks));
    }
    let long = |queries| Case::new(queries).heads(2, 1).keys(2104).mask(Pattern::CausalWithSpare(700));
    add(suite, "splits", [1, 20].map(|queries| ("mask", long(queries))));
}

fn patterns(case: Case) -> [(&'static str, Case); 15] {
    let each_head = Mask { varies: [false, true, true], ..Mask::new(Pattern::Tiles) };
    [
        ("causal", case.mask(Pattern::Causal)),
        ("biases", case.mask(Pattern::Biases)),
        ("ramp", case.mask(Pattern::Ramp)),
        ("holes", case.mask(Pattern::Holes)),
        ("odd_keys", case.keys(301).mask(Pattern::Holes)),
        ("one_key", case.keys(1).mask(Pattern::Biases)),
        ("tiles", case.keys(584).mask(Pattern::Tiles)),
        ("tiles_of_each_head", Case { mask: Some(each_head), ..case.keys(584) }),
        ("single_keys", case.mask(Pattern::Single)),
        ("lowest", case.mask(Pattern::Lowest)),
        ("everything_hidden", case.mask(Pattern::Everything)),
        ("with_causal", case.mask(Pattern::Holes).causal()),
        ("with_window", case.mask(Pattern::Holes).causal().window(90)),
        ("with_lengths", case.batch(2, 2).mask(Pattern::Holes).key_lengths([100, 263, 0, 0]).causal()),
        ("as_llama_cpp", case.cache(Format::Dense(DType::F16)).keys(512).mask(Pattern::CausalWithSpare(170))),
    ]
}

fn broadcasts(case: Case) -> impl Iterator<Item = (String, Case)> {
    (0..8).map(move |bits| {
        let varies = [4, 2, 1].map(|bit| bits & bit != 0);
        let axes = ["batch_", "heads_", "queries_"].into_iter().zip(varies).filter(|&(_, varies)| varies);
        let name = format!("along_{}keys", String::from_iter(axes.map(|(axis, _)| axis)));
        (name, Case { mask: Some(Mask { varies, ..Mask::new(Pattern::Holes) }), ..case })
    })
}

fn scores(case: Case) -> [(&'static str, Case); 11] {
    // The heads are no power of two, so that both runs of slopes are used.
    let six = case.heads(6, 3).keys(200);
    let (distance, mask) = (Alibi::Distance(8.0), Alibi::Mask(8.0));
    let ragged = six.batch(2, 2).key_lengths([190, 77, 0, 0]).query_lengths([2, case.queries as i32, 0, 0]);
    [
        ("alibi", six.alibi(distance).causal()),
        ("alibi_on_both_sides", six.alibi(distance)),
        ("alibi_with_lengths", ragged.alibi(distance).causal().sinks()),
        ("alibi_in_the_mask", six.alibi(mask).mask(Pattern::Distances)),
        ("alibi_with_vanishing_slopes", six.alibi(Alibi::Mask(400.0)).mask(Pattern::Distances)),
        ("soft_cap_2", case.soft_cap(2.0).causal()),
        ("soft_cap_50", case.soft_cap(50.0)),
        ("soft_cap_1e9", case.soft_cap(1e9)),
        ("sinks_with_few_keys", case.keys(2).causal().sinks()),
        ("sinks_with_everything_hidden", case.mask(Pattern::Everything).sinks()),
        ("all_at_once", six.scale(0.1).soft_cap(3.0).alibi(distance).mask(Pattern::Holes).causal().window(120).sinks()),
    ]
}
