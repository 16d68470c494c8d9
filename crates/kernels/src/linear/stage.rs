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
/// Values in one access, and accesses that a thread has in flight.
const RUN: u32 = 4;
const RUNS: u32 = 4;
pub(super) const SHARED_BYTES: u32 = THREADS / 32 * 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StageKernel {
    pub from: DType,
    pub to: DType,
    /// Runs of four inputs are contiguous and aligned.
    pub aligned: bool,
}

impl StageKernel {
    /// Small enough to sit beside the blocks of the products before and after it.
    pub(crate) fn shape() -> Shape {
        Shape { resident_blocks: 6, ..Shape::new("kukri_stage", THREADS) }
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
    let padded = arguments.k.div_ceil(CHUNK) * CHUNK;
    let mut scale = 1f32;
    if comptime![kernel.scales_tokens()] {
        let exponent = clamp(largest_magnitude(arguments, kernel) >> 23, 15u32, 254u32);
        scale = f32::reinterpret((comptime![2u32 * 127 + 14].runtime() - exponent) << 23);
        let slot = arguments.token_scales + u64::cast_from(CUBE_POS_X) * 4;
        store_if::<u32>(UNIT_POS == 0, slot, (exponent - 14) << 23, 4u32);
    }
    let row = arguments.to + u64::cast_from(CUBE_POS_X) * arguments.to_pitch;
    for first in range_stepped(UNIT_POS * RUN, padded, THREADS * RUN * RUNS) {
        let values = load_runs(arguments, first, kernel);
        #[unroll]
        for run in 0..RUNS {
            let column = first + comptime![run * THREADS * RUN];
            let mut staged = F32x4::empty();
            #[unroll]
            for i in 0..4usize {
                staged
                    .insert(i, select(column < arguments.k, values[comptime![(run * RUN) as usize + i]] * scale, 0f32));
            }
            let address = row + u64::cast_from(column) * comptime![kernel.to.size() as u64];
            if comptime![kernel.to == DType::F32] {
                store_if::<F32x4>(column < padded, address, staged, 16u32);
            } else {
                let mut halves = U32x2::empty();
                halves
                    .insert(0usize, narrow_pair(staged.extract(0usize), staged.extract(1usize), comptime![kernel.to]));
                halves
                    .insert(1usize, narrow_pair(staged.extract(2usize), staged.extract(3usize), comptime![kernel.to]));
                store_if::<U32x2>(column < padded, address, halves, 8u32);
            }
        }
    }
}

/// The bits of the token's largest magnitude, which order as integers do.
#[cube]
fn largest_magnitude(arguments: &StageArguments, #[comptime] kernel: StageKernel) -> u32 {
    let mut largest = 0u32;
    for first in range_stepped(UNIT_POS * RUN, arguments.k, THREADS * RUN * RUNS) {
        let values = load_runs(arguments, first, kernel);
        #[unroll]
        for i in 0..values.len() {
            largest = max(largest, u32::reinterpret(values[i]) & 0x7fff_ffff);
        }
    }
    let (shared, of_warp) = (declare_shared(), warp_max(largest));
    if lane_index() == 0 {
        store::<u32, u32>(shared + UNIT_POS / 32 * 4, of_warp, 4u32);
    }
    sync_cube();
    warp_max(load::<u32, u32>(shared + UNIT_POS * 4 % SHARED_BYTES, 4u32))
}

/// A thread's runs from column `first` on. Past K it reads the last run again.
#[cube]
fn load_runs(arguments: &StageArguments, first: u32, #[comptime] kernel: StageKernel) -> Sequence<f32> {
    let row = arguments.from + u64::cast_from(CUBE_POS_X) * arguments.token_stride;
    let width = comptime![if kernel.aligned { RUN } else { 1 }];
    let mut values = Sequence::<f32>::new();
    #[unroll]
    for run in 0..RUNS {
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
