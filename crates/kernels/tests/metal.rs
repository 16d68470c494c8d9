//! The portable kernels lower to Metal within an Apple GPU's limits, which needs no Mac.

mod metal_limits;

use kukri_formats::{DType, Format};
use kukri_kernels::attention::Addresses;
use kukri_kernels::layer::rotary::{self, Chain};
use kukri_kernels::linear::Prologue;
use kukri_kernels::packed::{self, Layout, Lookup};
use kukri_kernels::portable::product::{Call, Member, Weights};
use kukri_kernels::portable::{Gpu, Knobs, Program, attention, ceilings, gemm, splice};
use kukri_kernels::{Architecture, Kernel, Target, layer, quantize};
use kukri_ops::blas::{GemmOp, GemmOptions, GemmViews};
use kukri_ops::layer::{DeltaOp, DeltaViews, Expression, LayerOp, NormKind, Order, Pairing, RopeOptions, Router};
use kukri_ops::{AttentionOp, AttentionOptions, AttentionViews};
use kukri_ops::{LinearOp, LinearOptions, LinearViews, Precision, Result, View, WeightView};
use std::collections::HashSet;

fn portable_kernels(format: Format) -> [Kernel; 4] {
    let layout = Layout::new(format);
    let lookup = |raw, y| packed::Kernel::Lookup(Lookup { layout, raw, y });
    [packed::Kernel::Pack(layout), packed::Kernel::Unpack(layout), lookup(false, DType::F32), lookup(true, DType::F16)]
        .map(Kernel::Packed)
}

/// Each kind of kernel, access and function.
fn layer_kernels() -> Result<Vec<Kernel>> {
    let halves = |shape: &[usize]| View::contiguous(DType::F16, shape);
    let words = |shape: &[usize]| View::contiguous(DType::F32, shape);
    let (x, odd, heads, ids) = (halves(&[8, 8])?, words(&[2, 20_001])?, halves(&[8, 1, 16])?, words(&[8])?);
    let ([a, b], neox) = (Expression::inputs(), RopeOptions { pairing: Pairing::Neox, ..RopeOptions::default() });
    let ops = [
        LayerOp::map(a.gelu().tanh() / b.softplus(), &[&x, &ids], &x)?,
        LayerOp::map(a, &[&x.transpose(0, 1)?], &x)?,
        LayerOp::inner(&odd, None, &words(&[2])?)?,
        LayerOp::inner(&x, Some(&x), &ids)?,
        LayerOp::gather(&x, &ids, &x)?,
        LayerOp::norm(NormKind::Layer, 0.0, &x, [Some(&ids); 2], &x)?,
        LayerOp::softmax(1.0, &odd, [Some(&odd), None, None], &odd)?,
        LayerOp::rope(neox, &heads, &ids, Some(&ids), &heads)?,
        LayerOp::sort(Order::Descending, &x, &words(&[8, 1])?)?,
        LayerOp::sort(Order::Descending, &odd, &words(&[2, 40])?)?,
        LayerOp::sort(Order::Ascending, &odd, &odd)?,
        LayerOp::sort(Order::Descending, &halves(&[256, 4096])?, &words(&[256, 8])?)?,
        LayerOp::route(Router { used: 2, normalize: false }, &x, &words(&[8, 4])?)?,
        LayerOp::mix(&x, &ids, Some(&ids), &ids)?,
    ];
    let call = |op| layer::Call { op, addresses: [0; 5] };
    let norm = Some(call(LayerOp::norm(NormKind::Rms, 0.0, &heads, [None; 2], &heads)?));
    let chain = Chain { norm, rope: Some(call(LayerOp::rope(neox, &heads, &ids, None, &heads)?)), scatter: None };
    let (joined, _) = rotary::launch(&[chain]).expect("the kernel takes a norm and RoPE");
    let launches =
        ops.into_iter().flat_map(|op| call(op).plan_for(Target::Portable(Gpu::APPLE)).launches).chain([joined]);
    let (format, from) = (Format::Q8_0, DType::F32);
    let scatter = quantize::Kernel { format, from, wide_loads: true, store_bytes: 2, shares: false, scatters: true };
    let (k, state, snapshots) = (&words(&[1, 2, 1, 8])?, &words(&[1, 1, 8, 8])?, &words(&[1, 1, 1, 8, 8])?);
    let rule = DeltaOp::new(DeltaViews { q: k, k, v: k, gate: k, rate: &words(&[1])?, state, y: k, snapshots })?;
    let launches = launches.chain([layer::delta::launch(&rule, [0; 8]).0]);
    Ok(launches.map(|launch| launch.kernel).chain([Kernel::Quantize(scatter)]).collect())
}

/// With `experts` the weight is a stack. Otherwise there are that many `members`, after a norm.
fn product_kernels(
    format: Format,
    m: usize,
    precision: Precision,
    experts: bool,
    members: usize,
) -> Result<Vec<Kernel>> {
    let floats = |shape: &[usize]| View::contiguous(DType::F32, shape);
    let (shape, outputs): (&[usize], &[usize]) =
        if experts { (&[8, 4096, 4096], &[m, 2, 4096]) } else { (&[4096, 4096], &[m, 4096]) };
    let (x, ids, y) = (floats(&[m, 4096])?, floats(&[m, 2])?, floats(outputs)?);
    let views =
        LinearViews { x: &x, ids: experts.then_some(&ids), bias: None, residual: (!experts).then_some(&y), y: &y };
    let op = LinearOp::new(WeightView::packed(format, shape)?, views, LinearOptions { activation: None, precision })?;
    let member =
        Member { op, weights: Weights { tiles: 0, codebook: 0, reach: 0, columns: None }, bias: 0, residual: 0, y: 0 };
    let prologue = Prologue::Norm(DType::F32);
    let call = Call { members: vec![member; members], x: 0, ids: 0, prologue, other: 0, other_byte: 0, epsilon: 0.0 };
    Ok(kernels_of(call.program(Gpu::APPLE, &Knobs::new(Gpu::APPLE))))
}

/// `queries` of 32 heads meet a long cache of 8, under a mask.
fn attention_kernels(format: Format, sizes: (usize, usize), queries: usize) -> Result<Vec<Kernel>> {
    let [q, y] = [sizes.0, sizes.1].map(|size| View::contiguous(DType::F32, &[32, queries, size]));
    let [k, v] = [sizes.0, sizes.1].map(|size| WeightView::contiguous(format, &[8, 4096, size]));
    let mask = View::contiguous(DType::F16, &[queries, 4096])?;
    let (sinks, key_lengths, query_lengths) = (None, None, None);
    let views = AttentionViews { q: &q?, k: k?, v: v?, mask: Some(&mask), sinks, key_lengths, query_lengths, y: &y? };
    let op = AttentionOp::new(views, AttentionOptions::default())?;
    let addresses = Addresses { q: 0, k: 0, v: 0, mask: 0, sinks: 0, key_lengths: 0, query_lengths: 0, y: 0 };
    Ok(kernels_of(attention::program(&op, addresses, Gpu::APPLE, &Knobs::new(Gpu::APPLE))))
}

fn kernels_of(program: Program) -> Vec<Kernel> {
    program.launches.into_iter().map(|(launch, _)| launch.kernel).collect()
}

/// Returns how many use matrices.
fn check_all(kernels: impl IntoIterator<Item = Kernel>) -> usize {
    let kernels: HashSet<Kernel> = kernels.into_iter().collect();
    kernels.into_iter().filter(|kernel| metal_limits::check(kernel).contains("simdgroup_multiply_accumulate")).count()
}

#[test]
fn packing_and_layers_fit_an_apple_gpu() {
    let splice = splice::launch(0..1, None).kernel;
    assert_eq!(
        check_all(Format::variety().flat_map(portable_kernels).chain(layer_kernels().unwrap()).chain([splice])),
        0
    );
}

#[test]
fn products_of_few_tokens_fit_an_apple_gpu() {
    let fast = Format::variety().map(|format| product_kernels(format, 1, Precision::Fast, false, 1));
    let others = [(8, Precision::Fast, 3), (1, Precision::Exact, 1), (512, Precision::Exact, 1)];
    let others = others.map(|(m, precision, members)| product_kernels(Format::Q4_K, m, precision, false, members));
    assert_eq!(check_all(fast.chain(others).flat_map(Result::unwrap)), 0);
}

#[test]
fn tiled_products_fit_an_apple_gpu() {
    let formats = Format::variety().map(|format| product_kernels(format, 16, Precision::Fast, false, 1));
    let others = [(false, 3), (true, 1)]
        .map(|(experts, members)| product_kernels(Format::Q4_K, 512, Precision::Fast, experts, members));
    assert_eq!(check_all(formats.chain(others).flat_map(Result::unwrap)), Format::variety().count() + 2);
}

#[test]
fn attention_fits_an_apple_gpu() {
    let halves = Format::Dense(DType::F16);
    let sizes = [(64, 64), (80, 80), (192, 128), (256, 256), (576, 512)].map(|sizes| (halves, sizes));
    let cases = Vec::from_iter(AttentionOp::formats().map(|format| (format, (128, 128))).chain(sizes));
    let kernels =
        |queries| cases.iter().flat_map(move |&(format, sizes)| attention_kernels(format, sizes, queries).unwrap());
    assert_eq!(check_all(kernels(1)), 0);
    // Those of f32, of bf16 and of 576 keep to the vector kernel.
    assert_eq!(check_all(kernels(512)), cases.len() - 3);
}

#[test]
fn blas_and_the_ceilings_fit_an_apple_gpu() {
    let product = |dtype, int8| {
        let square = &View::contiguous(dtype, &[64, 64]).unwrap();
        let views = GemmViews { a: square, b: square, bias: None, c: square };
        gemm::launch(&GemmOp::new(views, GemmOptions { int8, ..GemmOptions::default() }).unwrap())
    };
    let products = DType::ALL.map(|dtype| product(dtype, false)).into_iter().chain([product(DType::F32, true)]);
    let probes = [ceilings::read(1 << 20), ceilings::multiply(Gpu::APPLE, 1), ceilings::multiply(Gpu::LEAST, 1)];
    assert_eq!(check_all(products.chain(probes.map(|(launch, _)| launch)).map(|launch| launch.kernel)), 1);
}

#[test]
fn the_same_kernel_holds_ptx_on_cuda() {
    assert!(metal_limits::has_ptx(&portable_kernels(Format::Q4_0)[0].cuda_source(Architecture::HOPPER)));
}

#[test]
fn a_cuda_kernel_has_no_metal_source() {
    assert_eq!(Kernel::MultiplyCeiling.metal_source(Gpu::APPLE), None);
}
