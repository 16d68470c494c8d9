//! The operations on whole rows.

use super::Translation;
use super::operands::{as_ids, tiled, write_apart};
use crate::node::{Node, overlap};
use kukri::layer::{self, Expression, Norm, NormKind, Order, map_into};
use kukri::{DType, Result};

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
            ("SCALE", _) if product.float(1) == 0.0 => (self.constant(product.float(0))?, None, product),
            ("MUL", Some(&sum)) if sum.op() == "ADD" && self.feeds(product, sum) => {
                (other(product, first)?, Some(other(sum, product)?), sum)
            }
            _ => return Ok(0),
        };
        let (x, norm) = (self.tensor(first.source(0))?, bias.iter().fold(norm.weight(&weight), Norm::bias));
        write_apart(&self.tensor(last)?, |y| norm.apply_into(&x, y)).map(|()| 2 + usize::from(bias.is_some()))
    }

    /// The same norm and factor, of heads that lie side by side: the delta rule's queries and keys.
    pub(super) fn twin_norms(&self, steps: &[Node<'a>]) -> Result<usize> {
        let &[a, scaled_a, b, scaled_b, ref later @ ..] = steps else { return Ok(0) };
        let Some(norm) = norm(a).filter(|_| scaled_a.op() == "SCALE" && scaled_a.float(1) == 0.0) else { return Ok(0) };
        let is_alike = |a: Node, b: Node| (a.0.op, a.0.parameters, a.shape()) == (b.0.op, b.0.parameters, b.shape());
        if !is_alike(a, b) || !is_alike(scaled_a, scaled_b) {
            return Ok(0);
        }
        let (x, next, [outer, tokens, heads, size]) = (a.source(0), b.source(0), a.shape());
        let is_read_whole = |node| {
            let reads = |step: &Node| step.op() == "GATED_DELTA_NET" && step.sources().any(|(_, it)| it == node);
            self.is_read(node, 1) && later.iter().any(reads)
        };
        let is_idiom = (x.root(), x.strides(), x.type_name()) == (next.root(), next.strides(), "f32")
            && x != x.root()
            && next.0.view_offset == x.0.view_offset + heads * x.strides()[2]
            && [(a, scaled_a), (b, scaled_b)]
                .iter()
                .all(|&(norm, scaled)| self.feeds(norm, scaled) && scaled.root() == scaled && is_read_whole(scaled));
        if !is_idiom {
            return Ok(0);
        }
        let (shape, root) = ([outer, tokens, 2 * heads, size], self.memory(x.root())?);
        let both = root.part(x.0.view_offset..root.len())?.tensor(DType::F32, &shape, self.tensor(x)?.strides())?;
        let y = norm.weight(&self.constant(scaled_a.float(0))?).apply(&both)?;
        let halves = [(scaled_a, y.narrow(2, 0..heads)?), (scaled_b, y.narrow(2, heads..2 * heads)?)];
        self.moved_views.borrow_mut().extend(halves);
        Ok(4)
    }

    /// A table of one row needs no gathering, if it keeps its values while they are read. So it is with a single
    /// token's last layer, and with the state of a single sequence.
    pub(super) fn only_row(&self, steps: &[Node<'a>]) -> Result<usize> {
        let Some((&row, later)) = steps.split_first().filter(|(step, _)| step.op() == "GET_ROWS") else { return Ok(0) };
        let (table, mut unread) = (row.source(0), self.flow.and_then(|flow| flow.reads(row)).unwrap_or(0));
        let is_copy = unread > 0
            && (table.shape(), table.type_name()) == (row.shape(), row.type_name())
            && table.shape()[..3] == [1; 3]
            && table.is_contiguous()
            && !self.guests.borrow().contains(&table.root());
        if !is_copy {
            return Ok(0);
        }
        let changes_table = |step: Node<'a>| match self.is_temporary(step) || self.is_temporary(table) {
            true => step.root() == table.root(),
            false => overlap(&step.addresses(), &table.addresses()),
        };
        for &step in later.iter().take_while(|step| step.root() != row && !changes_table(**step)) {
            unread -= step.sources().filter(|(_, source)| source.root() == row).count();
            if unread == 0 {
                let memory = self.memory(table)?;
                self.temporaries.borrow_mut().insert(row, memory);
                self.guests.borrow_mut().insert(row);
                return Ok(1);
            }
        }
        Ok(0)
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
