//! The quantizing kernel on Vulkan, against the host's quantizers. Mesa's software driver is enough.

use cubecl::Device;
use cubecl::device::WgpuDeviceKind;
use kukri_formats::{DType, Format, Matrix, description::Block};
use kukri_kernels::{Kernel, quantize};
use kukri_ops::{QuantizeOp, View, WeightView};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use std::sync::LazyLock;

const CANARY: u8 = 0xa5;

/// Strides and offsets count elements of `x`; those of the blocks are a count of rows plus a count of bytes.
struct Views {
    shape: &'static [usize],
    x: (&'static [usize], usize),
    blocks: (&'static [(usize, usize)], usize),
    /// Which loads and stores these views should get.
    wide: [bool; 2],
}

/// More than one thread block, the last of them partly idle.
const CONTIGUOUS: Views = Views { shape: &[37, 288], x: (&[288, 1], 0), blocks: (&[(1, 0)], 0), wide: [true, true] };
/// Heads and tokens swapped, and gaps between the rows.
const PERMUTED: Views = Views {
    shape: &[2, 3, 5, 64],
    x: (&[1024, 64, 200, 1], 8),
    blocks: (&[(15, 40), (1, 2), (3, 6)], 6),
    wide: [true, true],
};
const ODD: Views = Views { shape: &[3, 4, 96], x: (&[0, 1, 5], 3), blocks: (&[(4, 5), (1, 1)], 1), wide: [false; 2] };
const ODD_X: Views = Views { shape: &[1, 32], x: (&[7, 1], 1), blocks: (&[(1, 1)], 2), wide: [false, true] };
const ODD_BLOCKS: Views = Views { shape: &[5, 32], x: (&[32, 1], 0), blocks: (&[(1, 0)], 3), wide: [true, false] };

macro_rules! formats {
    ($($name:ident: $format:ident, $dtype:ident, $views:ident,)*) => {$(
        mod $name {
            use super::*;

            fn check_all(shares: bool) {
                check(Format::$format, DType::F32, &CONTIGUOUS, shares);
                check(Format::$format, DType::$dtype, &PERMUTED, shares);
                check(Format::$format, DType::$dtype, &$views, shares);
            }

            #[test]
            fn alone() {
                check_all(false);
            }

            #[test]
            #[ignore = "needs a driver with VK_KHR_workgroup_memory_explicit_layout"]
            fn through_shared_memory() {
                check_all(true);
            }
        }
    )*};
}

formats! {
    q4_0: Q4_0, F16, ODD,
    q4_1: Q4_1, F32, ODD,
    q5_0: Q5_0, Bf16, ODD_X,
    q5_1: Q5_1, F16, ODD_BLOCKS,
    q8_0: Q8_0, F32, ODD_X,
    iq4_nl: IQ4_NL, Bf16, ODD,
}

#[test]
fn the_kernel_lowers_to_metal() {
    for format in QuantizeOp::FORMATS {
        let kernel = quantize::Kernel {
            format,
            from: DType::F16,
            wide_loads: true,
            store_bytes: 8,
            shares: true,
            scatters: false,
        };
        let source = Kernel::Quantize(kernel).metal_source().expect("the kernel is portable");
        assert!(source.contains("void kukri_quantize") && !source.contains("asm"), "{format}:\n{source}");
    }
}

/// Runs of 32 values, each of its own size. Some are coarse, so that they tie, and some have a bad value.
fn values(count: usize) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(0);
    let mut values = Vec::new();
    for run in 0..count.div_ceil(32) {
        let (size, steps) = (10f32.powi(rng.random_range(-9..6)), [0, 1, 16, 254, 1 << 20, 1 << 20][run % 6]);
        values.extend((0..32).map(|_| size * rng.random_range(-steps..=steps) as f32 / steps.max(1) as f32));
        if run % 7 == 6 {
            values[32 * run + run % 32] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e10, -1e30][run % 5];
        }
    }
    values
}

fn check(format: Format, dtype: DType, views: &Views, shares: bool) {
    static ADAPTER: LazyLock<Option<Device>> = LazyLock::new(|| Device::vulkan(WgpuDeviceKind::DefaultDevice).ok());
    let client = ADAPTER.as_ref().expect("there is no Vulkan adapter: install mesa-vulkan-drivers").client();
    let columns = views.shape[views.shape.len() - 1];
    let row_bytes = format.row_bytes(columns).unwrap();
    let strides: Vec<usize> = views.blocks.0.iter().map(|(rows, bytes)| rows * row_bytes + bytes).collect();
    let x = View::new(dtype, views.shape, views.x.0, views.x.1).unwrap();
    let op = QuantizeOp::new(&x, WeightView::raw(format, views.shape, &strides, views.blocks.1).unwrap()).unwrap();

    let mut input = vec![0; x.byte_span().end.next_multiple_of(16)];
    let elements = values(input.len() / dtype.size());
    input.chunks_mut(dtype.size()).zip(elements).for_each(|(bytes, value)| dtype.write(value, bytes));
    let canaries = vec![CANARY; op.blocks.byte_span().end.next_multiple_of(4) + 64];
    let buffers = [&input, &canaries].map(|bytes| client.create_from_slice(bytes));

    let launch = quantize::launch(&op, [0; 2], shares);
    let [wide_loads, wide_stores] = views.wide;
    let Kernel::Quantize(quantize::Kernel { store_bytes, .. }) = launch.kernel else { panic!("{launch:?}") };
    assert_eq!(store_bytes > 1, wide_stores);
    assert_eq!(
        launch.kernel,
        Kernel::Quantize(quantize::Kernel { format, from: dtype, wide_loads, store_bytes, shares, scatters: false })
    );
    // SAFETY: each buffer spans its view.
    unsafe { launch.run_on(&client, &buffers.each_ref()) };

    let mut output = client.read_one(buffers[1].clone()).unwrap().to_vec();
    for row in 0..op.blocks.row_count() {
        let value = |column| dtype.read(&input[x.position(row * columns + column) * dtype.size()..]);
        let bytes = &mut output[op.blocks.row_span(row)];
        check_row(format, &Vec::from_iter((0..columns).map(value)), bytes, &format!("{:?}, row {row}", launch.kernel));
        bytes.fill(CANARY);
    }
    assert!(output == canaries, "{:?} wrote outside its rows", launch.kernel);
}

/// The floats and codes are the host's, but for ties: Vulkan may fuse a product and a sum, and then rounds a tie either way.
fn check_row(format: Format, values: &[f32], bytes: &[u8], what: &str) {
    let mut expected = vec![0; bytes.len()];
    Matrix::quantize_row(format, values, &mut expected).unwrap();
    let description = format.description();
    let [actual, expected] = [bytes, &expected].map(|bytes| Matrix::new(format, 1, values.len(), bytes).unwrap());
    for ((actual, expected), values) in actual.blocks(0).zip(expected.blocks(0)).zip(values.chunks(32)) {
        for bits in description.factors().map(|factor| factor.float.bits) {
            assert_eq!(bits.read_bits(actual, 0), bits.read_bits(expected, 0), "{what}: a float of {values:?}");
        }
        for (index, value) in (0..).zip(values) {
            let [ours, hosts] = [actual, expected].map(|block| description.value(block, index));
            if ours != hosts {
                // At a tie, a nudge of a few units in the last place changes the host's mind.
                let is_tie = [-1e-6, 1e-6].into_iter().any(|nudge| {
                    let (mut values, mut bytes) = (values.to_vec(), vec![0; description.block_bytes as usize]);
                    values[index as usize] += nudge * values.iter().fold(0.0, |peak, value| value.abs().max(peak));
                    Matrix::quantize_row(format, &values, &mut bytes).unwrap();
                    description.value(Block { row_header: &[], bytes: &bytes }, index) == ours
                });
                assert!(is_tie && (ours - hosts).abs() == 1.0, "{what}: {value} became {ours}, not {hosts}");
            }
        }
    }
}
