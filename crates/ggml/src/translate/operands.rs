//! A node's memory as a tensor, ids or blocks.

use super::Translation;
use crate::host::lock;
use crate::node::{Node, declined, require};
use crate::store::Store;
use kukri::layer::copy;
use kukri::ops::View;
use kukri::{Blocks, DType, Error, Format, Indices, Memory, Result, Tensor};
use std::collections::hash_map::Entry;

/// Integers move as floats of their size, which no arithmetic touches.
const CARRIER: DType = DType::F32;

impl<'a> Translation<'a> {
    pub(super) fn memory(&self, node: Node<'a>) -> Result<Memory> {
        if node.is_empty() {
            return Memory::unwritten(self.device, 0);
        }
        if !self.is_temporary(node) {
            return Store::of(node)?.part(node.addresses());
        }
        let start = if node.root() == node { 0 } else { node.0.view_offset };
        match self.temporaries.borrow_mut().entry(node.root()) {
            Entry::Occupied(known) => known.get().part(start..start + node.bytes()),
            Entry::Vacant(new) => {
                let len = node.root().bytes().max(start + node.bytes());
                new.insert(Memory::unwritten(self.device, len)?).part(start..start + node.bytes())
            }
        }
    }

    pub(super) fn is_temporary(&self, node: Node<'a>) -> bool {
        self.flow.is_none_or(|flow| flow.reads(node).is_some())
    }

    pub(super) fn constant(&self, value: f32) -> Result<Tensor> {
        Ok(match lock(self.constants).entry(value.to_bits()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(Tensor::from_f32(self.device, &[value], &[1], DType::F32)?).clone(),
        })
    }

    /// With all four axes.
    pub(super) fn tensor(&self, node: Node<'a>) -> Result<Tensor> {
        self.tensor_of_rank(node, 4)
    }

    pub(super) fn tensor_of_rank(&self, node: Node<'a>, rank: usize) -> Result<Tensor> {
        self.view(node, node.dtype()?, rank)
    }

    pub(super) fn optional(&self, node: Node<'a>, slot: usize, rank: usize) -> Result<Option<Tensor>> {
        node.optional(slot).map(|source| self.tensor_of_rank(source, rank)).transpose()
    }

    /// For an operation that only moves values from `from` to `to`, and so takes i32 too.
    pub(super) fn moved(&self, from: Node<'a>, to: Node<'a>) -> Result<[Tensor; 2]> {
        let are_integers = [from, to].map(Node::type_name) == ["i32"; 2];
        let view = |node| if are_integers { self.view(node, CARRIER, 4) } else { self.tensor(node) };
        Ok([view(from)?, view(to)?])
    }

    /// Of i64, the low halves.
    pub(super) fn ids(&self, node: Node<'a>, rank: usize) -> Result<Indices> {
        let chosen = self.choices.borrow().get(&node).cloned();
        chosen.map_or_else(|| as_ids(&self.carried_ids(node, rank)?), Ok)
    }

    pub(super) fn carried_ids(&self, node: Node<'a>, rank: usize) -> Result<Tensor> {
        require(matches!(node.type_name(), "i32" | "i64"), node.type_name())?;
        self.view(node, CARRIER, rank)
    }

    /// Rows that have no gaps. Dense ones that do are copied first.
    pub(super) fn blocks(&self, node: Node<'a>, rank: usize) -> Result<Blocks> {
        let (format, shape) = (node.format()?, node.shape_of_rank(rank)?);
        let (memory, strides) = if node.0.strides[0] == format.description().block_bytes as usize {
            (self.memory(node)?, node.strides()[4 - rank..3].to_vec())
        } else {
            let dense = contiguous(&self.tensor_of_rank(node, rank)?)?;
            (dense.memory(), dense.strides()[..rank - 1].iter().map(|stride| stride * dense.dtype().size()).collect())
        };
        // SAFETY: ggml gives no operation on blocks an output that overlaps a source.
        unsafe { memory.blocks(format, &shape, &strides) }
    }

    /// The blocks that a node quantizes its first source into, if they will hold what ggml's own would.
    pub(super) fn quantized(&self, node: Node<'a>) -> Result<Blocks> {
        // Halves often fall on a tie between two codes, which Kukri may break the other way.
        require(node.source(0).dtype()? == DType::F32, "halves to quantize")?;
        // Kukri finds other codes for it, with less error. That is no loss to a cache, which nothing else could write to.
        require(node.format()? != Format::IQ4_NL || node.is_cache(), "iq4_nl outside a cache")?;
        require(node.0.strides[0] == node.format()?.description().block_bytes as usize, "blocks with gaps")?;
        self.blocks(node, 4)
    }

    fn view(&self, node: Node<'a>, dtype: DType, rank: usize) -> Result<Tensor> {
        if let Some(moved) = self.moved_views.borrow().get(&node) {
            return moved.as_strided(&node.shape_of_rank(rank)?, &moved.strides()[4 - rank..], 0);
        }
        let elements = |bytes: &usize| bytes.is_multiple_of(dtype.size()).then(|| bytes / dtype.size());
        let strides: Option<Vec<_>> = node.strides()[4 - rank..].iter().map(elements).collect();
        self.memory(node)?.tensor(dtype, &node.shape_of_rank(rank)?, &strides.ok_or_else(|| declined("odd strides"))?)
    }

    /// Gives a contiguous node the values of a tensor that nothing else writes to. A temporary just takes its memory.
    pub(super) fn define(&self, node: Node<'a>, values: &Tensor) -> Result<()> {
        let is_alike = values.dtype() == node.dtype()? && values.is_contiguous();
        if is_alike && node.root() == node && self.is_temporary(node) {
            self.temporaries.borrow_mut().insert(node, values.memory());
            return Ok(());
        }
        copy(values, &reshaped(&self.tensor(node)?, values.shape())?)
    }
}

/// For steps that were joined: ggml may have given the last one's output the memory of the first one's source.
pub fn write_apart(y: &Tensor, write: impl Fn(&Tensor) -> Result<()>) -> Result<()> {
    match write(y) {
        Err(Error::Aliased(_)) => {
            let apart = Tensor::unwritten(y.device(), y.shape(), y.dtype())?;
            write(&apart).and_then(|()| copy(&apart, y))
        }
        outcome => outcome,
    }
}

pub fn as_ids(carried: &Tensor) -> Result<Indices> {
    carried.memory().indices(carried.shape(), carried.strides())
}

fn contiguous(x: &Tensor) -> Result<Tensor> {
    kukri::layer::cast(x, x.dtype())
}

/// The same values in another shape, which is a copy unless they are contiguous.
pub fn reshaped(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    match x.is_contiguous() {
        _ if x.shape() == shape => Ok(x.clone()),
        true => x.as_strided(shape, View::contiguous(x.dtype(), shape)?.strides(), 0),
        false => reshaped(&contiguous(x)?, shape),
    }
}

/// Fills `y` with copies of `x`, side by side along each axis.
pub fn tile(x: &Tensor, y: &Tensor) -> Result<()> {
    let divides = x.shape().iter().zip(y.shape()).all(|(&own, len)| own > 0 && len.is_multiple_of(own));
    require(divides, "a shape that does not repeat to the other")?;
    let split = |tensor: &Tensor| {
        let axes = tensor.shape().iter().zip(tensor.strides()).zip(x.shape());
        let halves = axes.flat_map(|((len, &stride), &own)| [(len / own, own * stride), (own, stride)]);
        let (shape, strides): (Vec<_>, Vec<_>) = halves.unzip();
        tensor.as_strided(&shape, &strides, 0)
    };
    copy(&split(x)?, &split(y)?)
}

/// What repeats to `shape` in Kukri as `x` does in ggml, where any whole number of copies may fill an axis.
pub fn tiled(x: Tensor, shape: &[usize]) -> Result<Tensor> {
    let lens: Vec<usize> = x.shape().iter().zip(shape).map(|(&own, &len)| if own == 1 { 1 } else { len }).collect();
    if lens == x.shape() {
        return Ok(x);
    }
    let y = Tensor::unwritten(x.device(), &lens, x.dtype())?;
    tile(&x, &y).map(|()| y)
}
