//! Products of matrices. On CUDA a copy or an epilogue that cuBLASLt lacks is a kernel to compile.

use super::case::Layout::{self, *};
use super::case::{Bias, Case};
use crate::case::{all, assert_same_bits, nan_tensor};
use crate::properties::for_all;
use crate::{Outcome, Suite, on_cpu, on_cuda};
use kukri::DType::{self, Bf16, F16, F32};
use kukri::blas::{Gemm, dot_into, gemm, matmul};
use kukri::layer::copy;
use kukri::ops::blas::GemmOptions;
use kukri::{Activation, Device, Tensor};
use proptest::{array, option, prelude::*, sample::select};

const ALIGNED: [usize; 3] = [40, 72, 96];
const RAGGED: [usize; 3] = [19, 37, 53];

pub fn register(suite: &mut Suite) {
    for dtype in DType::ALL {
        let (case, ragged) = (Case::new(dtype, ALIGNED), Case::new(dtype, RAGGED));
        let each = |index: usize| [4, 2, 1].map(|bit| if index & bit == 0 { RowMajor } else { ColumnMajor });
        let orders = (0..8).flat_map(|index| [case, ragged].map(|case| Case { layouts: each(index), ..case }));
        add(suite, format!("orders_{dtype}"), orders);
        let batch = case.batch([2, 3]).scales(0.5, -2.0);
        add(suite, format!("batches_{dtype}"), Layout::LIBRARY.map(|layout| Case { layouts: [layout; 3], ..batch }));
        add(suite, format!("long_sums_{dtype}"), [Case::new(dtype, [8, 24, 8200]).scales(1.0, 1.0)]);
        add(suite, format!("long_vector_{dtype}"), [Case::new(dtype, [1, 304, 701]).scales(0.5, 1.0)]);
        for activation in [None].into_iter().chain(Activation::ALL.map(Some)) {
            let case = case.scales(0.125, 0.5).epilogue(Some(Bias::Row), activation);
            add(suite, format!("bias_{activation:?}_{dtype}").to_lowercase(), [case, case.batch([1, 3])]);
        }
        suite.add_where(on_cpu, format!("blas::gemm::anything_{dtype}"), move |device| {
            for_all(96, anything(dtype), |case| case.check(device))
        });
    }
    let (case, half) = (Case::new(F32, ALIGNED), Case::new(Bf16, ALIGNED));
    let shared = [[[2, 3], [1, 1]], [[1, 1], [2, 3]], [[2, 1], [1, 3]], [[1, 1], [1, 1]]];
    add(suite, "shared_matrices", shared.map(|[a, b]| Case { batches: [a, b, [2, 3]], ..half }));
    add(suite, "many_matrices", [Case::new(F32, [2, 3, 2]).batch([1, 66_000])]);
    add(suite, "several_tiles", [F32, F16].map(|dtype| Case::new(dtype, [1040, 72, 264]).scales(1.0, 1.0)));
    add(suite, "wider_output", [F16, Bf16].map(|inputs| Case { inputs, ..case.scales(1.0, 1.0) }));
    add(suite, "narrower_output", [Case { output: F16, ..case }]);
    add(suite, "tf32", [Case { options: GemmOptions { tf32: true, ..case.options }, ..case }]);
    add(suite, "scattered", [Case { layouts: [Scattered; 3], ..case.scales(1.0, 1.0).batch([1, 2]) }]);
    add(suite, "overlapping_rows", [Case { layouts: [Overlapping, Overlapping, RowMajor], ..case }]);
    add(suite, "odd_bias", [Bias::OddRow, Bias::Column].map(|bias| half.epilogue(Some(bias), None)));
    add(suite, "ragged_bias", [Case::new(F16, RAGGED).epilogue(Some(Bias::Row), Some(Activation::Relu))]);
    add(suite, "activation_alone", [half.epilogue(None, Some(Activation::Relu))]);
    add(suite, "empty", [[0, 5, 3], [5, 0, 3], [4, 8, 0]].map(|sizes| Case::new(F32, sizes).scales(1.0, 2.0)));
    add(suite, "no_terms", [case.scales(0.0, 2.0), case.scales(0.0, 0.0), case.batch([0, 2])]);
    add(suite, "outer_product", [RowMajor, Odd].map(|it| Case { layouts: [it; 3], ..Case::new(F32, [9, 12, 1]) }));
    suite.add("blas::gemm::any_shape", |device| for_all(32, shapes(F16), |case| case.check(device)));
    suite.add("blas::gemm::f32_keeps_every_bit", f32_keeps_every_bit);
    suite.add("blas::gemm::same_bits", same_bits);
    suite.add_where(on_cuda, "blas::gemm::graphs", graphs);
    suite.add_where(|target| ["cpu", "cuda"].contains(&target), "blas::gemm::large_strides", large_strides);
}

pub fn add(suite: &mut Suite, name: impl std::fmt::Display, cases: impl IntoIterator<Item = Case>) {
    let cases = Vec::from_iter(cases);
    suite.add(format!("blas::gemm::{name}"), move |device| all(cases.iter().map(|case| case.check(device))));
}

/// What cuBLASLt takes as it is. There are enough outputs for their error to be no matter of luck.
fn shapes(dtype: DType) -> impl Strategy<Value = Case> {
    let (sizes, layouts) = ((4..40usize, 8..70usize, 1..300usize), array::uniform3(select(&Layout::LIBRARY)));
    let scales = (select(&[1.0f32, -0.75]), select(&[0.0f32, 1.0, 2.5]));
    (sizes, layouts, array::uniform2(1..=3usize), any::<[[bool; 2]; 2]>(), scales).prop_map(
        move |((m, n, k), layouts, batch, shared, (alpha, beta))| {
            let [a, b] = shared.map(|shared| std::array::from_fn(|axis| if shared[axis] { 1 } else { batch[axis] }));
            Case { layouts, batches: [a, b, batch], ..Case::new(dtype, [m, n, k]).scales(alpha, beta) }
        },
    )
}

fn anything(dtype: DType) -> impl Strategy<Value = Case> {
    let biases = option::of(select(&[Bias::Row, Bias::OddRow, Bias::Column]));
    let epilogues = (biases, option::of(select(&Activation::ALL)), select(&DType::ALL));
    // Sometimes one operand is scattered, and sometimes one size is zero or one.
    (shapes(dtype), epilogues, 0..6usize, 0..5usize, 0..=1usize).prop_map(
        |(mut case, (bias, activation, output), scattered, small, size)| {
            case.layouts.get_mut(scattered).into_iter().for_each(|layout| *layout = Scattered);
            case.sizes.get_mut(small).into_iter().for_each(|side| *side = size);
            Case { output, ..case.epilogue(bias, activation) }
        },
    )
}

/// TF32 would keep 11 of them.
fn f32_keeps_every_bit(device: &Device) -> Outcome {
    let identity = Vec::from_iter((0..128 * 128).map(|index| f32::from(index % 129 == 0)));
    let (a, identity) =
        (RowMajor.gaussian(device, &[64, 128], F32, 1)?, Tensor::from_f32(device, &identity, &[128; 2], F32)?);
    assert_same_bits(&matmul(&a, &identity)?.to_f32()?, &a.to_f32()?, "the product");
    Ok(())
}

/// With so few outputs a GPU splits K.
fn same_bits(device: &Device) -> Outcome {
    let (a, b) = (RowMajor.gaussian(device, &[16, 8192], F32, 1)?, RowMajor.gaussian(device, &[8192, 24], F32, 2)?);
    let first = matmul(&a, &b)?.to_f32()?;
    for round in 0..4 {
        assert_same_bits(&matmul(&a, &b)?.to_f32()?, &first, round);
    }
    Ok(())
}

/// A workspace, a copy, an epilogue and scratch, each on what the step before it wrote. The recording comes first.
fn graphs(gpu: &Device) -> Outcome {
    let (x, w) = (nan_tensor(gpu, &[16, 4104], F32)?, RowMajor.gaussian(gpu, &[4104, 32], F32, 1)?);
    let back = Scattered.gaussian(gpu, &[32, 4104], F32, 2)?;
    let steps = |x: &Tensor, total: &Tensor| {
        gemm(0.25, &Gemm::new().alpha(0.01).activation(Activation::Silu).apply(x, &w)?, &back, 0.5, x)?;
        let flat = x.as_strided(&[16 * 4104], &[1], 0)?;
        dot_into(&flat, &flat, total)
    };
    let (total, eager_total) = (nan_tensor(gpu, &[], F32)?, nan_tensor(gpu, &[], F32)?);
    let recording = gpu.record(|| (0..3).try_for_each(|_| steps(&x, &total)))?;
    for seed in [3, 4] {
        let eager = RowMajor.gaussian(gpu, x.shape(), F32, seed)?;
        copy(&eager, &x)?;
        recording.replay()?;
        (0..3).try_for_each(|_| steps(&eager, &eager_total))?;
        assert!(total.to_f32()?[0].is_finite());
        assert_same_bits(&x.to_f32()?, &eager.to_f32()?, "the replay");
        assert_same_bits(&total.to_f32()?, &eager_total.to_f32()?, "its inner product");
    }
    Ok(())
}

/// The last matrix, or the last row, lies more than 2³² bytes into its buffer.
fn large_strides(device: &Device) -> Outcome {
    const STRIDE: usize = (1 << 29) + 64;
    let (a, b) = (RowMajor.gaussian(device, &[3, 3, 64], F32, 1)?, RowMajor.gaussian(device, &[3, 64, 8], F32, 2)?);
    let memory = Tensor::zeros(device, &[2 * STRIDE + 256], F32)?;
    let expected = Vec::from_iter(matmul(&a, &b)?.to_f32()?.into_iter().map(f64::from));
    all([[STRIDE, 64, 1], [64, STRIDE, 1]].map(|strides| {
        let apart = memory.as_strided(a.shape(), &strides, 0)?;
        copy(&a, &apart)?;
        super::case::judge(&matmul(&apart, &b)?.to_f32()?, &expected, 1e-5, strides)
    }))
}
