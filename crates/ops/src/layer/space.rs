//! Operands of any rank and strides, brought into one form for every backend: rows along a few axes.

use crate::{Error, MAX_EXTENT, Result, View, View2};
use kukri_formats::DType;

/// The axes along which an operation's rows lie, once those that can be are merged.
pub const AXES: usize = 4;
/// The most values in one operation.
pub const MAX_ELEMENTS: usize = 1 << 35;

/// Where an operand's values lie in its buffer, in elements. A stride is zero where the operand is broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// Ids are i32, carried as f32.
    pub dtype: DType,
    /// Of the first value.
    pub offset: usize,
    /// The innermost axis comes first.
    pub strides: [usize; AXES],
    /// From one value of a row to the next.
    pub column_stride: usize,
}

impl Operand {
    /// For an operation whose rows lie along one axis.
    pub fn of(view: View2) -> Operand {
        let View2 { dtype, offset, row_stride, column_stride, .. } = view;
        Operand { dtype, offset, strides: [row_stride, 0, 0, 0], column_stride }
    }

    /// How far the row at a place along each axis lies from the first.
    pub fn row(&self, place: [usize; AXES]) -> usize {
        place.iter().zip(self.strides).map(|(at, stride)| at * stride).sum()
    }
}

/// What an operation lets happen to its last axes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Freedom {
    /// No value depends on another, so axes take the order that they have in the output's memory.
    Elementwise,
    /// The last axis stays.
    Rows,
    /// So does the one before it.
    Heads,
}

/// The shape that all of `shapes` repeat to, with their last axes aligned. Lengths that disagree fail later.
pub fn broadcast_shape<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Vec<usize> {
    shapes.into_iter().fold(Vec::new(), |known, shape| {
        let mut joint = [vec![1; shape.len().saturating_sub(known.len())], known].concat();
        joint.iter_mut().rev().zip(shape.iter().rev()).filter(|(len, _)| **len == 1).for_each(|(len, own)| *len = *own);
        joint
    })
}

struct Axis {
    len: usize,
    /// For each operand.
    strides: Vec<usize>,
}

pub(super) struct Space {
    pub lens: [usize; AXES],
    pub columns: usize,
    pub operands: Vec<Operand>,
}

impl Space {
    /// The views, of which the last is the output, have `shape` but perhaps for its last axis.
    pub fn new(shape: &[usize], views: &[&View], freedom: Freedom) -> Result<Space> {
        let axis = |index: usize| {
            let stride = |view: &&View| if view.shape()[index] > 1 { view.strides()[index] } else { 0 };
            Axis { len: shape[index], strides: views.iter().map(stride).collect() }
        };
        let mut free: Vec<Axis> = (0..shape.len()).rev().map(axis).collect();
        let kept = match freedom {
            Freedom::Elementwise => {
                free.sort_by_key(|axis| axis.strides.last().copied());
                0
            }
            Freedom::Rows => 1,
            Freedom::Heads => 2,
        };
        let mut axes: Vec<Axis> = free.drain(..kept).collect();
        for outer in free.into_iter().filter(|axis| axis.len != 1) {
            let continues =
                |inner: &Axis| inner.strides.iter().map(|stride| stride * inner.len).eq(outer.strides.clone());
            match axes[kept..].last_mut() {
                Some(inner) if continues(inner) || inner.len * outer.len == 0 => inner.len *= outer.len,
                _ => axes.push(outer),
            }
        }
        if axes.len() > AXES + 1 {
            let (shape, most) = (shape.to_vec(), AXES + 1);
            return Err(Error::Setting(format!(
                "the axes of {shape:?} do not merge into {most} in all operands: pass one slice at a time"
            )));
        }
        axes.resize_with(AXES + 1, || Axis { len: 1, strides: vec![0; views.len()] });

        let (lens, columns) = (std::array::from_fn(|index| axes[index + 1].len), axes[0].len);
        let limits = [
            ("the number of values", shape.iter().product(), MAX_ELEMENTS),
            ("the number of rows", lens.iter().product(), MAX_EXTENT),
            ("the length of a row", if freedom == Freedom::Elementwise { 0 } else { columns }, MAX_EXTENT),
        ];
        if let Some((what, extent, limit)) = limits.into_iter().find(|(_, extent, limit)| extent > limit) {
            return Err(Error::TooLarge { what, extent, limit });
        }
        let operand = |(at, view): (usize, &&View)| Operand {
            dtype: view.dtype(),
            offset: view.offset(),
            strides: std::array::from_fn(|index| axes[index + 1].strides[at]),
            column_stride: axes[0].strides[at],
        };
        Ok(Space { lens, columns, operands: views.iter().enumerate().map(operand).collect() })
    }
}
