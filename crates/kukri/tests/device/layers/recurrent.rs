//! The convolution along tokens, and the gated delta rule.

use super::Layout::{self, Gaps, Odd, Plain, Transposed};
use super::widened;
use crate::case::{assert_refused, assert_same_bits, gaussian};
use crate::{Outcome, Suite};
use kukri::DType::{Bf16, F16, F32};
use kukri::layer::{DeltaRule, cast, convolve, convolve_into};
use kukri::ops::layer::reference;
use kukri::{Activation, DType, Device, Tensor};

const SEQUENCES: usize = 2;
const KEY_HEADS: usize = 2;
const HEADS: usize = 4;
const SNAPSHOTS: usize = 3;

pub fn register(suite: &mut Suite) {
    let convolutions = [
        (4, 512, Some(Activation::Silu), F32, Plain),
        (4, 256, None, Bf16, Gaps),
        (9, 33, None, F32, Odd),
        (3, 40, Some(Activation::Relu), F16, Transposed),
    ];
    for case @ (taps, channels, ..) in convolutions {
        suite.add(format!("layers::convolve::{taps}_of_{channels}"), move |device| check_convolution(device, case));
    }
    // Tokens, the sizes of keys and of values, and the gates of a head.
    let rules = [
        ([1, 128, 128, 1], F32, Plain),
        ([2, 64, 40, 64], F32, Gaps),
        ([37, 128, 128, 1], F32, Plain),
        ([20, 20, 7, 20], F32, Odd),
        ([18, 33, 6, 1], F32, Transposed),
        ([5, 256, 8, 1], Bf16, Plain),
    ];
    for case @ ([tokens, size, ..], ..) in rules {
        suite.add(format!("layers::delta_rule::{tokens}_of_{size}"), move |device| check_rule(device, case));
    }
    suite.add("layers::refusals::recurrent", refusals);
}

fn check_convolution(device: &Device, case: (usize, usize, Option<Activation>, DType, Layout)) -> Outcome {
    let ((taps, channels, activation, dtype, layout), tokens) = (case, 15);
    let x = layout.gaussian(device, &[SEQUENCES, taps - 1 + tokens, channels], dtype, 1)?;
    let weights = layout.gaussian(device, &[taps, channels], F32, 2)?;
    let y = layout.output(device, &[SEQUENCES, tokens, channels], F32)?;
    convolve_into(&x, &weights, activation, &y.tensor)?;
    let (values, factors) = (x.to_f32()?, weights.to_f32()?);
    let windows =
        values.chunks((taps - 1 + tokens) * channels).flat_map(|own| own.windows(taps * channels).step_by(channels));
    y.judge(&Vec::from_iter(windows.flat_map(|rows| reference::convolve(rows, &factors, channels, activation))), case)
}

fn check_rule(device: &Device, case: ([usize; 4], DType, Layout)) -> Outcome {
    let ([tokens, size, values, gates], dtype, layout) = case;
    let made = |shape: &[usize], dtype, seed, change: &dyn Fn(f32) -> f32| -> Outcome<Tensor> {
        let numbers = Vec::from_iter(gaussian(shape.iter().product(), seed).into_iter().map(change));
        Ok(layout.place(device, &numbers, shape, dtype)?.tensor)
    };
    let (keys, held) = ([SEQUENCES, tokens, KEY_HEADS, size], [SEQUENCES, HEADS, values, size]);
    let (q, k) = (made(&keys, dtype, 1, &|x| x)?, made(&keys, dtype, 2, &|x| x / (size as f32).sqrt())?);
    let v = made(&[SEQUENCES, tokens, HEADS, values], dtype, 3, &|x| x)?;
    let gate = made(&[SEQUENCES, tokens, HEADS, gates], F32, 4, &|x| -0.2 * x.abs())?;
    let rate = made(&[SEQUENCES, tokens, HEADS, 1], F32, 5, &|x| x.abs().min(1.0))?;
    let (rule, start) = (DeltaRule { q: &q, k: &k, v: &v, gate: &gate, rate: &rate }, made(&held, F32, 6, &|x| x)?);
    let (y, kept) = (layout.output(device, v.shape(), F32)?, SNAPSHOTS.min(tokens));
    let mut snapshots = layout.output(device, &[&[SNAPSHOTS], &held[..]].concat(), F32)?;
    rule.apply_into(&start, &y.tensor, &snapshots.tensor)?;
    // The others must stay as they were.
    snapshots.tensor = snapshots.tensor.narrow(0, 0..kept)?;

    let gates = gate.broadcast(&[SEQUENCES, tokens, HEADS, size])?;
    let [all_q, all_k, all_v, all_gates, rates] =
        [q.to_f32()?, k.to_f32()?, v.to_f32()?, gates.to_f32()?, rate.to_f32()?];
    let (mut state, mut outputs, mut states) = (widened(&start.to_f32()?), vec![0.0; all_v.len()], Vec::new());
    for token in 0..tokens {
        for (index, state) in state.chunks_mut(values * size).enumerate() {
            let (at, head) = (index / HEADS * tokens + token, index % HEADS);
            let (key, own) = (at * KEY_HEADS + head % KEY_HEADS, at * HEADS + head);
            let rows = [
                &all_q[key * size..][..size],
                &all_k[key * size..][..size],
                &all_v[own * values..][..values],
                &all_gates[own * size..][..size],
            ];
            outputs[own * values..][..values].copy_from_slice(&reference::delta_rule(state, rows, rates[own]));
        }
        states.push(state.clone());
    }
    y.judge(&outputs, case)?;
    snapshots.judge(&Vec::from_iter(states.into_iter().rev().take(kept).flatten()), case)?;

    // One token at a time, in place.
    let state = cast(&start, F32)?;
    for token in 0..tokens {
        let [q, k, v, gate, rate] = [&q, &k, &v, &gate, &rate].map(|all| all.narrow(1, token..token + 1));
        DeltaRule { q: &q?, k: &k?, v: &v?, gate: &gate?, rate: &rate? }.apply(&state)?;
    }
    assert_same_bits(&state.to_f32()?, &snapshots.tensor.narrow(0, 0..1)?.to_f32()?, "token by token");
    Ok(())
}

fn refusals(device: &Device) -> Outcome {
    let zeros = |shape: &[usize]| Tensor::zeros(device, shape, F32);
    assert_refused(convolve(&zeros(&[2, 8])?, &zeros(&[4, 8])?, None), "[3 + tokens, 8]");
    assert_refused(convolve(&zeros(&[5, 8])?, &zeros(&[8])?, None), "[taps, channels]");
    let (k, v, one, state) = (zeros(&[1, 3, 2, 8])?, zeros(&[1, 3, 4, 8])?, zeros(&[1])?, zeros(&[1, 4, 8, 8])?);
    let rule = DeltaRule { q: &k, k: &k, v: &v, gate: &one, rate: &one };
    assert_refused(rule.apply(&zeros(&[1, 4, 8, 9])?), "the state is [1, 4, 8, 9]");
    assert_refused(DeltaRule { v: &zeros(&[1, 3, 3, 8])?, ..rule }.apply(&state), "a divisor of 3");
    assert_refused(DeltaRule { rate: &v, ..rule }.apply(&state), "the rate is [1, 3, 4, 8]");
    assert_refused(DeltaRule { k: &zeros(&[1, 3, 2, 257])?, ..rule }.apply(&state), "1 to 256 values");
    assert_refused(rule.apply_into(&state, &v, &zeros(&[1, 1, 4, 8, 8])?), "overlaps v");
    Ok(())
}
