//! The planner's promises, checked with no GPU.

use kukri_formats::{DType, Format};
use kukri_kernels::linear::{Call, Gpu, Groups, Kernels, Occupancy, Pipeline, Plan, Problem, Question, multistage};
use kukri_kernels::packed::Layout;
use kukri_ops::{MAX_EXTENT, Precision};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// An H100 PCIe, and the smallest slice of one.
const SMALLER_GPUS: [Gpu; 2] = [
    Gpu { multiprocessors: 114, clusters: [114, 57, 35, 28, 21, 14, 14, 14], ..Gpu::H100 },
    Gpu { multiprocessors: 16, l2_bytes: 6 << 20, clusters: [16, 8, 5, 4, 3, 2, 2, 0], ..Gpu::H100 },
];

const CARDS: [Gpu; 5] = [Gpu::A100, Gpu::RTX_3090, Gpu::RTX_4090, Gpu::B200, Gpu::RTX_5090];

fn gpus() -> impl Strategy<Value = Gpu> {
    prop::sample::select(vec![Gpu::H100, SMALLER_GPUS[0], SMALLER_GPUS[1]])
}

/// Each family that the cards other than Hopper run, on them and on Hopper.
fn other_gpus() -> impl Strategy<Value = Gpu> {
    let forced = [Kernels::Mma, Kernels::Int8].map(|kernels| Gpu { kernels, ..Gpu::H100 });
    prop::sample::select([&CARDS[..], &forced, &[Gpu { multiprocessors: 4, ..Gpu::RTX_3090 }]].concat())
}

fn multistage(plan: Plan) -> multistage::Plan {
    let Plan::Multistage(plan) = plan else { panic!("{plan:?} is one of Hopper's") };
    plan
}

/// Sizes spread evenly over the orders of magnitude up to `2^bits`.
fn extent(bits: u32) -> impl Strategy<Value = u32> {
    (0..=bits).prop_flat_map(|bits| 1..=1u32 << bits)
}

fn problems(m: impl Strategy<Value = u32>) -> impl Strategy<Value = Problem> {
    let formats = prop::sample::select(Format::all().collect::<Vec<_>>());
    (formats, prop::sample::select(&DType::ALL[..]), m, extent(18), extent(10)).prop_map(|(format, x, m, n, blocks)| {
        let k = blocks * format.description().block_len;
        Problem {
            layout: Layout::new(format),
            even_scales: (n / 2).is_multiple_of(2),
            x,
            m,
            n,
            k,
            precision: Precision::Fast,
            gated: false,
            among_others: (n / 4).is_multiple_of(2),
        }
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
    fn every_candidate_covers_the_matrix_and_fits_the_gpu(problem in problems(extent(14)), gated: bool, gpu in gpus()) {
        let problem = Problem { gated: gated && problem.can_gate(&gpu), ..problem };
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

    #[test]
    fn a_gate_is_sliced_as_for_one_token(problem in problems(2..=16u32), used in 1..=8u32, gpu in gpus()) {
        let problem = Problem { gated: true, ..problem };
        prop_assume!(problem.can_gate(&gpu));
        prop_assert_eq!(problem.plan(&gpu).slicing(), Problem { m: 1, ..problem }.plan(&gpu).slicing());
        let experts = |tokens: u32| {
            let problem = Problem { m: tokens * used, ..problem };
            Groups { problem, matrices: 64, used: Some(used), surveyed: false }.plan(&gpu).slicing()
        };
        prop_assert_eq!(experts(problem.m), experts(1));
    }

    #[test]
    fn a_bundle_covers_each_member_with_one_tile(
        first in problems(extent(9)), rows in [extent(12), extent(12)], other in prop::sample::select(&Format::GGML[..]),
        gpu in gpus(),
    ) {
        let first = Problem { x: DType::F32, n: first.n % 8192 + 1, k: first.k.next_multiple_of(256), ..first };
        let members = [first, Problem { n: rows[0], ..first }, Problem { n: rows[1], layout: Layout::new(other), ..first }];
        let plans = |m| Question::Bundle(members.map(|member| Problem { m, ..member }).into()).answer(&gpu);
        let shapes: Vec<_> = members.iter().zip(plans(first.m)).map(|(member, plan)| {
            let (pipeline, strips, _) = parts(plan);
            assert!(pipeline.row_parts.saturating_mul(strips) >= member.strips(), "{plan:?}");
            Call::plain(member, DType::F32).kernels(&plan).last().unwrap().shape()
        }).collect();
        prop_assert!(shapes.iter().all(|shape| *shape == shapes[0]), "{shapes:?}");
        if first.m <= 16 {
            prop_assert_eq!(plans(first.m).first().map(Plan::slicing), plans(1).first().map(Plan::slicing));
        }
    }

    #[test]
    fn every_multistage_candidate_covers_the_matrix_in_99_kb(problem in problems(extent(14)), gpu in other_gpus()) {
        let candidates = problem.candidates(&gpu);
        prop_assert!(candidates.contains(&problem.plan(&gpu)));
        for candidate in candidates {
            let plan = multistage(candidate);
            let (tile, used) = (plan.tile, plan.used_shared_bytes(&problem));
            prop_assert!(plan.row_parts * tile.strips() >= problem.strips() && plan.row_parts <= problem.strips(), "{plan:?}");
            prop_assert!(tile.teams * plan.split <= problem.chunks(), "{plan:?}");
            prop_assert!(used <= 99 << 10 && used <= plan.shared_bytes, "{plan:?}");
            prop_assert!((plan.shared_bytes + 1024) * plan.resident <= gpu.shared_bytes, "{plan:?}");
            prop_assert_eq!(tile.int8, problem.quantizes(&gpu));
            prop_assert!(problem.estimate(&candidate, &gpu).is_finite(), "{plan:?}");
        }
    }

    #[test]
    fn up_to_16_tokens_the_multistage_kernel_sums_as_for_one(problem in problems(2..=16u32), gpu in other_gpus()) {
        let order = |problem: Problem| {
            let plan = multistage(problem.plan(&gpu));
            (plan.tile.teams, plan.split, plan.tile.int8)
        };
        prop_assert_eq!(order(problem), order(Problem { m: 1, ..problem }));
    }

    #[test]
    fn experts_have_a_multistage_plan_that_sums_up_to_16_tokens_as_one(
        problem in problems(extent(11)), matrices in 8..=256u32, used in 1..=8u32, gpu in other_gpus(),
    ) {
        let plan = |tokens: u32| {
            let problem = Problem { m: tokens * used, ..problem };
            multistage(Groups { problem, matrices, used: Some(used), surveyed: false }.plan(&gpu))
        };
        let (plan, alone) = (plan(problem.m), plan(1));
        prop_assert!(plan.split == 1 && plan.shared_bytes + 1024 <= gpu.shared_bytes, "{plan:?}");
        prop_assert!(problem.m > 16 || (plan.tile.teams == alone.tile.teams && !plan.tile.int8), "{plan:?} {alone:?}");
    }
}

#[test]
fn the_largest_extents_have_a_plan() {
    let most = MAX_EXTENT as u32;
    for (m, n, k) in [(1, most, 256), (16, 1, most), (most, 1, 256), (17, most, 256), (300, 16, most)] {
        let problem = Problem {
            layout: Layout::new(Format::Q8_0),
            even_scales: true,
            x: DType::F16,
            m,
            n,
            k,
            precision: Precision::Fast,
            gated: false,
            among_others: false,
        };
        assert!(parts(problem.plan(&Gpu::H100)).0.blocks > 0);
        for gpu in CARDS {
            let launches = Call::plain(&problem, problem.x).launches(&problem.plan(&gpu), 0);
            assert!(launches.iter().all(|launch| (1..1 << 31).contains(&launch.blocks)), "{problem:?}");
        }
    }
}

#[test]
fn only_geforce_cards_quantize_and_only_long_prompts() {
    let quantizing = |format, m| {
        let problem = Problem {
            layout: Layout::new(format),
            even_scales: true,
            x: DType::F32,
            m,
            n: 4096,
            k: 4096,
            precision: Precision::Fast,
            gated: false,
            among_others: false,
        };
        CARDS.map(|gpu| multistage(problem.plan(&gpu)).tile.int8)
    };
    assert_eq!(quantizing(Format::Q4_K, 512), [false, true, true, false, true]);
    assert_eq!(quantizing(Format::Q4_K, 16), [false; 5]);
    assert_eq!(quantizing(Format::Dense(DType::F16), 512), [false; 5]);
}

#[test]
fn only_hopper_runs_its_own_kernels() {
    assert!(Gpu::H100.with_kernels(Kernels::Hopper).is_some());
    assert!(CARDS.iter().all(|gpu| gpu.with_kernels(Kernels::Hopper).is_none()));
}
