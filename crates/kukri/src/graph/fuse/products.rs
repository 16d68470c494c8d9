//! What products take on: their siblings, a gate, and the step that feeds them.

use crate::backend::Storage;
use crate::fused::Products;
use crate::graph::program::Program;
use crate::step::{Op, Step};
use crate::{Activation, DType};
use kukri_kernels::linear::{MAX_MEMBERS, MAX_NORM_COLUMNS, Prologue};
use kukri_ops::layer::{Expression, Kind, LayerOp, NormKind, Operand, Reduction, Unary};
use kukri_ops::{LinearOp, View2};
use std::sync::Arc;

pub(super) fn products(step: &Step) -> Option<&Products> {
    if let Op::Products(products) = &step.op { Some(products) } else { None }
}

pub(super) fn products_mut(step: &mut Step) -> &mut Products {
    let Op::Products(products) = &mut step.op else { unreachable!("the step was seen to be products") };
    products
}

/// Gives a product the form that the other passes work on.
pub(super) fn open(program: &mut Program, at: usize) -> Option<()> {
    let step = &mut program.steps[at];
    let Op::Linear(op) = step.op else { return None };
    step.device.0.fuses_product(&op).then_some(())?;
    step.op = Op::Products(Products { members: vec![op], ..Products::default() });
    step.inputs.splice(..0, [const { None }; Products::MEMBERS]);
    Some(())
}

/// A map of `activation(gate) · up`, on the whole of two temporaries of f32.
struct Unit {
    activation: Activation,
    gate: Storage,
    up: Storage,
    y: DType,
    values: usize,
}

impl Unit {
    fn at(program: &Program, at: usize) -> Option<Unit> {
        let step = &program.steps[at];
        let Op::Layer(map @ LayerOp { kind: Kind::Map(expression), .. }) = step.op else { return None };
        let computes = |&(activation, gate): &(Activation, u8)| {
            let (gate, up) = (Expression::input(gate).unary(Unary::Activate(activation)), Expression::input(1 - gate));
            [gate * up, up * gate].contains(&expression)
        };
        let (activation, slot) = Activation::ALL.into_iter().flat_map(|it| [(it, 0), (it, 1)]).find(computes)?;
        let is_flat = |operand: Operand| map.rows() == 1 && (operand.offset, operand.column_stride) == (0, 1);
        let whole = |slot: u8| {
            let (operand, buffer) = (map.inputs[usize::from(slot)]?, step.input(slot.into()));
            let is_whole = program.temporary_bytes(buffer)? == map.columns * size_of::<f32>();
            (is_whole && is_flat(operand) && operand.dtype == DType::F32).then(|| buffer.clone())
        };
        let unit = Unit { activation, gate: whole(slot)?, up: whole(1 - slot)?, y: map.y.dtype, values: map.columns };
        is_flat(map.y).then_some(unit)
    }
}

/// Two products and the unit that joins them become one kernel.
pub(super) fn gate(program: &mut Program, at: usize) -> Option<()> {
    let unit = Unit::at(program, at)?;
    let sources = [program.sole_source(&unit.gate, at)?, program.sole_source(&unit.up, at)?];
    let [gate, up] = sources.map(|source| &*program.steps[source]);
    let (Products { members, gate: None, .. }, Products { members: others, gate: None, .. }) =
        (products(gate)?, products(up)?)
    else {
        return None;
    };
    let (op, [a, b], y) =
        (members[0], [gate, up].map(|step| Products::operands(step, 0)), &program.steps[at].outputs[0]);
    let is_bare = op.bias.is_none() && op.residual.is_none() && op.options.activation.is_none();
    let are_twins = members == others && a.x.is(b.x) && a.ids.map(Storage::id) == b.ids.map(Storage::id);
    let fills = op.y.dtype == DType::F32 && op.products() * op.m() * op.n() == unit.values;
    let moves = |&source: &usize| program.can_move(source, source + 1..at) && !program.is_used(y, source..source + 1);
    let can_join = is_bare && are_twins && fills && sources[0] != sources[1] && sources.iter().all(moves);
    if !can_join || !gate.device.0.can_gate(&op, [a.weight, b.weight]) {
        return None;
    }
    let mut step = Step { outputs: vec![y.clone()], ..gate.clone() };
    step.inputs[Products::UP] = Some(b.weight.clone());
    let fused = products_mut(&mut step);
    (fused.members[0].y.dtype, fused.gate) = (unit.y, Some(unit.activation));
    program.replace(at, step, &sources);
    Some(())
}

/// A later product of the same tokens joins this one.
pub(super) fn siblings(program: &mut Program, at: usize) -> Option<()> {
    let tokens = |step: &Step| {
        let products = products(step).filter(|products| products.gate.is_none())?;
        let op = Some(products.members[0]).filter(LinearOp::is_plain)?;
        Some((Products::operands(step, 0).x.id(), op.x, Arc::as_ptr(&step.device.0).addr()))
    };
    let own = tokens(&program.steps[at]).filter(|_| program.steps[at].outputs.len() < MAX_MEMBERS)?;
    let is_sibling = |&later: &usize| tokens(&program.steps[later]) == Some(own) && program.can_move(later, at..later);
    let users = program.users(Products::operands(&program.steps[at], 0).x, at);
    let later = users.into_iter().filter(|&later| later > at).find(is_sibling)?;
    let (mut step, sibling) = (Step::clone(&program.steps[at]), &program.steps[later]);
    products_mut(&mut step).members.extend(&products(sibling)?.members);
    step.inputs.extend_from_slice(&sibling.inputs[Products::MEMBERS..]);
    step.outputs.extend_from_slice(&sibling.outputs);
    program.replace(at, step, &[later]);
    Some(())
}

/// A unit that no gate took happens as the next product stages its tokens.
pub(super) fn unit_as_prologue(program: &mut Program, at: usize) -> Option<()> {
    let Unit { activation, gate, up, .. } = Unit::at(program, at).filter(|unit| unit.y == DType::F32)?;
    let fits = |op: &LinearOp| (op.x.dtype == DType::F32).then_some(op.x);
    let shape = Products { prologue: Prologue::Gate(activation), ..Products::default() };
    into_readers(program, at, &shape, [gate, up], fits)
}

/// So does an RMS norm with a weight, in each product that reads it.
pub(super) fn norm_as_prologue(program: &mut Program, at: usize) -> Option<()> {
    let step = &program.steps[at];
    let Op::Layer(norm @ LayerOp { kind: Kind::Reduce(Reduction::Norm(NormKind::Rms), epsilon), .. }) = step.op else {
        return None;
    };
    let ([Some(x), Some(weight), None, None], k) = (norm.inputs, norm.columns) else { return None };
    let rows = |operand| norm.as_rows(operand, norm.rows(), k);
    let dense =
        |offset| View2 { dtype: DType::F32, rows: norm.rows(), columns: k, row_stride: k, column_stride: 1, offset };
    let are_dense = rows(x)?.has_layout_of(&dense(x.offset)) && rows(norm.y)?.has_layout_of(&dense(0));
    let is_one_row = weight.column_stride == 1 && weight.strides.iter().all(|&stride| stride == 0);
    let buffers = [0, 1].map(|slot| step.input(slot).clone());
    if !are_dense || !is_one_row || k > MAX_NORM_COLUMNS || !program.is_constant(&buffers[1]) {
        return None;
    }
    let fits = |op: &LinearOp| {
        let axes = op.batch.iter().filter(|axis| axis.len > 1).map(|axis| axis.x);
        let mut starts = axes.chain([op.x.offset]).chain((op.m() > 1).then_some(op.x.row_stride));
        let reads_rows = op.k() == k && op.x.column_stride == 1 && starts.all(|start| start.is_multiple_of(k));
        (reads_rows && op.x.dtype == DType::F32).then_some(View2 { offset: op.x.offset + x.offset, ..op.x })
    };
    let (prologue, other_byte) = (Prologue::Norm(weight.dtype), weight.offset * weight.dtype.size());
    into_readers(program, at, &Products { prologue, epsilon, other_byte, ..Products::default() }, buffers, fits)
}

/// Drops step `at` if all its readers are products that can do its work. `fits` gives a member's view of `x`.
fn into_readers(
    program: &mut Program,
    at: usize,
    shape: &Products,
    [x, other]: [Storage; 2],
    fits: impl Fn(&LinearOp) -> Option<View2>,
) -> Option<()> {
    let between = program.steps[at].outputs[0].clone();
    let readers = program.readers(&between, at).filter(|_| !between.is(&x) && !between.is(&other))?;
    let until_read = at + 1..readers.last()? + 1;
    if program.is_written(&x, until_read.clone()) || program.is_written(&other, until_read) {
        return None;
    }
    let changed = |&reader: &usize| {
        let mut step = Step::clone(&program.steps[reader]);
        let old = products(&step).filter(|products| products.prologue == Prologue::None)?;
        let members = old.members.iter().map(|op| Some(LinearOp { x: fits(op)?, ..*op })).collect::<Option<_>>()?;
        let reads = step.inputs.iter().flatten().filter(|input| input.is(&between)).count();
        if reads != old.members.len() || !Products::operands(&step, 0).x.is(&between) {
            return None;
        }
        step.op = Op::Products(Products { members, gate: old.gate, ..shape.clone() });
        step.inputs.iter_mut().flatten().filter(|input| input.is(&between)).for_each(|input| *input = x.clone());
        step.inputs[Products::OTHER] = Some(other.clone());
        Some((reader, step))
    };
    for (reader, step) in readers.iter().map(changed).collect::<Option<Vec<_>>>()? {
        program.replace(reader, step, &[]);
    }
    program.remove(at);
    Some(())
}
