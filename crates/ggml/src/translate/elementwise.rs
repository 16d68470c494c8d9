//! The operations that are expressions.

use super::Translation;
use super::operands::{tiled, write_apart};
use crate::node::{Node, require};
use kukri::Result;
use kukri::layer::{Expression, map_into};

/// `x · sigmoid(QUICK_GELU · x)` is near GELU.
const QUICK_GELU: f32 = 1.702;

impl<'a> Translation<'a> {
    pub(super) fn elementwise(&self, node: Node<'a>) -> Result<()> {
        require(expression(node, Expression::inputs()).is_some(), "this operation")?;
        self.map(&[node])
    }

    /// Up to three steps that feed one another. Two with two sources each stay apart, for a product to take them on.
    pub(super) fn chain(&self, steps: &[Node<'a>]) -> Result<usize> {
        // Three of the hard functions would not fit one expression.
        let is_known = |step: Node| {
            expression(step, Expression::inputs()).is_some()
                && !matches!(step.op(), "FILL" | "HARDSWISH" | "HARDSIGMOID")
        };
        let links = |pair: &&[Node<'a>]| {
            let has_one_source = pair.iter().any(|step| step.optional(1).is_none());
            has_one_source && self.feeds(pair[0], pair[1]) && pair.iter().copied().all(is_known)
        };
        match steps.windows(2).take(2).take_while(links).count() {
            0 => Ok(0),
            links => self.map(&steps[..=links]).map(|()| links + 1),
        }
    }

    fn map(&self, steps: &[Node<'a>]) -> Result<()> {
        let (mut inputs, mut latest) = (Vec::new(), None);
        for &step in steps {
            let mut operands = Expression::inputs();
            for (slot, source) in step.sources().filter(|_| step.op() != "FILL") {
                operands[slot] = match latest {
                    Some((earlier, value)) if earlier == source => value,
                    _ => {
                        inputs.push(tiled(self.tensor(source)?, &step.shape())?);
                        Expression::input(inputs.len() as u8 - 1)
                    }
                };
            }
            latest = Some((step, expression(step, operands).expect("each step is known")));
        }
        let (last, value) = latest.expect("there is a step");
        write_apart(&self.tensor(last)?, |y| map_into(value, &Vec::from_iter(&inputs), y))
    }

    /// Of two sources, or of the halves of one's rows, which its second parameter swaps.
    pub(super) fn gated_unit(&self, node: Node<'a>) -> Result<()> {
        let ([gate, up], [alpha, limit]) = (Expression::inputs(), [2, 3].map(|index| node.float(index)));
        let expression = match node.op() {
            "REGLU" => gate.relu() * up,
            "GEGLU" => gate.gelu() * up,
            "GEGLU_QUICK" => gate * (gate * QUICK_GELU).sigmoid() * up,
            "SWIGLU" => gate.silu() * up,
            "SWIGLU_OAI" => gate.clamped_swiglu(up, alpha, limit),
            _ => gate.min(limit).silu() * up.clamp(-limit, limit),
        };
        let (first, [.., len]) = (self.tensor(node.source(0))?, node.shape());
        let half = |is_second: bool| first.narrow(3, if is_second { len..2 * len } else { 0..len });
        let [gate, up] = match self.optional(node, 1, 4)? {
            Some(second) => [first.clone(), second],
            None => [half(node.integer(1) != 0)?, half(node.integer(1) == 0)?],
        };
        map_into(expression, &[&gate, &up], &self.tensor(node)?)
    }
}

/// What a node makes of its sources.
fn expression(node: Node, [x, other]: [Expression; 2]) -> Option<Expression> {
    let [first, second] = [0, 1].map(|index| node.float(index));
    let hard_sigmoid = || ((x + 3.0) / 6.0).clamp(0.0, 1.0);
    Some(match node.op() {
        "ADD" => x + other,
        "SUB" => x - other,
        "MUL" => x * other,
        "DIV" => x / other,
        "FILL" => first.into(),
        "SCALE" if second == 0.0 => x * first,
        "SCALE" => x * first + second,
        "CLAMP" => x.clamp(first, second),
        "LEAKY_RELU" => x.max(0.0) + x.min(0.0) * first,
        "SQR" => x * x,
        "ABS" => x.max(-x),
        "NEG" => -x,
        "EXP" => x.exp(),
        "TANH" => x.tanh(),
        "RELU" => x.relu(),
        "SILU" => x.silu(),
        "GELU" => x.gelu(),
        "GELU_QUICK" => x * (x * QUICK_GELU).sigmoid(),
        "SIGMOID" => x.sigmoid(),
        "SOFTPLUS" => x.softplus(),
        "HARDSIGMOID" => hard_sigmoid(),
        "HARDSWISH" => x * hard_sigmoid(),
        _ => return None,
    })
}
