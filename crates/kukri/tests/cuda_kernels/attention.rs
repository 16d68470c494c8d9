//! The kernels that common attention uses.

use kukri::DType::{Bf16, F16, F32};
use kukri::Format::{self, Dense};
use kukri::cuda::kernels::Kernel;
use kukri::cuda::kernels::attention::{Addresses, Call};
use kukri::cuda::kernels::linear::Gpu;
use kukri::ops::{AttentionOp, AttentionOptions, AttentionViews, View, WeightView};
use kukri::{Alibi, DType};

#[derive(Clone, Copy)]
struct Use {
    q: DType,
    cache: Format,
    sizes: [usize; 2],
    keys: usize,
    masked: bool,
    options: AttentionOptions,
}

/// The kernels of each use, with its name.
pub fn uses(gpu: &Gpu) -> Vec<(String, Vec<Kernel>)> {
    let plain =
        Use { q: Bf16, cache: Dense(Bf16), sizes: [128; 2], keys: 4096, masked: false, options: Default::default() };
    let ggml = Use { q: F32, cache: Dense(F16), masked: true, ..plain };
    let mut all = vec![plain];
    all.extend(AttentionOp::formats().map(|cache| Use { cache, ..ggml }));
    for sizes in [[40, 40], [64, 64], [80, 80], [200, 200], [256, 256], [192, 128], [512, 512], [576, 512]] {
        all.push(Use { sizes, ..ggml });
    }
    all.extend([64, 256].map(|size| Use { sizes: [size; 2], ..plain }));
    all.extend([64, 256].map(|size| Use { sizes: [size; 2], cache: Format::Q8_0, ..ggml }));
    all.push(Use { options: AttentionOptions { soft_cap: Some(50.0), ..plain.options }, ..ggml });
    all.push(Use { options: AttentionOptions { alibi: Some(Alibi::Distance(8.0)), ..plain.options }, ..plain });
    let mut calls = Vec::from_iter(all.into_iter().flat_map(|each| [(each, 1), (each, 4096)]));
    // A draft's rows take more warps.
    let model = Use { masked: false, ..ggml };
    calls.extend([1, 8, 16, 256].map(|queries| (model, queries)));
    calls.extend([1024, 32768].map(|keys| (Use { keys, ..model }, 1)));
    for cache in [Dense(F16), Format::Q8_0, Format::Q4_0] {
        calls.extend([8, 16].map(|queries| (Use { cache, ..ggml }, queries)));
    }
    calls.into_iter().map(|(each, queries)| each.kernels(queries, gpu)).collect()
}

impl Use {
    /// For 32 heads and 8 KV heads.
    fn kernels(self, queries: usize, gpu: &Gpu) -> (String, Vec<Kernel>) {
        let [q, y] = self.sizes.map(|size| View::contiguous(self.q, &[32, queries, size]).unwrap());
        let [k, v] = self.sizes.map(|size| WeightView::contiguous(self.cache, &[8, self.keys, size]).unwrap());
        let mask = self.masked.then(|| View::contiguous(F16, &[queries, self.keys]).unwrap());
        let (sinks, key_lengths, query_lengths) = Default::default();
        let views = AttentionViews { q: &q, k, v, mask: mask.as_ref(), sinks, key_lengths, query_lengths, y: &y };
        let call = Call::new(AttentionOp::new(views, self.options).unwrap(), Addresses::default());
        let AttentionOptions { soft_cap, alibi, .. } = self.options;
        let extras = [(self.masked, "_masked"), (soft_cap.is_some(), "_capped"), (alibi.is_some(), "_alibi")];
        let extras: String = extras.into_iter().filter_map(|(has, name)| has.then_some(name)).collect();
        let name = format!("attention::{}_{}_{}_q{queries}_k{}{extras}", self.q, self.cache, self.sizes[0], self.keys);
        (name, call.kernels(&call.problem.plan(gpu)).collect())
    }
}
