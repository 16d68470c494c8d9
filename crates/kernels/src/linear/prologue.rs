//! What happens to a token as it is staged: an RMS norm, or a gate's activation.
//!
//! A norm's weight multiplies the values, and its root joins the token's scale, so nothing waits for the sum.

use super::stage::{Input, MAXIMA_BYTES, RUN};
use crate::Target;
use crate::functions::activate;
use crate::layer::combine::{Combine, floats_across};
use crate::packed::CHUNK;
use crate::ptx::*;
use crate::target::math::inverse_root;
use cubecl::prelude::*;
use kukri_formats::DType;
use kukri_ops::Activation;

/// The longest token whose norm can be part of its staging.
pub const MAX_NORM_COLUMNS: usize = 8192;
/// A warp's run. Squares are summed span by span, whoever holds them, so that the bits do not depend on the block.
const SPAN: u32 = 32 * RUN;
pub(super) const SQUARES_BYTES: u32 = 4 * MAX_NORM_COLUMNS as u32 / SPAN;

/// It needs f32 activations that become halves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Prologue {
    #[default]
    None,
    /// `x / sqrt(mean(x²) + epsilon) · weight`, with the weight's type. Its contiguous values are aligned as a
    /// token's are, and no earlier kernel that may still run writes them.
    Norm(DType),
    /// `activation(x) · up`, where `up` lies as `x` does.
    Gate(Activation),
}

impl Prologue {
    /// The values that are loaded for each one that is staged.
    pub(super) fn operands(self) -> u32 {
        if self == Prologue::None { 1 } else { 2 }
    }

    pub(crate) fn is_norm(self) -> bool {
        matches!(self, Prologue::Norm(_))
    }
}

#[cube]
pub fn apply(value: f32, other: f32, #[comptime] prologue: Prologue, #[comptime] target: Target) -> f32 {
    match prologue {
        Prologue::Gate(activation) => activate(value, activation, target) * other,
        _ => value * other,
    }
}

/// A whole warp notes the squares of one run, which starts at `place`. Values past K are not the token's.
#[cube]
pub fn note_squares(input: &Input, run: F32x4, place: u32, shared: u32) {
    let mut sum = 0f32;
    #[unroll]
    for i in 0..4usize {
        let value = select(place + comptime![i as u32] < input.k, run.extract(i), 0f32);
        sum = fma(value, value, sum);
    }
    let wanted = lane_index() == 0 && place < input.k.div_ceil(CHUNK) * CHUNK;
    store_if::<u32, f32>(
        wanted,
        shared + MAXIMA_BYTES + place / SPAN * 4,
        floats_across(sum, Combine::FloatSum, 32u32, Target::Cuda),
        4u32,
    );
}

/// What the norm multiplies the token by, once a barrier has followed all the notes.
#[cube]
pub fn norm_factor(input: &Input, shared: u32) -> f32 {
    let mut sum = 0f32;
    #[unroll]
    for turn in 0..comptime![SQUARES_BYTES / 128] {
        let span = lane_index() + comptime![32 * turn];
        sum += select(span * SPAN < input.k, load::<u32, f32>(shared + MAXIMA_BYTES + span * 4, 4u32), 0f32);
    }
    inverse_root(
        fma(floats_across(sum, Combine::FloatSum, 32u32, Target::Cuda), input.inverse_k, input.epsilon),
        Target::Cuda,
    )
}
