//! Argmax, top-k and argsort, which are exact.

use super::Layout::{self, Gaps, Odd, Plain};
use crate::case::gaussian;
use crate::{Outcome, Suite};
use kukri::DType::{Bf16, F16, F32};
use kukri::layer::Order::{Ascending, Descending};
use kukri::layer::{argmax, argsort, argsort_into, top_k};
use kukri::ops::layer::reference;
use kukri::{DType, Device, Indices, Tensor};

const UNWRITTEN: i32 = -7;

pub fn register(suite: &mut Suite) {
    // The columns and how many are kept, around each change of kernel. Some leave a last run that is short.
    let cases = [
        (1, 1, F32, Plain),
        (128, 8, F32, Plain),
        (128, 128, F32, Gaps),
        (31, 20, F16, Odd),
        (512, 10, F32, Plain),
        (1001, 3, Bf16, Plain),
        (1001, 1001, Bf16, Plain),
        (2048, 2048, F16, Gaps),
        (5000, 5000, F32, Plain),
        (4100, 8, F32, Plain),
        (4100, 128, F32, Plain),
        (9001, 64, Bf16, Odd),
        (9001, 300, Bf16, Plain),
        (20_000, 20_000, Bf16, Plain),
        (248_320, 1, F32, Plain),
        (151_936, 40, F32, Plain),
    ];
    for case @ (columns, keep, ..) in cases {
        suite.add(format!("layers::sort::{keep}_of_{columns}"), move |device| check(device, case, 6));
    }
    suite.add("layers::sort::a_prompts_experts", |device| check(device, (128, 8, F32, Plain), 8200));
    // A million values take kernels of their own.
    let many = [
        (4096, 8, F16, Plain),
        (1028, 1, F32, Gaps),
        (4104, 5, F32, Plain),
        (4168, 7, Bf16, Gaps),
        (2304, 2, F16, Plain),
        (100, 100, F32, Plain),
        (24, 24, F16, Odd),
    ];
    for case @ (columns, keep, ..) in many {
        suite.add(format!("layers::sort::many::{keep}_of_{columns}"), move |device| {
            check(device, case, (1 << 20) / columns + 1)
        });
    }
    suite.add("layers::sort::known_values", known_values);
}

/// Rows take turns to be distinct, full of ties, rising, falling, nearly all masked, and full of special values.
fn values(columns: usize, row: usize) -> Vec<f32> {
    let special = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0, 1e-44, -1e-44];
    let shaped = |(column, normal): (usize, f32)| match row % 6 {
        0 => normal,
        1 => normal.round(),
        2 => column as f32,
        3 => -(column as f32),
        4 if normal < 3.5 => f32::NEG_INFINITY,
        4 => normal,
        _ => special[(normal.abs() * 1e3) as usize % special.len()],
    };
    gaussian(columns, row as u64).into_iter().enumerate().map(shaped).collect()
}

fn check(device: &Device, case: (usize, usize, DType, Layout), count: usize) -> Outcome {
    let (columns, keep, dtype, layout) = case;
    let all: Vec<f32> = (0..count).flat_map(|row| values(columns, row)).collect();
    let x = layout.place(device, &all, &[count, columns], dtype)?.tensor;
    for order in [Descending, Ascending] {
        let padded = Indices::new(device, &vec![UNWRITTEN; count * (keep + 1)], &[count, keep + 1])?;
        argsort_into(&x, order, &padded.narrow(1, 0..keep)?)?;
        for (row, (x, actual)) in x.to_f32()?.chunks(columns).zip(padded.to_vec()?.chunks(keep + 1)).enumerate() {
            let expected = [&reference::argsort(order, x)[..keep], &[UNWRITTEN]].concat();
            let wrong = actual.iter().zip(&expected).position(|(actual, expected)| actual != expected);
            assert_eq!(wrong.map(|rank| (rank, actual[rank], expected[rank])), None, "{order:?}, row {row}");
        }
    }
    Ok(())
}

fn known_values(device: &Device) -> Outcome {
    let x = Tensor::from_f32(device, &[1.0, 5.0, -2.0, 5.0, 0.0, f32::NAN, -0.0, 3.0], &[2, 4], F32)?;
    let best = argmax(&x)?;
    assert_eq!((best.shape(), best.to_vec()?), (&[2][..], vec![1, 1]));
    assert_eq!(top_k(&x, 2)?.to_vec()?, [1, 3, 1, 3]);
    assert_eq!(argsort(&x, Ascending)?.to_vec()?, [2, 0, 1, 3, 0, 2, 3, 1]);
    assert_eq!(top_k(&x, 0)?.shape(), [2, 0]);
    Ok(())
}
