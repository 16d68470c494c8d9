//! How a block's threads load one token, find its scale and store it. `stage` says in what form.

use super::epilogue::load_values;
use super::prologue::{self, Prologue};
use super::stage::{Input, LATER_RUNS, RUN, Staging};
use crate::Target;
use crate::packed::{CHUNK, Order};
use crate::ptx::*;
use cubecl::prelude::*;
use kukri_formats::DType;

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

    pub fn store<A: Int>(&self, input: &Input, row: A, #[comptime] staging: Staging) {
        let scale = f32::reinterpret((comptime![UNSCALED + 127].runtime() - self.exponent) << 23);
        store_runs::<A>(input, row, UNIT_POS * RUN, &self.held, scale, staging);
        for first in
            range_stepped(first_unheld(staging), padded_columns(input), comptime![LATER_RUNS * staging.stride()])
        {
            let values = load_token(input, self.index, first, 0u32, comptime![Trip::Again], staging);
            store_runs::<A>(input, row, first, &values, scale, staging);
        }
    }

    pub fn undoing(&self) -> f32 {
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
        results.push(if is_plain { values[i] } else { prologue::apply(values[i], others[i], prologue, Target::Cuda) });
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
