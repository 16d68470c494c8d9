//! RoPE, with the settings of real models.

use super::Layout::{self, Gaps, Odd, Plain};
use crate::case::assert_same_bits;
use crate::{Outcome, Suite};
use kukri::DType::{Bf16, F16, F32};
use kukri::layer::{Pairing, Rope, RopeOptions, Sections, Yarn};
use kukri::ops::layer::reference;
use kukri::{DType, Device, Indices, Tensor};

/// 15,962 is where angles in bf16 went wrong in another library. The negative one is a context's shift.
const POSITIONS: [i32; 8] = [0, 1, 77, 15_962, 131_071, 1_048_575, 10_000_019, -4096];

#[derive(Clone, Copy, Debug)]
struct Case {
    options: RopeOptions,
    /// The batch, the heads and their size.
    shape: [usize; 3],
    dtype: DType,
    layout: Layout,
    has_factors: bool,
}

pub fn register(suite: &mut Suite) {
    let adjacent = RopeOptions { base: 500_000.0, ..RopeOptions::default() };
    let neox = RopeOptions { pairing: Pairing::Neox, base: 1e6, ..adjacent };
    let yarn = RopeOptions { base: 150_000.0, frequency_scale: 1.0 / 32.0, yarn: Some(Yarn::new(4096)), ..neox };
    let partly = Some(Yarn { extrapolation: 0.7, beta_fast: 2.0, beta_slow: 2.0, ..Yarn::new(512) });
    let sections = |pairs, interleaved| RopeOptions { sections: Some(Sections { pairs, interleaved }), ..neox };
    let case = |options, size, dtype| Case { options, shape: [2, 3, size], dtype, layout: Plain, has_factors: false };
    let cases = [
        ("llama3", Case { has_factors: true, ..case(adjacent, 128, F32) }),
        ("adjacent_bf16", case(adjacent, 128, Bf16)),
        ("qwen3", Case { layout: Gaps, ..case(neox, 128, F32) }),
        ("neox_f16", Case { has_factors: true, ..case(RopeOptions { frequency_scale: 0.3, ..neox }, 96, F16) }),
        ("gpt_oss", case(yarn, 64, F32)),
        ("steep_yarn", case(RopeOptions { yarn: partly, magnitude: 1.4, ..yarn }, 64, F32)),
        ("qwen2_vl", case(sections([16, 24, 20, 4], false), 128, F32)),
        ("qwen3_5", case(RopeOptions { rotated: Some(64), ..sections([11, 11, 9, 1], true) }, 256, F32)),
        ("repeated_sections", case(sections([2, 0, 3, 1], false), 64, Bf16)),
        ("offset", case(RopeOptions { rotated: Some(32), offset: 16, ..adjacent }, 80, F16)),
        ("odd_adjacent", Case { layout: Odd, ..case(RopeOptions { offset: 4, ..adjacent }, 22, F16) }),
        (
            "odd_neox",
            Case { has_factors: true, ..case(RopeOptions { rotated: Some(18), offset: 2, ..neox }, 26, Bf16) },
        ),
        ("long_heads", case(neox, 2048, F32)),
        ("a_million_neox", Case { shape: [150, 7, 128], ..case(neox, 128, Bf16) }),
        ("a_million_adjacent", Case { shape: [150, 7, 128], has_factors: true, ..case(adjacent, 128, F32) }),
    ];
    for (name, case) in cases {
        suite.add(format!("layers::rope::{name}"), move |device| check(device, case));
    }
}

/// Against the reference, and then one token alone and in place.
fn check(device: &Device, case: Case) -> Outcome {
    let (Case { options, shape: [batch, heads, size], dtype, layout, .. }, tokens) = (case, POSITIONS.len());
    let shape = [batch, tokens, heads, size];
    let (x, y) = (layout.gaussian(device, &shape, dtype, 0)?, layout.output(device, &shape, dtype)?);
    let position =
        |token: usize| -> [i32; 4] { std::array::from_fn(|coordinate| POSITIONS[(token + 3 * coordinate) % tokens]) };
    let coordinates: Vec<i32> = (0..4 * tokens).map(|index| position(index % tokens)[index / tokens]).collect();
    let positions = match options.sections {
        Some(_) => Indices::new(device, &coordinates, &[4, tokens])?,
        None => Indices::new(device, &POSITIONS, &[tokens])?,
    };
    let factors: Vec<f32> = (0..size / 2).map(|pair| 1.0 + 0.113 * pair as f32).collect();
    let factor_tensor = Tensor::from_f32(device, &factors, &[size / 2], F32)?;
    let apply = |positions: &Indices, x: &Tensor, y: &Tensor| {
        let rope = Rope::new(positions, options);
        if case.has_factors { rope.factors(&factor_tensor) } else { rope }.apply_into(x, y)
    };
    apply(&positions, &x, &y.tensor)?;
    let factors = case.has_factors.then_some(&factors[..]);
    let truth = |(row, x): (usize, &[f32])| reference::rope(&options, x, position(row / heads % tokens), factors);
    let expected: Vec<f64> = x.to_f32()?.chunks(size).enumerate().flat_map(truth).collect();
    y.judge(&expected, case)?;

    let token = |x: &Tensor| x.narrow(0, 0..1)?.narrow(1, 4..5);
    let alone = token(&x)?;
    apply(&positions.narrow(positions.shape().len() - 1, 4..5)?, &alone, &alone)?;
    assert_same_bits(&alone.to_f32()?, &token(&y.tensor)?.to_f32()?, "alone");
    Ok(())
}
