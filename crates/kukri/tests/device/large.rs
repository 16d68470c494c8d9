//! Sizes and offsets past 2³¹.

use crate::case::{Case, INT4, assert_same_bits};
use crate::{Outcome, Suite};
use kukri::ops::reference::Product;
use kukri::{Device, Format, Linear, Matrix, Tensor, Weight, linear};
use rayon::prelude::*;
use std::sync::Mutex;

/// Each test takes over 4 GiB.
pub static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

pub fn register(suite: &mut Suite) {
    for (name, test) in [("weight", weight as fn(&Device) -> Outcome), ("strides", strides)] {
        // The CPU's instruction sets share all addressing.
        suite.add_where(
            |target| ["cpu", "cuda"].contains(&target),
            format!("large::{name}"),
            move |device| {
                let _alone = ONE_AT_A_TIME.lock();
                test(device)
            },
        );
    }
}

/// More than 2³¹ weights, and as many bytes.
fn weight(device: &Device) -> Outcome {
    // A prime, so that an offset that wraps lands on another row.
    const DISTINCT_ROWS: usize = 67;
    let case = Case::new(Format::Q8_0, 1).shape(12_347, 174_000);
    let distinct = Case { n: DISTINCT_ROWS, ..case }.matrix()?;
    let mut bytes = vec![0; case.n * distinct.row_bytes()];
    bytes.par_chunks_mut(distinct.bytes().len()).for_each(|rows| rows.copy_from_slice(&distinct.bytes()[..rows.len()]));
    let matrix = Matrix::new(case.format, case.n, case.k, bytes)?;

    let x = case.activations(device)?;
    let y = linear(&x, &Weight::new(device, &matrix)?)?.to_f32()?;
    let values = x.to_f32()?;
    for rows in [0..128, case.n - 128..case.n] {
        case.judge(device, &Product::new(&matrix, &values).reference_for_rows(rows), &y)?;
    }
    Ok(())
}

/// The last token lies more than 2³¹ elements into its buffer, first as an output and then as an input.
fn strides(device: &Device) -> Outcome {
    const STRIDE: usize = (1 << 30) + 64;
    let case = Case::new(INT4, 3).shape(256, 256);
    let (weight, x) = (Weight::new(device, &case.matrix()?)?, case.activations(device)?);
    let spread = Tensor::zeros(device, &[2 * STRIDE + case.n], case.y)?.as_strided(&[3, case.n], &[STRIDE, 1], 0)?;
    Linear::new(&weight).apply_into(&x, &spread)?;

    let close = linear(&x, &weight)?;
    assert_same_bits(&spread.narrow(0, 2..3)?.to_f32()?, &close.narrow(0, 2..3)?.to_f32()?, "as the output");
    assert_same_bits(&linear(&spread, &weight)?.to_f32()?, &linear(&close, &weight)?.to_f32()?, "as the input");
    Ok(())
}
