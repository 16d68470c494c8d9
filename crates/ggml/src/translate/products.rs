//! `MUL_MAT` and `MUL_MAT_ID`.

use super::Translation;
use super::operands::{tiled, write_apart};
use crate::node::{Node, overlap, require};
use kukri::{Linear, Precision, Result, Tensor};

/// The parameter that says how coarse the activations may become, and its value for f16. Finer types have lower ones.
const ACTIVATION_FLOOR: usize = 3;
const WEIGHT_FLOOR: usize = 2;
const HALVES: i32 = 20;

/// If the node is a product, the number of axes with which it takes its first source.
pub fn weight_rank(node: Node) -> Option<usize> {
    match node.op() {
        "MUL_MAT" => Some(node.source(0).rank()),
        "MUL_MAT_ID" => Some(3),
        _ => None,
    }
}

/// The fast kernels may round activations to int8.
pub fn precision(product: Node) -> Precision {
    if (1..=HALVES).contains(&product.integer(ACTIVATION_FLOOR)) { Precision::Exact } else { Precision::Fast }
}

impl<'a> Translation<'a> {
    pub(super) fn product(&self, node: Node<'a>) -> Result<()> {
        self.product_into(node, None, node)
    }

    /// `ADD_ID` after `MUL_MAT_ID` is the experts' bias.
    pub(super) fn biased_experts(&self, steps: &[Node<'a>]) -> Result<usize> {
        let &[product, sum, ..] = steps else { return Ok(0) };
        let is_idiom = [product.op(), sum.op()] == ["MUL_MAT_ID", "ADD_ID"]
            && [sum.source(0), sum.source(2)] == [product, product.source(2)]
            && sum.source(1).0.lens[1] == product.source(0).0.lens[2]
            // Weights that were sent from the host are free for ggml to reuse by then.
            && !overlap(&sum.addresses(), &product.source(0).addresses())
            && self.is_read(product, 1);
        if !is_idiom {
            return Ok(0);
        }
        self.product_into(product, Some(&self.tensor_of_rank(sum.source(1), 2)?), sum).map(|()| 2)
    }

    fn product_into(&self, node: Node<'a>, bias: Option<&Tensor>, output: Node<'a>) -> Result<()> {
        // The first two parameters ask for sums in f32, which they always are, and give a hint.
        require(node.integer(WEIGHT_FLOOR) == 0, "a floor on the weights' precision")?;
        let weight = match self.weights.get(&node.source(0)) {
            Some(packed) => packed.clone(),
            None => self.blocks(node.source(0), weight_rank(node).expect("it is a product"))?.as_weight().clone(),
        };
        let linear = Linear::new(&weight).precision(precision(node));
        let linear = bias.into_iter().fold(linear, Linear::bias);
        let Some(ids) = node.optional(2) else {
            return linear.apply_into(&self.tensor(node.source(1))?, &self.tensor(output)?);
        };
        let ([_, tokens, used, _], ids) = (node.shape(), self.ids(ids, 2)?);
        let x = tiled(self.tensor_of_rank(node.source(1), 3)?, &[tokens, used, weight.shape()[1]])?;
        write_apart(&self.tensor_of_rank(output, 3)?, |y| linear.experts(&ids).apply_into(&x, y))
    }
}
