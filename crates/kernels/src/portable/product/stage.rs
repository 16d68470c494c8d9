//! A block lays out one slot's token for the product, after its [`Prologue`], and writes the slot's record.
//!
//! The columns take the order in which a tile's lanes hold them, in *runs* of the 16 that a lane has of a quarter.
//! All the slots' first runs come first, so any 16 slots of a run are one matrix. Halves get a power of two each.

use super::route::{Batch, Choices, Step, place};
use crate::Target;
use crate::arguments::{Argument, arguments};
use crate::compile::slice;
use crate::layer::combine::{Combine, across, floats_across};
use crate::linear::Prologue;
use crate::linear::gain::power_of_two;
use crate::linear::prologue::apply;
use crate::packed::lookup::lane_column;
use crate::packed::{CHUNK, Order};
use crate::portable::values::read;
use crate::ptx::U32x4;
use crate::target::block_index;
use crate::target::halves::pair_of;
use crate::target::math::inverse_root;
use cubecl::prelude::*;
use kukri_formats::DType;

pub(super) const RUN: u32 = 16;
/// The pairs that a thread has on their way at once.
const TURNS: u32 = 4;
/// The biased exponent that a token's largest half gets.
const TOP: i32 = 141;

/// The words of a slot's record.
pub(super) const SCALE: usize = 0;
pub(super) const MATRIX: usize = 1;
pub(super) const RESIDUAL: usize = 2;
pub(super) const Y: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Staging {
    pub from: DType,
    pub to: DType,
    pub order: Order,
    /// Whether a table gives each stored column's own.
    pub is_permuted: bool,
    pub prologue: Prologue,
    pub threads: u32,
}

arguments! {
    /// In values.
    pub struct Tokens {
        pub first: u32,
        pub column_stride: u32,
        pub k: u32,
        /// Of a norm's weight.
        pub first_weight: u32,
        pub is_sorted: u32,
        pub epsilon: f32,
    }
}

#[derive(CubeType)]
struct Source {
    x: Box<[u32]>,
    other: Box<[u32]>,
    columns: Box<[u32]>,
    tokens: Tokens,
}

impl Staging {
    /// Buffers: `x`, the prologue's other, the table of columns, the ids, the sorted choices, the runs and the records.
    pub(crate) fn define(self, b: &mut KernelBuilder, target: Target) {
        let [x, other, columns] = [(); 3].map(|()| slice::<u32>(b).expand.into());
        let (ids, choices, mut runs, mut records) = (slice(b), slice(b), slice(b), slice(b));
        let (batch, tokens) = <(Batch, Tokens)>::declare(b);
        let source = SourceExpand { x, other, columns, tokens };
        stage::expand(&b.scope, &source, &ids, &choices, &mut runs, &mut records, &batch, self, target);
    }
}

#[cube]
impl Source {
    /// Two neighbours in a run, each before and after the prologue. Past K they are zeros.
    fn pair(&self, start: u32, pair: u32, #[comptime] kernel: Staging, #[comptime] target: Target) -> Sequence<f32> {
        let mut values = Sequence::<f32>::new();
        #[unroll]
        for half in 0..2u32 {
            let stored = pair / 128 * CHUNK + lane_column(pair % 4, pair % 128 / 4 * 2 + half, comptime![kernel.order]);
            let mut column = min(stored, self.tokens.k - 1);
            if comptime![kernel.is_permuted] {
                column = self.columns[column as usize];
            }
            let at = start + column * self.tokens.column_stride;
            let value = read(&self.x, at, comptime![kernel.from], target);
            let result = match comptime![kernel.prologue] {
                Prologue::None => value,
                Prologue::Norm(dtype) => value * read(&self.other, self.tokens.first_weight + column, dtype, target),
                _ => apply(value, read(&self.other, at, DType::F32, target), comptime![kernel.prologue], target),
            };
            values.push(select(stored < self.tokens.k, value, 0f32));
            values.push(select(stored < self.tokens.k, result, 0f32));
        }
        values
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn stage(
    source: &Source,
    ids: &[u32],
    choices: &[u32],
    runs: &mut [u32],
    records: &mut [U32x4],
    batch: &(Choices, Sequence<Step>),
    #[comptime] kernel: Staging,
    #[comptime] target: Target,
) {
    let (slot, threads) = (block_index(target), comptime![kernel.threads]);
    let mut choice = slot;
    if source.tokens.is_sorted != 0 {
        choice = choices[slot as usize];
    }
    let place = place(batch, ids, choice);
    let (start, pairs) = (source.tokens.first + place.x, source.tokens.k.div_ceil(CHUNK) * comptime![CHUNK / 2]);

    let exponent = if comptime![kernel.to == DType::F16] {
        let mut largest = 0u32;
        for first in range_stepped(UNIT_POS, pairs, comptime![threads * TURNS]) {
            #[unroll]
            for turn in 0..TURNS {
                let values = source.pair(start, first + comptime![turn * threads], kernel, target);
                largest = max(largest, max(magnitude(values[1usize]), magnitude(values[3usize])));
            }
        }
        clamp(TOP - (across(largest, Combine::Max, threads, target) >> 23) as i32, -126, 126)
    } else {
        0i32.runtime()
    };

    let mut squares = 0f32;
    for first in range_stepped(UNIT_POS, pairs, comptime![threads * TURNS]) {
        let mut turns = Sequence::<Sequence<f32>>::new();
        #[unroll]
        for turn in 0..TURNS {
            turns.push(source.pair(start, first + comptime![turn * threads], kernel, target));
        }
        #[unroll]
        for turn in 0..TURNS {
            let (pair, values) = (first + comptime![turn * threads], &turns[comptime![turn as usize]]);
            squares = fma(values[0usize], values[0usize], fma(values[2usize], values[2usize], squares));
            let at = (((pair / 32 * 4 + pair % 4) * batch.0.count + slot) * 8 + pair % 32 / 4) as usize;
            if pair < pairs {
                if comptime![kernel.to == DType::F16] {
                    let gain = power_of_two(exponent);
                    runs[at] = pair_of(values[1usize] * gain, values[3usize] * gain, DType::F16, target);
                } else {
                    runs[2 * at] = u32::reinterpret(values[1usize]);
                    runs[2 * at + 1] = u32::reinterpret(values[3usize]);
                }
            }
        }
    }

    let mut scale = power_of_two(-exponent);
    if comptime![kernel.prologue.is_norm()] {
        let mean = floats_across(squares, Combine::FloatSum, threads, target) / f32::cast_from(source.tokens.k);
        scale *= inverse_root(mean + source.tokens.epsilon, target);
    }
    if UNIT_POS == 0 {
        let mut record = U32x4::new(u32::reinterpret(scale));
        record.insert(MATRIX, place.matrix);
        record.insert(RESIDUAL, place.residual);
        record.insert(Y, place.y);
        records[slot as usize] = record;
    }
}

#[cube]
pub(super) fn magnitude(value: f32) -> u32 {
    u32::reinterpret(value) & 0x7fff_ffff
}
