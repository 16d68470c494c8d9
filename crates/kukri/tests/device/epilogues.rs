//! Bias, activation and residual, fused into the product.

use crate::case::{Case, FEW_AND_MANY, INT4, all, assert_same_bits, check_all, gaussian_tensor};
use crate::{Outcome, Suite};
use kukri::DType::{Bf16, F16, F32};
use kukri::{Activation, Device, Precision, Weight};

pub fn register(suite: &mut Suite) {
    for m in FEW_AND_MANY {
        // Products of about two, where the activations bend.
        let plain = Case { values: |normal, _| 4.0 * normal, ..Case::new(INT4, m) };
        let residual = Case { residual: Some(Bf16), ..plain };
        let gelu = Case { activation: Some(Activation::Gelu), ..plain.dtype(F32) };
        let cases = [
            ("bias_relu", Case { bias: Some(Bf16), activation: Some(Activation::Relu), ..plain }),
            ("gelu", gelu),
            ("residual", residual),
            ("mixed_types", everything(plain)),
        ];
        for (name, case) in cases {
            // The second shape has few tiles and a long K, which a GPU splits: the epilogue must still run once.
            let cases = [case.shape(333, 768), case.shape(40, 8192)];
            suite.add(format!("epilogues::{name}_m{m}"), move |device| check_all(device, cases));
        }
        suite.add(format!("epilogues::in_place_m{m}"), move |device| {
            all([residual.shape(333, 768), residual.shape(128, 8192)].map(|case| in_place(device, case)))
        });
        let saturated = Case { values: |normal, _| 1e14 * normal, ..gelu };
        suite.add(format!("epilogues::gelu_of_huge_values_m{m}"), move |device| saturated.check(device));
    }

    let exact = Case { precision: Precision::Exact, ..Case::new(INT4, FEW_AND_MANY[0]).dtype(F32) };
    for activation in Activation::ALL {
        let case = Case { bias: Some(F16), activation: Some(activation), residual: Some(Bf16), ..exact };
        suite.add(format!("epilogues::exact_{activation:?}").to_lowercase(), move |device| case.check(device));
    }
}

/// Every stage at once, in three types.
pub fn everything(case: Case) -> Case {
    Case { bias: Some(F32), activation: Some(Activation::Silu), residual: Some(Bf16), ..case.dtype(F16) }
}

fn in_place(device: &Device, case: Case) -> Outcome {
    let matrix = case.matrix()?;
    let (weight, x) = (Weight::new(device, &matrix)?, case.activations(device)?);
    let y = gaussian_tensor(device, &[case.m, case.n], case.y, 5)?;
    let reference = case.reference(&matrix, &x, None, Some(&y))?;
    let linear = case.linear(&weight, None, Some(&y));
    let apart = linear.apply(&x)?;
    linear.apply_into(&x, &y)?;
    assert_same_bits(&y.to_f32()?, &apart.to_f32()?, "in place");
    case.judge(device, &reference, &y.to_f32()?)
}
