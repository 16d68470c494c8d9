//! Brings activations into the form that a product reads: aligned rows, padded with zeros to whole chunks.
//!
//! Columns take the order of the weight's here, and f32 becomes f16. Each token is first scaled by a power of two that puts its largest value just under
//! 2¹⁵: bf16 would be too coarse, and unscaled f16 would overflow.

use super::epilogue::Strided;
use super::prologue::{Prologue, SQUARES_BYTES};
use super::token::Token;
use crate::Shape;
use crate::arguments::arguments;
use crate::packed::Order;
use crate::ptx::*;
use cubecl::prelude::*;
use kukri_formats::DType;

/// Of the kernel that does nothing else.
const WARPS: u32 = 8;
/// Values in one access.
pub(super) const RUN: u32 = 4;
/// Runs that a thread takes at a time of what it cannot hold.
pub(super) const LATER_RUNS: u32 = 2;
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
    pub(super) fn width(self) -> u32 {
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
    pub(super) fn stride(self) -> u32 {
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
