//! Combines a word from each lane of a group, in a fixed order, and gives every lane the same bits.

use super::share::PLANE;
use crate::target::{Target, plane_greatest, shuffle_xor};
use cubecl::prelude::*;

/// The shared memory of one call.
pub const SHARED_BYTES: u32 = 4 * PLANE;
/// Up to this many planes, reading all their results is quicker than shuffling them.
const READ_PLANES: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combine {
    FloatSum,
    FloatMax,
    Sum,
    Max,
}

impl Combine {
    fn neutral(self) -> u32 {
        if self == Combine::FloatMax { f32::MIN.to_bits() } else { 0 }
    }
}

/// Every thread of the block must call it. In a loop, a barrier must come between its rounds; another call has one.
#[cube]
pub fn across(word: u32, #[comptime] how: Combine, #[comptime] lanes: u32, #[comptime] target: Target) -> u32 {
    let mut total = within_plane(word, how, comptime![lanes.min(PLANE)], target);
    if comptime![lanes > PLANE] {
        let planes = comptime![lanes / PLANE];
        let mut results = Shared::<[u32]>::new_aligned_slice(PLANE as usize, 16usize);
        if UNIT_POS.is_multiple_of(PLANE) {
            results[(UNIT_POS / PLANE) as usize] = total;
        }
        sync_cube();
        if comptime![planes <= READ_PLANES] {
            total = results[0usize];
            #[unroll]
            for plane in 1..comptime![planes as usize] {
                total = join(total, results[plane], how);
            }
        } else {
            let plane = UNIT_POS % PLANE;
            let result = select(plane < planes, results[min(plane, planes - 1) as usize], comptime![how.neutral()]);
            total = within_plane(result, how, PLANE, target);
        }
    }
    total
}

#[cube]
pub fn floats_across(value: f32, #[comptime] how: Combine, #[comptime] lanes: u32, #[comptime] target: Target) -> f32 {
    f32::reinterpret(across(u32::reinterpret(value), how, lanes, target))
}

#[cube]
pub fn least_across(word: u32, #[comptime] lanes: u32, #[comptime] target: Target) -> u32 {
    across(word ^ u32::MAX, Combine::Max, lanes, target) ^ u32::MAX
}

#[cube]
fn within_plane(word: u32, #[comptime] how: Combine, #[comptime] lanes: u32, #[comptime] target: Target) -> u32 {
    let mut total = word;
    if comptime![how == Combine::Max && lanes == PLANE] {
        total = plane_greatest(word, target);
    } else {
        #[unroll]
        for level in 0..comptime![lanes.ilog2()] {
            total = join(total, shuffle_xor(total, comptime![1u32 << level], target), how);
        }
    }
    total
}

#[cube]
fn join(a: u32, b: u32, #[comptime] how: Combine) -> u32 {
    match how {
        Combine::FloatSum => u32::reinterpret(f32::reinterpret(a) + f32::reinterpret(b)),
        Combine::FloatMax => u32::reinterpret(max(f32::reinterpret(a), f32::reinterpret(b))),
        Combine::Sum => a + b,
        Combine::Max => max(a, b),
    }
}
