//! The operations that only move values.

use super::Translation;
use super::operands::{reshaped, tile};
use crate::node::{Node, require};
use kukri::layer::{copy, map_into};
use kukri::{Result, Tensor};

impl<'a> Translation<'a> {
    /// The values keep their order, whatever the two shapes.
    pub(super) fn copy(&self, node: Node<'a>) -> Result<()> {
        let source = node.source(0);
        let [x, y] = match [source, node].map(Node::is_quantized) {
            [false, false] => self.moved(source, node)?,
            [true, false] => [self.blocks(source, 4)?.as_weight().dequantize()?, self.tensor(node)?],
            [_, true] => return self.quantized(node)?.quantize_from(&reshaped(&self.tensor(source)?, &node.shape())?),
        };
        if y.is_contiguous() { copy(&x, &reshaped(&y, x.shape())?) } else { copy(&reshaped(&x, y.shape())?, &y) }
    }

    pub(super) fn concatenate(&self, node: Node<'a>) -> Result<()> {
        let [_, y] = self.moved(node, node)?;
        self.concatenate_into(node, &y)
    }

    pub(super) fn concatenate_into(&self, node: Node<'a>, y: &Tensor) -> Result<()> {
        let (axis, mut end) = (3 - node.integer(0) as usize, 0);
        node.sources().filter(|(_, source)| !source.is_empty()).try_for_each(|(_, source)| {
            let [x, _] = self.moved(source, source)?;
            end += x.shape()[axis];
            copy(&x, &y.narrow(axis, end - x.shape()[axis]..end)?)
        })
    }

    pub(super) fn repeat(&self, node: Node<'a>) -> Result<()> {
        let [x, y] = self.moved(node.source(0), node)?;
        tile(&x, &y)
    }

    /// With zeros. Its parameters are the lengths before and after, for each axis.
    pub(super) fn pad(&self, node: Node<'a>) -> Result<()> {
        let (x, y) = (self.tensor(node.source(0))?, self.tensor(node)?);
        require((0..8).all(|index| node.integer(index) >= 0), "a negative length")?;
        map_into(0.0.into(), &[], &y)?;
        let inside = (0..4).try_fold(y, |y, axis| {
            let start = node.integer(2 * (3 - axis)) as usize;
            y.narrow(axis, start..start + x.shape()[axis])
        });
        copy(&x, &inside?)
    }
}
