//! Rows of a weight by their ids, as an embedding takes them.

use crate::blocks::Spacing;
use crate::case::{assert_refused, assert_same_bits, label, whole_blocks};
use crate::formats::shuffled;
use crate::stack::KINDS;
use crate::{Outcome, Suite};
use kukri::{DType, Device, Format, Indices, Matrix, Tensor, Weight};

const ROWS: usize = 3 * 37;
/// Both ends of each matrix of 37 rows, a repeat, and ids that name no row.
const IDS: [i32; 12] = [110, 0, 36, 37, 74, 9, 9, -1, 111, i32::MAX, i32::MIN, 73];

pub fn register(suite: &mut Suite) {
    for format in Format::variety() {
        suite.add(format!("lookup::{}::rows", label(format)), move |device| {
            let matrix = matrix(format)?;
            check(&Weight::new(device, &matrix)?, &matrix, DType::F32)
        });
    }
    for format in KINDS {
        let mut add = |name: &str, test: fn(&Device, Matrix) -> Outcome| {
            suite.add(format!("lookup::{}::{name}", label(format)), move |device| test(device, matrix(format)?));
        };
        add("halves", |device, matrix| {
            let weight = Weight::new(device, &matrix)?;
            check(Spacing::ODD.place(device, &matrix, &[3])?.as_weight(), &matrix, DType::Bf16)?;
            [DType::F16, DType::Bf16].into_iter().try_for_each(|dtype| check(&weight, &matrix, dtype))
        });
        add("stack", |device, matrix| check(&Weight::stacked(device, &matrix, &[3])?, &matrix, DType::F32));
        add("raw", |device, matrix| check(Spacing::ODD.place(device, &matrix, &[3])?.as_weight(), &matrix, DType::F32));
        add("act_order", |device, matrix| {
            let matrix = shuffled(matrix)?;
            check(&Weight::new(device, &matrix)?, &matrix, DType::F32)
        });
    }
    suite.add("lookup::into_a_view", into_a_view);
    suite.add("lookup::shapes_of_ids", shapes_of_ids);
}

fn matrix(format: Format) -> Outcome<Matrix<'static>> {
    Ok(Matrix::random(format, ROWS, whole_blocks(format, 577), 0)?)
}

fn check(weight: &Weight, matrix: &Matrix, dtype: DType) -> Outcome {
    check_ids(weight, matrix, &Indices::new(weight.device(), &IDS, &[IDS.len()])?, &IDS, dtype)
}

/// `ids` hold `values`.
fn check_ids(weight: &Weight, matrix: &Matrix, ids: &Indices, values: &[i32], dtype: DType) -> Outcome {
    let (k, rows) = (matrix.columns(), weight.rows(ids, dtype)?);
    assert_eq!((rows.shape(), rows.dtype()), (&[ids.shape(), &[k]].concat()[..], dtype));
    let mut expected = vec![0.0; values.len() * k];
    for (&id, row) in values.iter().zip(expected.chunks_mut(k)).filter(|&(&id, _)| (0..ROWS as i32).contains(&id)) {
        matrix.dequantize_row(id as usize, row);
        row.iter_mut().for_each(|value| *value = dtype.round(*value));
    }
    assert_same_bits(&rows.to_f32()?, &expected, format_args!("{ids:?} of {weight:?} as {dtype}"));
    Ok(())
}

fn into_a_view(device: &Device) -> Outcome {
    let matrix = matrix(KINDS[0])?;
    let (weight, k) = (Weight::new(device, &matrix)?, matrix.columns());
    let expected = Vec::from_iter(matrix.dequantize().into_iter().map(|value| DType::F16.round(value)));
    // On a word, and off one.
    for offset in [2, 3] {
        let whole = Tensor::zeros(device, &[ROWS * k + offset], DType::F16)?;
        weight.rows_into(None, &whole.as_strided(&[ROWS, k], &[k, 1], offset)?)?;
        assert_same_bits(&whole.to_f32()?, &[&vec![0.0; offset][..], &expected].concat(), "every row");
    }
    assert_refused(weight.rows_into(None, &Tensor::zeros(device, &[k, ROWS], DType::F16)?.transpose(0, 1)?), "gaps");
    Ok(())
}

fn shapes_of_ids(device: &Device) -> Outcome {
    let matrix = matrix(KINDS[0])?;
    let weight = Weight::new(device, &matrix)?;
    let check = |ids: &Indices, values: &[i32]| check_ids(&weight, &matrix, ids, values, DType::F32);
    let table = Indices::new(device, &IDS, &[3, 4])?;
    check(&table, &IDS)?;
    check(&table.narrow(1, 1..3)?, &[1, 2, 5, 6, 9, 10].map(|index| IDS[index]))?;
    check(&table.narrow(0, 1..1)?, &[])?;
    check(&Indices::new(device, &[5], &[])?, &[5])?;
    table.narrow(0, 1..2)?.write(&[1, 2, 3, 4])?;
    check(&table, &[&IDS[..4], &[1, 2, 3, 4], &IDS[8..]].concat())?;

    // Past what a 16-bit grid dimension counts.
    let (matrix, many): (_, Vec<i32>) =
        (Matrix::random(KINDS[1], ROWS, 32, 0)?, (0..65_537).map(|id| id % 113).collect());
    check_ids(&Weight::new(device, &matrix)?, &matrix, &Indices::new(device, &many, &[many.len()])?, &many, DType::F32)
}
