//! A router's choice. A group picks a token's experts one after another, and lane `r` keeps the `r`-th.

use super::Call;
use super::combine::{self, Combine, across, floats_across};
use super::operands::{Form, Operands, Output};
use super::runs::{first_across, greatest, read_keys, remove, value_of};
use super::share::{Deal, PLANE, Pattern};
use crate::target::math::{exp, reciprocal};
use crate::target::memory::take_turn;
use crate::{Launch, Target};
use cubecl::prelude::*;
use kukri_ops::layer::Router;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    x: Form,
    pub(super) pattern: Pattern,
    normalize: bool,
}

/// The experts that a token uses.
pub type Arguments = u32;

pub fn launch(call: &Call, Router { used, normalize }: Router) -> Launch {
    // Even halves go four to a piece, so that 128 experts keep a whole plane busy.
    let pattern = Pattern::for_row(call.op.columns, 4, PLANE);
    let kernel = super::Kernel::Route(Kernel { x: call.own_form(0, pattern), pattern, normalize });
    let deal = Deal::new(call.op.lens, call.op.columns, pattern);
    call.launch(kernel, deal, deal.blocks(pattern, pattern.threads()), 4 * combine::SHARED_BYTES, used as u32)
}

#[cube]
pub fn route(operands: &Operands, y: &mut Output, used: &u32, #[comptime] kernel: Kernel, #[comptime] target: Target) {
    let (pattern, lanes) = comptime![(kernel.pattern, kernel.pattern.lanes)];
    let share = operands.deal.own(pattern, comptime![pattern.threads()], target);
    take_turn(target);
    let mut keys = read_keys(&operands.inputs[0usize], &share, 1u32, comptime![kernel.x]);
    // A finite pivot leaves zeros, and no NaN, in a row that is all masked.
    let pivot =
        max(value_of(across(greatest(&keys, comptime![pattern.values()]), Combine::Max, lanes, target)), f32::MIN);
    let mut total = 0f32;
    if comptime![!kernel.normalize] {
        #[unroll]
        for index in 0..comptime![pattern.values()] {
            total += term(keys[index], pivot, target);
        }
        total = floats_across(total, Combine::FloatSum, lanes, target);
    }

    let mut key = 0u32;
    let mut expert = 0u32;
    for rank in 0..*used {
        let first = first_across(&keys, &share, lanes);
        key = select(share.lane == rank, first.key, key);
        expert = select(share.lane == rank, first.column, expert);
        remove(&mut keys, first.column, &share);
        if comptime![kernel.normalize] {
            total += term(first.key, pivot, target);
        }
    }
    let weight = term(key, pivot, target) * select(total == 0f32, 0f32, reciprocal(total, target));
    y.write_one(key != 0, &share, share.lane, expert, 4u32);
    y.write_one(key != 0, &share, *used + share.lane, u32::reinterpret(weight), 4u32);
}

#[cube]
fn term(key: u32, pivot: f32, #[comptime] target: Target) -> f32 {
    select(key == 0, 0f32, exp(value_of(key) - pivot, target))
}
