//! What a thread does to its own values.

use super::{Arguments, BIAS, Kernel, LAYER, MASK, Pass, RECORD_BYTES, SLOPE, WEIGHT};
use crate::layer::operands::Operands;
use crate::layer::share::Share;
use crate::target::math::{exp, inverse_root};
use crate::target::memory::load_if;
use crate::target::{Target, as_computed, rounded_product};
use cubecl::prelude::*;
use kukri_ops::layer::{NormKind, Reduction};

/// Softmax's scores, or else `x`. Those that the share does not have change no sum and no maximum.
#[cube]
pub fn read_values(
    operands: &Operands,
    row: usize,
    share: &Share,
    scale: f32,
    #[comptime] kernel: Kernel,
) -> Sequence<f32> {
    let (count, target) = comptime![(kernel.pattern.values(), share.target)];
    let needs_x = comptime![(kernel.reduction, kernel.pass) != (Reduction::Sum, Pass::Finish)];
    let x = operands.inputs[0usize].read_at(row, &share.only_if(needs_x), comptime![kernel.form(0)]);
    let mut values = Sequence::<f32>::new();
    if comptime![kernel.reduction != Reduction::Softmax] {
        or_zeros(&x, share)
    } else if comptime![kernel.has(MASK)] {
        let mask = operands.inputs[MASK].read(share, comptime![kernel.form(MASK)]);
        let mut slope = 1f32;
        if comptime![kernel.has(SLOPE)] {
            slope = operands.inputs[SLOPE].read_one(share, comptime![kernel.form(SLOPE).dtype]);
        }
        #[unroll]
        for index in 0..count {
            // What is masked may be NaN.
            let is_seen = share.has(index) && mask[index] != f32::NEG_INFINITY;
            values.push(select(is_seen, fma(x[index], scale, slope * mask[index]), f32::NEG_INFINITY));
        }
        values
    } else {
        #[unroll]
        for index in 0..count {
            values.push(select(share.has(index), rounded_product(x[index], scale, target), f32::NEG_INFINITY));
        }
        values
    }
}

/// With zeros for the values that the share does not have.
#[cube]
pub fn or_zeros(loaded: &Sequence<f32>, share: &Share) -> Sequence<f32> {
    let mut values = Sequence::<f32>::new();
    #[unroll]
    for index in 0..loaded.len() {
        values.push(select(share.has(index), loaded[index], 0f32));
    }
    values
}

#[cube]
pub fn read_record(operands: &Operands, index: usize, #[comptime] target: Target) -> Sequence<f32> {
    let words = load_if(true, &operands.earlier, index * RECORD_BYTES as usize, RECORD_BYTES, target);
    let mut record = Sequence::<f32>::new();
    #[unroll]
    for word in 0..words.len() {
        record.push(f32::reinterpret(words[word]));
    }
    record
}

#[cube]
pub fn terms(values: &Sequence<f32>, pivot: f32, share: &Share, #[comptime] reduction: Reduction) -> Sequence<f32> {
    let mut terms = Sequence::<f32>::new();
    #[unroll]
    for index in 0..comptime![share.pattern.values()] {
        if comptime![reduction == Reduction::Softmax] {
            terms.push(exp(values[index] - pivot, comptime![share.target]));
        } else if comptime![reduction == LAYER] {
            terms.push(select(share.has(index), values[index] - pivot, 0f32));
        } else {
            terms.push(values[index]);
        }
    }
    terms
}

#[cube]
pub fn normed(
    terms: &Sequence<f32>,
    sum: f32,
    squares: f32,
    arguments: &Arguments,
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) -> Sequence<f32> {
    if comptime![kernel.reduction == LAYER] {
        // What the pivot missed of the mean.
        let rest = rounded_product(sum, arguments.per_column, target);
        let variance = fma(-rest, rest, squares * arguments.per_column);
        let mut centred = Sequence::<f32>::new();
        #[unroll]
        for index in 0..terms.len() {
            centred.push(terms[index] - rest);
        }
        scaled(
            &centred,
            inverse_root(select(variance < 0f32, 0f32, as_computed(variance, target)) + arguments.number, target),
            target,
        )
    } else if comptime![kernel.reduction == Reduction::Norm(NormKind::L2)] {
        let scale = inverse_root(squares, target);
        scaled(terms, select(scale > arguments.number, arguments.number, as_computed(scale, target)), target)
    } else {
        scaled(terms, rms_scale(squares, arguments.per_column, arguments.number, target), target)
    }
}

#[cube]
pub fn rms_scale(squares: f32, per_column: f32, epsilon: f32, #[comptime] target: Target) -> f32 {
    inverse_root(fma(squares, per_column, epsilon), target)
}

#[cube]
pub fn sum_of_squares(terms: &Sequence<f32>) -> f32 {
    let mut squares = 0f32;
    #[unroll]
    for index in 0..terms.len() {
        squares = fma(terms[index], terms[index], squares);
    }
    squares
}

#[cube]
pub fn scaled(values: &Sequence<f32>, scale: f32, #[comptime] target: Target) -> Sequence<f32> {
    let mut scaled = Sequence::<f32>::new();
    #[unroll]
    for index in 0..values.len() {
        scaled.push(rounded_product(values[index], scale, target));
    }
    scaled
}

/// A norm's weight or bias, or no values.
#[cube]
pub fn read_affine(
    operands: &Operands,
    share: &Share,
    #[comptime] slot: usize,
    #[comptime] kernel: Kernel,
) -> Sequence<f32> {
    if comptime![kernel.applies(slot)] {
        operands.inputs[slot].read(share, comptime![kernel.form(slot)])
    } else {
        Sequence::<f32>::new()
    }
}

#[cube]
pub fn affine(
    values: &Sequence<f32>,
    weight: &Sequence<f32>,
    bias: &Sequence<f32>,
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) -> Sequence<f32> {
    let mut results = Sequence::<f32>::new();
    #[unroll]
    for i in 0..values.len() {
        let scaled =
            if comptime![kernel.has(WEIGHT)] { rounded_product(values[i], weight[i], target) } else { values[i] };
        results.push(if comptime![kernel.has(BIAS)] { scaled + bias[i] } else { scaled });
    }
    results
}
