//! RoPE. A thread takes one *unit*, which is a few pairs or a piece that is only copied, in a few heads of one token.

mod frequency;
mod unit;

pub use frequency::Double;
pub use unit::Unit;

use super::Call;
use super::operands::{Form, Operands, Output};
use super::share::{Deal, FEW_VALUES, PLANE, Pattern, TURNS, Walk};
use crate::arguments::{List, arguments};
use crate::target::memory::{Count, take_turn};
use crate::{Launch, Target};
use cubecl::prelude::*;
use kukri_ops::layer::{INPUTS, LayerOp, Pairing, Rotation, Sections};

const POSITIONS: usize = 1;
pub const FACTORS: usize = 2;
const PAIR_BITS: usize = Rotation::MAX_PAIRS.ilog2() as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pairing: Pairing,
    sections: Option<Sections>,
    pub(super) x: Form,
    factors: Option<Form>,
    pub(super) y: Form,
    pub(super) units: Pattern,
    /// A piece in each of the thread's heads. With NeoX pairs it has two such.
    pub(super) pieces: Pattern,
}

arguments! {
    pub struct Settings {
        pub heads: u32,
        pub offset: u32,
        pub pairs: u32,
        pub ramp_start: Double,
        pub ramp_slope: Double,
        pub ramp_first: u32,
        pub ramp_len: u32,
        pub magnitude: f32,
        pub coordinate_stride: Count,
    }
}

/// With the ratio of frequencies to the power of 1, 2, 4 and so on.
pub type Arguments = (Settings, List<Double, PAIR_BITS>);

impl Kernel {
    pub fn is_neox(self) -> bool {
        self.pairing == Pairing::Neox
    }

    /// The pairs of a unit, as a share of the factors.
    fn pairs(self) -> Pattern {
        let len = if self.is_neox() { self.pieces.len } else { self.pieces.len / 2 };
        Pattern { walk: Walk::Pieces, len, turns: 1, lanes: 1 }
    }
}

pub fn launch(call: &Call, rotation: &Rotation) -> Launch {
    let (kernel, deal, arguments) = plan(call, rotation, heads_at_once(&call.op), 1);
    call.launch(super::Kernel::Rope(kernel), deal, deal.blocks(kernel.units, kernel.units.threads()), 0, arguments)
}

pub fn heads_at_once(op: &LayerOp) -> u32 {
    if op.rows() * op.columns < FEW_VALUES { 1 } else { TURNS }
}

/// For threads that take `turns` heads each, in groups of at least `least_lanes`.
pub fn plan(call: &Call, rotation: &Rotation, turns: u32, least_lanes: u32) -> (Kernel, Deal, Arguments) {
    let (op, &Rotation { pairing, sections, offset, pairs, ratio, ramp, magnitude, coordinate_stride }) =
        (&call.op, rotation);
    let (run, least_len) = if pairing == Pairing::Neox { (pairs, 1) } else { (2 * pairs, 2) };
    let divides = |len: &u32| [run, offset, op.columns].iter().all(|count| count.is_multiple_of(*len as usize));
    let len = Some(call.piece_len(&[0, INPUTS])).filter(divides).unwrap_or(least_len);
    let pieces = Pattern { walk: Walk::Down, len, turns, lanes: 1 };
    let unit_count = (op.columns - 2 * pairs + run) / len as usize;
    let units = Pattern::single((1 << unit_count.trailing_zeros()).clamp(least_lanes.max(4), PLANE));

    let (x, y) = (call.own_form(0, pieces), call.own_form(INPUTS, pieces));
    let mut kernel = Kernel { pairing, sections, x, factors: None, y, units, pieces };
    kernel.factors = call.form(FACTORS, kernel.pairs());
    let mut lens = op.lens;
    lens[0] = lens[0].div_ceil(turns as usize);
    let deal = Deal::new(lens, unit_count, units);
    let settings = Settings {
        heads: op.lens[0] as u32,
        offset: offset as u32,
        pairs: pairs as u32,
        ramp_start: ramp.start.into(),
        ramp_slope: ramp.slope.into(),
        ramp_first: ramp.first as u32,
        ramp_len: ramp.len as u32,
        magnitude,
        coordinate_stride: (coordinate_stride * size_of::<i32>()).into(),
    };
    let powers = List(std::array::from_fn(|bit| Double::from(ratio.powf((1 << bit).into()))));
    (kernel, deal, (settings, powers))
}

#[cube]
pub fn rope(
    operands: &Operands,
    y: &mut Output,
    arguments: &(Settings, Sequence<Double>),
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    let share = operands.deal.own(comptime![kernel.units], comptime![kernel.units.threads()], target);
    let unit = Unit::new(share, &arguments.0, &arguments.1, kernel);
    take_turn(target);
    let x = unit.read(&operands.inputs[0usize], comptime![kernel.pieces], comptime![kernel.x]);
    let results = unit.turned(&x, &unit.angles(operands, &arguments.0));
    unit.write(y, 0usize, true, &results);
}
