//! Products of bytes, which are exact.

use super::case::Case;
use super::case::Layout::{self, *};
use crate::case::all;
use crate::properties::for_all;
use crate::{Outcome, Suite};
use kukri::blas::{Int8Tensor, gemm_int8, matmul_int8};
use kukri::ops::blas::reference::int8_output;
use kukri::{DType, Device, Indices};
use proptest::{array, prelude::*, sample::select};
use rand::{RngExt, SeedableRng, rngs::SmallRng};

pub fn register(suite: &mut Suite) {
    let case = |sizes, layouts| Case { layouts, ..Case::new(DType::F32, sizes) };
    let native = case([40, 48, 320], [RowMajor, ColumnMajor, RowMajor]);
    let cases = [
        ("native", native),
        ("native_batch", native.batch([2, 3])),
        ("one_row", Case { sizes: [1, 48, 320], ..native }),
        ("row_major", case([40, 48, 320], [RowMajor; 3])),
        ("ragged", case([19, 37, 301], [Odd; 3])),
        ("no_terms", case([4, 8, 0], [RowMajor; 3])),
    ];
    for (name, case) in cases {
        suite.add(format!("blas::int8::{name}"), move |device| {
            all([0.0, 1.0].map(|beta| check(device, case.scales(1.0, beta))))
        });
    }
    suite.add("blas::int8::any_shape", move |device| {
        let layouts = array::uniform3(select([&Layout::LIBRARY[..], &[Scattered]].concat()));
        for_all(16, (array::uniform3(1..50usize), layouts, any::<bool>()), |(sizes, layouts, accumulate)| {
            let batches = [[1, 2], [2, 1], [2, 2]];
            check(device, Case { batches, ..case(sizes, layouts).scales(1.0, accumulate.into()) })
        })
    });
    suite.add("blas::int8::sums_beyond_f32", sums_beyond_f32);
}

fn check(device: &Device, case: Case) -> Outcome {
    let (shapes, k, accumulate) = (case.shapes(), case.sizes[2], case.options.beta != 0.0);
    let mut rng = SmallRng::seed_from_u64(0);
    let mut input = |operand: usize| -> Outcome<(Int8Tensor, Vec<i8>)> {
        let (view, len) = case.layouts[operand].view(&shapes[operand], DType::F32)?;
        let all = Vec::from_iter((0..len).map(|_| rng.random::<i8>()));
        let tensor = Int8Tensor::new(device, &all, &[len])?.as_strided(view.shape(), view.strides(), view.offset())?;
        let along_k = if operand == 1 { view.transpose(2, 3)? } else { view };
        Ok((tensor, (0..along_k.element_count()).map(|index| all[along_k.position(index)]).collect()))
    };
    let ((a, rows), (b, columns)) = (input(0)?, input(1)?);
    let (view, len) = case.layouts[2].view(&shapes[2], DType::F32)?;
    // As floats, these are subnormals and NaNs.
    let mut expected = Vec::from_iter((0..len).map(|_| rng.random_range(-5_000_000..5_000_000)));
    let whole = Indices::new(device, &expected, &[len])?;
    let done = gemm_int8(&a, &b, accumulate, &whole.as_strided(view.shape(), view.strides(), view.offset())?);
    done.map_err(|error| format!("{case:?}: {error}"))?;
    for (index, [row, column]) in case.starts().enumerate() {
        let c = &mut expected[view.position(index)];
        *c = int8_output(&rows[row..][..k], &columns[column..][..k], if accumulate { *c } else { 0 });
    }
    match whole.to_vec()?.into_iter().zip(expected).enumerate().find(|(_, (actual, expected))| actual != expected) {
        Some((at, (actual, expected))) => Err(format!("{case:?}: element {at} is {actual}, not {expected}").into()),
        None => Ok(()),
    }
}

fn sums_beyond_f32(device: &Device) -> Outcome {
    const K: usize = 4099;
    let (a, b) = (Int8Tensor::new(device, &[-127; 2 * K], &[2, K])?, Int8Tensor::new(device, &[127; 3 * K], &[K, 3])?);
    assert_eq!(matmul_int8(&a, &b)?.to_vec()?, [-127 * 127 * K as i32; 6]);
    Ok(())
}
