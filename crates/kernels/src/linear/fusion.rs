//! What a graph may add to a product.

use super::{Ahead, Gain, Prologue};
use kukri_ops::Activation;

#[derive(Clone, Copy, Debug, Default)]
pub struct Fusion {
    pub prologue: Prologue,
    /// The address of the norm's weight, or of the buffer that holds `up` as [`super::Addresses::x`] holds `x`.
    pub other: u64,
    pub epsilon: f32,
    pub gate: Option<Gate>,
    pub ahead: Ahead,
    /// Whether the kernel before it had direct jobs of the same ids, which were then complete before this one started.
    pub has_ids: bool,
    /// Where the output has only some of the weight's rows, the first of them, which starts a strip.
    pub first_row: u32,
    /// See [`super::Problem::among_others`].
    pub among_others: bool,
}

/// Makes the output `activation(x · Wᵀ) · (x · Uᵀ)`, for a `U` of the weight's format and shape.
///
/// The product has no other epilogue, and its problem [`super::Problem::can_gate`].
#[derive(Clone, Copy, Debug)]
pub struct Gate {
    pub activation: Activation,
    pub up: u64,
    pub gain: Gain,
}
