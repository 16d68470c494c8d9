//! A result's bits depend on its operands alone: not on the batch, earlier calls or other threads.

use crate::case::{Case, FEW_AND_MANY, FORMATS, INT4, assert_same_bits, gaussian_tensor, label, nan_tensor};
use crate::{Outcome, Suite, on_cuda, on_portable};
use kukri::{DType, Device, Format, Linear, Matrix, Precision, Tensor, Weight, linear};
use rayon::prelude::*;

/// The most tokens that are promised the bits of a token alone.
pub const DRAFT: usize = 16;

pub fn register(suite: &mut Suite) {
    // An f32 output shows a changed order of summation, which rounding to 16 bits would mostly hide.
    let drafts = FORMATS.map(|format| (label(format), Case::new(format, DRAFT).dtype(DType::F32)));
    let exact = Case { precision: Precision::Exact, ..Case::new(Format::Q4_K, DRAFT).dtype(DType::F32) };
    for (name, case) in drafts.into_iter().chain([("bf16".into(), Case::new(INT4, DRAFT)), ("exact".into(), exact)]) {
        suite.add_where(
            |it| !on_portable(it),
            format!("determinism::alone_and_among_16::{name}"),
            move |device| {
                let cases = [(200, 8192), (2051, 576)].map(|(n, k)| case.shape(n, k));
                cases.into_iter().try_for_each(|case| alone_and_among(device, case, &case.matrix()?))
            },
        );
    }
    for m in FEW_AND_MANY {
        let case = Case::new(Format::Q4_K, m).dtype(DType::F32).shape(384, 4096);
        suite.add(format!("determinism::repeated_m{m}"), move |device| repeated(device, case, 10));
    }
    // A race in a pipeline may show only once in hundreds of runs.
    for m in [1, 16, 100, 600] {
        let case = Case::new(Format::Q4_K, m).dtype(DType::F32).shape(1024, 4096);
        suite.add_where(on_cuda, format!("determinism::a_thousand_times_m{m}"), move |gpu| repeated(gpu, case, 1000));
    }
    suite.add("determinism::several_threads", several_threads);
    suite.add("determinism::threads_add_into_one_output", threads_add_into_one_output);
    suite.add("determinism::timed", timed);
}

pub fn alone_and_among(device: &Device, case: Case, matrix: &Matrix) -> Outcome {
    let (weight, x) = (Weight::new(device, matrix)?, case.activations(device)?);
    let product = |tokens| case.linear(&weight, None, None).apply(&x.narrow(0, tokens)?)?.to_f32();
    let alone = (0..DRAFT).map(|token| product(token..token + 1)).collect::<Result<Vec<_>, _>>()?.concat();
    // Batches end at the last token, so that each token meets several places in a tile.
    for first in 0..DRAFT - 1 {
        let what = format!("{} tokens in {case:?}", DRAFT - first);
        assert_same_bits(&product(first..DRAFT)?, &alone[first * case.n..], what);
    }
    Ok(())
}

/// Between the repeats a product of NaNs dirties whatever scratch the device keeps.
fn repeated(device: &Device, case: Case, count: usize) -> Outcome {
    let (weight, x) = (Weight::new(device, &case.matrix()?)?, case.activations(device)?);
    let (first, nans) = (linear(&x, &weight)?.to_f32()?, nan_tensor(device, x.shape(), case.x)?);
    for repeat in 0..count {
        linear(&nans, &weight)?;
        assert_same_bits(&linear(&x, &weight)?.to_f32()?, &first, format_args!("repeat {repeat}"));
    }
    Ok(())
}

/// The callers are rayon's workers, which take up other calls whenever one waits inside rayon.
fn several_threads(device: &Device) -> Outcome {
    let case = Case::new(INT4, 0).shape(256, 2048);
    let matrix = case.matrix()?;
    let shared = Weight::new(device, &matrix)?;
    let call = |index: usize| -> Outcome<Vec<f32>> {
        let weight = if index.is_multiple_of(3) { Weight::new(device, &matrix)? } else { shared.clone() };
        let x = gaussian_tensor(device, &[FEW_AND_MANY[index % 2], case.k], case.x, index as u64)?;
        Ok(linear(&x, &weight)?.to_f32()?)
    };
    let callers = rayon::ThreadPoolBuilder::new().num_threads(8).build()?;
    let together: Vec<_> = callers.install(|| (0..32).into_par_iter().map(call).collect());
    for (index, y) in together.into_iter().enumerate() {
        assert_same_bits(&y?, &call(index)?, format_args!("call {index}"));
    }
    Ok(())
}

/// Calls on one device form a queue, so no update is lost.
fn threads_add_into_one_output(device: &Device) -> Outcome {
    const THREADS: usize = 4;
    const CALLS: usize = 8;
    let case = Case::new(INT4, FEW_AND_MANY[0]).shape(256, 4096);
    let (weight, x) = (Weight::new(device, &case.matrix()?)?, case.activations(device)?);
    let add = |y: &Tensor, calls| (0..calls).try_for_each(|_| Linear::new(&weight).residual(y).apply_into(&x, y));
    let zeros = || Tensor::zeros(device, &[case.m, case.n], case.y);
    let (in_turn, together) = (zeros()?, zeros()?);
    add(&in_turn, THREADS * CALLS)?;
    std::thread::scope(|scope| {
        let threads = [(); THREADS].map(|()| scope.spawn(|| add(&together, CALLS)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("a caller panicked"))
    })?;
    assert_same_bits(&together.to_f32()?, &in_turn.to_f32()?, "the sum");
    Ok(())
}

/// On CUDA this replays a graph.
fn timed(device: &Device) -> Outcome {
    let case = Case::new(Format::Q4_K, FEW_AND_MANY[0]).dtype(DType::F32).shape(256, 4096);
    let (weight, x) = (Weight::new(device, &case.matrix()?)?, case.activations(device)?);
    let (eager, y) = (linear(&x, &weight)?, nan_tensor(device, &[case.m, case.n], case.y)?);
    let times = device.time(3, || Linear::new(&weight).apply_into(&x, &y))?;
    assert!(times.len() == 3 && times.iter().all(|time| !time.is_zero()), "{times:?}");
    assert_same_bits(&y.to_f32()?, &eager.to_f32()?, "the timed product");
    Ok(())
}
