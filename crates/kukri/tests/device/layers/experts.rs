//! A router's choice, and the mix of the experts' outputs.

use super::Layout::{self, Gaps, Odd, Plain, Transposed};
use super::{judge, repeated};
use crate::case::{assert_refused, assert_same_bits, gaussian};
use crate::{Outcome, Suite};
use kukri::DType::{Bf16, F16, F32};
use kukri::layer::{mix, mix_into, route};
use kukri::ops::layer::reference;
use kukri::{DType, Device, Tensor};

const TOKENS: usize = 10;

pub fn register(suite: &mut Suite) {
    let routers = [
        (128, 8, true, F32, Plain),
        (128, 8, false, Bf16, Gaps),
        (60, 4, false, F32, Odd),
        (7, 7, true, F16, Plain),
        (512, 10, true, F32, Plain),
        (4095, 32, false, F32, Plain),
    ];
    for case @ (experts, used, _, dtype, _) in routers {
        suite.add(format!("layers::route::{used}_of_{experts}_{dtype}"), move |device| check_route(device, case));
    }
    let mixtures = [
        (8, 2048, F32, Plain),
        (4, 2880, Bf16, Gaps),
        (11, 100, F32, Odd),
        (2, 33, F16, Transposed),
        (0, 64, F32, Plain),
    ];
    for case @ (used, columns, ..) in mixtures {
        suite.add(format!("layers::mix::{used}_of_{columns}"), move |device| check_mix(device, case));
    }
    suite.add("layers::refusals::experts", refusals);
}

/// Tokens take turns to be distinct, full of ties, huge, mostly masked and all masked.
fn logits(experts: usize, token: usize) -> Vec<f32> {
    let shaped = |normal: f32| match token % 5 {
        0 => 3.0 * normal,
        1 => normal.round(),
        2 => 1e4 + 4.0 * normal,
        3 if normal > 1.5 => -normal,
        _ => f32::NEG_INFINITY,
    };
    gaussian(experts, token as u64).into_iter().map(shaped).collect()
}

fn check_route(device: &Device, case: (usize, usize, bool, DType, Layout)) -> Outcome {
    let (experts, used, normalize, dtype, layout) = case;
    let all: Vec<f32> = (0..TOKENS).flat_map(|token| logits(experts, token)).collect();
    let x = layout.place(device, &all, &[TOKENS, experts], dtype)?.tensor;
    let (ids, weights) = route(&x, used, normalize)?;
    assert_eq!((ids.shape(), weights.shape(), weights.dtype()), (&[TOKENS, used][..], &[TOKENS, used][..], F32));
    for (token, logits) in x.to_f32()?.chunks(experts).enumerate() {
        let (own, (expected_ids, expected)) = (token..token + 1, reference::route(logits, used, normalize));
        assert_eq!(ids.narrow(0, own.clone())?.to_vec()?, expected_ids, "token {token}");
        let (among_others, (_, alone)) = (weights.narrow(0, own.clone())?, route(&x.narrow(0, own)?, used, normalize)?);
        judge(&among_others, &expected, token)?;
        assert_same_bits(&alone.to_f32()?, &among_others.to_f32()?, token);
    }
    Ok(())
}

fn check_mix(device: &Device, case: (usize, usize, DType, Layout)) -> Outcome {
    let (used, columns, dtype, layout) = case;
    let (outputs, shape) = (layout.gaussian(device, &[TOKENS, used, columns], dtype, 1)?, [TOKENS, columns]);
    let weights = layout.gaussian(device, &[TOKENS, used], F32, 2)?;
    let (values, factors) = (outputs.to_f32()?, weights.to_f32()?);
    let expected = |residual: Option<&Tensor>| -> Outcome<Vec<f64>> {
        let residual = repeated(residual, &shape)?.unwrap_or(vec![0.0; TOKENS * columns]);
        let of_token = |(token, residual)| {
            reference::mix(&values[token * used * columns..], &factors[token * used..][..used], residual)
        };
        Ok(residual.chunks(columns).enumerate().flat_map(of_token).collect())
    };
    let all = mix(&outputs, &weights, None)?;
    judge(&all, &expected(None)?, case)?;
    let alone = mix(&outputs.narrow(0, 3..4)?, &weights.narrow(0, 3..4)?, None)?;
    assert_same_bits(&alone.to_f32()?, &all.narrow(0, 3..4)?.to_f32()?, "a token alone");

    let residual = layout.place(device, &gaussian(TOKENS * columns, 3), &shape, F32)?;
    let in_place = expected(Some(&residual.tensor))?;
    mix_into(&outputs, &weights, Some(&residual.tensor), &residual.tensor)?;
    residual.judge(&in_place, case)
}

fn refusals(device: &Device) -> Outcome {
    let zeros = |shape: &[usize]| Tensor::zeros(device, shape, F32);
    assert_refused(route(&zeros(&[3, 4])?, 5, true), "at least the 5 that are used");
    assert_refused(route(&zeros(&[3, 64])?, 33, true), "not 33 of 64");
    assert_refused(route(&zeros(&[4097])?, 1, true), "not 1 of 4097");
    let (outputs, weights) = (zeros(&[3, 2, 8])?, zeros(&[3, 2])?);
    assert_refused(mix(&zeros(&[8])?, &weights, None), "[tokens, used, columns]");
    assert_refused(mix(&outputs, &zeros(&[2, 3])?, None), "the tensor of weights is [2, 3]");
    assert_refused(mix(&outputs, &weights, Some(&zeros(&[3, 7])?)), "the residual is [3, 7]");
    let first = outputs.as_strided(&[3, 8], &[16, 1], 0)?;
    assert_refused(mix_into(&outputs, &weights, None, &first), "overlaps the tensor of outputs");
    assert_eq!(mix(&zeros(&[0, 2, 8])?, &route(&zeros(&[0, 4])?, 2, true)?.1, None)?.shape(), [0, 8]);
    Ok(())
}
