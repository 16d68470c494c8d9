//! The convolution and the delta rule of Qwen3.5's linear attention.

use super::Translation;
use super::operands::{reshaped, write_apart};
use crate::node::{Node, require};
use kukri::layer::{DeltaRule, convolve_into};
use kukri::{Activation, Error, Result, Tensor};

impl<'a> Translation<'a> {
    pub(super) fn convolution(&self, node: Node<'a>) -> Result<()> {
        self.convolve(node, None, node)
    }

    pub(super) fn activated_convolution(&self, steps: &[Node<'a>]) -> Result<usize> {
        match *steps {
            [node, next, ..] if node.op() == "SSM_CONV" && next.op() == "SILU" && self.feeds(node, next) => {
                self.convolve(node, Some(Activation::Silu), next).map(|()| 2)
            }
            _ => Ok(0),
        }
    }

    fn convolve(&self, node: Node<'a>, activation: Option<Activation>, output: Node<'a>) -> Result<()> {
        let x = self.tensor_of_rank(node.source(0), 3)?.transpose(1, 2)?;
        let weights = self.tensor_of_rank(node.source(1), 2)?.transpose(0, 1)?;
        write_apart(&self.tensor_of_rank(output, 3)?, |y| convolve_into(&x, &weights, activation, y))
    }

    /// ggml joins the tokens before a convolution to these with a channel in each row, which takes two transpositions.
    /// Where all that reads the result is a run of its columns, it keeps a token in each row instead.
    pub(super) fn joined_tokens(&self, steps: &[Node<'a>]) -> Result<usize> {
        let Some((&joined, later)) = steps.split_first().filter(|(step, _)| step.op() == "CONCAT") else {
            return Ok(0);
        };
        let [1, sequences, channels, len] = joined.shape() else { return Ok(0) };
        let first_column = |view: Node| if view == joined { 0 } else { view.0.view_offset / joined.0.strides[0] };
        let is_run = |step: Node, slot: usize, view: Node| {
            let is_placed = view.shape()[..3] == joined.shape()[..3] && view.strides()[1..] == joined.strides()[1..];
            is_placed
                && first_column(view) + view.0.lens[0] <= len
                && slot == 0
                && matches!(step.op(), "SSM_CONV" | "CPY")
        };
        let sources = later.iter().flat_map(|&step| step.sources().map(move |(slot, view)| (step, slot, view)));
        let readers: Vec<_> = sources.filter(|(.., view)| view.root() == joined).collect();
        let is_idiom = joined.integer(0) == 0
            && joined.dtype().is_ok()
            && self.is_read(joined, readers.len())
            && readers.iter().all(|&(step, slot, view)| is_run(step, slot, view));
        if !is_idiom {
            return Ok(0);
        }
        let turned =
            Tensor::unwritten(self.device, &[1, sequences, len, channels], joined.dtype()?)?.transpose(2, 3)?;
        self.concatenate_into(joined, &turned)?;
        for (.., view) in readers {
            let run = turned.narrow(3, first_column(view)..first_column(view) + view.0.lens[0])?;
            self.moved_views.borrow_mut().insert(view, run);
        }
        Ok(1)
    }

    /// Its output has the tokens' results, and then the snapshots.
    pub(super) fn delta_rule(&self, node: Node<'a>) -> Result<()> {
        let (all, outputs) = (self.tensor(node)?, values(node.source(2)));
        let shape = [&[snapshot_count(node)?], &state_shape(node)[..]].concat();
        let flat = reshaped(&all, &[values(node)])?;
        self.delta_rule_into(node, &reshaped(&flat.narrow(0, outputs..values(node))?, &shape)?)
    }

    /// Snapshots that are only copied to the cache go straight there.
    pub(super) fn delta_rule_to_cache(&self, steps: &[Node<'a>]) -> Result<usize> {
        let &[node, saved, ref later @ ..] = steps else { return Ok(0) };
        if [node.op(), saved.op()] != ["GATED_DELTA_NET", "CPY"] {
            return Ok(0);
        }
        let ([sequences, heads, rows, columns], source) = (state_shape(node), saved.source(0));
        let (output_bytes, count) = (values(node.source(2)) * size_of::<f32>(), saved.shape()[1]);
        let readers = || later.iter().flat_map(|step| step.sources()).filter(|(_, view)| view.root() == node);
        let is_idiom = (source.root(), source.0.view_offset) == (node, output_bytes)
            && source.is_contiguous()
            && saved.shape() == [1, count, sequences, heads * rows * columns]
            && saved.0.strides[0] == size_of::<f32>()
            && saved.type_name() == "f32"
            && count <= snapshot_count(node)?.min(node.source(2).0.lens[2])
            && self.is_read(node, 1 + readers().count())
            && readers().all(|(_, view)| view != node && view.0.view_offset + view.bytes() <= output_bytes);
        if !is_idiom {
            return Ok(0);
        }
        let cache = self.tensor_of_rank(saved, 3)?;
        let strides = [cache.strides()[0], cache.strides()[1], rows * columns, columns, 1];
        match self.delta_rule_into(node, &cache.as_strided(&[count, sequences, heads, rows, columns], &strides, 0)?) {
            Err(Error::Aliased(_)) => Ok(0),
            outcome => outcome.map(|()| 2),
        }
    }

    fn delta_rule_into(&self, node: Node<'a>, snapshots: &Tensor) -> Result<()> {
        let [q, k, v, gate, rate, state] = [0, 1, 2, 3, 4, 5].map(|slot| self.tensor(node.source(slot)));
        let (v, flat) = (v?, reshaped(&self.tensor(node)?, &[values(node)])?);
        let y = reshaped(&flat.narrow(0, 0..values(node.source(2)))?, v.shape())?;
        let rule = DeltaRule { q: &q?, k: &k?, v: &v, gate: &gate?, rate: &rate? };
        rule.apply_into(&reshaped(&state?, &state_shape(node))?, &y, snapshots)
    }
}

fn values(node: Node) -> usize {
    node.0.lens.iter().product()
}

fn state_shape(rule: Node) -> [usize; 4] {
    let ([sequences, _, heads, rows], [.., columns]) = (rule.source(2).shape(), rule.source(1).shape());
    [sequences, heads, rows, columns]
}

/// Earlier releases have no parameter for it. They give the state room for each snapshot, in another order.
fn snapshot_count(rule: Node) -> Result<usize> {
    require(values(rule.source(5)) == state_shape(rule).iter().product::<usize>(), "snapshots in the earlier order")?;
    Ok(rule.integer(0).max(1) as usize)
}
