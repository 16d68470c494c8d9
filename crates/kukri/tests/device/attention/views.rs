//! Operands with gaps, among bytes that decode as NaN.

use super::add;
use super::case::{Case, FEW_AND_MANY, Layouts};
use super::layout::Layout::{Interleaved, OddBytes, Padded, Transposed, Unaligned};
use super::mask::Pattern;
use super::operands::Operands;
use crate::case::{assert_same_bits, gaussian_tensor};
use crate::{Outcome, Suite};
use kukri::{DType, Device, Format, Indices, Tensor, attention};

pub fn register(suite: &mut Suite) {
    for case in FEW_AND_MANY.map(|queries| Case::new(queries).batch(2, 2).keys(171).causal()) {
        let (plain, quantized) = (Layouts::PLAIN, case.cache(Format::Q8_0));
        let odd_caches = Layouts { k: OddBytes, v: OddBytes, ..plain };
        let cases = [
            ("interleaved", case.layouts(Layouts::all(Interleaved))),
            ("padded", case.layouts(Layouts::all(Padded))),
            ("padded_heads_of_72", case.sizes(72, 72).layouts(Layouts::all(Padded))),
            ("interleaved_keys_and_padded_values", case.layouts(Layouts { k: Interleaved, v: Padded, ..plain })),
            ("unaligned", case.layouts(Layouts::all(Unaligned))),
            ("unaligned_values", case.layouts(Layouts { v: Unaligned, ..plain })),
            ("transposed", case.layouts(Layouts { q: Transposed, y: Transposed, ..plain })),
            ("odd_bytes", case.layouts(odd_caches)),
            ("padded_mask", case.mask(Pattern::Holes).layouts(Layouts { mask: Padded, ..plain })),
            ("unaligned_mask", case.mask(Pattern::Holes).layouts(Layouts { mask: Unaligned, ..plain })),
            ("q8_0_interleaved", quantized.layouts(Layouts::all(Interleaved))),
            ("q8_0_padded", quantized.layouts(Layouts::all(Padded))),
            ("q8_0_unaligned", quantized.layouts(Layouts::all(Unaligned))),
            ("q8_0_odd_bytes", quantized.layouts(odd_caches)),
            ("q5_1_odd_bytes", case.cache(Format::Q5_1).layouts(odd_caches)),
        ];
        add(suite, "views", cases);
        let name = |test| format!("attention::views::{test}_q{}", case.queries);
        suite.add(name("broadcast"), move |device| broadcast(device, case.queries));
        suite.add(name("values_within_keys"), move |device| values_within_keys(device, case.queries));
        suite.add(name("strided_lengths_and_sinks"), move |device| strided_lengths_and_sinks(device, case));
    }
}

/// Heads with a stride of zero equal their contiguous copies.
fn broadcast(device: &Device, queries: usize) -> Outcome {
    let both = |heads: usize, rows: usize, seed| -> Outcome<_> {
        let one = gaussian_tensor(device, &[rows, 128], DType::F16, seed)?;
        let view = one.as_strided(&[heads, rows, 128], &[0, 128, 1], 0)?;
        Ok([Tensor::from_f32(device, &view.to_f32()?, view.shape(), DType::F16)?, view])
    };
    let (q, k, v) = (both(4, queries, 1)?, both(2, 171, 2)?, both(2, 171, 3)?);
    let run = |index: usize| attention(&q[index], &k[index], &v[index])?.to_f32();
    assert_same_bits(&run(1)?, &run(0)?, "the views");
    Ok(())
}

/// As in latent attention, where a value is the start of its key.
fn values_within_keys(device: &Device, queries: usize) -> Outcome {
    let q = gaussian_tensor(device, &[2, queries, 576], DType::F16, 1)?;
    let k = gaussian_tensor(device, &[1, 70, 576], DType::F16, 2)?;
    let view = k.narrow(2, 0..512)?;
    let copy = Tensor::from_f32(device, &view.to_f32()?, view.shape(), DType::F16)?;
    assert_same_bits(&attention(&q, &k, &view)?.to_f32()?, &attention(&q, &k, &copy)?.to_f32()?, "the view");
    Ok(())
}

fn strided_lengths_and_sinks(device: &Device, case: Case) -> Outcome {
    let mut operands = Operands::new(device, case.key_lengths([90, 160, 0, 0]).query_lengths([3, 2, 0, 0]).sinks())?;
    let lengths = Indices::new(device, &[7, 90, 160, 3, 2, 7], &[6])?;
    (operands.key_lengths, operands.query_lengths) = (Some(lengths.narrow(0, 1..3)?), Some(lengths.narrow(0, 3..5)?));
    let sinks = operands.sinks.as_ref().expect("the case has sinks").to_f32()?;
    let spread = Vec::from_iter(sinks.iter().flat_map(|&sink| [f32::NAN, sink, f32::NAN]));
    let spread = Tensor::from_f32(device, &spread, &[spread.len()], DType::F32)?;
    operands.sinks = Some(spread.as_strided(&[sinks.len()], &[3], 1)?);
    operands.judge(&operands.run()?)
}
