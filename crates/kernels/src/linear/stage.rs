//! Brings activations into the form that a product reads: aligned rows, padded with zeros to whole chunks.
//!
//! Columns take the order of the weight's here, and f32 becomes f16. Each token is first scaled by a power of two that puts its largest value just under
//! 2¹⁵: bf16 would be too coarse, and unscaled f16 would overflow.

use super::epilogue::{Strided, load_values};
use super::prologue::{self, Prologue, SQUARES_BYTES};
use crate::Shape;
use crate::arguments::arguments;
use crate::packed::{CHUNK, Order};
use crate::ptx::*;
use cubecl::prelude::*;
use kukri_formats::DType;

/// Of the kernel that does nothing else.
const WARPS: u32 = 8;
/// Values in one access.
pub(super) const RUN: u32 = 4;
/// Runs that a thread takes at a time of what it cannot hold.
const LATER_RUNS: u32 = 2;
/// A word for each warp.
pub(super) const MAXIMA_BYTES: u32 = 128;
pub(super) const SHARED_BYTES: u32 = MAXIMA_BYTES + SQUARES_BYTES;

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
    pub prologue: Prologue,
    pub warps: u32,
    /// Runs that a thread holds at once. A token that fits is read once, in one trip to memory.
    pub runs: u32,
}

impl Staging {
    /// For a kernel of its own, and columns in their natural order.
    pub(super) fn apart(from: DType, to: DType, aligned: bool, prologue: Prologue, k: u32) -> Staging {
        let runs = k.div_ceil(WARPS * 32 * RUN).next_power_of_two().clamp(4, if aligned { 16 } else { 4 });
        // With two operands, more warps keep as much of a long token in registers.
        let wider = if runs > 4 { prologue.operands() } else { 1 };
        let (warps, runs) = (WARPS * wider, runs / wider);
        Staging { from, to, aligned, order: Order::Natural, gathered: false, prologue, warps, runs }
    }

    /// The same by `warps` of a product's block that each have `registers`.
    pub(super) fn inline(self, k: u32, warps: u32, registers: u32) -> Staging {
        let most = if self.aligned { ((registers - 36) / RUN).min(16) } else { LATER_RUNS };
        Staging { warps, runs: k.div_ceil(warps * 32 * RUN).min(most / self.prologue.operands()).max(1), ..self }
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
        let resident = match self.runs * self.prologue.operands() {
            ..=4 if self.aligned => 5,
            ..=8 => 3,
            _ => 2,
        };
        Shape::new("kukri_stage", self.warps * 32, (resident * WARPS / self.warps).max(1))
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
        /// The address of a norm's weight, or how far a gate's `up` lies from `x`; see [`Prologue`].
        pub other: u64,
        pub epsilon: f32,
        pub inverse_k: f32,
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
    /// What a norm has yet to multiply the values by.
    factor: f32,
}

/// The [`Token::exponent`] that leaves a token as it is.
const UNSCALED: u32 = 141;

#[cube]
impl Token {
    /// Waits for the previous kernel.
    pub fn load(input: &Input, index: u32, shared: u32, #[comptime] staging: Staging) -> Token {
        let held = load_token(input, index, UNIT_POS * RUN, shared, comptime![Trip::First], staging);
        let mut exponent = UNSCALED.runtime();
        if comptime![staging.scales_tokens()] {
            let mut largest = largest_magnitude(&held);
            let step = comptime![LATER_RUNS * staging.stride()];
            for first in range_stepped(first_unheld(staging), padded_columns(input), step) {
                let values = load_token(input, index, first, shared, comptime![Trip::Later], staging);
                largest = max(largest, largest_magnitude(&values));
            }
            exponent = clamp(block_max(largest, shared, comptime![staging.warps]) >> 23, 15u32, 254u32);
        }
        let factor =
            if comptime![staging.prologue.is_norm()] { prologue::norm_factor(input, shared) } else { 1f32.runtime() };
        Token { index, held, exponent, factor }
    }

    fn store<A: Int>(&self, input: &Input, row: A, #[comptime] staging: Staging) {
        let scale = f32::reinterpret((comptime![UNSCALED + 127].runtime() - self.exponent) << 23);
        store_runs::<A>(input, row, UNIT_POS * RUN, &self.held, scale, staging);
        for first in
            range_stepped(first_unheld(staging), padded_columns(input), comptime![LATER_RUNS * staging.stride()])
        {
            let values = load_token(input, self.index, first, 0u32, comptime![Trip::Again], staging);
            store_runs::<A>(input, row, first, &values, scale, staging);
        }
    }

    fn undoing(&self) -> f32 {
        f32::reinterpret((self.exponent - comptime![UNSCALED - 127]) << 23) * self.factor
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

/// Which of a token's runs a thread loads: those that it holds, or others for the first or the second time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Trip {
    First,
    Later,
    Again,
}

/// A thread's runs from place `first` on, after the prologue. The first trip waits for the previous kernel.
#[cube]
fn load_token(
    input: &Input,
    token: u32,
    first: u32,
    shared: u32,
    #[comptime] trip: Trip,
    #[comptime] staging: Staging,
) -> Sequence<f32> {
    let (runs, prologue) = comptime![(if trip == Trip::First { staging.runs } else { LATER_RUNS }, staging.prologue)];
    let (row, step, from) = (input.x.at(token, 0u32), input.x.value_stride, comptime![staging.from]);
    // The weight comes from DRAM, so it sets out first.
    let weights = match prologue {
        Prologue::Norm(dtype) => {
            load_runs(input, input.other, comptime![dtype.size() as u64].runtime(), first, runs, dtype, staging)
        }
        _ => Sequence::<f32>::new(),
    };
    if comptime![trip == Trip::First] {
        wait_for_previous_kernel();
    }
    let values = load_runs(input, row, step, first, runs, from, staging);
    let others = match prologue {
        Prologue::Gate(_) => load_runs(input, row + input.other, step, first, runs, from, staging),
        _ => weights,
    };
    #[unroll]
    for run in 0..comptime![if prologue.is_norm() && trip != Trip::Again { runs } else { 0 }] {
        let mut own = F32x4::empty();
        #[unroll]
        for i in 0..4usize {
            own.insert(i, values[comptime![(run * RUN) as usize + i]]);
        }
        prologue::note_squares(input, own, first + comptime![run * staging.stride()], shared);
    }
    let mut results = Sequence::<f32>::new();
    #[unroll]
    for i in 0..values.len() {
        let is_plain = comptime![prologue == Prologue::None];
        results.push(if is_plain { values[i] } else { prologue::apply(values[i], others[i], prologue) });
    }
    results
}

/// The same of a row whose values lie `step` bytes apart. Past K it reads the last values again.
#[cube]
fn load_runs(
    input: &Input,
    row: u64,
    step: u64,
    first: u32,
    #[comptime] runs: u32,
    #[comptime] dtype: DType,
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
            let mut column = start + comptime![access * width / 2 * lanes + access * width % 2 * halves];
            if comptime![staging.order == Order::Natural] {
                column = min(column, input.k - width);
            }
            if comptime![staging.gathered] {
                column = load::<u64, u32>(input.columns + u64::cast_from(column) * 4, 4u32);
            }
            load_values(&mut values, row + u64::cast_from(column) * step, width, dtype);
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
