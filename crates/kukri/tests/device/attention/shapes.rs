//! Counts of queries, keys, heads and entries, and what each query may see without a mask.

use super::add;
use super::case::{Case, FEW_AND_MANY};
use crate::{Outcome, Suite};
use kukri::{DType, Device, Tensor, attention};

pub fn register(suite: &mut Suite) {
    for queries in [1, 2, 8, 9, 16, 17, 64, 65, 128, 129, 300] {
        add(suite, "shapes", [("plain", Case::new(queries)), ("causal", Case::new(queries).causal())]);
    }
    for queries in [1, 16, 40] {
        let groups = [(3, 3), (8, 2), (10, 2), (16, 1), (71, 1)].map(|(heads, kv_heads)| {
            (format!("ratio_{}", heads / kv_heads), Case::new(queries).heads(heads, kv_heads).keys(150).causal())
        });
        add(suite, "groups", groups);
    }
    for case in FEW_AND_MANY.map(Case::new) {
        let counts = [0, 1, 15, 64, 65, 127, 256, 577];
        add(suite, "shapes", counts.map(|keys| (format!("{keys}_keys"), case.keys(keys))));
        add(suite, "shapes", shapes(case));
        add(suite, "windows", windows(case));
        add(suite, "batches", batches(Case { heads: [2, 1], keys: 200, ..case }));
    }
    // Too few tiles of queries to fill a GPU, so that the keys are split.
    for case in [1, 16, 20].map(|queries| Case::new(queries).heads(2, 1).keys(2100)) {
        let sunk = case.causal().window(900).sinks();
        add(suite, "splits", [("plain", case), ("causal", case.causal()), ("window_and_sinks", sunk)]);
    }
    suite.add("attention::shapes::no_queries", no_queries);
}

fn shapes(case: Case) -> [(&'static str, Case); 4] {
    [
        ("square_causal", case.keys(case.queries).causal()),
        ("more_queries_than_keys", case.keys(case.queries.div_ceil(10)).causal()),
        ("no_keys_but_sinks", case.keys(0).sinks()),
        ("scale", case.scale(0.2)),
    ]
}

fn windows(case: Case) -> [(&'static str, Case); 8] {
    [
        ("causal_1", case.causal().window(1)),
        ("causal_37", case.causal().window(37)),
        ("causal_128", case.causal().window(128)),
        ("causal_200_of_577", case.keys(577).causal().window(200)),
        ("both_sides_2", case.window(2)),
        ("both_sides_70", case.window(70)),
        ("more_queries_than_keys", case.keys(case.queries.div_ceil(10)).window(2)),
        ("widest", case.window(usize::MAX)),
    ]
}

fn batches(case: Case) -> [(&'static str, Case); 11] {
    let (batch, queries) = (case.batch(4, 4), case.queries as i32);
    let (key_lengths, query_lengths) = ([200, 0, 129, 2], [queries / 2, queries, 0, queries - 1]);
    let (odd_keys, odd_queries) = ([-1, 201, i32::MAX, i32::MIN], [queries, i32::MAX, queries + 1, -5]);
    [
        ("plain", case.batch(3, 3).heads(4, 2)),
        ("one_shared_cache", case.batch(3, 1).causal()),
        ("two_shared_caches", case.batch(4, 2).heads(4, 2).key_lengths([70, 200, 131, 64]).causal()),
        ("key_length_without_a_batch", case.key_lengths([77; 4]).causal()),
        ("key_lengths", batch.key_lengths(key_lengths)),
        ("key_lengths_causal", batch.key_lengths(key_lengths).causal()),
        ("query_lengths", batch.query_lengths(query_lengths)),
        ("query_lengths_causal", batch.query_lengths(query_lengths).causal()),
        ("both_lengths", batch.key_lengths([200, 64, 129, 170]).query_lengths(query_lengths).causal().window(50)),
        ("lengths_and_sinks", batch.key_lengths(key_lengths).query_lengths(query_lengths).sinks()),
        ("lengths_out_of_range", batch.key_lengths(odd_keys).query_lengths(odd_queries).causal()),
    ]
}

fn no_queries(device: &Device) -> Outcome {
    let cache = Tensor::zeros(device, &[1, 2, 5, 64], DType::F16)?;
    for shape in [[1, 4, 0, 64], [1, 0, 3, 64], [0, 4, 3, 64]] {
        assert_eq!(attention(&Tensor::zeros(device, &shape, DType::F16)?, &cache, &cache)?.shape(), shape);
    }
    Ok(())
}
