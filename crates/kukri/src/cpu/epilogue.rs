//! From finished sums to the output: bias, activation, residual and rounding.

use super::kernels::Common;
use super::layer::functions::join;
use super::memory::{Buffer, Grid};
use super::pool::Turn;
use crate::Activation;
use crate::backend::{LinearOperands, Storage};
use kukri_ops::{Axis, LinearOp, View2};
use std::ops::Range;

/// The most outputs of a token that one call finishes.
pub const MAX_OUTPUTS: usize = 128;

pub struct Epilogue<'a> {
    common: &'a dyn Common,
    bias: Option<Grid<'a>>,
    activation: Option<Activation>,
    residual: Option<Grid<'a>>,
    y: Grid<'a>,
}

impl<'a> Epilogue<'a> {
    pub fn new(common: &'a dyn Common, op: &LinearOp, operands: &LinearOperands<'a>, turn: &'a Turn) -> Self {
        let grid = |(storage, view): (&'a Storage, View2)| storage.get::<Buffer>().grid(view, turn);
        Epilogue {
            common,
            bias: operands.bias.zip(op.bias).map(grid),
            activation: op.options.activation,
            residual: operands.residual.zip(op.residual).map(grid),
            y: grid((operands.y, op.y)),
        }
    }

    /// Asks for what [`Epilogue::finish`] will read and write.
    pub fn prefetch(&self, token: &Axis, outputs: Range<usize>) {
        self.y.prefetch(token.y, outputs.clone());
        self.residual.iter().for_each(|residual| residual.prefetch(token.residual, outputs.clone()));
    }

    /// Writes one token's outputs from `first_output` on.
    ///
    /// # Safety
    /// No other thread may finish the same outputs of this token.
    pub unsafe fn finish(&self, token: &Axis, bias_row: usize, first_output: usize, sums: &mut [f32]) {
        let add = |grid: &Grid, row, sums: &mut [f32]| {
            let buffer = &mut [0.0; MAX_OUTPUTS][..sums.len()];
            join(sums, grid.borrow_or_read(row, first_output, buffer), |sum, term| sum + term);
        };
        if let Some(bias) = &self.bias {
            add(bias, bias.row(bias_row), sums);
        }
        if let Some(activation) = self.activation {
            self.common.activate(activation, sums);
        }
        if let Some(residual) = &self.residual {
            add(residual, token.residual, sums);
        }
        // SAFETY: validation leaves each element of Y overlapping nothing but its own residual, which was read above.
        unsafe { self.y.write(token.y, first_output, sums) }
    }

    /// Writes zeros to all of one token's outputs.
    ///
    /// # Safety
    /// No other thread may write to this token.
    pub unsafe fn clear(&self, token: &Axis) {
        // SAFETY: validation leaves the tokens of Y apart.
        unsafe { self.y.clear(token.y) }
    }
}
