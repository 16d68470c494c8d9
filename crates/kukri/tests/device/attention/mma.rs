//! The kernels for prompts on the cards other than Hopper, on whichever card there is.

use super::case::{Case, FEW_AND_MANY, Layouts};
use super::layout::Layout;
use super::mask::Pattern;
use crate::{Suite, on_cuda};
use kukri::Format::{Dense, Q4_0, Q8_0};
use kukri::cuda::Kernels;
use kukri::{Alibi, DType};

pub fn register(suite: &mut Suite) {
    let case = Case::new(FEW_AND_MANY[1]);
    let (narrow, ragged) = (case.heads(2, 1).keys(203).causal(), case.batch(4, 4).heads(2, 1).keys(200));
    let ragged = ragged.key_lengths([131, 0, 200, 7]).query_lengths([100, 150, 0, 149]);
    let cases = [
        ("plain", case),
        ("causal", case.causal()),
        ("short", Case::new(17).heads(10, 2).causal()),
        ("split", Case::new(20).heads(2, 1).keys(2100).causal().sinks()),
        ("window", case.causal().window(37).poisoned()),
        ("lengths", ragged.causal().poisoned()),
        ("holes", case.mask(Pattern::Holes).poisoned()),
        ("tiles", case.keys(584).mask(Pattern::Tiles)),
        ("scores", case.soft_cap(3.0).alibi(Alibi::Distance(8.0)).causal().sinks()),
        ("unaligned", narrow.layouts(Layouts::all(Layout::Unaligned))),
        ("bf16", narrow.dtype(DType::Bf16)),
        ("f32_on_f16", narrow.cache(Dense(DType::F16))),
        ("q8_0_q4_0", narrow.caches(Q8_0, Q4_0)),
        ("heads_of_72", narrow.sizes(72, 72)),
        ("heads_of_256", narrow.sizes(256, 256)),
        ("heads_of_576", narrow.sizes(576, 512)),
    ];
    let large = Case::new(1500).heads(32, 8).keys(1500).causal();
    let named = cases.map(|(name, case)| (format!("mma::{name}"), case)).into_iter();
    for (name, case) in named.chain([("large::mma".into(), large)]) {
        let name = format!("attention::{name}_q{}", case.queries);
        suite.add_where(on_cuda, name, move |gpu| case.check(&gpu.with_kernels(Kernels::Mma)?));
    }
}
