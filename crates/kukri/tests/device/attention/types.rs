//! Head sizes, and the types of the cache, the queries and the output.

use super::case::{Case, FEW_AND_MANY};
use super::{add, add_where};
use crate::{Suite, on_cpu};
use kukri::DType::{Bf16, F16, F32};
use kukri::Format::{self, Dense, IQ4_NL, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
use kukri::ops::AttentionOp;

/// The sizes of keys' heads that every device is tested on.
const SIZES: [usize; 10] = [40, 64, 72, 80, 96, 128, 136, 256, 512, 576];

const PAIRINGS: [(Format, Format); 5] =
    [(Q8_0, Q4_0), (Dense(F16), Q8_0), (Q5_1, Dense(F16)), (Dense(Bf16), IQ4_NL), (Q4_1, Dense(F32))];

pub fn register(suite: &mut Suite) {
    let everywhere_if = |chosen: bool| if chosen { (|_| true) as fn(&str) -> bool } else { on_cpu };
    for case in FEW_AND_MANY.map(|queries| Case::new(queries).heads(2, 1).keys(203).causal()) {
        for (keys, values) in AttentionOp::head_sizes() {
            let wanted = everywhere_if(SIZES.contains(&keys) || keys != values);
            add_where(suite, wanted, "sizes", [(format!("{keys}_{values}"), case.sizes(keys, values))]);
        }
        for (k, v) in AttentionOp::formats().flat_map(|k| AttentionOp::formats().map(move |v| (k, v))) {
            let wanted = everywhere_if(k == v || PAIRINGS.contains(&(k, v)));
            add_where(suite, wanted, "caches", [(format!("{k}_{v}"), case.caches(k, v))]);
        }
        for (format, keys, values) in
            [(Q4_0, 64, 64), (Q5_0, 96, 96), (Q8_0, 256, 256), (Q4_1, 512, 512), (Q8_0, 576, 512)]
        {
            add(suite, "sizes", [(format!("{format}_{keys}_{values}"), case.cache(format).sizes(keys, values))]);
        }
        for (q, cache, y) in [
            (Bf16, Dense(Bf16), Bf16),
            (F16, Dense(F16), F32),
            (F32, Dense(F16), Bf16),
            (Bf16, Dense(F16), F16),
            (F16, Q8_0, F16),
            (Bf16, Q4_0, Bf16),
        ] {
            add(suite, "dtypes", [(format!("{q}_on_{cache}_to_{y}"), Case { q, y, ..case.cache(cache) })]);
        }
    }
    for case in [1, 16].map(|queries| Case::new(queries).heads(8, 2).keys(577).causal()) {
        add(suite, "caches", [Q8_0, Q4_0].map(|format| (format!("{format}_ratio_4"), case.cache(format))));
    }
    for case in [1, 8, 16].map(|queries| Case::new(queries).heads(32, 8).keys(1100).causal()) {
        add(suite, "caches", [Dense(F16), Q8_0].map(|format| (format!("{format}_of_8_heads"), case.cache(format))));
    }
}
