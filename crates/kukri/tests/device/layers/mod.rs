//! The layer operations against their reference.
//!
//! On CUDA a kernel depends on the types, on each operand's [`Layout`], on the length of a row, and on whether there
//! are a million values, so cases vary one of these at a time.

mod everywhere;
mod experts;
mod map;
mod recurrent;
mod reduce;
mod refusals;
mod rope;
mod rotary;
mod rows;
mod sort;

use crate::case::gaussian;
use crate::{Outcome, Suite};
use kukri::ops::View;
use kukri::ops::layer::reference::{BOUND, error};
use kukri::{DType, Device, Tensor};
use std::fmt::Debug;

pub fn register(suite: &mut Suite) {
    everywhere::register(suite);
    experts::register(suite);
    map::register(suite);
    recurrent::register(suite);
    reduce::register(suite);
    refusals::register(suite);
    rope::register(suite);
    rotary::register(suite);
    rows::register(suite);
    sort::register(suite);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    Plain,
    /// Aligned gaps along every axis.
    Gaps,
    /// Rows start anywhere.
    Odd,
    /// The last two axes are swapped.
    Transposed,
}

/// A view among NaNs, which no result may depend on and no operation may write.
struct Placed {
    tensor: Tensor,
    whole: Tensor,
}

impl Layout {
    fn place(self, device: &Device, values: &[f32], shape: &[usize], dtype: DType) -> Outcome<Placed> {
        let (gap, offset) = match self {
            Layout::Gaps => (8, 16),
            Layout::Odd => (1, 3),
            Layout::Plain | Layout::Transposed => (0, 0),
        };
        let mut axes: Vec<usize> = (0..shape.len()).rev().collect();
        if self == Layout::Transposed {
            axes.swap(0, 1);
        }
        let (mut strides, mut reach) = (vec![0; shape.len()], 1);
        for axis in axes {
            (strides[axis], reach) = (reach, reach * shape[axis] + gap);
        }
        let (view, mut all) = (View::new(dtype, shape, &strides, offset)?, vec![f32::NAN; offset + reach + 64]);
        values.iter().enumerate().for_each(|(index, &value)| all[view.position(index)] = value);
        let whole = Tensor::from_f32(device, &all, &[all.len()], dtype)?;
        Ok(Placed { tensor: whole.as_strided(shape, &strides, offset)?, whole })
    }

    fn gaussian(self, device: &Device, shape: &[usize], dtype: DType, seed: u64) -> Outcome<Tensor> {
        Ok(self.place(device, &gaussian(shape.iter().product(), seed), shape, dtype)?.tensor)
    }

    fn output(self, device: &Device, shape: &[usize], dtype: DType) -> Outcome<Placed> {
        self.place(device, &[], shape, dtype)
    }
}

impl Placed {
    fn judge(&self, expected: &[f64], what: impl Debug) -> Outcome {
        let numbers = |tensor: &Tensor| tensor.to_f32().map(|values| values.iter().filter(|x| !x.is_nan()).count());
        assert_eq!(numbers(&self.whole)?, numbers(&self.tensor)?, "{what:?} wrote outside its output");
        judge(&self.tensor, expected, what)
    }
}

fn judge(y: &Tensor, expected: &[f64], what: impl Debug) -> Outcome {
    let error = error(&y.to_f32()?, expected, y.shape().last().copied().unwrap_or(1), y.dtype());
    if error <= BOUND { Ok(()) } else { Err(format!("{what:?} into {y:?}: the error is {error:.1e}").into()) }
}

fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

/// The values of an optional operand, repeated to `shape`.
fn repeated(tensor: Option<&Tensor>, shape: &[usize]) -> Outcome<Option<Vec<f32>>> {
    Ok(tensor.map(|tensor| tensor.broadcast(shape)?.to_f32()).transpose()?)
}
