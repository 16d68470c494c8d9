//! Combines a word from each lane of a group, in a fixed order, and gives every lane the same bits.

use super::share::PLANE;
use crate::ptx::warp_max;
use crate::target::{Target, shuffle_xor};
use cubecl::prelude::*;

const MOST_THREADS: u32 = 1024;
/// The shared memory of one call on CUDA.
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
    let width = comptime![target.plane()];
    let mut total = within_plane(word, how, comptime![lanes.min(width)], target);
    if comptime![lanes > width] {
        let planes = comptime![lanes / width];
        let mut results = Shared::<[u32]>::new_aligned_slice(comptime![(MOST_THREADS / width) as usize], 16usize);
        if UNIT_POS.is_multiple_of(width) {
            results[(UNIT_POS / width) as usize] = total;
        }
        sync_cube();
        // A wider group has its block to itself.
        let first = if comptime![lanes > PLANE] { 0usize.runtime() } else { (UNIT_POS / lanes * planes) as usize };
        if comptime![planes <= READ_PLANES] {
            total = results[first];
            #[unroll]
            for plane in 1..comptime![planes as usize] {
                total = join(total, results[first + plane], how);
            }
        } else {
            #[unroll]
            for turn in 0..comptime![planes.div_ceil(width)] {
                let plane = UNIT_POS % width + comptime![turn * width];
                let result = select(plane < planes, results[min(plane, planes - 1) as usize], comptime![how.neutral()]);
                total = if comptime![turn == 0] { result } else { join(total, result, how) };
            }
            total = within_plane(total, how, width, target);
        }
        // Where planes are whole, such a group needs no barrier, and so its caller has none.
        if comptime![lanes <= PLANE] {
            sync_cube();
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
    if comptime![how == Combine::Max && lanes == PLANE && target == Target::Cuda] {
        total = warp_max(word);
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
