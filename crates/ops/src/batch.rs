//! The leading axes of a product's operands, brought into one form for every backend.

use crate::View;

/// One leading axis, and how far a step along it moves in each operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Axis {
    pub len: usize,
    /// In the unit of [`crate::WeightView::strides`]; with experts, in the ids.
    pub weight: usize,
    /// These count elements.
    pub x: usize,
    pub residual: usize,
    pub y: usize,
}

impl Axis {
    /// An axis that is not there.
    pub const SINGLE: Axis = Axis { len: 1, weight: 0, x: 0, residual: 0, y: 0 };

    /// The axes of `y` but its last. `x` has as many, and the weight does not move along them.
    pub(crate) fn leading(x: &View, residual: Option<&View>, y: &View) -> Vec<Axis> {
        let axis = |i| Axis {
            len: y.shape()[i],
            weight: 0,
            x: x.strides()[i],
            residual: residual.map_or(0, |residual| residual.strides()[i]),
            y: y.strides()[i],
        };
        (0..y.shape().len() - 1).map(axis).collect()
    }

    /// How far `steps` along this axis move.
    pub(crate) fn times(self, steps: usize) -> Axis {
        let [weight, x, residual, y] = [self.weight, self.x, self.residual, self.y].map(|stride| stride * steps);
        Axis { len: self.len, weight, x, residual, y }
    }

    /// The fewest axes that go through the same places in the same order.
    pub(crate) fn merge(axes: impl IntoIterator<Item = Axis>) -> Vec<Axis> {
        let mut merged: Vec<Axis> = Vec::new();
        for inner in axes.into_iter().filter(|axis| axis.len != 1) {
            match merged.last_mut() {
                Some(outer) if (Axis { len: inner.len, ..*outer }) == inner.times(inner.len) => {
                    *outer = Axis { len: outer.len * inner.len, ..inner };
                }
                _ => merged.push(inner),
            }
        }
        merged
    }

    /// Where the `index`-th place along `axes` lies, in row-major order. Its `len` is one.
    pub fn place(axes: &[Axis], mut index: usize) -> Axis {
        axes.iter().rev().fold(Axis::SINGLE, |at, axis| {
            let step = axis.times(index % axis.len);
            index /= axis.len;
            Axis {
                len: 1,
                weight: at.weight + step.weight,
                x: at.x + step.x,
                residual: at.residual + step.residual,
                y: at.y + step.y,
            }
        })
    }
}
