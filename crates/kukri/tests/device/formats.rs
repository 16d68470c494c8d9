//! Every format's products. The cases of one format share a shape where they can, and so their kernels.

use crate::case::{Case, FEW_AND_MANY, all, check_all, label};
use crate::determinism::{DRAFT, alone_and_among};
use crate::extremes::{largest_codes, rescaled, scale_limits};
use crate::{Outcome, Suite, on_cpu, weights};
use kukri::DType::{Bf16, F16, F32};
use kukri::formats::description::FloatKind;
use kukri::ops::reference::Product;
use kukri::{DType, Device, Format, Matrix, Precision, Weight, linear};
use rand::{SeedableRng, rngs::SmallRng, seq::SliceRandom};

/// N and K; K is rounded up to the format's block.
const RAGGED: [(usize, usize); 2] = [(5, 2848), (129, 32)];

pub fn register(suite: &mut Suite) {
    for format in Format::variety() {
        let name = |test: &str| format!("formats::{}::{test}", label(format));
        let cases = move |dtype| FEW_AND_MANY.map(|m| Case::new(format, m).dtype(dtype));
        suite.add(name("accuracy"), move |device| check_all(device, [F32, Bf16, F16].into_iter().flat_map(cases)));
        suite.add(name("ragged"), move |device| {
            check_all(device, RAGGED.into_iter().flat_map(|(n, k)| cases(F32).map(|case| case.shape(n, k))))
        });
        suite.add(name("exact"), move |device| exact(cases(F32)[0].shape(131, 1312)).check(device));
        suite.add(name("act_order"), move |device| act_order(device, format));
        for (size, largest) in ["tiny", "huge"].into_iter().zip(scale_limits(format).into_iter().flatten()) {
            suite.add(name(&format!("{size}_scales")), move |device| {
                let matrix = rescaled(&cases(F32)[0].matrix()?, largest)?;
                all([F32, Bf16].into_iter().flat_map(cases).map(|case| case.check_with(device, &matrix)))
            });
        }
        if matches!(format.description().scale, Some(scale) if matches!(scale.float.kind, FloatKind::Ieee(_))) {
            suite.add(name("uneven_scales"), move |device| uneven_scales(device, format));
        }
        suite.add_where(on_cpu, name("alone_and_among_16"), move |device| {
            let case = Case::new(format, DRAFT).dtype(F32).shape(24, 768);
            alone_and_among(device, case, &case.matrix()?)
        });
        if format.description().dense().is_none() {
            suite.add_where(on_cpu, name("largest_codes"), move |device| largest_codes(device, format));
        }
    }
    for dtype in DType::ALL {
        suite.add(format!("formats::{dtype}::odd_k"), move |device| {
            let cases = FEW_AND_MANY.map(|m| Case::new(Format::Dense(dtype), m).dtype(F32));
            let cases = [cases[0], cases[1], exact(cases[0])];
            check_all(device, [1, 33, 777].into_iter().flat_map(|k| cases.map(|case| case.shape(200, k))))
        });
    }
}

/// Small rows beside large ones are as accurate as alone, whichever decoder the distance between them leaves.
fn uneven_scales(device: &Device, format: Format) -> Outcome {
    let case = Case::new(format, FEW_AND_MANY[0]).dtype(F32).shape(96, 768);
    let (small, x) = (rescaled(&case.matrix()?, 2e-3)?, case.activations(device)?);
    let reference = Product::new(&small, &x.to_f32()?).reference();
    all([3.0, 15.0, 63.0, 250.0, 1e5].map(|ratio| {
        let bytes = [small.bytes(), rescaled(&small, 2e-3 * ratio)?.bytes()].concat();
        let y = linear(&x, &Weight::new(device, &Matrix::new(format, 2 * case.n, case.k, bytes)?)?)?;
        case.judge(device, &reference, &y.narrow(1, 0..case.n)?.to_f32()?)
            .map_err(|error| format!("{ratio}: {error}").into())
    }))
}

fn exact(case: Case) -> Case {
    Case { precision: Precision::Exact, ..case }
}

/// The same bytes, with their columns in a random order.
pub fn shuffled(matrix: Matrix) -> Outcome<Matrix> {
    let mut order: Vec<u32> = (0..matrix.columns() as u32).collect();
    order.shuffle(&mut SmallRng::seed_from_u64(0));
    Ok(matrix.with_order(&order)?)
}

fn act_order(device: &Device, format: Format) -> Outcome {
    let [few, many] = FEW_AND_MANY.map(|m| Case::new(format, m).dtype(F32));
    let matrix = shuffled(few.matrix()?)?;
    weights::check(device, &matrix)?;
    all([few, many, few.dtype(Bf16), many.dtype(Bf16), exact(few)].map(|case| case.check_with(device, &matrix)))
}
