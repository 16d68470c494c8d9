//! The main loop on half-precision activations.
//!
//! Each step of 16 columns is multiplied only after the next one's loads have started. So the tensor cores have
//! work while a warp comes out of a barrier and waits for its first operands.

use super::product::{Corner, ProductKernel};
use super::ring::Ring;
use super::tile::LINE_BYTES;
use crate::linear::Product;
use crate::linear::epilogue::PIECE_TOKENS;
use crate::linear::fragment::{Factors, Quarter, decode, load_factors, load_quarter};
use crate::packed::QUARTER;
use crate::ptx::*;
use cubecl::prelude::*;

/// One token's halves in one step.
const STEP_BYTES: u32 = 32;

/// The operands of the step that has yet to be multiplied: a fragment for each strip, and two words for each piece.
#[derive(CubeType)]
struct Pending {
    weights: Array<U32x4>,
    activations: Array<u32>,
}

impl ProductKernel {
    /// Whether each half of a quarter needs a branch before it, which the assembler does not move loads across.
    /// It would otherwise load ahead until it had to spill.
    fn is_tight(self) -> bool {
        3 * self.tile.sum_registers() > self.shape().registers
    }
}

#[cube]
pub fn sum(
    sums: &mut Array<F32x4>,
    ring: &Ring,
    product: &Product,
    corner: &Corner,
    #[comptime] kernel: ProductKernel,
) {
    let (strips, decoder) = comptime![(kernel.tile.warp_strips, kernel.decoder)];
    let mut pending = Pending::zeros(kernel);
    for turn in 0..ring.turns {
        let mut factors = Sequence::<Factors>::new();
        #[unroll]
        for quarter in 0..4u32 {
            ring.enter(product, corner, turn, quarter);
            #[unroll]
            for strip in 0..comptime![if quarter == 0 { strips } else { 0 }] {
                factors.push(load_factors(ring.header_tile(turn, strip), ring.codebook, product.gain, decoder));
            }
            let mut quarters = Sequence::<Quarter>::new();
            #[unroll]
            for strip in 0..strips {
                let tile = ring.codes(turn, quarter, strip) - comptime![quarter * decoder.layout.quarter_bytes()];
                quarters.push(load_quarter(tile, &factors[comptime![strip as usize]], quarter, decoder));
            }
            let lines = ring.lines(product, turn, quarter);
            #[unroll]
            for half in 0..2usize {
                let column = comptime![quarter * QUARTER + half as u32 * QUARTER / 2];
                if comptime![!kernel.is_tight()] || ring.own_token < ring.tokens_at(product, corner, turn, column) {
                    add_half(sums, &mut pending, &quarters, lines, half, kernel);
                }
            }
        }
    }
    pending.multiply(sums, kernel);
}

/// Takes the two steps of one `half` of a quarter, and leaves the second pending.
#[cube]
fn add_half(
    sums: &mut Array<F32x4>,
    pending: &mut Pending,
    quarters: &Sequence<Quarter>,
    lines: u32,
    #[comptime] half: usize,
    #[comptime] kernel: ProductKernel,
) {
    let mut fragments = Sequence::<Sequence<U32x4>>::new();
    #[unroll]
    for strip in 0..quarters.len() {
        fragments.push(decode(&quarters[strip], comptime![kernel.decoder]));
    }
    #[unroll]
    for step in comptime![2 * half]..comptime![2 * half + 2] {
        let activations =
            load_step(lines, comptime![step as u32], comptime![kernel.tile.pieces], comptime![kernel.tile.inline]);
        pending.multiply(sums, kernel);
        #[unroll]
        for strip in 0..quarters.len() {
            pending.weights[strip] = fragments[strip][step];
        }
        #[unroll]
        for word in 0..activations.len() {
            pending.activations[word] = activations[word];
        }
    }
}

/// Two words for each piece. An `inline` token is a single plain line, which stands for all eight.
#[cube]
fn load_step(lines: u32, #[comptime] step: u32, #[comptime] pieces: u32, #[comptime] inline: bool) -> Sequence<u32> {
    let lane = lane_index();
    let mut own = lane / 8 % 2 * 16 + comptime![step * STEP_BYTES];
    if comptime![!inline] {
        own = (lane / 16 * PIECE_TOKENS + lane % 8) * LINE_BYTES + (own ^ (lane % 8 * 16));
    }
    let mut words = Sequence::<u32>::new();
    #[unroll]
    for pair in 0..comptime![pieces.div_ceil(2)] {
        let address = lines + own + comptime![2 * pair * PIECE_TOKENS * LINE_BYTES];
        if comptime![2 * pair + 1 < pieces] {
            let matrices = load_matrices(address);
            #[unroll]
            for i in 0..4usize {
                words.push(matrices.extract(i));
            }
        } else {
            let matrices = load_two_matrices(address);
            words.push(matrices.extract(0usize));
            words.push(matrices.extract(1usize));
        }
    }
    words
}

#[cube]
impl Pending {
    fn zeros(#[comptime] kernel: ProductKernel) -> Pending {
        let (strips, words) = comptime![(kernel.tile.warp_strips as usize, 2 * kernel.tile.pieces as usize)];
        let mut pending = Pending { weights: Array::new(strips), activations: Array::new(words) };
        #[unroll]
        for strip in 0..strips {
            pending.weights[strip] = U32x4::new(0u32);
        }
        #[unroll]
        for word in 0..words {
            pending.activations[word] = 0u32;
        }
        pending
    }

    fn multiply(&self, sums: &mut Array<F32x4>, #[comptime] kernel: ProductKernel) {
        let (strips, pieces) = comptime![(kernel.tile.warp_strips as usize, kernel.tile.pieces as usize)];
        #[unroll]
        for strip in 0..strips {
            #[unroll]
            for piece in 0..pieces {
                let (low, high) = (self.activations[comptime![2 * piece]], self.activations[comptime![2 * piece + 1]]);
                let sum = comptime![strip * pieces + piece];
                sums[sum] = mma(self.weights[strip], low, high, sums[sum], comptime![kernel.decoder.half]);
            }
        }
    }
}
