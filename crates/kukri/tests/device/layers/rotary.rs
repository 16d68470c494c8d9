//! A graph makes one step of the norms, RoPE and cache writes of a layer, with the bits that they have apart.

use super::Layout::{self, Gaps, Odd, Plain};
use crate::case::{assert_same_bits, gaussian};
use crate::{Outcome, Suite};
use kukri::DType::{Bf16, F16, F32};
use kukri::layer::{Norm, Pairing, Rope, RopeOptions, Sections, Yarn, copy, scatter, scatter_blocks};
use kukri::{Blocks, DType, Device, DeviceId, Format, Graph, Indices, Tensor};

#[derive(Clone, Copy)]
struct Case {
    tokens: usize,
    /// Of Q, and of K and V.
    heads: [usize; 2],
    size: usize,
    dtype: DType,
    layout: Layout,
    /// The type of the norms' weights.
    norm: Option<DType>,
    rope: RopeOptions,
    has_factors: bool,
    caches: [Format; 2],
    /// Whether a slot of the cache is one row of all the heads, as in llama.cpp.
    has_wide_slots: bool,
    steps: usize,
}

pub fn register(suite: &mut Suite) {
    let (adjacent, caches) = (RopeOptions::default(), [Format::Dense(F16); 2]);
    let rope = RopeOptions { pairing: Pairing::Neox, base: 1e6, ..adjacent };
    let qwen = Case {
        tokens: 5,
        heads: [6, 2],
        size: 128,
        dtype: F32,
        layout: Plain,
        norm: Some(F32),
        rope,
        has_factors: false,
        caches,
        has_wide_slots: false,
        steps: 1,
    };
    let llama = Case { norm: None, rope: adjacent, has_factors: true, ..qwen };
    let sections = Some(Sections { pairs: [11, 11, 10, 0], interleaved: true });
    let partial = RopeOptions { rotated: Some(64), sections, frequency_scale: 0.25, yarn: Some(Yarn::new(64)), ..rope };
    let cases = [
        ("qwen", qwen),
        ("llama", llama),
        ("one_token", Case { tokens: 1, ..qwen }),
        (
            "halves",
            Case { dtype: Bf16, norm: Some(Bf16), layout: Gaps, caches: [Bf16, F32].map(Format::Dense), ..qwen },
        ),
        ("odd_strides", Case { dtype: F16, layout: Odd, size: 80, ..qwen }),
        ("partial", Case { size: 256, rope: partial, ..qwen }),
        ("wide_slots", Case { has_wide_slots: true, size: 64, ..llama }),
        ("q8_0_and_q4_0", Case { caches: [Format::Q8_0, Format::Q4_0], ..qwen }),
        (
            "iq4_nl_and_q5_1",
            Case { caches: [Format::IQ4_NL, Format::Q5_1], dtype: F16, size: 96, has_wide_slots: true, ..llama },
        ),
        ("prompt", Case { tokens: 1700, heads: [7, 5], ..qwen }),
        ("prompt_into_blocks", Case { tokens: 1700, heads: [5, 5], caches: [Format::Q8_0; 2], steps: 3, ..llama }),
    ];
    for (name, case) in cases {
        suite.add(format!("layers::rotary::{name}"), move |gpu| check(gpu, case));
    }
    suite.add("layers::rotary::nothing_moves_past_a_write", nothing_moves_past_a_write);
}

enum Cache {
    Dense(Tensor),
    Quantized(Blocks),
}

impl Cache {
    fn new(gpu: &Device, format: Format, case: Case) -> Outcome<Cache> {
        let (heads, slots) = (case.heads[1], case.tokens + 3);
        let shape = if case.has_wide_slots { vec![slots, heads * case.size] } else { vec![heads, slots, case.size] };
        Ok(match format {
            Format::Dense(dtype) => Cache::Dense(Tensor::zeros(gpu, &shape, dtype)?),
            _ => Cache::Quantized(Blocks::zeros(gpu, format, &shape)?),
        })
    }

    fn write(&self, x: &Tensor, slots: &Indices, case: Case) -> kukri::Result<()> {
        let rows = match case.has_wide_slots {
            true => x.as_strided(&[case.tokens, case.heads[1] * case.size], &[x.strides()[0], 1], 0)?,
            false => x.transpose(0, 1)?,
        };
        match self {
            Cache::Dense(table) => scatter(&rows, slots, table),
            Cache::Quantized(blocks) => scatter_blocks(&rows, slots, blocks),
        }
    }

    fn values(&self) -> Outcome<Vec<f32>> {
        Ok(match self {
            Cache::Dense(table) => table.to_f32()?,
            Cache::Quantized(blocks) => blocks.as_weight().to_matrix()?.dequantize(),
        })
    }
}

fn check(gpu: &Device, case: Case) -> Outcome {
    let Case { tokens, heads: [query_heads, heads], size, dtype, layout, .. } = case;
    let input = |heads, seed| layout.gaussian(gpu, &[tokens, heads, size], dtype, seed);
    let (q, k, v) = (input(query_heads, 0)?, input(heads, 1)?, input(heads, 2)?);
    let weight = |seed| case.norm.map(|dtype| layout.gaussian(gpu, &[size], dtype, seed)).transpose();
    let (q_weight, k_weight) = (weight(3)?, weight(4)?);
    let factors: Vec<f32> = gaussian(size / 2, 5).into_iter().map(|normal| 1.0 + normal.abs()).collect();
    let factors = case.has_factors.then(|| Tensor::from_f32(gpu, &factors, &[size / 2], F32)).transpose()?;
    let shape = if case.rope.sections.is_some() { vec![4, tokens] } else { vec![tokens] };
    let positions = Vec::from_iter((0..shape.iter().product::<usize>() as i32).map(|index| 15_962 + 7 * index));
    let positions = Indices::new(gpu, &positions, &shape)?;
    // In reverse, and with one that is out of range.
    let slots = Vec::from_iter((0..tokens as i32).map(|token| if token == 2 { -1 } else { tokens as i32 - token }));
    let slots = Indices::new(gpu, &slots, &[tokens])?;

    let layer = |[keys, values]: &[Cache; 2]| {
        let rope = factors.iter().fold(Rope::new(&positions, case.rope), Rope::factors);
        let turn = |x: &Tensor, weight: &Option<Tensor>| {
            rope.apply(&weight.iter().try_fold(x.clone(), |x, weight| Norm::rms(1e-6).weight(weight).apply(&x))?)
        };
        let (q, k) = (turn(&q, &q_weight)?, turn(&k, &k_weight)?);
        keys.write(&k, &slots, case)?;
        values.write(&v, &slots, case).map(|()| q)
    };
    let caches = || Outcome::Ok([Cache::new(gpu, case.caches[0], case)?, Cache::new(gpu, case.caches[1], case)?]);
    let (fused, apart) = (caches()?, caches()?);
    let (graph, queries) = Graph::record(gpu, || layer(&fused))?;
    // The CPU keeps apart the steps that round to 16 bits in between, and narrow planes leave the norms out.
    let has_narrow_planes = gpu.portable_settings().is_ok_and(|(gpu, _)| gpu.least_plane < 32);
    if (dtype == F32 || gpu.id() != DeviceId::Cpu) && !has_narrow_planes {
        assert_eq!(graph.step_count(), case.steps);
    }
    graph.run()?;
    assert_same_bits(&queries.to_f32()?, &layer(&apart)?.to_f32()?, "the queries");
    for (name, (fused, apart)) in ["the keys", "the values"].into_iter().zip(fused.iter().zip(&apart)) {
        assert!(apart.values()?.iter().any(|&value| value != 0.0));
        assert_same_bits(&fused.values()?, &apart.values()?, name);
    }
    Ok(())
}

fn nothing_moves_past_a_write(gpu: &Device) -> Outcome {
    let (positions, other) = (Indices::new(gpu, &[3, 1], &[2])?, Plain.gaussian(gpu, &[2, 2, 128], F32, 0)?);
    let rope = Rope::new(&positions, RopeOptions::default());
    let work = |x: &Tensor| {
        let (normed, early) = (Norm::rms(1e-6).apply(x)?, rope.apply(x)?);
        copy(&other, x)?;
        let (late, again) = (rope.apply(&normed)?, rope.apply(&early)?);
        rope.apply_into(x, x)?;
        Ok([rope.apply(x)?, rope.apply(&late)?, again])
    };
    let (x, same) = (Plain.gaussian(gpu, other.shape(), F32, 1)?, Plain.gaussian(gpu, other.shape(), F32, 1)?);
    let (graph, results) = Graph::record(gpu, || work(&x))?;
    graph.run()?;
    for (index, (actual, expected)) in results.iter().zip(work(&same)?).enumerate() {
        assert_same_bits(&actual.to_f32()?, &expected.to_f32()?, index);
    }
    Ok(())
}
