//! What llama.cpp spells out in many nodes, before and after a layer of experts.

use super::Translation;
use super::operands::{reshaped, write_apart};
use super::rows::order;
use crate::node::Node;
use kukri::Result;
use kukri::layer::{Order, mix_into, route};
use kukri::ops::layer::Router;

/// Whether it is the whole softmax of each row, with no scale or mask.
fn is_softmax(node: Node) -> bool {
    node.op() == "SOFT_MAX" && node.float(0) == 1.0 && node.sources().count() == 1 && node.root() == node
}

impl<'a> Translation<'a> {
    /// The first columns of an `ARGSORT` and their scores, with a softmax before or after.
    pub(super) fn router(&self, steps: &[Node<'a>]) -> Result<usize> {
        let before = steps.first().copied().filter(|&step| is_softmax(step));
        let &[sorted, gathered, ref after @ ..] = &steps[usize::from(before.is_some())..] else { return Ok(0) };
        if [sorted.op(), gathered.op()] != ["ARGSORT", "GET_ROWS"] || order(sorted) != Order::Descending {
            return Ok(0);
        }
        let (scores, ids) = (sorted.source(0), gathered.source(1));
        let ([1, 1, tokens, experts], [.., used]) = (scores.shape(), ids.shape()) else { return Ok(0) };
        let is_idiom = ids.root() == sorted
            && (ids.shape(), ids.strides(), ids.0.view_offset) == ([1, 1, tokens, used], sorted.strides(), 0)
            && gathered.source(0).shape() == [1, tokens, experts, 1]
            && gathered.source(0).is_all_of(scores)
            && before.is_none_or(|softmax| softmax == scores && self.is_read(softmax, 2))
            && self.is_read(sorted, 1 + after.iter().filter(|step| takes_experts(**step, ids)).count())
            && used <= Router::MAX_USED
            && experts <= Router::MAX_EXPERTS;
        let is_rows = |source: Node| source.is_all_of(gathered) && source.0.lens[0] == used;
        let (last, tail) = match (before, after) {
            _ if !is_idiom => return Ok(0),
            (None, &[softmax, ..])
                if is_softmax(softmax) && is_rows(softmax.source(0)) && self.is_read(gathered, 1) =>
            {
                (softmax, 1)
            }
            (None, _) => return Ok(0),
            (_, &[sum, clamp, quotient, ..])
                if [sum, clamp, quotient].map(Node::op) == ["SUM_ROWS", "CLAMP", "DIV"]
                    && is_rows(sum.source(0))
                    && is_rows(quotient.source(0))
                    && [clamp.source(0), quotient.source(1)] == [sum, clamp]
                    // The greatest shares of a softmax sum to more than that.
                    && clamp.float(0) * experts as f32 <= 1.0
                    && clamp.float(1) >= 1.0
                    && self.is_read(gathered, 2)
                    && [sum, clamp].iter().all(|&step| self.is_read(step, 1 + usize::from(clamp.root() == sum))) =>
            {
                (quotient, 3)
            }
            _ => (gathered, 0),
        };
        let logits = self.tensor_of_rank(before.map_or(scores, |softmax| softmax.source(0)), 2)?;
        let (chosen, weights) = route(&logits, used, tail > 0)?;
        self.choices.borrow_mut().insert(ids, chosen);
        self.define(last, &weights)?;
        Ok(usize::from(before.is_some()) + 2 + tail)
    }

    /// The product of the experts' outputs and their weights, the sums of its slices, and then a residual.
    pub(super) fn mixture(&self, steps: &[Node<'a>]) -> Result<usize> {
        let Some((&weighted, after)) = steps.split_first().filter(|(step, _)| step.op() == "MUL") else { return Ok(0) };
        let ([1, tokens, used @ 2..=Router::MAX_USED, len], strides) = (weighted.shape(), weighted.strides()) else {
            return Ok(0);
        };
        let is_slice = |source: Node, expert: usize| {
            let is_placed =
                source.0.view_offset == expert * strides[2] && source.strides()[2..] == [strides[1], strides[3]];
            source.root() == weighted && source.shape() == [1, 1, tokens, len] && is_placed
        };
        let adds = |(index, sum): (usize, &Node<'a>)| {
            let follows = || match index.checked_sub(1) {
                Some(earlier) => sum.source(0) == after[earlier] && self.is_read(after[earlier], 1),
                None => is_slice(sum.source(0), 0),
            };
            sum.op() == "ADD" && sum.root() == *sum && follows() && is_slice(sum.source(1), index + 1)
        };
        let is_idiom = weighted.source(1).shape() == [1, tokens, used, 1]
            && self.is_read(weighted, used)
            && after.get(..used - 1).is_some_and(|sums| sums.iter().enumerate().all(adds));
        if !is_idiom {
            return Ok(0);
        }
        let total = after[used - 2];
        let with_residual = after.get(used - 1).copied().filter(|&next| {
            next.op() == "ADD"
                && next.source(0) == total
                && next.source(1).shape() == total.shape()
                && self.is_read(total, 1)
        });
        let residual = with_residual.map(|sum| self.tensor_of_rank(sum.source(1), 2)).transpose()?;
        let outputs = self.tensor_of_rank(weighted.source(0), 3)?;
        let weights = reshaped(&self.tensor(weighted.source(1))?, &[tokens, used])?;
        let y = self.tensor_of_rank(with_residual.unwrap_or(total), 2)?;
        write_apart(&y, |y| mix_into(&outputs, &weights, residual.as_ref(), y))?;
        Ok(used + usize::from(residual.is_some()))
    }
}

fn takes_experts(step: Node, ids: Node) -> bool {
    step.optional(2) == Some(ids) && matches!(step.op(), "MUL_MAT_ID" | "ADD_ID")
}
