//! Gathering and scattering rows.

use super::Layout::{self, Gaps, Odd, Plain};
use super::{judge, widened};
use crate::case::gaussian;
use crate::{Outcome, Suite};
use kukri::DType::{Bf16, F16, F32};
use kukri::layer::{gather, gather_into, scatter, scatter_blocks};
use kukri::ops::{QuantizeOp, WeightView};
use kukri::{Blocks, DType, Device, Format, Indices, Matrix};

const ROWS: usize = 9;
/// For two matrices. Some lie outside them.
const IDS: [i32; 12] = [8, 0, -1, 3, 9, 5, 1, i32::MAX, 7, i32::MIN, 2, 8];
const CASES: [(usize, DType, DType, Layout); 4] =
    [(1024, F32, F16, Plain), (128, Bf16, Bf16, Gaps), (1, F32, F32, Plain), (72, F16, F32, Odd)];

pub fn register(suite: &mut Suite) {
    suite.add("layers::rows::gather", |device| CASES.into_iter().try_for_each(|case| gathers(device, case)));
    suite.add("layers::rows::scatter", |device| CASES.into_iter().try_for_each(|case| scatters(device, case)));
    suite.add("layers::rows::one_table_takes_ids_of_any_shape", one_table);
    for (index, format) in QuantizeOp::FORMATS.into_iter().enumerate() {
        suite.add(format!("layers::rows::scatter_{format}"), move |device| quantizes(device, format, index));
    }
}

/// The row, counted through both matrices, that one of [`IDS`] names.
fn named(index: usize) -> Option<usize> {
    usize::try_from(IDS[index]).ok().filter(|&id| id < ROWS).map(|id| index / 6 * ROWS + id)
}

/// As the low halves of i64s, which is what ggml has.
fn ids(device: &Device) -> Outcome<Indices> {
    Ok(Indices::new(device, IDS.map(|id| [id, 0]).as_flattened(), &[24])?.as_strided(&[2, 6], &[12, 2], 0)?)
}

fn gathers(device: &Device, (columns, from, to, layout): (usize, DType, DType, Layout)) -> Outcome {
    let (table, y) =
        (layout.gaussian(device, &[2, ROWS, columns], from, 0)?, layout.output(device, &[2, 6, columns], to)?);
    gather_into(&table, &ids(device)?, &y.tensor)?;
    let values = table.to_f32()?;
    let row = |index| named(index).map_or(vec![0.0; columns], |row| widened(&values[row * columns..][..columns]));
    y.judge(&(0..IDS.len()).flat_map(row).collect::<Vec<_>>(), table)
}

fn scatters(device: &Device, (columns, from, to, layout): (usize, DType, DType, Layout)) -> Outcome {
    let (x, table) =
        (layout.gaussian(device, &[2, 6, columns], from, 1)?, layout.output(device, &[2, ROWS, columns], to)?);
    scatter(&x, &ids(device)?, &table.tensor)?;
    let mut expected = vec![f64::NAN; 2 * ROWS * columns];
    for (index, values) in x.to_f32()?.chunks(columns).enumerate() {
        named(index).inspect(|row| expected[row * columns..][..columns].copy_from_slice(&widened(values)));
    }
    table.judge(&expected, x)
}

fn one_table(device: &Device) -> Outcome {
    let table = Plain.gaussian(device, &[ROWS, 128], Bf16, 2)?;
    let y = gather(&table, &Indices::new(device, &[4, 4, 0, 8], &[2, 1, 2])?)?;
    assert_eq!(y.shape(), [2, 1, 2, 128]);
    let values = table.to_f32()?;
    judge(&y, &[4, 4, 0, 8].map(|row| widened(&values[row * 128..][..128])).concat(), "repeated ids")?;
    judge(&gather(&table.narrow(0, 0..0)?, &Indices::new(device, &[0], &[])?)?, &[0.0; 128], "an empty table")
}

/// Three heads share the ids of each of two sequences, in a cache whose slots hold all the heads.
fn quantizes(device: &Device, format: Format, index: usize) -> Outcome {
    let (columns, layout) = (160, if index == 1 { Odd } else { Gaps });
    let (x, bytes) =
        (layout.gaussian(device, &[2, 3, 6, columns], DType::ALL[index % 3], 3)?, format.row_bytes(columns)?);
    let (shape, strides) = ([2, 3, ROWS, columns], [3 * ROWS * bytes, bytes, 3 * bytes]);
    let before = Matrix::quantize(format, 6 * ROWS, columns, &gaussian(6 * ROWS * columns, 4))?;
    let cache = Blocks::new(device, &before, &[])?;
    let shared = ids(device)?.as_strided(&[2, 1, 6], &[12, 0, 2], 0)?;
    scatter_blocks(&x, &shared, &cache.as_strided(&shape, &strides, 0)?)?;

    let (view, mut expected) = (WeightView::raw(format, &shape, &strides, 0)?, before.bytes().to_vec());
    for (row, values) in x.to_f32()?.chunks(columns).enumerate() {
        if let Some(slot) = named(row / 18 * 6 + row % 6) {
            Matrix::quantize_row(format, values, &mut expected[view.row_span(row / 6 * ROWS + slot % ROWS)])?;
        }
    }
    assert!(cache.as_weight().to_matrix()?.bytes() == expected);
    Ok(())
}
