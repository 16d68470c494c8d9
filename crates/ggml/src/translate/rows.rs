//! The operations on whole rows.

use super::Translation;
use super::operands::{as_ids, tiled, write_apart};
use crate::node::Node;
use kukri::layer::{self, Expression, Norm, NormKind, Order, map_into};
use kukri::{DType, Result, Tensor};

impl<'a> Translation<'a> {
    pub(super) fn norm(&self, node: Node<'a>) -> Result<()> {
        norm(node).expect("it is a norm").apply_into(&self.tensor(node.source(0))?, &self.tensor(node)?)
    }

    /// A norm and a constant factor, or a weight and a sum. Kukri's graph finds a weight alone by itself.
    pub(super) fn affine_norm(&self, steps: &[Node<'a>]) -> Result<usize> {
        let &[first, product, ref later @ ..] = steps else { return Ok(0) };
        let Some(norm) = norm(first).filter(|_| self.feeds(first, product)) else { return Ok(0) };
        let other =
            |of: Node<'a>, known| tiled(self.tensor(of.source(usize::from(of.source(0) == known)))?, &of.shape());
        let (weight, bias, last) = match (product.op(), later.first()) {
            ("SCALE", _) if product.float(1) == 0.0 => {
                (Tensor::from_f32(self.device, &[product.float(0)], &[1], DType::F32)?, None, product)
            }
            ("MUL", Some(&sum)) if sum.op() == "ADD" && self.feeds(product, sum) => {
                (other(product, first)?, Some(other(sum, product)?), sum)
            }
            _ => return Ok(0),
        };
        let (x, norm) = (self.tensor(first.source(0))?, bias.iter().fold(norm.weight(&weight), Norm::bias));
        write_apart(&self.tensor(last)?, |y| norm.apply_into(&x, y)).map(|()| 2 + usize::from(bias.is_some()))
    }

    pub(super) fn sum(&self, node: Node<'a>) -> Result<()> {
        let (x, y) = (self.tensor(node.source(0))?, self.tensor(node)?);
        layer::sum_rows_into(&x, &y)?;
        if node.op() == "MEAN" { map_into(Expression::input(0) / x.shape()[3] as f32, &[&y], &y) } else { Ok(()) }
    }

    pub(super) fn sort(&self, node: Node<'a>) -> Result<()> {
        if node.op() == "ARGMAX" {
            return layer::argmax_into(&self.tensor_of_rank(node.source(0), 2)?, &self.ids(node, 1)?);
        }
        layer::argsort_into(&self.tensor(node.source(0))?, order(node), &self.ids(node, 4)?)
    }

    pub(super) fn gather(&self, node: Node<'a>) -> Result<()> {
        let (table, ids) = (node.source(0), self.ids(node.source(1), 3)?);
        if !table.is_quantized() {
            let [table, y] = self.moved(table, node)?;
            return layer::gather_into(&table, &ids, &y);
        }
        let ([outer, inner, ..], blocks) = (node.shape(), self.blocks(table, 4)?);
        if outer * inner == 1 {
            return self.define(node, &blocks.as_weight().rows(&ids, node.dtype()?)?);
        }
        // Each id counts within its own matrix.
        (0..outer * inner).map(|index| [index / inner, index % inner].map(|at| at..at + 1)).try_for_each(|[a, b]| {
            let (matrix, ids) =
                (blocks.narrow(0, a.clone())?.narrow(1, b.clone())?, ids.narrow(0, a.clone())?.narrow(1, b.clone())?);
            layer::copy(&matrix.as_weight().rows(&ids, node.dtype()?)?, &self.tensor(node)?.narrow(0, a)?.narrow(1, b)?)
        })
    }

    pub(super) fn scatter(&self, node: Node<'a>) -> Result<()> {
        if node.source(0).is_empty() {
            return Ok(());
        }
        let x = self.tensor(node.source(0))?;
        let ids = as_ids(&tiled(self.carried_ids(node.source(1), 3)?, x.shape())?)?;
        match node.is_quantized() {
            true => layer::scatter_blocks(&x, &ids, &self.quantized(node)?),
            false => layer::scatter(&x, &ids, &self.tensor(node)?),
        }
    }

    pub(super) fn add_rows(&self, node: Node<'a>) -> Result<()> {
        let ([a, b], table) = (Expression::inputs(), self.tensor_of_rank(node.source(1), 2)?);
        let rows = layer::gather(&table, &self.ids(node.source(2), 2)?)?;
        map_into(a + b, &[&self.tensor(node.source(0))?, &rows], &self.tensor(node)?)
    }
}

/// Of `ARGSORT` or `TOP_K`.
pub fn order(node: Node) -> Order {
    if node.op() == "ARGSORT" && node.integer(0) == 0 { Order::Ascending } else { Order::Descending }
}

fn norm<'t>(node: Node) -> Option<Norm<'t>> {
    let kind = match node.op() {
        "NORM" => NormKind::Layer,
        "RMS_NORM" => NormKind::Rms,
        "L2_NORM" => NormKind::L2,
        _ => return None,
    };
    Some(Norm::new(kind, node.float(0)))
}
