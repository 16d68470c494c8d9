//! The weighted sum of a token's experts, or of its neighbours in a convolution.
//!
//! A thread takes one piece of each, so that a single token makes one trip to memory.

use super::Call;
use super::operands::{Access, Form, Operands, Output};
use super::share::{Deal, PLANE, Pattern, Walk};
use crate::arguments::arguments;
use crate::functions::{activate, zeros};
use crate::target::memory::{Count, take_turn};
use crate::{Launch, Target};
use cubecl::prelude::*;
use kukri_ops::Activation;
use kukri_ops::layer::{INPUTS, Mixture};

/// The most experts whose loads are under way together.
const MOST_AT_ONCE: usize = 8;
const WEIGHTS: usize = Mixture::WEIGHTS;
const RESIDUAL: usize = Mixture::RESIDUAL;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    outputs: Form,
    weights: Form,
    activation: Option<Activation>,
    residual: Option<Form>,
    y: Form,
    pub(super) pattern: Pattern,
    at_once: u32,
}

arguments! {
    /// A [`Mixture`], in bytes.
    pub struct Arguments {
        pub used: u32,
        pub output_stride: Count,
        pub weight_stride: Count,
    }
}

pub fn launch(call: &Call, Mixture { used, output_stride, weight_stride, activation }: Mixture) -> Launch {
    let pieces = Pattern { walk: Walk::Pieces, len: call.piece_len(&[0]), turns: 1, lanes: PLANE };
    let is_wide =
        call.op.columns.is_multiple_of(pieces.len as usize) && call.own_form(0, pieces).access == Access::Wide;
    let pattern = if is_wide { pieces } else { Pattern::single(PLANE) };
    let [outputs, weights, y] = [0, WEIGHTS, INPUTS].map(|slot| call.own_form(slot, pattern));
    let most = if weights.access == Access::Repeated { MOST_AT_ONCE } else { MOST_AT_ONCE / 2 };
    let at_once = used.div_ceil(used.div_ceil(most).max(1)).max(1) as u32;
    let kernel = Kernel { outputs, weights, activation, residual: call.form(RESIDUAL, pattern), y, pattern, at_once };
    let arguments = Arguments {
        used: used as u32,
        output_stride: (output_stride * outputs.dtype.size()).into(),
        weight_stride: (weight_stride * weights.dtype.size()).into(),
    };
    let deal = Deal::new(call.op.lens, call.op.columns, pattern);
    call.launch(super::Kernel::Mix(kernel), deal, deal.blocks(pattern, pattern.threads()), 0, arguments)
}

#[cube]
pub fn mix(
    operands: &Operands,
    y: &mut Output,
    arguments: &Arguments,
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    let (pattern, count, at_once) = comptime![(kernel.pattern, kernel.pattern.values(), kernel.at_once)];
    let share = operands.deal.own(pattern, comptime![pattern.threads()], target);
    let (outputs, weights) = (&operands.inputs[0usize], &operands.inputs[WEIGHTS]);
    let (outputs_row, weights_row, y_row) = (outputs.row(&share), weights.row(&share), y.place.row(&share));
    take_turn(target);

    let residual = if comptime![kernel.residual.is_some()] {
        operands.inputs[RESIDUAL].read(&share, comptime![kernel.residual.unwrap()])
    } else {
        Sequence::<f32>::new()
    };
    let mut sums = zeros(count);
    for first in range_stepped(0u32, arguments.used, at_once) {
        let mut factors = Sequence::<f32>::new();
        let mut values = Sequence::<f32>::new();
        #[unroll]
        for step in 0..at_once {
            let (expert, exists) = ((first + step) as usize, first + step < arguments.used);
            let byte = weights_row + expert * arguments.weight_stride.get(target);
            let own_factors = weights.read_at(byte, &share.only_if(exists), comptime![kernel.weights]);
            let row = outputs_row + expert * arguments.output_stride.get(target);
            let own = outputs.read_at(row, &share.only_if(exists), comptime![kernel.outputs]);
            #[unroll]
            for index in 0..count {
                factors.push(own_factors[index]);
                values.push(own[index]);
            }
        }
        #[unroll]
        for step in 0..comptime![at_once as usize] {
            #[unroll]
            for index in 0..count {
                let at = comptime![step * count + index];
                let sum = fma(factors[at], values[at], sums[index]);
                sums[index] = select(first + comptime![step as u32] < arguments.used, sum, sums[index]);
            }
        }
    }
    let mut results = Sequence::<f32>::new();
    #[unroll]
    for index in 0..count {
        if comptime![kernel.activation.is_some()] {
            sums[index] = activate(sums[index], comptime![kernel.activation.unwrap()], target);
        }
        results.push(if comptime![kernel.residual.is_some()] { sums[index] + residual[index] } else { sums[index] });
    }
    y.write_at(y_row, &share, &results, comptime![kernel.y]);
}
