//! Mixtures of experts: each token meets the matrices that its ids name.

use crate::blocks::Spacing;
use crate::case::{Case, FEW_AND_MANY, all, assert_same_bits, gaussian_tensor, label, nan_tensor};
use crate::determinism::DRAFT;
use crate::formats::shuffled;
use crate::stack::{KINDS, Rows, Stack};
use crate::{Outcome, Suite, on_cuda, on_portable};
use kukri::DType::{Bf16, F32};
use kukri::{Activation, Device, Indices, Linear, Precision, Tensor, Weight, moe_linear};
use rand::{RngExt, SeedableRng, rngs::SmallRng};

const EXPERTS: usize = 6;
const USED: usize = 3;

pub fn register(suite: &mut Suite) {
    let small = |format, m| Case::new(format, m).dtype(F32).shape(75, 512);
    for format in KINDS {
        for m in [1, FEW_AND_MANY[0], FEW_AND_MANY[1]] {
            suite.add(format!("experts::{}::m{m}", label(format)), move |device| random(device, small(format, m)));
        }
        let case = small(format, DRAFT).shape(75, 2048);
        suite.add_where(
            |it| !on_portable(it),
            format!("experts::{}::alone_and_among_16", label(format)),
            move |device| alone_and_among(device, case),
        );
    }
    for m in FEW_AND_MANY {
        let case = small(KINDS[0], m);
        let mut add = |name: &str, test: fn(&Device, Case) -> Outcome| {
            suite.add(format!("experts::{name}_m{m}"), move |device| test(device, case));
        };
        add("bf16", |device, case| random(device, case.dtype(Bf16)));
        add("exact", |device, case| hard_ids(device, Case { precision: Precision::Exact, ..case }));
        add("hard_ids", hard_ids);
        add("bias", |device, case| {
            hard_ids(device, Case { bias: Some(F32), activation: Some(Activation::Silu), ..case })
        });
        add("inputs_for_each_choice", inputs_for_each_choice);
        add("strided", strided);
        add("idle_expert", idle_expert);
        add("raw", raw);
        add("act_order", act_order);
        suite.add_where(on_cuda, format!("experts::replay_m{m}"), move |gpu| replay(gpu, case));
    }
    suite.add("experts::8192_tokens_with_8_each", move |device| {
        let mixture = Mixture::new(device, small(KINDS[0], 8192).shape(64, 256), 12)?;
        mixture.check(&mixture.stack.case.activations(device)?, &random_ids(8192 * 8, 12, 0))
    });
    suite.add("experts::no_tokens", move |device| no_tokens(device, small(KINDS[0], 0)));
}

struct Mixture {
    stack: Stack,
    weight: Weight,
    bias: Option<Tensor>,
}

impl Mixture {
    fn new(device: &Device, case: Case, experts: usize) -> Outcome<Mixture> {
        Mixture::of(device, Stack::new(case, experts)?)
    }

    fn of(device: &Device, stack: Stack) -> Outcome<Mixture> {
        let (n, experts) = (stack.case.n, stack.matrix.rows() / stack.case.n);
        let bias = stack.case.bias.map(|dtype| gaussian_tensor(device, &[experts, n], dtype, 3)).transpose()?;
        Ok(Mixture { weight: Weight::stacked(device, &stack.matrix, &[experts])?, stack, bias })
    }

    fn linear<'a>(&'a self, ids: &'a Indices) -> Linear<'a> {
        self.stack.case.linear(&self.weight, self.bias.as_ref(), None).experts(ids)
    }

    fn check(&self, x: &Tensor, ids: &[i32]) -> Outcome {
        let Case { m, n, y, .. } = self.stack.case;
        let (device, used) = (x.device(), ids.len() / m);
        let y = nan_tensor(device, &[m, used, n], y)?;
        self.linear(&Indices::new(device, ids, &[m, used])?).apply_into(x, &y)?;
        self.judge(x, ids, &y)
    }

    fn judge(&self, x: &Tensor, ids: &[i32], y: &Tensor) -> Outcome {
        let (k, values) = (self.stack.case.k, x.to_f32()?);
        let values: Vec<f32> = values.chunks(k).flat_map(|row| row.repeat(ids.len() * k / values.len())).collect();
        let bias = self.bias.as_ref().map(Tensor::to_f32).transpose()?;
        let route = |row: usize| usize::try_from(ids[row]).ok().filter(|&id| id < self.weight.stack()[0]);
        self.stack.judge(x.device(), Rows { x: &values, bias: bias.as_deref(), residual: None }, y, route)
    }
}

/// A token may name an expert twice.
fn random_ids(len: usize, experts: usize, seed: u64) -> Vec<i32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(0..experts as i32)).collect()
}

fn random(device: &Device, case: Case) -> Outcome {
    Mixture::new(device, case, EXPERTS)?.check(&case.activations(device)?, &random_ids(case.m * USED, EXPERTS, 0))
}

/// Ids that name no expert give zeros, even where there is a bias.
fn hard_ids(device: &Device, case: Case) -> Outcome {
    let (mixture, x, past) = (Mixture::new(device, case, EXPERTS)?, case.activations(device)?, EXPERTS as i32);
    let patterns: [&[i32]; 4] = [&[2, -1, 5, past, 0, i32::MAX, i32::MIN, 1 << 16], &[-1], &[4], &[1, 3, 1]];
    all(patterns.map(|pattern| {
        let ids: Vec<i32> = pattern.iter().copied().cycle().take(case.m * USED).collect();
        mixture.check(&x, &ids).map_err(|error| format!("ids {pattern:?}: {error}").into())
    }))
}

fn inputs_for_each_choice(device: &Device, case: Case) -> Outcome {
    let (mixture, ids) = (Mixture::new(device, case, EXPERTS)?, random_ids(case.m * USED, EXPERTS, 0));
    all([USED, 1].map(|inputs| mixture.check(&gaussian_tensor(device, &[case.m, inputs, case.k], case.x, 2)?, &ids)))
}

/// The ids are part of each token's ranking, as a router leaves them, and the choices of `x` and `y` lie outermost.
fn strided(device: &Device, case: Case) -> Outcome {
    let (Case { m, n, k, .. }, mixture) = (case, Mixture::new(device, case, EXPERTS)?);
    let ranking = random_ids((m + 1) * EXPERTS, EXPERTS, 0);
    let ids = Indices::new(device, &ranking, &[m + 1, EXPERTS])?.narrow(0, 1..m + 1)?.narrow(1, 2..2 + USED)?;
    let x = gaussian_tensor(device, &[USED, m, k], case.x, 2)?.transpose(0, 1)?;
    let y = nan_tensor(device, &[USED, m, n], case.y)?.transpose(0, 1)?;
    mixture.linear(&ids).apply_into(&x, &y)?;
    let chosen: Vec<i32> = ranking.chunks(EXPERTS).skip(1).flat_map(|row| &row[2..2 + USED]).copied().collect();
    mixture.judge(&x, &chosen, &y)
}

/// The experts that no token names, among them the first and the last, hold NaNs.
fn idle_expert(device: &Device, case: Case) -> Outcome {
    let matrix = Stack::new(case, EXPERTS)?.matrix;
    let mut bytes = matrix.bytes().to_vec();
    for expert in [0, 2, EXPERTS - 1] {
        bytes[expert * case.n * matrix.row_bytes()..][..case.n * matrix.row_bytes()].fill(0xff);
    }
    let matrix = kukri::Matrix::new(case.format, matrix.rows(), case.k, bytes)?;
    let ids: Vec<i32> = random_ids(case.m * USED, 3, 0).into_iter().map(|id| [1, 3, 4][id as usize]).collect();
    Mixture::of(device, Stack { case, matrix })?.check(&case.activations(device)?, &ids)
}

fn raw(device: &Device, case: Case) -> Outcome {
    let stack = Stack::new(case, EXPERTS)?;
    let weight = Spacing::ODD.place(device, &stack.matrix, &[EXPERTS])?.as_weight().clone();
    Mixture { stack, weight, bias: None }.check(&case.activations(device)?, &random_ids(case.m * USED, EXPERTS + 1, 0))
}

fn act_order(device: &Device, case: Case) -> Outcome {
    let stack = Stack { case, matrix: shuffled(Stack::new(case, EXPERTS)?.matrix)? };
    Mixture::of(device, stack)?.check(&case.activations(device)?, &random_ids(case.m * USED, EXPERTS, 0))
}

fn no_tokens(device: &Device, case: Case) -> Outcome {
    let mixture = Mixture::new(device, case, EXPERTS)?;
    for [tokens, used] in [[0, USED], [2, 0]] {
        let (x, ids) = (Tensor::zeros(device, &[tokens, case.k], F32)?, Indices::new(device, &[], &[tokens, used])?);
        assert_eq!(moe_linear(&x, &mixture.weight, &ids)?.shape(), [tokens, used, case.n]);
    }
    Ok(())
}

fn alone_and_among(device: &Device, case: Case) -> Outcome {
    let (mixture, x) = (Mixture::new(device, case, EXPERTS)?, case.activations(device)?);
    let ids = Indices::new(device, &random_ids(DRAFT * USED, EXPERTS, 0), &[DRAFT, USED])?;
    let product = |tokens: std::ops::Range<usize>| {
        moe_linear(&x.narrow(0, tokens.clone())?, &mixture.weight, &ids.narrow(0, tokens)?)?.to_f32()
    };
    let alone = (0..DRAFT).map(|token| product(token..token + 1)).collect::<Result<Vec<_>, _>>()?.concat();
    for first in [0, 7, 13] {
        let what = format_args!("{} tokens", DRAFT - first);
        assert_same_bits(&product(first..DRAFT)?, &alone[first * USED * case.n..], what);
    }
    Ok(())
}

/// The graph routes anew each time, whatever the last routing left in its scratch.
fn replay(gpu: &Device, case: Case) -> Outcome {
    let (mixture, x, len) = (Mixture::new(gpu, case, EXPERTS)?, case.activations(gpu)?, case.m * USED);
    let ids = Indices::new(gpu, &vec![0; len], &[case.m, USED])?;
    let y = nan_tensor(gpu, &[case.m, USED, case.n], case.y)?;
    let recording = gpu.record(|| mixture.linear(&ids).apply_into(&x, &y))?;
    for chosen in [random_ids(len, EXPERTS, 1), vec![5; len], random_ids(len, EXPERTS + 2, 2), vec![-1; len]] {
        ids.write(&chosen)?;
        recording.replay()?;
        mixture.judge(&x, &chosen, &y)?;
        assert_same_bits(&y.to_f32()?, &mixture.linear(&ids).apply(&x)?.to_f32()?, "the replay");
    }
    Ok(())
}
