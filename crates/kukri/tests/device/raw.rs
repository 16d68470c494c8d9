//! What is particular to raw blocks on CUDA: the kernel that reads them in place, and the runs that are packed first.

use crate::blocks::Spacing;
use crate::case::{Case, FEW_AND_MANY, all, assert_same_bits, gaussian_tensor, label, nan_tensor, whole_blocks};
use crate::extremes::scale_limits;
use crate::{Outcome, Suite, on_cuda};
use kukri::DType::{Bf16, F16, F32};
use kukri::{Activation, Blocks, DType, Device, Format, Indices, Matrix, Tensor, Weight, linear};

pub fn register(suite: &mut Suite) {
    for (index, format) in Format::variety().enumerate() {
        // The alignment decides how wide the loads are. K ends within a step, and within a chunk where it can.
        let case = Case::new(format, 3).shape(75, 2369);
        let name = |test| format!("raw::{}::{test}", label(format));
        suite.add_where(on_cuda, name("aligned"), move |gpu| aligned(gpu, case.dtype(F32)));
        suite.add_where(on_cuda, name("odd"), move |gpu| {
            let case = Case { m: 11, ..case.dtype([Bf16, F16][index % 2]) };
            let matrix = case.matrix()?;
            check(gpu, case, &matrix, Spacing::ODD.place(gpu, &matrix, &[])?.as_weight())
        });
        suite.add_where(on_cuda, name("converted"), move |gpu| converted(gpu, format, [Bf16, F16][index % 2]));
    }
    for format in [Format::Q4_K, Format::MXFP4, Format::Dense(Bf16)] {
        let case = Case::new(format, 0).dtype(F32);
        suite.add_where(on_cuda, format!("raw::{format}::scales_of_all_sizes"), move |gpu| scales(gpu, case));
    }
    // With bf16 tokens only MXFP4 of these is surveyed.
    for format in [Format::Q4_K, Format::Q8_0, Format::NVFP4, Format::MXFP4] {
        let case = Case::new(format, 0).dtype(Bf16);
        let (tiny, huge) = (Case { values: |it, _| 1e-12 * it, ..case }, Case { values: |it, _| 1e14 * it, ..case });
        let test = move |gpu: &Device| all([tiny, huge].map(|case| scales(gpu, case)));
        suite.add_where(on_cuda, format!("raw::{format}::bf16_of_all_sizes"), test);
    }
    // Several passes, a row shorter than a chunk, and one too long to stage inline.
    for (n, k) in [(9001, 2304), (70_001, 96), (40, 16_640)] {
        let case = Case::new(Format::Q4_0, 16).dtype(F32).shape(n, k);
        suite.add_where(on_cuda, format!("raw::alone_and_among::{n}x{k}"), move |gpu| alone_and_among(gpu, case));
    }
    for m in FEW_AND_MANY {
        let case = Case::new(Format::IQ2_S, m).dtype(F32);
        suite.add_where(on_cuda, format!("raw::replay_m{m}"), move |gpu| replay(gpu, case));
    }
    // More than the scratch holds at once.
    for (m, n, x) in [(3, 333, F16), (17, 17_001, F16), (18, 17_001, Bf16)] {
        let plain = Case::new(Format::Dense(F16), m).dtype(x).shape(n, 4096);
        let case = Case { bias: Some(F32), activation: Some(Activation::Silu), residual: Some(F16), ..plain };
        suite.add_where(on_cuda, format!("raw::epilogue_m{m}"), move |gpu| aligned(gpu, case));
    }
}

fn aligned(gpu: &Device, case: Case) -> Outcome {
    let matrix = case.matrix()?;
    check(gpu, case, &matrix, Blocks::new(gpu, &matrix, &[])?.as_weight())
}

fn check(gpu: &Device, case: Case, matrix: &Matrix, weight: &Weight) -> Outcome {
    let operand =
        |dtype: Option<_>, shape: &[usize]| dtype.map(|dtype| gaussian_tensor(gpu, shape, dtype, 3)).transpose();
    let (bias, residual) = (operand(case.bias, &[case.n])?, operand(case.residual, &[case.m, case.n])?);
    let (x, y) = (case.activations(gpu)?, nan_tensor(gpu, &[case.m, case.n], case.y)?);
    case.linear(weight, bias.as_ref(), residual.as_ref()).apply_into(&x, &y)?;
    case.judge(gpu, &case.reference(matrix, &x, bias.as_ref(), residual.as_ref())?, &y.to_f32()?)
}

/// A stack whose edges fall within a strip and within a block's chunks, as tiles and as halves.
fn converted(gpu: &Device, format: Format, half: DType) -> Outcome {
    let matrix = Matrix::random(format, 2 * 37, whole_blocks(format, 1288), 0)?;
    let expected = Vec::from_iter(matrix.dequantize().into_iter().map(|value| half.round(value)));
    let (aligned, odd) = (Blocks::new(gpu, &matrix, &[2])?, Spacing::ODD.place(gpu, &matrix, &[2])?);
    let packed = odd.pack()?;
    assert!(packed.to_matrix()? == matrix, "packing changed the bytes");
    all([aligned.as_weight(), odd.as_weight(), &packed].map(|weight| {
        let y = nan_tensor(gpu, &aligned.shape(), half)?;
        weight.rows_into(None, &y)?;
        assert_same_bits(&y.to_f32()?, &expected, format_args!("{weight:?} as {half}"));
        Ok(())
    }))
}

/// The gain is found on the device, for each tile or for each run.
fn scales(gpu: &Device, case: Case) -> Outcome {
    let cases = scale_limits(case.format).into_iter().flatten().flat_map(|size| FEW_AND_MANY.map(|m| (size, m)));
    all(cases.map(|(size, m)| {
        let case = Case { m, ..case };
        let matrix = case.matrix()?.map_floats(|_, value| size.copysign(value));
        check(gpu, case, &matrix, Blocks::new(gpu, &matrix, &[])?.as_weight())
    }))
}

fn alone_and_among(gpu: &Device, case: Case) -> Outcome {
    let (matrix, x) = (case.matrix()?, case.activations(gpu)?);
    let blocks = Blocks::new(gpu, &matrix, &[])?;
    let product = |tokens| linear(&x.narrow(0, tokens)?, blocks.as_weight())?.to_f32();
    let among = product(0..case.m)?;
    for first in [8, 13, 15] {
        assert_same_bits(&product(first..case.m)?, &among[first * case.n..], format_args!("from token {first}"));
    }
    case.judge(gpu, &case.reference(&matrix, &x, None, None)?, &among)
}

/// The blocks are the caller's memory, from an odd address on, and a graph reads what they hold when it runs.
fn replay(gpu: &Device, case: Case) -> Outcome {
    let Case { format, m, n, k, .. } = case;
    let matrices = [Matrix::random(format, n, k, 1)?, Matrix::random(format, n, k, 2)?];
    let words = (1 + matrices[0].bytes().len()).div_ceil(4);
    let memory = Tensor::zeros(gpu, &[words], F32)?;
    let address = memory.cuda_pointer()?;
    // SAFETY: `memory` spans both views and outlives them, and all the work is on one stream.
    let (blocks, writable) = unsafe {
        let blocks = Blocks::from_cuda_pointer(gpu, address + 1, format, &[n, k], &[matrices[0].row_bytes()])?;
        (blocks, Indices::from_cuda_pointer(gpu, address, &[words], &[1])?)
    };
    let (x, y) = (case.activations(gpu)?, nan_tensor(gpu, &[m, n], case.y)?);
    let recording = gpu.record(|| case.linear(blocks.as_weight(), None, None).apply_into(&x, &y))?;
    all(matrices.map(|matrix| {
        let mut contents = vec![0i32; words];
        bytemuck::cast_slice_mut(&mut contents)[1..][..matrix.bytes().len()].copy_from_slice(matrix.bytes());
        writable.write(&contents)?;
        recording.replay()?;
        assert!(blocks.pack()?.to_matrix()? == matrix, "packing changed the bytes");
        case.judge(gpu, &case.reference(&matrix, &x, None, None)?, &y.to_f32()?)
    }))
}
