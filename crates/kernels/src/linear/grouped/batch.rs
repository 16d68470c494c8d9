//! Where each row of a batch lies.

use crate::arguments::arguments;
use crate::ptx::{load, load_afresh};
use cubecl::prelude::*;
use kukri_ops::{Axis, LinearOp, View2};

arguments! {
    /// An axis of the rows, or a place along all of them. `x` and `y` count those operands' token strides.
    pub struct Step {
        pub len: u32,
        pub x: u32,
        pub y: u32,
        /// With experts it counts ids instead.
        pub matrix: u32,
    }
}

arguments! {
    /// Rows in row-major order along [`LinearOp::batch`] and then M.
    pub struct Batch {
        pub outer: Step,
        pub inner: Step,
        pub outer_repeat: Step,
        pub inner_repeat: Step,
        pub tokens: Step,
        /// Zero without experts.
        pub ids: u64,
        pub matrices: u32,
    }
}

/// All five axes of a product's rows.
pub(super) fn axes(op: &LinearOp) -> [Axis; 5] {
    let residual = op.residual.map_or(0, |residual| residual.row_stride);
    let [a, b, c, d] = op.batch;
    [a, b, c, d, Axis { len: op.m(), weight: 0, x: op.x.row_stride, residual, y: op.y.row_stride }]
}

impl Batch {
    /// The batch, and the product with all its rows as tokens, at strides that divide the distances between them.
    ///
    /// `None` if a row is too many such strides away, or if the residual lies otherwise than the output.
    pub(crate) fn flatten(op: &LinearOp, ids: u64) -> Option<(Batch, LinearOp)> {
        let axes = axes(op).map(|axis| if axis.len > 1 { axis } else { Axis::SINGLE });
        let unit = |stride: fn(&Axis) -> usize| Some(axes.iter().map(stride).fold(0, gcd)).filter(|&unit| unit > 0);
        // Where no row moves, any stride serves that spoils no alignment.
        let (x, y) = (unit(|axis| axis.x).unwrap_or(8), unit(|axis| axis.y).unwrap_or(8));
        let rows = op.products() * op.m();
        let last = Axis::place(&axes, rows - 1);
        u32::try_from((last.x / x).max(last.y / y).max(last.weight)).ok()?;
        if op.residual.is_some() && axes.iter().any(|axis| axis.residual != axis.y) {
            return None;
        }
        let [outer, inner, outer_repeat, inner_repeat, tokens] = axes.map(|axis| Step {
            len: axis.len as u32,
            x: (axis.x / x) as u32,
            y: (axis.y / y) as u32,
            matrix: axis.weight as u32,
        });
        let (ids, matrices) = match op.ids_offset {
            Some(offset) => (ids + 4 * offset as u64, op.weight.matrices() as u32),
            None => (0, outer.len * inner.len),
        };
        let flat = |view: View2, row_stride| View2 { rows, row_stride, ..view };
        let bias = op.bias.map(|bias| if ids == 0 { View2 { row_stride: 0, ..bias } } else { bias });
        let residual = op.residual.map(|residual| flat(residual, y));
        let op = LinearOp { bias, residual, ..LinearOp::plain(op.weight, flat(op.x, x), flat(op.y, y), op.options) };
        Some((Batch { outer, inner, outer_repeat, inner_repeat, tokens, ids, matrices }, op))
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cube]
impl Step {
    /// This place, moved along `axis` by its share of the index that `len` has left.
    fn along(&self, axis: &Step) -> Step {
        let steps = self.len % axis.len;
        Step {
            len: self.len / axis.len,
            x: self.x + steps * axis.x,
            y: self.y + steps * axis.y,
            matrix: self.matrix + steps * axis.matrix,
        }
    }
}

#[cube]
impl Batch {
    pub fn place(&self, row: u32) -> Step {
        let start = Step { len: row, x: 0u32, y: 0u32, matrix: 0u32 };
        let repeated = start.along(&self.tokens).along(&self.inner_repeat).along(&self.outer_repeat);
        repeated.along(&self.inner).along(&self.outer)
    }

    /// The matrix of a place. An expert's may be out of range, and a negative id reads as a huge one.
    pub fn matrix(&self, at: u32) -> u32 {
        let mut matrix = at;
        if self.ids != 0 {
            matrix = load_afresh::<u64, u32>(true, self.ids + u64::cast_from(at) * 4, 4u32);
        }
        matrix
    }

    /// With experts, the id of a row.
    pub fn expert(&self, row: u32) -> u32 {
        let at = row / self.inner.len * self.outer.matrix + row % self.inner.len * self.inner.matrix;
        load::<u64, u32>(self.ids + u64::cast_from(at) * 4, 4u32)
    }
}
