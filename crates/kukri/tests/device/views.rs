//! Operands that are strided views. Inputs lie among NaNs, and outputs among values that must survive.

use crate::case::{Case, FEW_AND_MANY, INT4, all, assert_same_bits, gaussian, gaussian_tensor};
use crate::epilogues::everything;
use crate::{Outcome, Suite};
use kukri::{DType, Device, Linear, Precision, Tensor, Weight, linear};

/// Exact in every type, and no product's result.
const UNTOUCHED: f32 = -24576.0;

#[derive(Clone, Copy, Debug)]
pub enum Layout {
    Contiguous,
    /// Gaps between rows, which stay aligned for wide loads.
    Padded,
    /// Starts at an odd element, with an odd stride.
    Unaligned,
    Transposed,
    EveryOtherColumn,
    RepeatedRow,
    RepeatedColumn,
}

impl Layout {
    pub const WRITABLE: [Layout; 5] =
        [Layout::Contiguous, Layout::Padded, Layout::Unaligned, Layout::Transposed, Layout::EveryOtherColumn];

    /// A view that holds `values`, and the whole buffer, which holds `gap` elsewhere.
    fn place(self, device: &Device, values: &[f32], shape: [usize; 2], dtype: DType, gap: f32) -> Outcome<[Tensor; 2]> {
        const MARGIN: usize = 64;
        let [rows, columns] = shape;
        let (strides, offset) = match self {
            Layout::Contiguous => ([columns, 1], MARGIN),
            Layout::Padded => ([columns.next_multiple_of(8) + 8, 1], MARGIN),
            Layout::Unaligned => ([(columns + 2) | 1, 1], MARGIN + 1),
            Layout::Transposed => ([1, rows + 1], MARGIN),
            Layout::EveryOtherColumn => ([2 * columns, 2], MARGIN),
            Layout::RepeatedRow => ([0, 1], MARGIN),
            Layout::RepeatedColumn => ([1, 0], MARGIN),
        };
        let mut buffer = vec![gap; offset + rows * strides[0] + columns * strides[1] + MARGIN];
        for (index, &value) in values.iter().enumerate() {
            buffer[offset + index / columns * strides[0] + index % columns * strides[1]] = value;
        }
        let buffer = Tensor::from_f32(device, &buffer, &[buffer.len()], dtype)?;
        Ok([buffer.as_strided(&shape, &strides, offset)?, buffer])
    }
}

pub fn register(suite: &mut Suite) {
    for m in FEW_AND_MANY {
        let plain = Case::new(INT4, m).shape(203, 640);
        let exact = Case { precision: Precision::Exact, ..plain.dtype(DType::F32) };
        let cases =
            [("bf16", plain), ("f32", plain.dtype(DType::F32)), ("exact", exact), ("epilogue", everything(plain))];
        for (name, case) in cases {
            suite.add(format!("views::inputs::{name}_m{m}"), move |device| {
                let layouts = Layout::WRITABLE.into_iter().chain([Layout::RepeatedRow, Layout::RepeatedColumn]);
                all(layouts.map(|layout| check(device, case, layout, Layout::Contiguous)))
            });
            suite.add(format!("views::output::{name}_m{m}"), move |device| {
                all(Layout::WRITABLE.map(|layout| check(device, case, Layout::Contiguous, layout)))
            });
        }
    }
    suite.add("views::leading_axes", leading_axes);
    suite.add("views::operands_in_one_buffer", operands_in_one_buffer);
    suite.add("views::read_back", read_back);
}

/// The product on views has the bits of the one on contiguous copies, and writes nowhere else.
pub fn check(device: &Device, case: Case, inputs: Layout, output: Layout) -> Outcome {
    let Case { m, n, k, .. } = case;
    let input = |dtype, shape: [usize; 2], seed| -> Outcome<Tensor> {
        let [view, _] = inputs.place(device, &gaussian(shape[0] * shape[1], seed), shape, dtype, f32::NAN)?;
        Ok(view)
    };
    let x = input(case.x, [m, k], 2)?;
    let bias = case.bias.map(|dtype| input(dtype, [1, n], 3)).transpose()?;
    let bias = bias.map(|bias| bias.as_strided(&[n], &bias.strides()[1..], 0)).transpose()?;
    let residual = case.residual.map(|dtype| input(dtype, [m, n], 4)).transpose()?;
    let [y, buffer] = output.place(device, &vec![f32::NAN; m * n], [m, n], case.y, UNTOUCHED)?;
    let weight = Weight::new(device, &case.matrix()?)?;
    case.linear(&weight, bias.as_ref(), residual.as_ref()).apply_into(&x, &y)?;

    let copy = |view: &Tensor| Tensor::from_f32(device, &view.to_f32()?, view.shape(), view.dtype());
    let (bias, residual) = (bias.as_ref().map(copy).transpose()?, residual.as_ref().map(copy).transpose()?);
    let expected = case.linear(&weight, bias.as_ref(), residual.as_ref()).apply(&copy(&x)?)?.to_f32()?;
    assert!(expected.iter().all(|value| value.is_finite()));
    let [_, expected] = output.place(device, &expected, [m, n], case.y, UNTOUCHED)?;
    assert_same_bits(&buffer.to_f32()?, &expected.to_f32()?, format_args!("{inputs:?} to {output:?} in {case:?}"));
    Ok(())
}

fn leading_axes(device: &Device) -> Outcome {
    let case = Case::new(INT4, 6);
    let Case { n, k, .. } = case;
    let (weight, x) = (Weight::new(device, &case.matrix()?)?, case.activations(device)?);
    let expected = linear(&x, &weight)?.to_f32()?;

    let batched = linear(&x.as_strided(&[2, 1, 3, k], &[3 * k, 0, k, 1], 0)?, &weight)?;
    assert_eq!(batched.shape(), [2, 1, 3, n]);
    assert_same_bits(&batched.to_f32()?, &expected, "four axes");
    let single = linear(&x.as_strided(&[k], &[1], k)?, &weight)?;
    assert_eq!(single.shape(), [n]);
    assert_same_bits(&single.to_f32()?, &linear(&x.narrow(0, 1..2)?, &weight)?.to_f32()?, "one axis");
    // Metal and Vulkan do not promise the same bits in a batch.
    if device.portable_settings().is_err() {
        assert_same_bits(&single.to_f32()?, &expected[n..2 * n], "one axis, beside the batch");
    }
    Ok(())
}

fn operands_in_one_buffer(device: &Device) -> Outcome {
    let case = Case { residual: Some(DType::Bf16), ..Case::new(INT4, 3).shape(256, 256) };
    let matrix = case.matrix()?;
    let buffer = gaussian_tensor(device, &[9, 256], case.x, 0)?;
    let (x, y, residual) = (buffer.narrow(0, 0..3)?, buffer.narrow(0, 3..6)?, buffer.narrow(0, 6..9)?);
    let reference = case.reference(&matrix, &x, None, Some(&residual))?;
    Linear::new(&Weight::new(device, &matrix)?).residual(&residual).apply_into(&x, &y)?;
    case.judge(device, &reference, &y.to_f32()?)
}

fn read_back(device: &Device) -> Outcome {
    for dtype in DType::ALL {
        let tensor = Tensor::from_f32(device, &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0], &[2, 3], dtype)?;
        assert_eq!(tensor.transpose(0, 1)?.to_f32()?, [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
        assert_eq!(tensor.narrow(1, 1..3)?.to_f32()?, [1.0, 2.0, 4.0, 5.0]);
        assert_eq!(tensor.as_strided(&[2, 2], &[0, 2], 3)?.to_f32()?, [3.0, 5.0, 3.0, 5.0]);
        drop(tensor);
        assert_eq!(Tensor::zeros(device, &[5], dtype)?.to_f32()?, [0.0; 5]);
    }
    Ok(())
}
