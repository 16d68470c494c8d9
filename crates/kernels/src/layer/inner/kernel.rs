//! The rounds, the sums across a group, and the epilogue.

use super::{Arguments, BIAS, Kernel, OLD, OTHER};
use crate::functions::activate;
use crate::layer::combine::{Combine, floats_across};
use crate::layer::operands::{Operands, Output};
use crate::layer::share::Share;
use crate::target::memory::take_turn;
use crate::target::{Target, narrow};
use cubecl::prelude::*;
use kukri_ops::layer::Terms;

#[cube]
pub fn inner(
    operands: &Operands,
    y: &mut Output,
    arguments: &Arguments,
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    let (pattern, rows) = comptime![(kernel.pattern, kernel.rows as usize)];
    let group = operands.deal.own(pattern, comptime![pattern.threads()], target);
    let early = group.only_if(CUBE_POS_X < arguments.early_blocks);
    #[unroll]
    for row in 0..rows {
        let share = in_round(&early, row, group.first as u32, arguments, kernel);
        operands.inputs[0usize].prefetch(&share, comptime![kernel.form(0)]);
        if comptime![kernel.has(OTHER) && rows == 1] {
            operands.inputs[OTHER].prefetch(&share, comptime![kernel.form(OTHER)]);
        }
    }
    take_turn(target);

    let addends = read_addends(operands, &group, arguments, kernel);
    let totals = if comptime![kernel.terms == Terms::Squares] {
        length(operands, &group, arguments, kernel)
    } else {
        sums(operands, &group, arguments, kernel)
    };
    #[unroll]
    for row in 0..rows {
        let mut result = fma(totals[row], arguments.alpha, addends[row]);
        if comptime![kernel.activation.is_some()] {
            result = activate(result, comptime![kernel.activation.unwrap()], target);
        }
        let wanted = group.has_row && group.lane == 0 && row_number(&group, row, kernel) < arguments.rows;
        let (share, word) = (in_round(&group, row, 0u32, arguments, kernel), narrow(result, kernel.y, target));
        y.write_one(wanted, &share, group.segment, word, comptime![kernel.y.size() as u32]);
    }
}

#[cube]
fn row_number(group: &Share, #[comptime] row: usize, #[comptime] kernel: Kernel) -> u32 {
    group.at_0 * comptime![kernel.rows] + comptime![row as u32]
}

/// A thread's values in one of its group's rows, from column `first` on. Rows past the last repeat it.
#[cube]
fn in_round(
    group: &Share,
    #[comptime] row: usize,
    first: u32,
    arguments: &Arguments,
    #[comptime] kernel: Kernel,
) -> Share {
    let left = select(group.left > 0 && first < arguments.columns, arguments.columns - first, 0u32);
    let row = min(row_number(group, row, kernel), arguments.rows - 1);
    group.moved(row, first as usize, left, comptime![kernel.pattern])
}

/// `beta · y + bias` for each row.
#[cube]
fn read_addends(
    operands: &Operands,
    group: &Share,
    arguments: &Arguments,
    #[comptime] kernel: Kernel,
) -> Sequence<f32> {
    let mut addends = Sequence::<f32>::new();
    #[unroll]
    for row in 0..comptime![kernel.rows as usize] {
        let share = in_round(group, row, 0u32, arguments, kernel);
        let mut addend = 0f32;
        if comptime![kernel.has(BIAS)] {
            addend = operands.inputs[BIAS].read_one(&share, comptime![kernel.form(BIAS).dtype]);
        }
        if comptime![kernel.has(OLD)] {
            let old = operands.inputs[OLD].read_one(&share, comptime![kernel.form(OLD).dtype]);
            addend = fma(old, arguments.beta, addend);
        }
        addends.push(addend);
    }
    addends
}

#[cube]
fn sums(operands: &Operands, group: &Share, arguments: &Arguments, #[comptime] kernel: Kernel) -> Sequence<f32> {
    let (rows, count) = comptime![(kernel.rows as usize, kernel.pattern.values())];
    let mut own = Array::<f32>::new(rows);
    #[unroll]
    for row in 0..rows {
        own[row] = 0f32;
    }
    for first in range_stepped(group.first as u32, arguments.columns, operands.deal.columns.low) {
        // Every load is under way before the first is used.
        let mut x = Sequence::<f32>::new();
        #[unroll]
        for row in 0..rows {
            let share = in_round(group, row, first, arguments, kernel);
            let values = operands.inputs[0usize].read(&share, comptime![kernel.form(0)]);
            #[unroll]
            for index in 0..count {
                x.push(values[index]);
            }
        }
        let share = in_round(group, 0usize, first, arguments, kernel);
        let other = if comptime![kernel.has(OTHER)] {
            operands.inputs[OTHER].read(&share, comptime![kernel.form(OTHER)])
        } else {
            Sequence::<f32>::new()
        };
        #[unroll]
        for row in 0..rows {
            own[row] += round_sum(&x, comptime![row * count], &other, &share, kernel);
        }
    }
    let mut totals = Sequence::<f32>::new();
    #[unroll]
    for row in 0..rows {
        totals.push(floats_across(own[row], Combine::FloatSum, comptime![kernel.pattern.lanes], group.target));
    }
    totals
}

/// Of the row that starts at `start` in `x`.
#[cube]
fn round_sum(
    x: &Sequence<f32>,
    #[comptime] start: usize,
    other: &Sequence<f32>,
    share: &Share,
    #[comptime] kernel: Kernel,
) -> f32 {
    let mut total = 0f32;
    #[unroll]
    for run in 0..comptime![kernel.pattern.values() / kernel.run()] {
        let mut sum = total;
        #[unroll]
        for index in comptime![run * kernel.run()]..comptime![(run + 1) * kernel.run()] {
            let value = x[comptime![start + index]];
            sum = if comptime![kernel.has(OTHER)] { fma(value, other[index], sum) } else { sum + value };
        }
        total = select(share.has(comptime![run * kernel.run()]), sum, total);
    }
    total
}

/// Squares are summed in units of the largest power of two so far, so that none overflows or vanishes.
#[cube]
fn length(operands: &Operands, group: &Share, arguments: &Arguments, #[comptime] kernel: Kernel) -> Sequence<f32> {
    let (count, lanes) = comptime![(kernel.pattern.values(), kernel.pattern.lanes)];
    let mut unit = f32::MIN_POSITIVE.runtime();
    let mut squares = 0f32;
    for first in range_stepped(group.first as u32, arguments.columns, operands.deal.columns.low) {
        let share = in_round(group, 0usize, first, arguments, kernel);
        let loaded = operands.inputs[0usize].read(&share, comptime![kernel.form(0)]);
        let mut values = Sequence::<f32>::new();
        let mut top = unit;
        #[unroll]
        for index in 0..count {
            values.push(select(share.has(index), loaded[index], 0f32));
            top = max(top, f32::abs(values[index]));
        }
        // The largest unit is the last whose inverse is normal.
        let larger = f32::reinterpret(min(u32::reinterpret(top) & 0x7f80_0000, comptime![253u32 << 23]));
        let mut round = 0f32;
        #[unroll]
        for index in 0..count {
            let scaled = values[index] * inverse(larger);
            round = fma(scaled, scaled, round);
        }
        squares = converted(squares, unit, larger) + round;
        unit = larger;
    }
    let common = floats_across(unit, Combine::FloatMax, lanes, group.target);
    let total = floats_across(converted(squares, unit, common), Combine::FloatSum, lanes, group.target);
    let mut lengths = Sequence::<f32>::new();
    lengths.push(f32::sqrt(total) * common);
    lengths
}

#[cube]
fn inverse(power_of_two: f32) -> f32 {
    f32::reinterpret(comptime![254u32 << 23] - u32::reinterpret(power_of_two))
}

/// A sum of squares in a larger unit.
#[cube]
fn converted(squares: f32, from: f32, to: f32) -> f32 {
    let ratio = from * inverse(to);
    squares * ratio * ratio
}
