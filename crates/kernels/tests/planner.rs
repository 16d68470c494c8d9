//! The planner's promises, checked with no GPU.

use kukri_formats::{DType, Format};
use kukri_kernels::linear::{Call, Gpu, Occupancy, Pipeline, Plan, Problem};
use kukri_kernels::packed::Layout;
use kukri_ops::{MAX_EXTENT, Precision};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// An H100 PCIe, and the smallest slice of one.
const SMALLER_GPUS: [Gpu; 2] = [
    Gpu { multiprocessors: 114, clusters: [114, 57, 35, 28, 21, 14, 14, 14], ..Gpu::H100 },
    Gpu { multiprocessors: 16, l2_bytes: 6 << 20, clusters: [16, 8, 5, 4, 3, 2, 2, 0], ..Gpu::H100 },
];

fn gpus() -> impl Strategy<Value = Gpu> {
    prop::sample::select(vec![Gpu::H100, SMALLER_GPUS[0], SMALLER_GPUS[1]])
}

/// Sizes spread evenly over the orders of magnitude up to `2^bits`.
fn extent(bits: u32) -> impl Strategy<Value = u32> {
    (0..=bits).prop_flat_map(|bits| 1..=1u32 << bits)
}

fn problems(m: impl Strategy<Value = u32>) -> impl Strategy<Value = Problem> {
    let formats = prop::sample::select(Format::all().collect::<Vec<_>>());
    (formats, prop::sample::select(&DType::ALL[..]), m, extent(18), extent(10)).prop_map(|(format, x, m, n, blocks)| {
        let k = blocks * format.description().block_len;
        Problem { layout: Layout::new(format), x, m, n, k, precision: Precision::Fast }
    })
}

/// The pipeline, the strips that a cluster can take, and the slices of K.
fn parts(plan: Plan) -> (Pipeline, u32, u32) {
    match plan {
        Plan::Streaming(tile, pipeline) => {
            (pipeline, if tile.slices() > 1 { tile.strips() } else { u32::MAX }, tile.slices())
        }
        Plan::Tiled(tile, pipeline) => (pipeline, tile.strips(), tile.slices()),
        _ => panic!("{plan:?} is not one of Hopper's"),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_candidate_covers_the_matrix_and_fits_the_gpu(problem in problems(extent(14)), gpu in gpus()) {
        let candidates = problem.candidates(&gpu);
        prop_assert!(candidates.contains(&problem.plan(&gpu)));
        for plan in candidates {
            let (pipeline, strips, slices) = parts(plan);
            let resident = if pipeline.occupancy == Occupancy::Whole { 1 } else { 2 };
            let shape = Call::plain(&problem, problem.x).kernels(&plan).last().unwrap().shape();
            prop_assert!(u64::from(pipeline.row_parts) * u64::from(strips) >= problem.strips().into(), "{plan:?}");
            prop_assert!(pipeline.full_parts < pipeline.row_parts && slices <= problem.chunks(), "{plan:?}");
            prop_assert!(pipeline.blocks > 0 && pipeline.blocks.is_multiple_of(shape.cluster), "{plan:?}");
            prop_assert!((pipeline.shared_bytes + 1024) * resident <= gpu.shared_bytes, "{plan:?}");
            prop_assert!(shape.threads * shape.registers * resident <= 1 << 16, "{plan:?}");
            prop_assert!(pipeline.flying_stages <= pipeline.weight_stages, "{plan:?}");
            prop_assert!(problem.estimate(&plan, &gpu).is_finite(), "{plan:?}");
        }
    }

    #[test]
    fn up_to_16_tokens_k_is_sliced_as_for_one(problem in problems(2..=16u32), gpu in gpus()) {
        let (plan, alone) = (problem.plan(&gpu), Problem { m: 1, ..problem }.plan(&gpu));
        prop_assert!(matches!((plan, alone), (Plan::Streaming(..), Plan::Streaming(..))));
        prop_assert_eq!(parts(plan).2, parts(alone).2);
    }
}

#[test]
fn the_largest_extents_have_a_plan() {
    let most = MAX_EXTENT as u32;
    for (m, n, k) in [(1, most, 256), (16, 1, most), (most, 1, 256), (17, most, 256), (300, 16, most)] {
        let problem = Problem { layout: Layout::new(Format::Q8_0), x: DType::F16, m, n, k, precision: Precision::Fast };
        assert!(parts(problem.plan(&Gpu::H100)).0.blocks > 0);
    }
}
