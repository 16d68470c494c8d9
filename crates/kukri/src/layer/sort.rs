//! The order of the values along the last axis. Equal values keep theirs, and NaN counts as above infinity.

use super::{Order, run};
use crate::{Indices, Result, Tensor};
use kukri_ops::layer::LayerOp;

/// The column of each row's greatest value, in the shape of `x` less its last axis.
pub fn argmax(x: &Tensor) -> Result<Indices> {
    let shape = LayerOp::shape_with(&x.view, 1)?;
    ranked(x, &shape[..shape.len() - 1], |y| argmax_into(x, y))
}

/// [`argmax`], into `y`.
pub fn argmax_into(x: &Tensor, y: &Indices) -> Result<()> {
    top_k_into(x, &Indices(y.0.with_view(y.0.view.with_last_axis())))
}

/// The columns of each row's `k` greatest values, with the greatest first.
pub fn top_k(x: &Tensor, k: usize) -> Result<Indices> {
    ranked(x, &LayerOp::shape_with(&x.view, k)?, |y| top_k_into(x, y))
}

/// `y` is `[..., k]`.
pub fn top_k_into(x: &Tensor, y: &Indices) -> Result<()> {
    argsort_into(x, Order::Descending, y)
}

/// The columns of all of each row's values, in order.
pub fn argsort(x: &Tensor, order: Order) -> Result<Indices> {
    ranked(x, x.shape(), |y| argsort_into(x, order, y))
}

/// Rows of `y` that are shorter than those of `x` get the first columns in that order, for less work.
pub fn argsort_into(x: &Tensor, order: Order, y: &Indices) -> Result<()> {
    run(&LayerOp::sort(order, &x.view, &y.0.view)?, &[("x", Some(x))], &y.0)
}

fn ranked(x: &Tensor, shape: &[usize], write: impl FnOnce(&Indices) -> Result<()>) -> Result<Indices> {
    let y = Indices(Tensor::unwritten(&x.device, shape, Indices::CARRIER)?);
    write(&y).map(|()| y)
}
