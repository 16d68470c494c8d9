//! An elementwise step joins the product or the norm that feeds it, on every device.

use crate::graph::program::Program;
use crate::step::{Op, Step};
use crate::{Activation, DType};
use kukri_ops::View2;
use kukri_ops::layer::{Expression, Kind, LayerOp, Operand, Reduction, Unary};

/// A map that is the only reader of one of its inputs, and the step that writes that input.
struct Pair {
    map: LayerOp,
    expression: Expression,
    source: usize,
    slot: usize,
}

impl Pair {
    /// Those in which the source could run in the map's place, and write its output.
    fn ending_at(program: &Program, at: usize) -> Vec<Pair> {
        let step = &program.steps[at];
        let Op::Layer(map @ LayerOp { kind: Kind::Map(expression), .. }) = step.op else { return Vec::new() };
        let pair = |slot: usize| {
            let source = program.sole_source(step.inputs[slot].as_ref()?, at)?;
            let clashes = program.is_used(&step.outputs[0], source..source + 1);
            let is_twice = step.inputs[1 - slot].as_ref().is_some_and(|other| other.is(step.input(slot)));
            (!clashes && !is_twice && program.can_move(source, source + 1..at)).then_some(Pair {
                map,
                expression,
                source,
                slot,
            })
        };
        (0..2).filter_map(pair).collect()
    }

    /// The map's other input and its output, as rows like those that the source writes and the map reads.
    fn views(&self, written: View2) -> Option<(Option<View2>, View2)> {
        let rows = |operand: Operand| self.map.as_rows(operand, written.rows, written.columns);
        let read = rows(self.map.inputs[self.slot]?)?;
        // A narrower type would have rounded in between.
        let agrees = written.dtype == DType::F32 && read.has_layout_of(&written);
        Some((self.map.inputs[1 - self.slot].and_then(rows), rows(self.map.y).filter(|_| agrees)?))
    }

    fn commutes(&self, operator: fn(Expression, Expression) -> Expression) -> bool {
        let [a, b] = Expression::inputs();
        [operator(a, b), operator(b, a)].contains(&self.expression)
    }

    fn activation(&self) -> Option<Activation> {
        let of = |activation: &Activation| Expression::input(self.slot as u8).unary(Unary::Activate(*activation));
        Activation::ALL.into_iter().find(|activation| of(activation) == self.expression)
    }
}

/// A bias, an activation or a residual.
pub(super) fn into_product(program: &mut Program, at: usize) -> Option<()> {
    let (source, step) = Pair::ending_at(program, at).into_iter().find_map(|pair| {
        let (map, mut step) = (&program.steps[at], Step::clone(&program.steps[pair.source]));
        let Op::Linear(op) = &mut step.op else { return None };
        let (other, y) = pair.views(op.y).filter(|_| op.is_plain() && op.residual.is_none())?;
        let is_bare = op.options.activation.is_none();
        if pair.commutes(|a, b| a + b) {
            let (other, buffer) = (other?, map.input(1 - pair.slot));
            if is_bare && op.bias.is_none() && (other.rows == 1 || other.row_stride == 0) && !buffer.is(&map.outputs[0])
            {
                (op.bias, step.inputs[3]) = (Some(View2 { rows: 1, ..other }), Some(buffer.clone()));
            } else {
                (op.residual, step.inputs[4]) = (Some(other), Some(buffer.clone()));
            }
        } else {
            op.options.activation = Some(pair.activation().filter(|_| is_bare)?);
        }
        op.y = y;
        Some((pair.source, Step { outputs: map.outputs.clone(), ..step }))
    })?;
    program.replace(at, step, &[source]);
    Some(())
}

/// A weight, which ggml applies in a step of its own.
pub(super) fn into_norm(program: &mut Program, at: usize) -> Option<()> {
    let (source, step) = Pair::ending_at(program, at).into_iter().find_map(|pair| {
        let (map, mut step) = (&program.steps[at], Step::clone(&program.steps[pair.source]));
        let Op::Layer(norm @ LayerOp { kind: Kind::Reduce(Reduction::Norm(_), _), .. }) = &mut step.op else {
            return None;
        };
        let (weight, y) = pair.views(norm.as_rows(norm.y, norm.rows(), norm.columns)?)?;
        let (weight, buffer) = (weight?, map.inputs[1 - pair.slot].clone()?);
        // Later passes know a weight that all rows share by its stride, which a single row must have too.
        let weight = View2 { row_stride: if weight.rows == 1 { 0 } else { weight.row_stride }, ..weight };
        let is_bare = norm.inputs[1..].iter().all(Option::is_none);
        if !is_bare || !pair.commutes(|a, b| a * b) || program.may_alias(&buffer, &map.outputs[0]) {
            return None;
        }
        (norm.inputs[1], norm.y, step.inputs[1]) = (Some(Operand::of(weight)), Operand::of(y), Some(buffer));
        Some((pair.source, Step { outputs: map.outputs.clone(), ..step }))
    })?;
    program.replace(at, step, &[source]);
    Some(())
}
