//! The promises of attention's planner, checked with no GPU.

use kukri_formats::{DType, Format};
use kukri_kernels::attention::{Operand, Plan, Problem, Tile, Variant};
use kukri_kernels::linear::{Gpu, Kernels};
use kukri_ops::AttentionOp;

const GPUS: [Gpu; 6] = [
    Gpu::H100,
    Gpu { kernels: Kernels::Mma, ..Gpu::H100 },
    Gpu::A100,
    Gpu::RTX_3090,
    Gpu::B200,
    Gpu { multiprocessors: 4, ..Gpu::RTX_5090 },
];

/// Every head size with every pairing of caches, aligned or not.
fn variants() -> impl Iterator<Item = Variant> {
    let caches = |size: usize| {
        let formats = AttentionOp::formats().filter(move |format| format.row_bytes(size).is_ok());
        formats.flat_map(move |format| [true, false].map(|aligned| Operand { format, size: size as u32, aligned }))
    };
    let pairs = AttentionOp::head_sizes()
        .flat_map(move |(keys, values)| caches(keys).flat_map(move |k| caches(values).map(move |v| (k, v))));
    pairs.map(|(k, v)| {
        let [q, y] = [k, v].map(|cache| Operand { format: Format::Dense(DType::F32), ..cache });
        Variant { q, k, v, y: Some(y), mask: None, sloped_distance: false, sloped_mask: false, capped: false }
    })
}

fn problem(variant: Variant, queries: u32, keys: u32) -> Problem {
    Problem { variant, caches: 8, group: 4, queries, keys, likely_keys: keys, mappable: true }
}

#[test]
fn every_head_and_cache_fits_every_card() {
    for (variant, gpu) in variants().flat_map(|variant| GPUS.map(|gpu| (variant, gpu))) {
        for queries in [1, 8, 17, 1 << 20] {
            let tile = problem(variant, queries, 4096).plan(&gpu).tile;
            assert!(tile.shared_bytes(variant) < gpu.shared_bytes, "{variant:?} on {gpu:?}");
        }
    }
}

#[test]
fn up_to_16_queries_the_order_of_sums_ignores_the_lengths() {
    for (variant, gpu) in variants().step_by(7).zip(GPUS.into_iter().cycle()) {
        let plans = [(1, 0), (1, 1 << 20), (2, 5), (16, 32768)]
            .map(|(queries, keys)| problem(variant, queries, keys).plan(&gpu));
        let order = |plan: &Plan| match plan.tile {
            Tile::Warps(tile) => (tile.keys, tile.teams, tile.direct, plan.splits),
            Tile::Hopper(_) => panic!("{plan:?} is for prompts"),
        };
        assert!(plans.iter().all(|plan| order(plan) == order(&plans[0])), "{plans:?}");
    }
}

#[test]
fn the_partial_results_are_bounded_by_the_card() {
    let variant = variants().next().unwrap();
    for (caches, gpu) in (1..3000).zip(GPUS.into_iter().cycle()) {
        for queries in [1, 17, 500] {
            let splits = Problem { caches, ..problem(variant, queries, 1 << 30) }.plan(&gpu).splits;
            assert!(splits == 1 || caches * splits <= 14 * gpu.multiprocessors, "{caches} caches in {splits} splits");
        }
    }
}

#[test]
fn one_query_on_a_common_cache_takes_one_launch_and_half_a_multiprocessor() {
    let is_common = |cache: Operand| cache == Operand { format: Format::Dense(DType::F16), size: 128, aligned: true };
    let variant = variants().find(|variant| is_common(variant.k) && is_common(variant.v)).unwrap();
    for (caches, group) in [(8, 4), (4, 8)] {
        let plan = Problem { caches, group, likely_keys: 0, ..problem(variant, 1, 32768) }.plan(&Gpu::H100);
        assert!(matches!(plan.tile, Tile::Warps(tile) if tile.cluster == plan.splits), "{plan:?}");
        assert!(plan.tile.shared_bytes(variant) < Gpu::H100.shared_bytes / 2, "{plan:?}");
    }
}
