//! Brings activations into the form that a product reads: aligned rows, padded with zeros to whole chunks.
//!
//! f32 becomes f16 here. Each token is first scaled by a power of two that puts its largest value just under
//! 2¹⁵: bf16 would be too coarse, and unscaled f16 would overflow.

use super::epilogue::load_values;
use crate::Shape;
use crate::arguments::arguments;
use crate::packed::CHUNK;
use crate::ptx::*;
use cubecl::prelude::*;
use kukri_formats::DType;

const THREADS: u32 = 256;
/// Values in one access.
const RUN: u32 = 4;
/// Runs that a thread takes at a time of what it cannot hold.
const LATER_RUNS: u32 = 2;
pub(super) const SHARED_BYTES: u32 = THREADS / 32 * 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StageKernel {
    pub from: DType,
    pub to: DType,
    /// Runs of four inputs are contiguous and aligned.
    pub aligned: bool,
    /// Runs that a thread holds at once. A token that fits is read once, in one trip to memory.
    pub runs: u32,
}

impl StageKernel {
    pub(super) fn new(from: DType, to: DType, aligned: bool, k: usize) -> StageKernel {
        let most = if aligned { 16 } else { 4 };
        let runs = k.div_ceil((THREADS * RUN) as usize).next_power_of_two().clamp(4, most) as u32;
        StageKernel { from, to, aligned, runs }
    }

    /// Few registers, so that the block fits beside those of the products before and after it.
    pub(crate) fn shape(self) -> Shape {
        let resident_blocks = match self.runs {
            ..=4 if self.aligned => 5,
            ..=8 => 3,
            _ => 2,
        };
        Shape { resident_blocks, ..Shape::new("kukri_stage", THREADS) }
    }

    pub(super) fn scales_tokens(self) -> bool {
        self.to.size() < self.from.size()
    }
}

arguments! {
    /// Strides are in bytes.
    pub struct StageArguments {
        pub k: u32,
        pub from: u64,
        pub token_stride: u64,
        pub column_stride: u64,
        pub to: u64,
        pub to_pitch: u64,
        pub token_scales: u64,
    }
}

/// One block for each token.
#[cube]
pub fn stage(arguments: &StageArguments, #[comptime] kernel: StageKernel) {
    launch_dependents();
    wait_for_previous_kernel();
    let own = UNIT_POS * RUN;
    let (later, batch) = (own + comptime![THREADS * RUN * kernel.runs], THREADS * RUN * LATER_RUNS);
    let held = load_runs(arguments, own, comptime![kernel.runs], kernel);
    let mut scale = 1f32;
    if comptime![kernel.scales_tokens()] {
        let mut largest = largest_magnitude(&held);
        for first in range_stepped(later, arguments.k, batch) {
            largest = max(largest, largest_magnitude(&load_runs(arguments, first, LATER_RUNS, kernel)));
        }
        let exponent = clamp(block_max(largest) >> 23, 15u32, 254u32);
        scale = f32::reinterpret((comptime![2u32 * 127 + 14].runtime() - exponent) << 23);
        let slot = arguments.token_scales + u64::cast_from(CUBE_POS_X) * 4;
        store_if::<u32>(UNIT_POS == 0, slot, (exponent - 14) << 23, 4u32);
    }
    store_runs(arguments, own, &held, scale, kernel);
    for first in range_stepped(later, padded_columns(arguments), batch) {
        store_runs(arguments, first, &load_runs(arguments, first, LATER_RUNS, kernel), scale, kernel);
    }
}

#[cube]
fn padded_columns(arguments: &StageArguments) -> u32 {
    arguments.k.div_ceil(CHUNK) * CHUNK
}

/// As bits, which order as the magnitudes do.
#[cube]
fn largest_magnitude(values: &Sequence<f32>) -> u32 {
    let mut largest = 0f32;
    #[unroll]
    for i in 0..values.len() {
        largest = max(largest, f32::abs(values[i]));
    }
    u32::reinterpret(largest)
}

#[cube]
fn block_max(own: u32) -> u32 {
    let (shared, of_warp) = (declare_shared(), warp_max(own));
    if lane_index() == 0 {
        store::<u32, u32>(shared + UNIT_POS / 32 * 4, of_warp, 4u32);
    }
    sync_cube();
    warp_max(load::<u32, u32>(shared + UNIT_POS * 4 % SHARED_BYTES, 4u32))
}

#[cube]
fn store_runs(
    arguments: &StageArguments,
    first: u32,
    values: &Sequence<f32>,
    scale: f32,
    #[comptime] kernel: StageKernel,
) {
    let (to, size) = comptime![(kernel.to, kernel.to.size() as u64)];
    let start = arguments.to + u64::cast_from(CUBE_POS_X) * arguments.to_pitch + u64::cast_from(first) * size;
    let count = values.len();
    #[unroll]
    for run in 0..comptime![count as u32 / RUN] {
        let column = first + comptime![run * THREADS * RUN];
        let mut staged = F32x4::empty();
        #[unroll]
        for i in 0..4usize {
            staged.insert(i, select(column < arguments.k, values[comptime![(run * RUN) as usize + i]] * scale, 0f32));
        }
        let (exists, address) =
            (column < padded_columns(arguments), start + comptime![u64::from(run * THREADS * RUN) * size]);
        if comptime![to == DType::F32] {
            store_if::<F32x4>(exists, address, staged, 16u32);
        } else {
            let mut halves = U32x2::empty();
            halves.insert(0usize, narrow_pair(staged.extract(0usize), staged.extract(1usize), to));
            halves.insert(1usize, narrow_pair(staged.extract(2usize), staged.extract(3usize), to));
            store_if::<U32x2>(exists, address, halves, 8u32);
        }
    }
}

/// A thread's runs from column `first` on. Past K it reads the last run again.
#[cube]
fn load_runs(
    arguments: &StageArguments,
    first: u32,
    #[comptime] runs: u32,
    #[comptime] kernel: StageKernel,
) -> Sequence<f32> {
    let row = arguments.from + u64::cast_from(CUBE_POS_X) * arguments.token_stride;
    let width = comptime![if kernel.aligned { RUN } else { 1 }];
    let mut values = Sequence::<f32>::new();
    #[unroll]
    for run in 0..runs {
        let column = min(first + comptime![run * THREADS * RUN], arguments.k - RUN);
        #[unroll]
        for access in 0..comptime![RUN / width] {
            load_values(
                &mut values,
                row + u64::cast_from(column + access) * arguments.column_stride,
                width,
                comptime![kernel.from],
            );
        }
    }
    values
}
