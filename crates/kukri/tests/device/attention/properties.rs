//! Random cases. The seed is fixed, so a failure repeats; `PROPTEST_CASES` asks for more.

use super::case::{Case, Layouts};
use super::layout::Layout;
use super::mask::{Mask, Pattern};
use crate::properties::for_all;
use crate::{Suite, on_cpu};
use kukri::ops::{AttentionOp, AttentionOptions};
use kukri::{Alibi, DType, Format};
use proptest::prelude::*;
use proptest::{array, option, sample::select};

pub fn register(suite: &mut Suite) {
    suite.add("attention::properties::any_shape", |device| for_all(24, shapes(), |case| case.check(device)));
    // A GPU would compile a kernel for each of these.
    suite.add_where(on_cpu, "attention::properties::anything", |device| {
        for_all(48, anything(), |case| case.check(device))
    });
}

/// What a GPU's kernels learn at run time.
fn shapes() -> impl Strategy<Value = Case> {
    let counts = (1..=2usize, 1..=2usize, 1..=2usize, 1..=5usize, prop_oneof![1..=16usize, 17..=140usize], 1..400usize);
    let lengths = |most| option::of(array::uniform4(-1..most));
    let layouts = select(&[Layout::Contiguous, Layout::Interleaved, Layout::Padded]);
    let settings = (any::<[bool; 2]>(), option::of(1..300usize), lengths(420), lengths(150), layouts);
    (counts, settings).prop_map(|(counts, ([causal, sinks], window, key_lengths, query_lengths, layout))| {
        let (caches, sharers, kv_heads, group, queries, keys) = counts;
        let case = Case::new(queries).batch(caches * sharers, caches).heads(kv_heads * group, kv_heads).keys(keys);
        let (options, sinks) = (AttentionOptions { causal, window, ..case.options }, sinks.then_some(DType::F32));
        Case { options, sinks, key_lengths, query_lengths, ..case.layouts(Layouts::all(layout)).poisoned() }
    })
}

fn anything() -> impl Strategy<Value = Case> {
    let (formats, dtypes) = (|| select(Vec::from_iter(AttentionOp::formats())), || select(&DType::ALL));
    let patterns = select(&[Pattern::Causal, Pattern::Biases, Pattern::Holes, Pattern::Tiles, Pattern::Single]);
    let masks = (patterns, dtypes(), any::<[bool; 3]>());
    let masks = option::of(masks.prop_map(|(pattern, dtype, varies)| Mask { pattern, dtype, varies }));
    let types = (select(Vec::from_iter(AttentionOp::head_sizes())), formats(), formats(), dtypes(), dtypes());
    let scores = (masks, option::of(1.0..50f32), option::of(1.0..16f32));
    (shapes(), types, scores).prop_map(|(case, ((keys, values), k, v, q, y), (mask, soft_cap, max_bias))| {
        let caches = [k, v].map(|format| if format.row_bytes(keys).is_ok() { format } else { Format::Dense(q) });
        let alibi = max_bias.map(if mask.is_some() { Alibi::Mask } else { Alibi::Distance });
        let options = AttentionOptions { soft_cap, alibi, ..case.options };
        Case { caches, q, y, mask, options, ..case.sizes(keys, values) }
    })
}
