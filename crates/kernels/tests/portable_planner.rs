//! The portable planner keeps within any GPU's limits, whatever its knobs say.

use kukri_formats::Format;
use kukri_kernels::packed::Layout;
use kukri_kernels::portable::product::{Arithmetic, Problem};
use kukri_kernels::portable::{Gpu, Knob, Knobs, Matrices};
use kukri_ops::Precision;
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

#[test]
fn every_tile_fits_its_gpu() {
    let (mut rng, formats) = (SmallRng::seed_from_u64(0), Vec::from_iter(Format::variety()));
    for _ in 0..20_000 {
        let mut pick = |choices: &[u32]| *choices.choose(&mut rng).unwrap();
        let (planes, side) = ([pick(&[8, 16, 32, 64]), pick(&[8, 16, 32, 64])], pick(&[0, 8, 16]));
        let gpu = Gpu {
            least_plane: planes[0].min(planes[1]),
            widest_plane: planes[0].max(planes[1]),
            shared_bytes: pick(&[32, 48, 64]) << 10,
            has_halves: side > 0 || pick(&[0, 1]) == 1,
            matrices: (side > 0).then_some(Matrices { side, are_typed: false }),
        };
        let knobs = Knob::ALL.into_iter().fold(Knobs::new(gpu), |knobs, knob| knobs.with(knob, pick(knob.choices())));
        let precision = if pick(&[0, 1, 2]) == 0 { Precision::Exact } else { Precision::Fast };
        let has_pairs = pick(&[0, 1]) == 1;
        let mut size = |bits: f64| rng.random_range(0.0..bits).exp2() as usize;
        let (rows, k, tokens, matrices) = (size(18.0), size(16.0), size(13.0), size(3.0));
        let problem = Problem {
            layouts: &[Layout::new(*formats.choose(&mut rng).unwrap())],
            rows,
            k,
            tokens,
            matrices,
            precision,
            has_pairs,
        };

        let tile = problem.plan(gpu, &knobs);
        let (chunks, what) = (k.div_ceil(256) as u32, format!("{tile:?} for {problem:?} on {gpu:?}"));
        assert!(tile.shared_bytes() <= gpu.shared_bytes, "{what}");
        assert!(tile.slices <= chunks && (!tile.keeps_step || chunks % tile.slices == 0), "{what}");
        assert!(!tile.shares_tokens || tile.slices == 1, "{what}");
        let is_exact = tile.arithmetic == Arithmetic::Floats;
        assert_eq!(is_exact, precision == Precision::Exact || !gpu.has_halves, "{what}");
        if let Arithmetic::Matrices(own) = tile.arithmetic {
            assert!(own == side && tile.tokens.is_multiple_of(side) && tile.width >= gpu.widest_plane, "{what}");
        }
    }
}
