//! The same bits on repeats, for a token alone and among 16, and from a recorded graph.

use super::case::{Case, FEW_AND_MANY};
use super::mask::Pattern;
use super::operands::Operands;
use crate::case::assert_same_bits;
use crate::determinism::DRAFT;
use crate::{Outcome, Suite, on_cuda, on_portable};
use kukri::layer::argmax_into;
use kukri::{Alibi, DType, Device, Format, Indices, Tensor};
use std::ops::Range;

/// How a shorter draft leaves out the keys of the tokens after it.
#[derive(Clone, Copy, Debug)]
enum Cut {
    Prefix,
    Lengths,
    Mask,
}

pub fn register(suite: &mut Suite) {
    let split = |queries| Case::new(queries).heads(2, 1).keys(2100).causal();
    for (name, case) in
        [("repeats", Case::new(FEW_AND_MANY[1]).causal()), ("repeats", split(3)), ("repeats", split(20))]
    {
        suite.add(format!("attention::determinism::{name}_q{}", case.queries), move |device| repeats(device, case, 2));
        let name = format!("attention::determinism::a_thousand_times_q{}", case.queries);
        suite.add_where(on_cuda, name, move |gpu| repeats(gpu, case, 1000));
    }

    // The draft straddles the end of a tile of any size.
    let draft = Case::new(DRAFT).heads(4, 1).keys(520);
    let cases =
        [("f16", draft), ("f32_on_f16", draft.cache(Format::Dense(DType::F16))), ("q8_0", draft.cache(Format::Q8_0))];
    let with_cuts = cases.into_iter().flat_map(|case| [Cut::Prefix, Cut::Lengths, Cut::Mask].map(|cut| (case, cut)));
    let others = [
        ("f32", draft.dtype(DType::F32)),
        ("window_and_sinks", draft.dtype(DType::F16).window(135).sinks()),
        ("alibi", draft.alibi(Alibi::Distance(8.0))),
        // Here a few rows meet in a cluster, or take fewer warps, and many do not.
        ("four_caches", draft.cache(Format::Dense(DType::F16)).heads(16, 4)),
        ("eight_caches", draft.cache(Format::Dense(DType::F16)).heads(32, 8)),
        ("eight_caches_of_q4_0", draft.cache(Format::Q4_0).heads(32, 8)),
        ("first_tokens", draft.keys(DRAFT)),
        ("long_in_eight_caches", draft.cache(Format::Dense(DType::F16)).heads(32, 8).keys(6408)),
        ("long", draft.cache(Format::Dense(DType::F16)).keys(4104)),
    ];
    for ((name, case), cut) in with_cuts.chain(others.map(|case| (case, Cut::Prefix))) {
        let group = if case.keys > draft.keys { "large" } else { "determinism" };
        let name = format!("attention::{group}::alone_{name}_by_{cut:?}").to_lowercase();
        suite.add_where(|it| !on_portable(it), name, move |device| alone_and_among(device, case, cut));
    }
    for case in FEW_AND_MANY.map(Case::new) {
        suite.add_where(on_cuda, format!("attention::graphs::new_lengths_q{}", case.queries), move |gpu| {
            replay(gpu, case)
        });
    }
    suite.add_where(on_cuda, "attention::graphs::lengths_from_the_kernel_before", lengths_from_the_kernel_before);
    suite.add_where(on_cuda, "attention::determinism::likely_keys", likely_keys);
}

fn repeats(device: &Device, case: Case, count: usize) -> Outcome {
    let operands = Operands::new(device, case)?;
    let first = operands.run()?;
    // This leaves NaN in whatever scratch there is.
    let spoiler = Operands::new(device, case.magnitudes(1.0, 1.0, f32::NAN))?;
    for repeat in 0..count {
        assert!(spoiler.run()?.iter().all(|value| value.is_nan()), "NaN values gave a number");
        assert_same_bits(&operands.run()?, &first, format_args!("repeat {repeat}"));
    }
    operands.judge(&first)
}

fn alone_and_among(device: &Device, case: Case, cut: Cut) -> Outcome {
    let whole = Operands::new(device, if let Cut::Mask = cut { case.mask(Pattern::Causal) } else { case.causal() })?;
    let among = whole.output()?;
    whole.attention().apply_into(whole.q.tensor(), among.tensor())?;
    whole.judge(&among.written()?)?;

    let run = |tokens: Range<usize>| -> Outcome<Vec<f32>> {
        let (keys, mut part) = (case.keys - DRAFT + tokens.end, whole.clone());
        match cut {
            Cut::Prefix => (part.k, part.v) = (whole.k.rows(0..keys)?, whole.v.rows(0..keys)?),
            Cut::Lengths => part.key_lengths = Some(Indices::new(device, &[keys as i32], &[1])?),
            Cut::Mask => part.mask = whole.mask.as_ref().map(|mask| mask.rows(tokens.clone())).transpose()?,
        }
        Ok(part.attention().apply(whole.q.rows(tokens)?.tensor())?.to_f32()?)
    };
    for tokens in [0..1, 7..8, 8..9, 15..16, 6..9, 1..10] {
        let expected = among.rows(tokens.clone())?.tensor().to_f32()?;
        assert_same_bits(&run(tokens.clone())?, &expected, format_args!("tokens {tokens:?}"));
    }
    Ok(())
}

/// The cache is long enough for the hint to choose another kernel.
fn likely_keys(gpu: &Device) -> Outcome {
    let operands = Operands::new(gpu, Case::new(2).heads(32, 8).keys(8192).causal().key_lengths([1100; 4]))?;
    let hinted = operands.attention().likely_keys(8192).apply(operands.q.tensor())?.to_f32()?;
    assert_same_bits(&hinted, &operands.run()?, "with the hint");
    operands.judge(&hinted)
}

fn replay(gpu: &Device, case: Case) -> Outcome {
    let (queries, case) = (case.queries as i32, case.batch(2, 2).heads(2, 1).keys(577).causal());
    let mut operands = Operands::new(gpu, case.key_lengths([1; 4]).query_lengths([1; 4]))?;
    let y = operands.output()?;
    let recording = gpu.record(|| operands.attention().apply_into(operands.q.tensor(), y.tensor()))?;
    assert!(y.written()?.iter().all(|value| value.is_nan()), "recording ran attention");
    for (keys, counts) in [([577, 300], [queries, queries]), ([20, 577], [2, queries]), ([0, 129], [queries, 1])] {
        operands.case = case.key_lengths([keys[0], keys[1], 0, 0]).query_lengths([counts[0], counts[1], 0, 0]);
        operands.key_lengths.iter().try_for_each(|lengths| lengths.write(&keys))?;
        operands.query_lengths.iter().try_for_each(|lengths| lengths.write(&counts))?;
        recording.replay()?;
        let replayed = y.written()?;
        operands.judge(&replayed)?;
        assert_same_bits(&replayed, &operands.run()?, format_args!("{keys:?} keys"));
    }
    Ok(())
}

/// Attention starts while that kernel runs, and first finds the length of the call before.
fn lengths_from_the_kernel_before(gpu: &Device) -> Outcome {
    const LENGTHS: [usize; 5] = [3, 1100, 0, 517, 40];
    let case = Case::new(2).heads(16, 4).keys(1100).causal();
    let mut operands = Operands::new(gpu, case.key_lengths([1; 4]))?;
    let peak = |length| Vec::from_iter((0..1 << 16).map(|column| f32::from(column == length)));
    let peaks = Tensor::from_f32(gpu, &LENGTHS.map(peak).concat(), &[LENGTHS.len(), 1 << 16], DType::F32)?;
    let outputs = LENGTHS.iter().map(|_| operands.output()).collect::<Outcome<Vec<_>>>()?;
    let recording = gpu.record(|| {
        outputs.iter().enumerate().try_for_each(|(call, y)| {
            let lengths = operands.key_lengths.as_ref().expect("the case has lengths");
            argmax_into(&peaks.narrow(0, call..call + 1)?, lengths)?;
            operands.attention().apply_into(operands.q.tensor(), y.tensor())
        })
    })?;
    recording.replay()?;
    LENGTHS.iter().zip(&outputs).try_for_each(|(&length, y)| {
        operands.case = case.key_lengths([length as i32; 4]);
        operands.judge(&y.written()?)
    })
}
