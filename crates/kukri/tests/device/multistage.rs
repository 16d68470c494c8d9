//! The kernels of the cards other than Hopper, on whichever card there is.
//!
//! To put every other test through them too, set `KUKRI_TEST_KERNELS` to `mma` or `int8`.

use crate::anisotropy::anisotropic;
use crate::case::{Case, FEW_AND_MANY, INT4, all, assert_refused, check_all, gaussian_tensor, nan_tensor};
use crate::determinism::{DRAFT, alone_and_among};
use crate::extremes::one_bad_token;
use crate::{Outcome, Suite, on_cpu, on_cuda};
use kukri::cuda::Kernels;
use kukri::cuda::kernels::packed::Layout;
use kukri::formats::{Affine, Bits, Group, Shift};
use kukri::ops::reference::Inputs;
use kukri::{Activation, DType, Device, Format, Matrix, Weight, linear};
use rand::{SeedableRng, rngs::SmallRng, seq::IndexedRandom};

/// Of each product's many candidates.
const SAMPLED_PLANS: usize = 6;

pub fn register(suite: &mut Suite) {
    let mut add = |kernels: Kernels, name: String, test: Box<dyn Fn(&Device) -> Outcome + Send + Sync>| {
        suite.add_where(on_cuda, format!("multistage::{kernels}::{name}"), move |device| {
            test(&device.with_kernels(kernels)?)
        });
    };
    let [few, many] = FEW_AND_MANY;
    for (format, dtype) in formats().zip(DType::ALL.into_iter().cycle()) {
        let (name, case) = (name(format), move |m| Case::new(format, m).dtype(dtype).shape(333, 1312));
        add(Kernels::Mma, name.clone(), Box::new(move |device| check_all(device, [few, many].map(case))));
        if Layout::new(format).has_int8_product() {
            add(Kernels::Int8, name, Box::new(move |device| case(many).check(device)));
        }
    }

    let sampled = [(Kernels::Mma, &[1, 5, 16, 40, 150, 700][..]), (Kernels::Int8, &[17, 150, 700])];
    for (kernels, tokens) in sampled {
        for &m in tokens {
            // Too few chunks for a lap of the ring, and a count that no slices divide.
            let short = Case::new(INT4, m).shape(1001, 384);
            let fused =
                Case { bias: Some(DType::F32), activation: Some(Activation::Silu), ..Case::new(Format::Q4_K, m) };
            for (name, case) in [("short", short), ("long", fused.dtype(DType::F32).shape(530, 19 * 256))] {
                add(kernels, format!("candidates::{name}_m{m}"), Box::new(move |device| candidates(device, case)));
            }
        }
    }

    for (n, k) in [(200, 8192), (4099, 768)] {
        let case = Case::new(Format::Q4_K, DRAFT).dtype(DType::F32).shape(n, k);
        let test = move |device: &Device| alone_and_among(device, case, &case.matrix()?);
        add(Kernels::Mma, format!("alone_and_among_16::{n}x{k}"), Box::new(test));
    }
    let case = Case::new(Format::Q4_K, many).dtype(DType::F32);
    add(Kernels::Int8, "one_bad_token".into(), Box::new(move |device| one_bad_token(device, case, &case.matrix()?)));
    add(Kernels::Int8, "hard_activations".into(), Box::new(move |device| check_all(device, hard_activations(case))));
    add(Kernels::Int8, "only_where_the_rank_is_high".into(), Box::new(only_where_the_rank_is_high));

    suite.add_where(on_cpu, "multistage::not_on_the_cpu", |device| {
        assert_refused(device.with_kernels(Kernels::Mma), "not a CUDA device");
        Ok(())
    });
}

/// Every ggml and dense type, and each width and shift of the affine ones.
fn formats() -> impl Iterator<Item = Format> {
    let kinds = Shift::ALL.into_iter().cycle().zip(Group::ALL.into_iter().cycle());
    let affine = Bits::ALL.into_iter().cycle().take(7).zip(kinds);
    let affine = affine.map(|(bits, (shift, group))| Affine { bits, shift, group, ..Affine::default() });
    let widest = Affine { bits: Bits::Eight, ..Affine::default() };
    Format::GGML.into_iter().chain(DType::ALL.map(Format::Dense)).chain(affine.chain([widest]).map(Format::Affine))
}

fn name(format: Format) -> String {
    match format {
        Format::Affine(Affine { bits, shift, .. }) => format!("affine_{}_{shift:?}", bits as u32).to_lowercase(),
        _ => format.to_string(),
    }
}

fn hard_activations(case: Case) -> [Case; 6] {
    let outliers = |normal: f32, column: usize| if column % 509 == 7 { 100.0 * normal } else { normal };
    [
        Case { values: |normal, _| 1e15 * normal.clamp(-4.0, 4.0) / 4.0, ..case },
        Case { values: |normal, _| 1e-12 * normal, ..case },
        Case { values: |normal, _| normal.abs(), ..case },
        Case { values: |_, _| 0.7, ..case },
        Case { values: |_, _| 0.0, ..case },
        Case { values: outliers, inputs: Inputs::Outliers, ..case },
    ]
}

/// A weight of low rank gets the bits of `Mma`, alone or last in a stack, and others do not.
fn only_where_the_rank_is_high(device: &Device) -> Outcome {
    let halves = device.with_kernels(Kernels::Mma)?;
    let case = |format| Case::new(format, FEW_AND_MANY[1]).dtype(DType::F32);
    let quantizes = |matrix: &Matrix, stack: &[usize]| -> Outcome<bool> {
        let (weight, Case { m, k, .. }) = (Weight::stacked(device, matrix, stack)?, case(matrix.format()));
        let result = |handle| -> Outcome<_> {
            let x = gaussian_tensor(handle, &[stack, &[m, k]].concat(), DType::F32, 2)?;
            Ok(linear(&x, &weight)?.to_f32()?)
        };
        Ok(result(device)? != result(&halves)?)
    };
    for case in [Format::Q4_0, Format::Q4_K].map(case) {
        let (high, low) = (case.matrix()?, anisotropic(case, 2)?);
        let both = Matrix::new(case.format, 2 * case.n, case.k, [high.bytes(), low.bytes()].concat())?;
        let verdicts = [quantizes(&high, &[])?, quantizes(&low, &[])?, quantizes(&both, &[2])?];
        assert_eq!(verdicts, [true, false, false], "{}", case.format);
    }
    Ok(())
}

/// Other cards choose other plans, so any of them must be right.
fn candidates(device: &Device, case: Case) -> Outcome {
    let (matrix, x) = (case.matrix()?, case.activations(device)?);
    let bias = case.bias.map(|dtype| gaussian_tensor(device, &[case.n], dtype, 3)).transpose()?;
    let (weight, reference) = (Weight::new(device, &matrix)?, case.reference(&matrix, &x, bias.as_ref(), None)?);
    let plans = case.problem().candidates(&device.gpu()?);
    all(plans.sample(&mut SmallRng::seed_from_u64(case.m as u64), SAMPLED_PLANS).map(|plan| {
        let y = nan_tensor(device, &[case.m, case.n], case.y)?;
        // SAFETY: the plan is a candidate for this product.
        unsafe { case.linear(&weight, bias.as_ref(), None).apply_with_plan(&x, &y, plan)? };
        case.judge(device, &reference, &y.to_f32()?).map_err(|error| format!("{error} with {plan:?}").into())
    }))
}
