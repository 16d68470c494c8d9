//! Attention in one node or in several, and RoPE.

use super::Translation;
use super::operands::{reshaped, tiled};
use super::products::precision;
use crate::node::{Node, declined};
use kukri::layer::{Pairing, Rope, RopeOptions, Sections, Softmax, Yarn, copy};
use kukri::{Alibi, Attention, DType, Result, Tensor};

// RoPE's modes.
const ADJACENT: i32 = 0;
const NEOX: i32 = 2;
const SECTIONS: i32 = 8;
const INTERLEAVED_SECTIONS: i32 = 40;

impl<'a> Translation<'a> {
    pub(super) fn attention(&self, node: Node<'a>) -> Result<()> {
        self.attention_into(node, |_| self.tensor(node))
    }

    /// An output that only a product reads has the type that suits it.
    pub(super) fn attention_for_product(&self, steps: &[Node<'a>]) -> Result<usize> {
        let &[node, product, ..] = steps else { return Ok(0) };
        let is_idiom = [node.op(), product.op()] == ["FLASH_ATTN_EXT", "MUL_MAT"]
            && product.source(1).is_all_of(node)
            && self.is_read(node, 1);
        if !is_idiom {
            return Ok(0);
        }
        let output = |attention: &Attention| {
            let (dtype, x) = (attention.dtype_for_product(precision(product)), product.source(1));
            let y = Tensor::unwritten(self.device, &node.shape(), dtype)?;
            self.moved_views.borrow_mut().insert(x, reshaped(&y, &x.shape())?);
            Ok(y)
        };
        self.attention_into(node, output).map(|()| 1)
    }

    /// Its last two parameters ask for sums in f32, which they always are, and bound the keys that a query sees.
    fn attention_into(&self, node: Node<'a>, output: impl FnOnce(&Attention) -> Result<Tensor>) -> Result<()> {
        let (q, k, v) =
            (self.tensor(node.source(0))?, self.blocks(node.source(1), 4)?, self.blocks(node.source(2), 4)?);
        let (mask, sinks) = (self.mask(node, 3)?, self.optional(node, 4, 1)?);
        let [max_bias, soft_cap] = [1, 2].map(|index| Some(node.float(index)).filter(|&value| value != 0.0));
        let attention = Attention::new(&k, &v).scale(node.float(0));
        let attention = sinks.iter().fold(mask.iter().fold(attention, Attention::mask), Attention::sinks);
        let attention = max_bias.map(Alibi::Mask).into_iter().fold(attention, Attention::alibi);
        soft_cap.into_iter().fold(attention, Attention::soft_cap).apply_into(&q, &output(&attention)?.transpose(1, 2)?)
    }

    pub(super) fn softmax(&self, node: Node<'a>) -> Result<()> {
        let ([_, heads, ..], alibi) = (node.shape(), Alibi::Mask(node.float(1)));
        let by_head = |values: Tensor| values.as_strided(&[heads, 1, 1], &[values.strides()[0], 0, 0], 0);
        let slopes = (node.float(1) > 0.0).then(|| {
            let slopes = Vec::from_iter((0..heads).map(|head| alibi.slope(head, heads) as f32));
            Tensor::from_f32(self.device, &slopes, &[heads, 1, 1], DType::F32)
        });
        let (mask, sinks, slopes) =
            (self.mask(node, 1)?, self.optional(node, 2, 1)?.map(by_head).transpose()?, slopes.transpose()?);
        let softmax = mask.iter().fold(Softmax::new().scale(node.float(0)), Softmax::mask);
        let softmax = slopes.iter().fold(sinks.iter().fold(softmax, Softmax::sinks), Softmax::slopes);
        softmax.apply_into(&self.tensor(node.source(0))?, &self.tensor(node)?)
    }

    /// For the rows of the node's first source. It may have more.
    fn mask(&self, node: Node<'a>, slot: usize) -> Result<Option<Tensor>> {
        let [batch, heads, queries, _] = node.source(0).shape();
        let fitted = |mask: Tensor| tiled(mask.narrow(2, 0..queries)?, &[batch, heads, queries, mask.shape()[3]]);
        self.optional(node, slot, 4)?.map(fitted).transpose()
    }

    pub(super) fn rope(&self, node: Node<'a>) -> Result<()> {
        let (x, y, [_, tokens, ..]) = (self.tensor(node.source(0))?, self.tensor(node)?, node.shape());
        let count = |index| u16::try_from(node.integer(index)).map_err(|_| declined("so long a head"));
        // As when llama.cpp asks where the factors can live.
        if count(1)? == 0 {
            return copy(&x, &y);
        }
        let sections =
            |interleaved| Ok(Sections { pairs: [count(11)?, count(12)?, count(13)?, count(14)?], interleaved });
        let (pairing, sections): (_, Option<Result<_>>) = match node.integer(2) {
            ADJACENT => (Pairing::Adjacent, None),
            NEOX => (Pairing::Neox, None),
            mode @ (SECTIONS | INTERLEAVED_SECTIONS) => (Pairing::Neox, Some(sections(mode == INTERLEAVED_SECTIONS))),
            _ => return Err(declined("this mode")),
        };
        let [base, frequency_scale, extrapolation, magnitude, beta_fast, beta_slow] =
            [5, 6, 7, 8, 9, 10].map(|index| node.float(index));
        // A context of none spares no pair, and nor does one of a single token.
        let yarn = Yarn { original_context: node.integer(4).max(1) as u32, extrapolation, beta_fast, beta_slow };
        let options = RopeOptions {
            pairing,
            base,
            rotated: Some(count(1)?.into()),
            offset: count(15)?.into(),
            frequency_scale,
            magnitude,
            yarn: (extrapolation != 0.0).then_some(yarn),
            sections: sections.transpose()?,
        };
        let (mut positions, factors) = (self.ids(node.source(1), 1)?, self.optional(node, 2, 1)?);
        if options.sections.is_some() {
            positions = positions.as_strided(&[4, tokens], &[tokens, 1], 0)?;
        }
        factors.iter().fold(Rope::new(&positions, options), Rope::factors).apply_into(&x, &y)
    }
}
