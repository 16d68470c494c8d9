//! The shapes of real models, and offsets past 2³¹.

use super::add_where;
use super::case::{Case, FEW_AND_MANY, Layouts};
use super::layout::Layout;
use super::mask::Pattern;
use crate::case::{assert_same_bits, gaussian_tensor};
use crate::large::ONE_AT_A_TIME;
use crate::{Outcome, Suite, on_portable};
use kukri::Format::{Dense, Q4_0, Q8_0};
use kukri::{Attention, Blocks, DType, Device, Tensor, attention};

/// The CPU's instruction sets share all addressing.
fn on_fast_devices(target: &str) -> bool {
    !target.ends_with("_cpu")
}

pub fn register(suite: &mut Suite) {
    let llama_cpp = |case: Case, format| {
        case.cache(format).mask(Pattern::CausalWithSpare(100)).layouts(Layouts::all(Layout::Interleaved)).poisoned()
    };
    let decode = [1, 16].map(|queries| Case::new(queries).heads(8, 2).keys(32_768));
    for case in decode.into_iter().chain([Case::new(2100).heads(8, 2).keys(2304)]) {
        let cases = [
            ("f16", case.keys(case.keys + 1).causal()),
            ("f16_as_llama_cpp", llama_cpp(case, Dense(DType::F16))),
            ("q8_0_as_llama_cpp", llama_cpp(case, Q8_0)),
            ("q4_0", case.cache(Q4_0).causal()),
        ];
        add_where(suite, on_fast_devices, "large", cases);
    }
    let prompt = Case::new(1500).heads(32, 8).keys(1500);
    let ragged = Case::new(700).batch(4, 4).keys(1100).key_lengths([1100, 300, 0, 777]).query_lengths([700, 5, 9, 513]);
    let cases = [
        ("many_heads", prompt.dtype(DType::Bf16).causal()),
        ("many_heads_of_64", prompt.sizes(64, 64).causal().window(128).sinks()),
        ("heads_of_256", prompt.heads(8, 4).sizes(256, 256)),
        ("ragged", ragged.causal().poisoned()),
        ("many_entries", Case::new(1).batch(70_000, 70_000).heads(1, 1).keys(2).sizes(64, 64)),
        ("many_entries_on_one_cache", Case::new(17).batch(70_000, 1).heads(1, 1).keys(2).sizes(40, 40)),
    ];
    add_where(suite, on_fast_devices, "large", cases);

    for queries in FEW_AND_MANY {
        for (name, test) in [("tensors", tensors as fn(&Device, usize) -> Outcome), ("blocks", blocks)] {
            let holds_it = |target: &str| on_fast_devices(target) && !on_portable(target);
            suite.add_where(holds_it, format!("attention::large::far_{name}_q{queries}"), move |device| {
                let _alone = ONE_AT_A_TIME.lock();
                test(device, queries)
            });
        }
    }
}

const ROWS: usize = FEW_AND_MANY[1];

/// Heads, and then rows, lie over 2³¹ elements into a buffer: first as the output, and then as every input.
fn tensors(device: &Device, queries: usize) -> Outcome {
    let gaussian = |rows, seed| gaussian_tensor(device, &[3, rows, 128], DType::F16, seed);
    let (q, k, v) = (gaussian(ROWS, 1)?, gaussian(2, 2)?, gaussian(2, 3)?);
    let buffer = Tensor::zeros(device, &[(1 << 31) + (1 << 28)], DType::F16)?;
    let close = attention(&q, &k, &v)?;
    for strides in [[(1 << 30) + 64, 128, 1], [128, 15 << 20, 1]] {
        let spread = buffer.as_strided(close.shape(), &strides, 0)?;
        Attention::new(&k, &v).apply_into(&q, &spread)?;
        let last = |tensor: &Tensor| tensor.narrow(0, 2..3)?.narrow(1, ROWS - 1..ROWS)?.to_f32();
        assert_same_bits(&last(&spread)?, &last(&close)?, format_args!("as the output, at {strides:?}"));

        let as_inputs = |tensor: &Tensor| {
            let (cache, rows) = (tensor.narrow(1, ROWS - 128..ROWS)?, tensor.narrow(1, ROWS - queries..ROWS)?);
            Attention::new(&cache, &cache).mask(&rows).apply(&rows)?.to_f32()
        };
        assert_same_bits(&as_inputs(&spread)?, &as_inputs(&close)?, format_args!("as the inputs, at {strides:?}"));
    }
    Ok(())
}

/// The same for quantized rows over 2³² bytes into theirs.
fn blocks(device: &Device, queries: usize) -> Outcome {
    let (q, values) = (gaussian_tensor(device, &[3, queries, 128], DType::F32, 1)?, [3, ROWS, 128]);
    let values = gaussian_tensor(device, &values, DType::F32, 2)?;
    let run = |cache: &Blocks| {
        cache.quantize_from(&values)?;
        attention(&q, cache, cache)?.to_f32()
    };
    let (buffer, close) =
        (Blocks::zeros(device, Q8_0, &[35 << 20, 128])?, Blocks::zeros(device, Q8_0, values.shape())?);
    for strides in [[136 << 24, 136], [136, 30 << 20]] {
        let spread = buffer.as_strided(values.shape(), &strides, 0)?;
        assert_same_bits(&run(&spread)?, &run(&close)?, format_args!("at {strides:?}"));
    }
    Ok(())
}
