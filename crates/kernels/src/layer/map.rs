//! The elementwise kernel: any expression, and so copies and casts, from or into rows that ids may choose.

use super::Call;
use super::operands::{Access, Form, Operands, Output};
use super::share::{Deal, FEW_VALUES, PLANE, Pattern, Share, TURNS, Walk};
use crate::arguments::{List, arguments};
use crate::functions::unary;
use crate::target::block_index;
use crate::target::math::quotient;
use crate::target::memory::{Count, take_turn};
use crate::target::{as_computed, rounded_product};
use crate::{Launch, Target};
use cubecl::prelude::*;
use kukri_ops::layer::{AXES, Binary, Expression, INPUTS, Kind, Operand, Program, Step};

pub const THREADS: u32 = 256;
/// To transpose, a block takes a square of this many threads a side, and each of them a square of values.
const SIDE: u32 = THREADS.isqrt();
/// The input that holds the ids.
const IDS: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Ids {
    Absent,
    ChooseInput,
    ChooseOutput,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    program: Program,
    /// Those that the program reads.
    inputs: [Option<Form>; INPUTS],
    y: Form,
    pattern: Pattern,
    ids: Ids,
}

arguments! {
    /// The rows of the table, or in a transposition those along the first axis.
    pub struct Rows {
        pub count: u32,
        pub stride: Count,
    }
}

pub type Arguments = (Rows, List<f32, { Expression::MAX_CONSTANTS }>);

impl Kernel {
    pub(super) fn registers(self) -> u32 {
        let forms = || self.inputs.into_iter().flatten().chain([self.y]);
        let is_light = self.pattern.walk == Walk::Pieces && forms().all(|form| form.access != Access::Narrow);
        if is_light { 64 } else { 255 }
    }
}

pub fn launch(call: &Call) -> Launch {
    let (op, len) = (call.op, call.piece_len(&[0, INPUTS]));
    let table = |rows: usize, stride: usize| Rows { count: rows as u32, stride: stride.into() };
    let (expression, ids, rows) = match (op.kind, op.inputs[0]) {
        (Kind::Map(expression), _) => (expression, Ids::Absent, table(0, 0)),
        (Kind::Gather(axis), Some(x)) => {
            (Expression::input(0), Ids::ChooseInput, table(axis.rows, axis.row_stride * x.dtype.size()))
        }
        (Kind::Scatter(axis), _) => {
            (Expression::input(0), Ids::ChooseOutput, table(axis.rows, axis.row_stride * op.y.dtype.size()))
        }
        _ => unreachable!("{op:?} is not elementwise"),
    };
    let (program, constants) = (expression.program(), List(expression.constants()));
    let is_read = |slot: usize| program.steps().contains(&Step::Input(slot as u8));
    let kernel = |call: &Call, pattern| {
        let inputs = std::array::from_fn(|slot| call.form(slot, pattern).filter(|_| is_read(slot)));
        Kernel { program, inputs, y: call.own_form(INPUTS, pattern), pattern, ids }
    };

    if let Some(turned) = (0..AXES).filter(|_| ids == Ids::Absent).find_map(|axis| transposing(call, axis, len)) {
        let mut kernel = kernel(&turned, Pattern { walk: Walk::Down, len, turns: len, lanes: SIDE });
        for (slot, form) in kernel.inputs.iter_mut().enumerate() {
            *form = form.map(|form| {
                if lies_down(&turned, slot, len) { Form { access: Access::Transposed, ..form } } else { form }
            });
        }
        let (mut lens, rows) = (turned.op.lens, table(turned.op.lens[0], 0));
        lens[0] = lens[0].div_ceil((SIDE * len) as usize);
        let deal = Deal::new(lens, op.columns, kernel.pattern);
        return turned.launch(super::Kernel::Map(kernel), deal, deal.groups, 0, (rows, constants));
    }

    let streams = (0..INPUTS).filter(|&slot| is_read(slot)).count();
    let most_turns = if op.rows() * op.columns < FEW_VALUES { 1 } else { TURNS / streams.clamp(1, 2) as u32 };
    let pieces = op.columns.div_ceil(len as usize);
    // Four lanes still fill two sectors of memory in each turn.
    let lanes = [PLANE, 4].into_iter().find(|&lanes| pieces >= (lanes * most_turns) as usize).unwrap_or(1);
    let turns = if pieces == 1 { 1 } else { most_turns };
    let mut pattern = Pattern { walk: Walk::Pieces, len, turns, lanes };
    if !op.columns.is_multiple_of(len as usize) || call.own_form(INPUTS, pattern).access != Access::Wide {
        pattern = Pattern { walk: Walk::Values, turns: turns.min(2), ..pattern };
    }
    let deal = Deal::new(op.lens, op.columns, pattern);
    call.launch(super::Kernel::Map(kernel(call, pattern)), deal, deal.blocks(pattern, THREADS), 0, (rows, constants))
}

/// The same call with `axis` first, if an input lies along that axis and the values make whole squares.
fn transposing(call: &Call, axis: usize, len: u32) -> Option<Call> {
    let turned = Call { op: call.op.with_first_axis(axis), ..*call };
    let is_whole = [turned.op.lens[0], call.op.columns].iter().all(|side| side.is_multiple_of(len as usize));
    (is_whole && (0..INPUTS).any(|slot| lies_down(&turned, slot, len))).then_some(turned)
}

/// Whether an input's pieces lie along the first axis.
fn lies_down(call: &Call, slot: usize, len: u32) -> bool {
    call.op.inputs[slot].is_some_and(|input| {
        let mut strides = input.strides;
        let column_stride = std::mem::replace(&mut strides[0], input.column_stride);
        column_stride == 1 && input.column_stride > 1 && call.is_aligned(slot, &Operand { strides, ..input }, len)
    })
}

#[cube]
pub fn map(
    operands: &Operands,
    y: &mut Output,
    arguments: &(Rows, Sequence<f32>),
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    let (rows, constants) = (&arguments.0, &arguments.1);
    let count = comptime![kernel.pattern.values()];
    let share = own_share(&operands.deal, rows.count, comptime![kernel.pattern], target);
    let mut starts = Sequence::<usize>::new();
    #[unroll]
    for slot in 0..INPUTS {
        starts.push(operands.inputs[slot].row(&share));
    }
    let y_start = y.place.row(&share);
    take_turn(target);

    let mut chosen = 0usize;
    let mut is_listed = true;
    if comptime![kernel.ids != Ids::Absent] {
        let id = operands.inputs[IDS].read_integer(&share, 0usize);
        chosen = id as usize * rows.stride.get(target);
        is_listed = id < rows.count;
    }
    let mut inputs = Sequence::<f32>::new();
    #[unroll]
    for slot in 0..INPUTS {
        if comptime![kernel.inputs[slot].is_some()] {
            let (input, form) = (&operands.inputs[slot], comptime![kernel.inputs[slot].unwrap()]);
            if comptime![kernel.ids == Ids::ChooseInput] {
                let values = input.read_at(starts[slot] + chosen, &share.only_if(is_listed), form);
                #[unroll]
                for index in 0..count {
                    inputs.push(select(is_listed, values[index], 0f32));
                }
            } else {
                let values = input.read_at(starts[slot], &share, form);
                #[unroll]
                for index in 0..count {
                    inputs.push(values[index]);
                }
            }
        }
    }

    let mut results = Sequence::<f32>::new();
    #[unroll]
    for index in 0..count {
        results.push(evaluate(&inputs, constants, index, kernel, target));
    }
    if comptime![kernel.ids == Ids::ChooseOutput] {
        y.write_at(y_start + chosen, &share.only_if(is_listed), &results, comptime![kernel.y]);
    } else {
        y.write_at(y_start, &share, &results, comptime![kernel.y]);
    }
}

#[cube]
fn own_share(deal: &Deal, rows: u32, #[comptime] pattern: Pattern, #[comptime] target: Target) -> Share {
    if comptime![pattern.walk == Walk::Down] {
        // A plane is 4 squares wide and 8 tall, so that both its loads and its stores fill whole sectors.
        let plane = UNIT_POS / PLANE;
        let across = plane % comptime![SIDE / 4] * 4 + UNIT_POS % 4;
        let down = plane / comptime![SIDE / 4] * 8 + UNIT_POS % PLANE / 4;
        let tile = deal.share(block_index(target), across, pattern, target);
        let row = (tile.at_0 * SIDE + down) * comptime![pattern.turns];
        tile.moved(row, tile.first, select(tile.left > 0 && row < rows, comptime![pattern.turns], 0u32), pattern)
    } else {
        deal.own(pattern, THREADS, target)
    }
}

/// `inputs` holds the share of each input that is read, one after another.
#[cube]
fn evaluate(
    inputs: &Sequence<f32>,
    constants: &Sequence<f32>,
    #[comptime] index: usize,
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) -> f32 {
    let count = comptime![kernel.program.steps().len()];
    let mut values = Sequence::<f32>::new();
    #[unroll]
    for at in 0..count {
        let step = comptime![kernel.program.steps()[at]];
        let value = match step {
            Step::Input(slot) => {
                let before = comptime![kernel.inputs[..slot as usize].iter().flatten().count()];
                inputs[comptime![before * kernel.pattern.values() + index]]
            }
            Step::Constant(constant) => constants[comptime![constant as usize]],
            Step::Unary(function, x) => unary(values[comptime![x as usize]], function, target),
            Step::Binary(operation, a, b) => {
                binary(values[comptime![a as usize]], values[comptime![b as usize]], operation, target)
            }
        };
        values.push(value);
    }
    values[comptime![count - 1]]
}

#[cube]
fn binary(a: f32, b: f32, #[comptime] operation: Binary, #[comptime] target: Target) -> f32 {
    match operation {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        // Fusing it with a sum would make the bits depend on the kernel.
        Binary::Mul => rounded_product(a, b, target),
        Binary::Div => quotient(a, b, target),
        Binary::Min => select(b < a, b, as_computed(a, target)),
        Binary::Max => select(b > a, b, as_computed(a, target)),
    }
}
