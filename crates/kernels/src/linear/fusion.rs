//! What a graph may add to a product.

use super::{Gain, Prologue};
use crate::arguments::arguments;
use crate::ptx::prefetch_bytes;
use cubecl::prelude::*;
use kukri_ops::Activation;

#[derive(Clone, Copy, Debug, Default)]
pub struct Fusion {
    pub prologue: Prologue,
    /// The address of the norm's weight, or of the buffer that holds `up` as [`super::Addresses::x`] holds `x`.
    pub other: u64,
    pub epsilon: f32,
    pub gate: Option<Gate>,
    pub ahead: Ahead,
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

arguments! {
    /// `bytes` is a multiple of 16.
    pub struct Stretch {
        pub address: u64,
        pub bytes: u32,
    }
}

arguments! {
    /// The first weights of the products that come next.
    pub struct Ahead {
        pub first: Stretch,
        pub second: Stretch,
        pub third: Stretch,
    }
}

/// What one instruction asks for.
const PIECE_BYTES: u32 = 8 << 10;

#[cube]
impl Ahead {
    /// One thread of each block starts them on their way to L2, so that DRAM stays busy between the two products.
    pub fn prefetch(&self) {
        self.first.prefetch();
        self.second.prefetch();
        self.third.prefetch();
    }
}

#[cube]
impl Stretch {
    fn prefetch(&self) {
        for start in range_stepped(CUBE_POS_X * PIECE_BYTES, self.bytes, CUBE_COUNT_X * PIECE_BYTES) {
            prefetch_bytes(self.address + u64::cast_from(start), min(self.bytes - start, PIECE_BYTES));
        }
    }
}
