//! The portable kernels lower to Metal, which needs no Mac.

use kukri_formats::{DType, Format};
use kukri_kernels::packed::{self, Layout, Lookup};
use kukri_kernels::portable::Gpu;
use kukri_kernels::{Architecture, Kernel, layer, quantize};
use kukri_ops::layer::{DeltaOp, DeltaViews, Expression, LayerOp, NormKind, Order, Pairing, RopeOptions, Router};
use kukri_ops::{Result, View};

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
    let launches = ops.into_iter().flat_map(|op| layer::Call { op, addresses: [0; 5] }.plan().launches);
    let (format, from) = (Format::Q8_0, DType::F32);
    let scatter = quantize::Kernel { format, from, wide_loads: true, store_bytes: 8, shares: true, scatters: true };
    let (k, state, snapshots) = (&words(&[1, 2, 1, 8])?, &words(&[1, 1, 8, 8])?, &words(&[1, 1, 1, 8, 8])?);
    let rule = DeltaOp::new(DeltaViews { q: k, k, v: k, gate: k, rate: &words(&[1])?, state, y: k, snapshots })?;
    let launches = launches.chain([layer::delta::launch(&rule, [0; 8]).0]);
    Ok(launches.map(|launch| launch.kernel).chain([Kernel::Quantize(scatter)]).collect())
}

#[test]
fn portable_kernels_emit_metal_with_no_ptx() {
    for kernel in Format::variety().flat_map(portable_kernels).chain(layer_kernels().unwrap()) {
        let (source, _) = kernel.metal_source(Gpu::APPLE).expect("the kernel is portable");
        let entry = format!("void {}", kernel.shape().name);
        assert!(source.contains("[[kernel]]") && source.contains(&entry), "{kernel:?} has no entry:\n{source}");
        assert!(!has_ptx(&source), "{kernel:?} holds PTX:\n{source}");
    }
}

#[test]
fn the_same_kernel_holds_ptx_on_cuda() {
    assert!(has_ptx(&portable_kernels(Format::Q4_0)[0].cuda_source(Architecture::HOPPER)));
}

#[test]
fn a_cuda_kernel_has_no_metal_source() {
    assert_eq!(Kernel::MultiplyCeiling.metal_source(Gpu::APPLE), None);
}

fn has_ptx(source: &str) -> bool {
    source.split(|c: char| !c.is_alphanumeric()).any(|word| word == "asm")
}
