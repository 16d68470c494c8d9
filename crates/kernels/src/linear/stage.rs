//! Brings activations into the form that a product reads: aligned rows, padded with zeros to whole chunks.
//!
//! Columns take the order of the weight's here, and f32 becomes f16. Each token is first scaled by a power of two that puts its largest value just under
//! 2¹⁵: bf16 would be too coarse, and unscaled f16 would overflow.

use super::epilogue::{Strided, load_values};
use crate::Shape;
use crate::arguments::arguments;
use crate::packed::{CHUNK, Order};
use crate::ptx::*;
use cubecl::prelude::*;
use kukri_formats::DType;

/// Of the kernel that does nothing else.
const WARPS: u32 = 8;
/// Values in one access.
const RUN: u32 = 4;
/// Runs that a thread takes at a time of what it cannot hold.
const LATER_RUNS: u32 = 2;
/// A word for each warp.
pub(super) const SHARED_BYTES: u32 = 128;

/// How a block's first warps stage a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Staging {
    pub from: DType,
    pub to: DType,
    /// Runs of four inputs are contiguous and aligned.
    pub aligned: bool,
    /// The order within a chunk.
    pub order: Order,
    /// Whether [`Input::columns`] names the column for each place.
    pub gathered: bool,
    pub warps: u32,
    /// Runs that a thread holds at once. A token that fits is read once, in one trip to memory.
    pub runs: u32,
}

impl Staging {
    /// For a kernel of its own.
    pub(super) fn apart(from: DType, to: DType, aligned: bool, k: u32) -> Staging {
        let runs = k.div_ceil(WARPS * 32 * RUN).next_power_of_two().clamp(4, if aligned { 16 } else { 4 });
        Staging { from, to, aligned, order: Order::Natural, gathered: false, warps: WARPS, runs }
    }

    /// From f32 to f16, by `warps` of a product's block that each have `registers`.
    pub(super) fn inline(aligned: bool, k: u32, warps: u32, registers: u32) -> Staging {
        let most = if aligned { ((registers - 36) / RUN).min(16) } else { LATER_RUNS };
        let runs = k.div_ceil(warps * 32 * RUN).min(most);
        Staging { warps, runs, ..Staging::apart(DType::F32, DType::F16, aligned, k) }
    }

    /// Values in one load.
    fn width(self) -> u32 {
        match self.order {
            _ if !self.aligned => 1,
            Order::Natural => RUN,
            Order::Quarters => 2,
            Order::Interleaved => 1,
        }
    }

    /// The trips to memory after the first, for a token of `k` values that is scaled.
    pub(super) fn later_trips(self, k: u32) -> u32 {
        2 * k.saturating_sub(self.runs * self.stride()).div_ceil(LATER_RUNS * self.stride())
    }

    /// Few registers, so that the block fits beside those of the products before and after it.
    pub(crate) fn shape(self) -> Shape {
        let resident = match self.runs {
            ..=4 if self.aligned => 5,
            ..=8 => 3,
            _ => 2,
        };
        Shape::new("kukri_stage", self.warps * 32, resident)
    }

    pub(super) fn scales_tokens(self) -> bool {
        self.to.size() < self.from.size()
    }

    /// The columns from one of a thread's runs to the next.
    fn stride(self) -> u32 {
        self.warps * 32 * RUN
    }
}

arguments! {
    /// Activations as the caller has them.
    pub struct Input {
        pub x: Strided,
        pub k: u32,
        /// For a weight whose columns are stored in another order, K words; see [`kukri_formats::Matrix::order`].
        pub columns: u64,
    }
}

arguments! {
    pub struct StageArguments {
        pub input: Input,
        pub to: u64,
        pub to_pitch: u64,
        pub token_scales: u64,
    }
}

/// One block for each token.
#[cube]
pub fn stage(arguments: &StageArguments, #[comptime] staging: Staging) {
    launch_dependents();
    arguments.write(&Token::load(&arguments.input, CUBE_POS_X, declare_shared(), staging), CUBE_POS_X, staging);
}

#[cube]
impl StageArguments {
    /// Makes `token` the staged row number `place`.
    pub fn write(&self, token: &Token, place: u32, #[comptime] staging: Staging) {
        token.store::<u64>(&self.input, self.to + u64::cast_from(place) * self.to_pitch, staging);
        if comptime![staging.scales_tokens()] {
            store_if::<u64, f32>(UNIT_POS == 0, self.token_scales + u64::cast_from(place) * 4, token.undoing(), 4u32);
        }
    }
}

/// Waits for the previous kernel, writes a token to `row`, and returns what undoes its scaling.
#[cube]
pub fn stage_token<A: Int>(input: &Input, token: u32, row: A, shared: u32, #[comptime] staging: Staging) -> f32 {
    let token = Token::load(input, token, shared, staging);
    token.store::<A>(input, row, staging);
    token.undoing()
}

/// A thread's part of a token on its way.
#[derive(CubeType)]
pub struct Token {
    index: u32,
    held: Sequence<f32>,
    /// The biased exponent of the largest magnitude.
    exponent: u32,
}

/// The [`Token::exponent`] that leaves a token as it is.
const UNSCALED: u32 = 141;

#[cube]
impl Token {
    /// Waits for the previous kernel.
    pub fn load(input: &Input, index: u32, shared: u32, #[comptime] staging: Staging) -> Token {
        wait_for_previous_kernel();
        let held = load_runs(input, index, UNIT_POS * RUN, comptime![staging.runs], staging);
        let mut exponent = UNSCALED.runtime();
        if comptime![staging.scales_tokens()] {
            let mut largest = largest_magnitude(&held);
            for first in range_stepped(first_unheld(staging), input.k, comptime![LATER_RUNS * staging.stride()]) {
                largest = max(largest, largest_magnitude(&load_runs(input, index, first, LATER_RUNS, staging)));
            }
            exponent = clamp(block_max(largest, shared, comptime![staging.warps]) >> 23, 15u32, 254u32);
        }
        Token { index, held, exponent }
    }

    fn store<A: Int>(&self, input: &Input, row: A, #[comptime] staging: Staging) {
        let scale = f32::reinterpret((comptime![UNSCALED + 127].runtime() - self.exponent) << 23);
        store_runs::<A>(input, row, UNIT_POS * RUN, &self.held, scale, staging);
        for first in
            range_stepped(first_unheld(staging), padded_columns(input), comptime![LATER_RUNS * staging.stride()])
        {
            store_runs::<A>(
                input,
                row,
                first,
                &load_runs(input, self.index, first, LATER_RUNS, staging),
                scale,
                staging,
            );
        }
    }

    fn undoing(&self) -> f32 {
        f32::reinterpret((self.exponent - comptime![UNSCALED - 127]) << 23)
    }
}

#[cube]
fn first_unheld(#[comptime] staging: Staging) -> u32 {
    UNIT_POS * RUN + comptime![staging.runs * staging.stride()]
}

#[cube]
fn padded_columns(input: &Input) -> u32 {
    input.k.div_ceil(CHUNK) * CHUNK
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
fn block_max(own: u32, shared: u32, #[comptime] warps: u32) -> u32 {
    store_if::<u32, u32>(lane_index() == 0, shared + UNIT_POS / 32 * 4, warp_max(own), 4u32);
    sync_first_warps(warps);
    warp_max(load::<u32, u32>(shared + min(lane_index(), comptime![warps - 1]) * 4, 4u32))
}

/// A thread's runs from place `first` on. Past K it reads the last values again.
#[cube]
fn load_runs(
    input: &Input,
    token: u32,
    first: u32,
    #[comptime] runs: u32,
    #[comptime] staging: Staging,
) -> Sequence<f32> {
    let (width, strides) = comptime![(staging.width(), staging.order.strides())];
    let (lanes, pairs, halves) = comptime![(strides[0], strides[1], strides[2])];
    let mut values = Sequence::<f32>::new();
    #[unroll]
    for run in 0..runs {
        let mut start = first + comptime![run * staging.stride()];
        if comptime![staging.order != Order::Natural] {
            // A run is one pair each of two lanes.
            start = min(start / CHUNK, input.k / CHUNK - 1) * CHUNK + start % CHUNK / 8 * pairs + start % 8 / 2 * lanes;
        }
        #[unroll]
        for access in 0..comptime![RUN / width] {
            let step = comptime![access * width / 2 * lanes + access * width % 2 * halves];
            let mut column = start + step;
            if comptime![staging.order == Order::Natural] {
                column = min(column, input.k - width);
            }
            if comptime![staging.gathered] {
                column = load::<u64, u32>(input.columns + u64::cast_from(column) * 4, 4u32);
            }
            load_values(&mut values, input.x.at(token, column), width, comptime![staging.from]);
        }
    }
    values
}

#[cube]
fn store_runs<A: Int>(
    input: &Input,
    row: A,
    first: u32,
    values: &Sequence<f32>,
    scale: f32,
    #[comptime] staging: Staging,
) {
    let (to, size, count) = (comptime![staging.to], comptime![staging.to.size() as u32], values.len());
    let start = row + A::cast_from(first) * A::cast_from(size);
    #[unroll]
    for run in 0..comptime![count as u32 / RUN] {
        let column = first + comptime![run * staging.stride()];
        let mut staged = F32x4::empty();
        #[unroll]
        for i in 0..4usize {
            let place = column + comptime![if staging.aligned { 0 } else { i as u32 }];
            staged.insert(i, select(place < input.k, values[comptime![(run * RUN) as usize + i]] * scale, 0f32));
        }
        let exists = column < padded_columns(input);
        let address = start + A::cast_from(comptime![run * staging.stride() * size]);
        if comptime![to == DType::F32] {
            store_if::<A, F32x4>(exists, address, staged, 16u32);
        } else {
            let mut halves = U32x2::empty();
            halves.insert(0usize, narrow_pair(staged.extract(0usize), staged.extract(1usize), to));
            halves.insert(1usize, narrow_pair(staged.extract(2usize), staged.extract(3usize), to));
            store_if::<A, U32x2>(exists, address, halves, 8u32);
        }
    }
}
