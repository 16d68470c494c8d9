//! Logits against those of `transformers`, and a GPU's against the CPU's.

use crate::{Outcome, Suite, fixture, lacks_gpu, load, worst_error};
use kukri::formats::{Checkpoint, Mix};
use kukri::{DType, Device, DeviceId, Format, Precision};
use kukri_models::{Options, Session, Source};
use std::path::PathBuf;

const MODELS: [&str; 11] = [
    "llama",
    "llama.gguf",
    "mistral",
    "qwen2",
    "qwen2.gguf",
    "qwen3",
    "qwen3.gguf",
    "qwen3_window",
    "qwen3_moe",
    "qwen3_moe.gguf",
    "qwen3_moe_mixed",
];

/// Attention's bound on the CPU. On a GPU, a few times that of one product, since a token meets fifteen.
const CPU_BOUND: f32 = 1e-4;
const GPU_BOUND: f32 = 5e-3;
/// Q8_0 is 0.5% off, and a token meets many values that were rounded to it.
const Q8_0_BOUND: f32 = 4e-2;

pub fn register(suite: &mut Suite) {
    for name in MODELS {
        suite.add_for_each_device(format!("{name}_matches_transformers"), move |device| {
            check(name, device, exact(device), bound(device))
        });
    }
    for name in ["qwen3_moe_gptq", "qwen3_moe_awq", "qwen3_moe_compressed_tensors", "qwen3_moe_mlx"] {
        suite.add_for_each_device(format!("{name}_matches_its_dequantized_weights"), move |device| {
            check(name, device, exact(device), bound(device))
        });
    }
    for name in ["llama.gguf", "qwen3_window"] {
        suite.add_for_each_device(format!("{name}_with_plain_attention"), move |device| {
            check(name, device, Options { flash_attention: false, chunk: Some(10), ..exact(device) }, bound(device))
        });
    }
    suite.add_for_each_device("chunks_carry_the_cache_and_the_window", |device| {
        check("mistral", device, Options { chunk: Some(7), ..exact(device) }, bound(device))
    });
    suite.add_for_each_device("a_quantized_cache", |device| {
        check("qwen3", device, Options { keys: Format::Q8_0, values: Format::Q8_0, ..exact(device) }, Q8_0_BOUND)
    });
    suite.add_for_each_device("quantized_on_load", |device| {
        check("qwen2", device, Options { quantize: Some(Mix::Only(Format::Q8_0)), ..exact(device) }, Q8_0_BOUND)
    });
    // Every bf16 weight of these models is within f16's range, so this changes their format and next to nothing else.
    for name in ["qwen3_moe", "qwen3_moe.gguf"] {
        suite.add(format!("{name}_experts_are_converted_on_load"), move || {
            let quantize = Some(Mix::Only(Format::Dense(DType::F16)));
            check(name, &Device::cpu(), Options { quantize, ..exact(&Device::cpu()) }, CPU_BOUND)
        });
    }
    let real = std::env::var_os("KUKRI_TEST_MODEL").map(PathBuf::from);
    suite.add_unless(real.is_none() || lacks_gpu(), "cuda::a_real_model_gives_the_cpus_logits", || {
        real_model_agrees(real.ok_or("set KUKRI_TEST_MODEL to a dense model with a tokenizer")?)
    });
}

/// The tokens, and all their logits.
pub fn reference(name: &str) -> Outcome<(Vec<u32>, Vec<f32>)> {
    let file = Checkpoint::open(fixture(name).with_extension("logits"))?;
    let tokens = file.tensor("tokens")?.to_f32()?.into_iter().map(|token| token as u32).collect();
    Ok((tokens, file.tensor("logits")?.to_f32()?))
}

/// On the CPU even the cache and the products with quantized weights are f32.
fn exact(device: &Device) -> Options {
    let (usual, f32) = (Options::with_context(40), Format::Dense(DType::F32));
    if device.id() == DeviceId::Cpu {
        Options { keys: f32, values: f32, precision: Precision::Exact, ..usual }
    } else {
        usual
    }
}

fn bound(device: &Device) -> f32 {
    if device.id() == DeviceId::Cpu { CPU_BOUND } else { GPU_BOUND }
}

fn check(name: &str, device: &Device, options: Options, bound: f32) -> Outcome {
    let (model, (tokens, expected)) = (load(&fixture(name), device, options)?, reference(name)?);
    let error = worst_error(Session::new(&model)?.logits(&tokens, tokens.len())?, &expected, model.config().vocabulary);
    assert!(error <= bound, "{error}");
    Ok(())
}

/// A prompt, a draft and one token, as the model is stored and then quantized.
fn real_model_agrees(path: PathBuf) -> Outcome {
    let source = Source::open(&path)?;
    let tokens = source.tokenizer()?.encode(&"The quick brown fox jumps over the lazy dog, 42 times.\n".repeat(4))?;
    let (prompt, draft) = tokens.split_at(tokens.len() - 9);
    for quantize in [None, Some(Mix::Q4_K_M)] {
        let logits = |device: Device| -> Outcome<Vec<f32>> {
            let model = load(&path, &device, Options { quantize, context: tokens.len(), ..exact(&device) })?;
            let (mut session, mut all) = (Session::new(&model)?, Vec::new());
            for step in [prompt, &draft[..8], &draft[8..]] {
                all.extend(session.logits(step, step.len())?);
            }
            Ok(all)
        };
        let error = worst_error(&logits(Device::cuda(0)?)?, &logits(Device::cpu())?, source.config().vocabulary);
        eprintln!("quantized to {quantize:?}, the worst token's error is {error:.1e}");
        assert!(error <= GPU_BOUND, "{error}");
    }
    Ok(())
}
