//! The portable kernels on Vulkan, against the host's decoder. Mesa's software driver is enough.

use cubecl::device::WgpuDeviceKind;
use cubecl::server::Handle;
use cubecl::{Device, prelude::Client};
use kukri_formats::description::{FloatKind, Meaning};
use kukri_formats::{DType, Format, Matrix};
use kukri_kernels::Launch;
use kukri_kernels::packed::{self, Layout};
use kukri_ops::{LookupOp, View, WeightView};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use std::sync::LazyLock;

/// Stacks of N x K; K is rounded up to the format's block.
const SHAPES: [[usize; 4]; 4] = [[1, 1, 1, 32], [2, 3, 5, 576], [1, 1, 32, 512], [1, 2, 19, 1121]];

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

#[test]
fn rows_round_to_halves_as_on_the_host() {
    let mut rng = SmallRng::seed_from_u64(2);
    // Any floats, then the same with few enough bits to fall on ties.
    let masks = [u32::MAX, 0xffff_f000, 0xffff_8000];
    let bits: Vec<u32> = (0..3 << 14).map(|index| rng.next_u32() & masks[index % 3]).collect();
    let matrix = Matrix::new(Format::Dense(DType::F32), 3, 1 << 14, bytemuck::cast_slice::<_, u8>(&bits)).unwrap();
    let view = WeightView::contiguous(matrix.format(), &[3, 1 << 14]).unwrap();
    for dtype in [DType::F16, DType::Bf16] {
        check_lookup(&matrix, &upload(matrix.bytes()), view, None, dtype);
    }
}

#[test]
fn rows_take_the_order_of_their_columns() {
    let order: Vec<u32> = (0..576).map(|column| column * 5 % 576).collect();
    let matrix = Matrix::random(Format::Q4_0, 19, 576, 0).unwrap().with_order(&order).unwrap();
    let (tiles, _) = pack(&upload(matrix.bytes()), WeightView::contiguous(Format::Q4_0, &[19, 576]).unwrap());
    check_lookup(&matrix, &tiles, WeightView::packed(Format::Q4_0, &[19, 576]).unwrap(), None, DType::F32);
}

fn check_formats(wanted: fn(Meaning) -> bool) {
    Format::variety().filter(|format| wanted(format.description().meaning)).for_each(check_format);
}

fn check_format(format: Format) {
    for [outer, inner, n, k] in SHAPES {
        let shape = [outer, inner, n, k.next_multiple_of(format.description().block_len as usize)];
        let matrix = Matrix::random(format, outer * inner * n, shape[3], 0).unwrap();
        check(&matrix, shape);
        check(&with_any_halves(&matrix, u16::MAX), shape);
        // With no exponent, every half is subnormal.
        check(&with_any_halves(&matrix, 0x83ff), shape);
    }
}

/// Gives the matrix's f16 scales and offsets random bits under `mask`. Vulkan may flush the other types' subnormals.
fn with_any_halves(matrix: &Matrix, mask: u16) -> Matrix<'static> {
    let mut rng = SmallRng::seed_from_u64(1);
    let mut any_half = || DType::F16.read(&(rng.next_u32() as u16 & mask).to_le_bytes());
    matrix.map_floats(|float, value| if float.kind == FloatKind::Ieee(DType::F16) { any_half() } else { value })
}

fn check(matrix: &Matrix, shape: [usize; 4]) {
    let (format, layout) = (matrix.format(), Layout::new(matrix.format()));
    let (file, raw) = scatter(matrix, shape);
    let (tiles, reach) = pack(&file, raw);
    assert_eq!(reach, host_reach(matrix), "{matrix:?}");

    let (contiguous, table) = (WeightView::contiguous(format, &shape).unwrap(), upload(&layout.unpack_table()));
    let unpacked = unwritten(matrix.bytes().len());
    run(packed::unpack(&contiguous, shape[2]), &[&tiles, &table, &unpacked]);
    assert!(download(unpacked).starts_with(matrix.bytes()), "{matrix:?} changed on its way through");

    let rows = matrix.rows() as i32;
    let ids = [rows - 1, -1, 0, rows, rows / 2, i32::MIN, 0, i32::MAX];
    // Packing has checked the gather, so a look-up on raw rows is built only for each order, and for row headers.
    let kinds = [Format::Q5_K, Format::IQ2_XS, Format::TQ1_0].contains(&format);
    let of_raw = (kinds || format.description().row_header_bytes > 4).then_some((&file, raw));
    for (weights, view) in [(&tiles, WeightView::packed(format, &shape).unwrap())].into_iter().chain(of_raw) {
        check_lookup(matrix, weights, view, None, DType::F32);
        check_lookup(matrix, weights, view, Some(&ids), DType::F32);
    }
}

/// The rows at every alignment, with the stack's axes swapped, between bytes that would read as huge or NaN.
fn scatter(matrix: &Matrix, shape @ [outer, _, n, _]: [usize; 4]) -> (Handle, WeightView) {
    let pitch = (matrix.row_bytes() + 2) | 1;
    let view = WeightView::raw(matrix.format(), &shape, &[n * pitch, outer * n * pitch + 2, pitch], 3).unwrap();
    let mut bytes = vec![0x7b; view.byte_span().end];
    for (index, row) in matrix.bytes().chunks(matrix.row_bytes()).enumerate() {
        bytes[view.row_span(index)].copy_from_slice(row);
    }
    (upload(&bytes), view)
}

/// The tiles, and the reach of their weights.
fn pack(file: &Handle, view: WeightView) -> (Handle, f32) {
    let matrix_bytes = Layout::new(view.format()).packed_bytes(view.rows(), view.columns());
    let (tiles, reach) = (unwritten(view.matrices() * matrix_bytes), upload(&[0u32]));
    run(packed::pack(&view, view.rows()), &[file, &tiles, &reach]);
    (tiles, DType::F32.read(&download(reach)))
}

fn host_reach(matrix: &Matrix) -> f32 {
    let description = matrix.format().description();
    let scale = description.scale.map_or(1.0, |factor| matrix.factor_bound(factor));
    let offset = description.offset.map_or(0.0, |factor| matrix.factor_bound(factor));
    let of_factors = (scale * Layout::new(matrix.format()).scale_reach()).max(offset);
    description.dense().map_or(of_factors, |weight| matrix.largest(weight))
}

fn check_lookup(matrix: &Matrix, weights: &Handle, view: WeightView, ids: Option<&[i32]>, dtype: DType) {
    let (k, all) = (matrix.columns(), matrix.dequantize());
    let row = |id: &i32| all.chunks(k).nth(*id as usize).map_or(vec![0.0; k], <[f32]>::to_vec);
    let expected = ids.map_or(all.clone(), |ids| ids.iter().flat_map(row).collect());

    // Two ids in each row of three, after one to skip.
    let id_view = ids.map(|ids| View::new(DType::F32, &[ids.len() / 2, 2], &[3, 1], 1).unwrap());
    let spaced: Vec<i32> = ids.unwrap_or(&[]).chunks(2).flat_map(|pair| [0, pair[0], pair[1]]).collect();
    let y_view = View::contiguous(dtype, &LookupOp::output_shape(&view, id_view.as_ref())).unwrap();
    let launch = packed::lookup(&LookupOp::new(view, id_view.as_ref(), &y_view).unwrap(), matrix.order().is_some());
    let (codebook, order) = (upload(&Layout::new(matrix.format()).codebook()), upload(matrix.order().unwrap_or(&[])));
    let y = unwritten(expected.len() * dtype.size());
    run(launch, &[weights, &codebook, &upload(&spaced), &order, &y]);

    for (index, (bytes, exact)) in download(y).chunks(dtype.size()).zip(expected).enumerate() {
        let mut rounded = [0; 4];
        dtype.write(exact, &mut rounded);
        let (actual, expected) = (dtype.read(bytes), dtype.read(&rounded));
        // Processors disagree on a NaN's payload.
        let same = actual.to_bits() == expected.to_bits() || actual.is_nan() && expected.is_nan();
        assert!(same, "{matrix:?} as {view:?}: value {index} is {actual:e}, not {expected:e}");
    }
}

fn client() -> Client {
    static ADAPTER: LazyLock<Option<Device>> = LazyLock::new(|| Device::vulkan(WgpuDeviceKind::DefaultDevice).ok());
    ADAPTER.as_ref().expect("there is no Vulkan adapter: install mesa-vulkan-drivers").client()
}

/// A buffer is whole words, and cannot be empty.
fn upload<T: bytemuck::Pod>(values: &[T]) -> Handle {
    let mut bytes = bytemuck::cast_slice(values).to_vec();
    bytes.resize(bytes.len().max(1).next_multiple_of(4), 0x7b);
    client().create_from_slice(&bytes)
}

/// Its pattern shows a word that was never written.
fn unwritten(bytes: usize) -> Handle {
    upload(&vec![0x7bu8; bytes])
}

fn download(buffer: Handle) -> Vec<u8> {
    client().read_one(buffer).unwrap().to_vec()
}

fn run(launch: Launch, buffers: &[&Handle]) {
    // SAFETY: each caller passes the buffers that its launch names, whole.
    unsafe { launch.run_on(&client(), buffers) };
}
