//! What only CUDA has: graphs, dependent launches, rounds of staging, and a choice of plans.

use crate::case::{Case, FEW_AND_MANY, INT4, all, assert_refused, assert_same_bits, gaussian_tensor, nan_tensor};
use crate::{Outcome, Suite, on_cuda};
use kukri::DType::{Bf16, F32};
use kukri::cuda::kernels::linear::{Call, Plan, Problem};
use kukri::cuda::kernels::packed::Layout;
use kukri::{Device, Format, Linear, Matrix, Tensor, Weight, linear};
use rand::{SeedableRng, rngs::SmallRng, seq::SliceRandom};
use rayon::prelude::*;

pub fn register(suite: &mut Suite) {
    for m in FEW_AND_MANY {
        for case in direct_and_staged(m) {
            suite.add_where(on_cuda, format!("graphs::replay_{}_m{m}", case.x), move |gpu| replay(gpu, case));
        }
    }
    suite.add_where(on_cuda, "graphs::dropped_operands", dropped_operands);
    suite.add_where(on_cuda, "graphs::host_waits", host_waits);
    for case in [1, 16, 100, 777].into_iter().flat_map(direct_and_staged) {
        suite.add_where(on_cuda, format!("chains::{}_m{}", case.x, case.m), move |gpu| chain(gpu, case));
    }
    suite.add_where(on_cuda, "staging::several_rounds", several_rounds);
    for case in [Case::new(INT4, 19).shape(1003, 2944), Case::new(Format::Q4_K, 333).dtype(F32).shape(1210, 2304)] {
        suite.add_where(on_cuda, format!("plans::{}_m{}", case.format, case.m), move |gpu| candidates(gpu, case));
    }
    suite.add_where(on_cuda, "errors::missing_index", missing_index);
}

/// A product that reads its activations where they are, and one that stages them in scratch.
pub fn direct_and_staged(m: usize) -> [Case; 2] {
    [Case::new(INT4, m), Case::new(Format::Q4_0, m).dtype(F32)]
}

fn problem(case: Case) -> Problem {
    let [m, n, k] = [case.m, case.n, case.k].map(|extent| extent as u32);
    Problem {
        layout: Layout::new(case.format),
        even_scales: true,
        x: case.x,
        m,
        n,
        k,
        precision: case.precision,
        gated: false,
        among_others: false,
    }
}

fn replay(gpu: &Device, case: Case) -> Outcome {
    let (weight, x) = (Weight::new(gpu, &case.matrix()?)?, case.activations(gpu)?);
    let y = nan_tensor(gpu, &[case.m, case.n], case.y)?;
    let recording = gpu.record(|| Linear::new(&weight).apply_into(&x, &y))?;
    assert!(y.to_f32()?.iter().all(|value| value.is_nan()), "recording ran the product");

    // Only a product writes to a tensor that exists.
    let square = Weight::new(gpu, &case.shape(case.k, case.k).matrix()?)?;
    let refill = |source: Tensor| Linear::new(&square).apply_into(&source, &x);
    for seed in 10..13 {
        refill(nan_tensor(gpu, x.shape(), case.x)?)?;
        recording.replay()?;
        refill(gaussian_tensor(gpu, x.shape(), case.x, seed)?)?;
        recording.replay()?;
        let replayed = y.to_f32()?;
        assert!(replayed.iter().all(|value| value.is_finite()), "NaNs outlived their replay");
        assert_same_bits(&replayed, &linear(&x, &weight)?.to_f32()?, format_args!("input {seed}"));
    }
    Ok(())
}

fn dropped_operands(gpu: &Device) -> Outcome {
    let case = Case::new(INT4, FEW_AND_MANY[0]).dtype(F32).shape(768, 768);
    let y = nan_tensor(gpu, &[case.m, case.n], case.y)?;
    let (recording, eager) = {
        let (weight, x) = (Weight::new(gpu, &case.matrix()?)?, case.activations(gpu)?);
        let (bias, residual) = (gaussian_tensor(gpu, &[case.n], F32, 3)?, gaussian_tensor(gpu, y.shape(), F32, 4)?);
        let second = case.linear(&weight, Some(&bias), Some(&residual));
        let eager = second.apply(&linear(&x, &weight)?)?.to_f32()?;
        (gpu.record(|| second.apply_into(&linear(&x, &weight)?, &y))?, eager)
    };
    // These would take over whatever memory had returned to the pool.
    let shapes = [[1, case.n], [case.m, case.n], [case.n / 8, case.k]];
    let squatters = shapes.repeat(16).iter().map(|shape| nan_tensor(gpu, shape, F32)).collect::<Outcome<Vec<_>>>()?;
    recording.replay()?;
    assert_same_bits(&y.to_f32()?, &eager, "the replay");
    for squatter in squatters {
        assert!(squatter.to_f32()?.iter().all(|value| value.is_nan()), "the replay wrote to another tensor");
    }
    Ok(())
}

fn host_waits(gpu: &Device) -> Outcome {
    let case = Case::new(INT4, FEW_AND_MANY[0]);
    let (matrix, x) = (case.matrix()?, case.activations(gpu)?);
    let refused = |action: &str, work: &dyn Fn() -> kukri::Result<()>| {
        assert_refused(gpu.record(work).map(drop), &format!("{action} cannot be part of a recording"));
    };
    refused("copying from the GPU", &|| x.to_f32().map(drop));
    refused("copying to the GPU", &|| Tensor::from_f32(gpu, &[0.0], &[1], Bf16).map(drop));
    refused("loading weights", &|| Weight::new(gpu, &matrix).map(drop));
    refused("waiting for the GPU", &|| gpu.synchronize());
    refused("another recording", &|| gpu.record(|| Ok(())).map(drop));
    case.check(gpu)
}

/// Each product reads what the one before wrote, and overwrites what that one read.
fn chain(gpu: &Device, case: Case) -> Outcome {
    const LAYERS: usize = 24;
    const REPEATS: usize = 8;
    let (narrow, wide) = (1024, 2048);
    let weight = |n, k| -> Outcome<Weight> { Ok(Weight::new(gpu, &Matrix::random(case.format, n, k, n as u64)?)?) };
    let (up, down) = (weight(wide, narrow)?, weight(narrow, wide)?);
    let run = |device: &Device, recorded: bool| -> Outcome<Vec<f32>> {
        let state = gaussian_tensor(device, &[case.m, narrow], case.x, 2)?;
        let hidden = nan_tensor(device, &[case.m, wide], case.x)?;
        let layers = || {
            (0..LAYERS).try_for_each(|_| {
                Linear::new(&up).apply_into(&state, &hidden)?;
                Linear::new(&down).residual(&state).apply_into(&hidden, &state)
            })
        };
        // In a graph the products follow each other more closely than the host can queue them.
        if recorded { device.record(layers)?.replay() } else { layers() }?;
        Ok(state.to_f32()?)
    };
    let plain = run(&gpu.with_plain_launches(), false)?;
    assert!(plain.iter().all(|value| value.is_finite()), "the chain overflowed");
    for repeat in 0..REPEATS {
        assert_same_bits(&run(gpu, false)?, &plain, format_args!("eager, repeat {repeat}"));
        assert_same_bits(&run(gpu, true)?, &plain, format_args!("recorded, repeat {repeat}"));
    }
    Ok(())
}

/// Two whole rounds and a few tokens more.
fn several_rounds(gpu: &Device) -> Outcome {
    // Tokens overlap, so that a gigabyte of distinct ones takes almost no memory.
    const TOKEN_STRIDE: usize = 4;
    const WINDOW: usize = 10;
    let case = Case::new(Format::Q4_K, 1 << 20).dtype(F32).shape(72, 16_384);
    let round = Call::plain(&problem(case), case.y).problem().m as usize;
    assert!(round < case.m, "{round} tokens are staged at once");
    let case = Case { m: 2 * round + WINDOW / 2, ..case };

    let values = gaussian_tensor(gpu, &[case.m * TOKEN_STRIDE + case.k], F32, 2)?;
    let x = values.as_strided(&[case.m, case.k], &[TOKEN_STRIDE, 1], 0)?;
    let (matrix, residual) = (case.matrix()?, gaussian_tensor(gpu, &[case.m, case.n], F32, 4)?);
    let y = nan_tensor(gpu, residual.shape(), F32)?;
    case.linear(&Weight::new(gpu, &matrix)?, None, Some(&residual)).apply_into(&x, &y)?;
    assert!(y.to_f32()?.iter().all(|value| value.is_finite()), "a token was not written");

    // The first tokens, and those on both sides of each seam.
    all([0, round - WINDOW / 2, case.m - WINDOW].map(|first| {
        let window = |tensor: &Tensor| tensor.narrow(0, first..first + WINDOW);
        let reference = case.reference(&matrix, &window(&x)?, None, Some(&window(&residual)?))?;
        case.judge(gpu, &reference, &window(&y)?.to_f32()?)
    }))
}

/// Any candidate may be the planner's choice on another GPU.
fn candidates(gpu: &Device, case: Case) -> Outcome {
    const SAMPLE: usize = 24;
    let mut plans = problem(case).candidates(&gpu.gpu()?);
    assert!(plans.len() > 1, "there is no choice for {case:?}");
    plans.shuffle(&mut SmallRng::seed_from_u64(0));
    plans.truncate(SAMPLE);

    let (matrix, x) = (case.matrix()?, case.activations(gpu)?);
    let (weight, reference) = (Weight::new(gpu, &matrix)?, case.reference(&matrix, &x, None, None)?);
    let check = |plan: &Plan| -> Outcome {
        let y = nan_tensor(gpu, &[case.m, case.n], case.y)?;
        // SAFETY: the plan is a candidate for this product.
        unsafe { Linear::new(&weight).apply_with_plan(&x, &y, plan)? };
        case.judge(gpu, &reference, &y.to_f32()?)
    };
    let named = |plan| check(plan).map_err(|error| format!("{plan:?}: {error}").into());
    all(plans.par_iter().map(named).collect::<Vec<_>>())
}

fn missing_index(_: &Device) -> Outcome {
    let count = Device::list()?.len() - 1;
    for index in [count, usize::MAX] {
        assert_refused(Device::cuda(index), &format!("there is no cuda:{index}, as the driver sees {count} GPUs"));
    }
    Ok(())
}
