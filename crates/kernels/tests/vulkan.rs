//! The portable kernels on Vulkan, against the host's decoder. Mesa's software driver is enough.

use cubecl::device::WgpuDeviceKind;
use cubecl::server::Handle;
use cubecl::{Device, prelude::Client};
use kukri_formats::description::{FloatKind, Meaning};
use kukri_formats::{DType, Format, Matrix};
use kukri_kernels::{Launch, packed::Layout};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::sync::LazyLock;

/// N and K; K is rounded up to the format's block.
const SHAPES: [(usize, usize); 4] = [(1, 32), (5, 576), (32, 512), (35, 1121)];

#[test]
fn plain_integers() {
    check_formats(|meaning| matches!(meaning, Meaning::Integer));
}

#[test]
fn grids() {
    check_formats(|meaning| matches!(meaning, Meaning::Grid(_)));
}

#[test]
fn levels_trits_and_floats() {
    check_formats(|meaning| !matches!(meaning, Meaning::Integer | Meaning::Grid(_)));
}

fn check_formats(wanted: fn(Meaning) -> bool) {
    Format::variety().filter(|format| wanted(format.description().meaning)).for_each(check_format);
}

fn check_format(format: Format) {
    static ADAPTER: LazyLock<Option<Device>> = LazyLock::new(|| Device::vulkan(WgpuDeviceKind::DefaultDevice).ok());
    let client = ADAPTER.as_ref().expect("there is no Vulkan adapter: install mesa-vulkan-drivers").client();
    for (n, k) in SHAPES {
        let k = k.next_multiple_of(format.description().block_len as usize);
        let matrix = Matrix::random(format, n, k, 0).unwrap();
        check(&client, &matrix);
        check(&client, &with_any_halves(&matrix, u16::MAX));
        // With no exponent, every half is subnormal.
        check(&client, &with_any_halves(&matrix, 0x83ff));
    }
}

/// Gives the matrix's f16 scales and offsets random bits under `mask`. Vulkan may flush the other types' subnormals.
fn with_any_halves(matrix: &Matrix, mask: u16) -> Matrix<'static> {
    let mut rng = SmallRng::seed_from_u64(1);
    let mut any_half = || DType::F16.read(&(rng.next_u32() as u16 & mask).to_le_bytes());
    matrix.map_floats(|float, value| if float.kind == FloatKind::Ieee(DType::F16) { any_half() } else { value })
}

fn check(client: &Client, matrix: &Matrix) {
    let (layout, n, k, file) = (Layout::new(matrix.format()), matrix.rows(), matrix.columns(), matrix.bytes());
    let table = |entries: Vec<u32>| client.create_from_slice(bytemuck::cast_slice(&entries));
    let run = |launch: Launch, inputs: &[&Handle], output_bytes: usize| {
        // Ones show a word that was never written.
        let output = client.create_from_slice(&vec![0xff; output_bytes]);
        // SAFETY: each call below passes the buffers that its launch names, whole.
        unsafe { launch.run_on(client, &[inputs, &[&output]].concat()) };
        output
    };
    let mut words = file.to_vec();
    words.resize(file.len().next_multiple_of(4), 0xff);
    let rows = client.create_from_slice(&words);
    let tiles = run(layout.pack(n, k, n), &[&rows, &table(layout.pack_table())], layout.packed_bytes(n, k));

    let unpacked = run(layout.unpack(n, k, n), &[&tiles, &table(layout.unpack_table())], words.len());
    assert!(client.read_one(unpacked).unwrap()[..file.len()] == *file, "{matrix:?} changed on its way through");

    // A buffer cannot be empty.
    let codebook = table([layout.codebook(), vec![0]].concat());
    let values = client.read_one(run(layout.dequantize(n, k), &[&tiles, &codebook], n * k * size_of::<f32>())).unwrap();
    let (actual, expected) = (values.chunks(4).map(|bytes| DType::F32.read(bytes)), matrix.dequantize());
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.zip(expected).enumerate() {
        // Processors disagree on a NaN's payload.
        let same = actual.to_bits() == expected.to_bits() || actual.is_nan() && expected.is_nan();
        assert!(same, "{matrix:?}: weight {index} is {actual:e}, not {expected:e}");
    }
}
