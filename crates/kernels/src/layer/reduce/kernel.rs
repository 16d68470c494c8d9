//! The order of the steps, and the sums across a group between them.

use super::steps::{affine, normed, read_affine, read_record, read_values, scaled, sum_of_squares, terms};
use super::{Arguments, BIAS, Kernel, LAYER, Pass, SINK, WEIGHT};
use crate::layer::combine::{Combine, floats_across};
use crate::layer::operands::{Operands, Output};
use crate::layer::share::{Deal, Share};
use crate::target::block_index;
use crate::target::math::{exp, reciprocal};
use crate::target::memory::take_turn;
use crate::target::{Target, narrow, rounded_product};
use cubecl::prelude::*;
use kukri_ops::layer::Reduction;

#[cube]
pub fn reduce(
    operands: &Operands,
    y: &mut Output,
    arguments: &Arguments,
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    let (pattern, reduction, pass) = comptime![(kernel.pattern, kernel.reduction, kernel.pass)];
    let lanes = comptime![pattern.lanes];
    let share = own_share(&operands.deal, kernel, target);
    // For a single token a norm's weight and bias are cold, and can come while the kernel ahead runs.
    #[unroll]
    for slot in WEIGHT..comptime![BIAS + 1] {
        if comptime![kernel.applies(slot)] {
            operands.inputs[slot].prefetch(&share.only_if(share.row == 0), comptime![kernel.form(slot)]);
        }
    }
    if comptime![pass == Pass::Whole] {
        operands.inputs[0usize].prefetch_ahead(&share, &arguments.ahead, comptime![kernel.form(0)]);
    }
    let (x_row, y_row) = (operands.inputs[0usize].row(&share), y.place.row(&share));
    take_turn(target);

    let values = read_values(operands, x_row, &share, arguments.number, kernel);
    let weight = read_affine(operands, &share, WEIGHT, kernel);
    let mut sink = f32::NEG_INFINITY.runtime();
    if comptime![reduction == Reduction::Softmax && kernel.has(SINK)] {
        sink = operands.inputs[SINK].read_one(&share, comptime![kernel.form(SINK).dtype]);
    }
    let len = f32::cast_from(operands.deal.segment_len(share.segment, pattern));
    let first_record = share.row as usize * arguments.records as usize;

    let mut pivot = 0f32;
    if comptime![reduction == Reduction::Softmax || reduction == LAYER] {
        let how = comptime![if reduction == LAYER { Combine::FloatSum } else { Combine::FloatMax }];
        // A finite pivot leaves zeros, and no NaN, in a row that is all masked.
        let mut own = if comptime![reduction == LAYER] { 0f32.runtime() } else { max(sink, f32::MIN) };
        if comptime![pass == Pass::Finish] {
            for index in range_stepped(share.lane, arguments.records, lanes) {
                let record = read_record(operands, first_record + index as usize, target);
                own = if comptime![reduction == LAYER] { fma(record[0], record[3], own) } else { max(own, record[0]) };
            }
        } else {
            #[unroll]
            for index in 0..comptime![pattern.values()] {
                own = if comptime![reduction == LAYER] { own + values[index] } else { max(own, values[index]) };
            }
        }
        pivot = floats_across(own, how, lanes, target);
        if comptime![reduction == LAYER] {
            let part = if comptime![pass == Pass::Measure] { reciprocal(len, target) } else { arguments.per_column };
            pivot = rounded_product(pivot, part, target);
        }
    }

    let terms = terms(&values, pivot, &share, reduction);
    let mut sum = 0f32;
    let mut squares = 0f32;
    if comptime![pass == Pass::Finish] {
        for index in range_stepped(share.lane, arguments.records, lanes) {
            let record = read_record(operands, first_record + index as usize, target);
            let shift = record[0] - pivot;
            if comptime![reduction == Reduction::Softmax] {
                sum = fma(record[1], exp(shift, target), sum);
            } else {
                let moved = fma(record[3], shift, record[1]);
                sum += moved;
                squares += fma(shift, moved + record[1], record[2]);
            }
        }
    } else {
        #[unroll]
        for index in 0..comptime![pattern.values()] {
            sum += terms[index];
        }
        squares = sum_of_squares(&terms);
    }
    let sum = if comptime![kernel.needs_sum()] {
        floats_across(sum, Combine::FloatSum, lanes, target)
    } else {
        0f32.runtime()
    };
    let squares = if comptime![kernel.is_norm()] {
        floats_across(squares, Combine::FloatSum, lanes, target)
    } else {
        0f32.runtime()
    };

    let leads = share.has_row && share.lane == 0;
    if comptime![pass == Pass::Measure] {
        let mut record = Sequence::<u32>::new();
        record.push(u32::reinterpret(pivot));
        record.push(u32::reinterpret(sum));
        record.push(u32::reinterpret(squares));
        record.push(u32::reinterpret(len));
        y.write_record(leads, first_record + share.segment as usize, &record, target);
    } else if comptime![reduction == Reduction::Sum] {
        let dtype = comptime![kernel.y.dtype];
        y.write_one(leads, &share, 0u32, narrow(sum, dtype, target), comptime![dtype.size() as u32]);
    } else if comptime![reduction == Reduction::Softmax] {
        let total = sum + exp(sink - pivot, target);
        let scale = select(total == 0f32, 0f32, reciprocal(total, target));
        y.write_at(y_row, &share, &scaled(&terms, scale, target), comptime![kernel.y]);
    } else {
        let normed = normed(&terms, sum, squares, arguments, kernel, target);
        // It is read late, to spare registers.
        let bias = read_affine(operands, &share, BIAS, kernel);
        y.write_at(y_row, &share, &affine(&normed, &weight, &bias, kernel, target), comptime![kernel.y]);
    }
}

#[cube]
fn own_share(deal: &Deal, #[comptime] kernel: Kernel, #[comptime] target: Target) -> Share {
    if comptime![kernel.pass == Pass::Finish] {
        // The segments that were measured last are still in the cache.
        deal.share(deal.groups - 1 - block_index(target), UNIT_POS, comptime![kernel.pattern], target)
    } else {
        deal.own(comptime![kernel.pattern], comptime![kernel.pattern.threads()], target)
    }
}
