//! A warp's two products for one tile of keys.
//!
//! Where it decodes blocks itself, a quad takes a key and each of its lanes a block. For keys that is a tensor core's
//! operand as it is, since the queries' columns are in the same order. Values are transposed while they are still bytes.

use super::tile::WarpTile;
use crate::attention::block::{BLOCK, Block, Factors};
use crate::attention::blocks::Raw;
use crate::attention::halves::{LINE_BYTES, STRIP, first_matrices, matrices, own_lane};
use crate::attention::softmax::{PIECE, Softmax, changes_sums};
use crate::attention::variant::{Operand, Variant};
use crate::ptx::*;
use cubecl::prelude::*;

/// The steps of 16 columns that a quad's blocks last.
const BLOCK_STEPS: u32 = BLOCK / 4;

#[cube]
pub fn piece(sums: &Array<f32>, #[comptime] index: usize) -> F32x4 {
    let mut piece = F32x4::empty();
    #[unroll]
    for i in 0..4usize {
        piece.insert(i, sums[comptime![4 * index + i]]);
    }
    piece
}

/// Adds `a` times each of the two operands in `b` to two pieces, from number `first` on.
#[cube]
fn multiply(sums: &mut Array<f32>, a: U32x4, b: U32x4, #[comptime] first: usize, #[comptime] operand: Operand) {
    #[unroll]
    for index in 0..2usize {
        let (low, high) = (b.extract(comptime![2 * index]), b.extract(comptime![2 * index + 1]));
        let sum = mma(a, low, high, piece(&*sums, comptime![first + index]), comptime![operand.half()]);
        #[unroll]
        for i in 0..4usize {
            sums[comptime![4 * (first + index) + i]] = sum.extract(i);
        }
    }
}

/// The lane's blocks of two pieces of keys, from `first_key` on.
#[cube]
fn own_blocks(raw: &Raw, lane: u32, #[comptime] first_key: u32, first_block: u32) -> Sequence<Block> {
    let mut blocks = Sequence::<Block>::new();
    #[unroll]
    for piece in 0..2u32 {
        blocks.push(raw.block(lane / 4 + comptime![first_key + piece * PIECE], first_block + lane % 4));
    }
    blocks
}

/// The keys are a tile of `halves`, or else `raw`.
#[cube]
pub fn score(
    scores: &mut Array<f32>,
    queries: u32,
    halves: u32,
    raw: &Raw,
    #[comptime] tile: WarpTile,
    #[comptime] variant: Variant,
) {
    let (lane, runs) = (own_lane(comptime![tile.is_tight(variant)]), comptime![tile.keys / STRIP]);
    let queries = first_matrices(queries, lane % 16, lane / 16);
    let halves = first_matrices(halves, lane % 8 + lane / 16 * 8, lane / 8 % 2);
    let mut blocks = Sequence::<Sequence<Block>>::new();
    #[unroll]
    for step in 0..comptime![variant.k.steps()] {
        let mut fragments = Sequence::<U32x4>::new();
        #[unroll]
        for strip in 0..comptime![tile.strips] {
            fragments.push(load_matrices(matrices(queries, strip, step, comptime![tile.rows()])));
        }
        #[unroll]
        for run in 0..runs {
            let both = if comptime![tile.decodes(variant.k)] {
                if comptime![step.is_multiple_of(BLOCK_STEPS)] {
                    blocks.push(own_blocks(
                        raw,
                        lane,
                        comptime![run * STRIP],
                        comptime![step / BLOCK_STEPS * 4].runtime(),
                    ));
                }
                key_operands(
                    &blocks[comptime![(step / BLOCK_STEPS * runs + run) as usize]],
                    comptime![step % BLOCK_STEPS],
                )
            } else {
                load_matrices(matrices(halves, run, step, comptime![tile.keys]))
            };
            #[unroll]
            for strip in 0..comptime![tile.strips as usize] {
                let first = comptime![strip * (tile.keys / PIECE) as usize + 2 * run as usize];
                multiply(scores, fragments[strip], both, first, comptime![variant.k]);
            }
        }
    }
}

#[cube]
fn key_operands(blocks: &Sequence<Block>, #[comptime] step: u32) -> U32x4 {
    let mut operands = U32x4::empty();
    #[unroll]
    for piece in 0..2usize {
        let (quad, factors) = (blocks[piece].quad(comptime![4 * step]), blocks[piece].factors());
        operands.insert(comptime![2 * piece], factors.apply(quad, 0u32, 1u32));
        operands.insert(comptime![2 * piece + 1], factors.apply(quad, 2u32, 3u32));
    }
    operands
}

/// A transposed quad has two columns of one key, then the same of the next.
#[cube]
fn value_operands(blocks: &Sequence<Block>, factors: &Sequence<Factors>, #[comptime] step: u32) -> U32x4 {
    let mut operands = U32x4::empty();
    #[unroll]
    for piece in 0..2usize {
        let quad = transpose(blocks[piece].quad(comptime![4 * step]));
        operands.insert(piece, factors[piece].apply(quad, 0u32, 2u32));
        operands.insert(comptime![piece + 2], factors[piece].apply(quad, 1u32, 3u32));
    }
    operands
}

#[cube]
pub fn correct(
    sums: &mut Array<f32>,
    corrections: &Sequence<f32>,
    #[comptime] tile: WarpTile,
    #[comptime] variant: Variant,
) {
    let each = comptime![8 * tile.own_steps(variant.v) as usize];
    if changes_sums(corrections) {
        #[unroll]
        for index in 0..comptime![tile.strips as usize * each] {
            sums[index] *= corrections[comptime![index / each * 2 + index / 2 % 2]];
        }
    }
}

/// The values are a tile of `halves`, or else `raw`. The warp's own columns start at `first_panel`.
#[cube]
pub fn accumulate(
    sums: &mut Array<f32>,
    weights: &Array<f32>,
    softmax: &Softmax,
    halves: u32,
    raw: &Raw,
    first_panel: u32,
    #[comptime] tile: WarpTile,
    #[comptime] variant: Variant,
) {
    let (strips, steps) = comptime![(tile.strips as usize, tile.own_steps(variant.v))];
    let lane = own_lane(comptime![tile.is_tight(variant)]);
    let halves = first_matrices(halves + first_panel * comptime![tile.keys * LINE_BYTES], lane % 16, lane / 16);
    #[unroll]
    for run in 0..comptime![tile.keys / STRIP] {
        let mut fragments = Sequence::<U32x4>::new();
        #[unroll]
        for strip in 0..strips {
            fragments.push(softmax.fragment(weights, strip, comptime![run as usize]));
        }
        let (mut blocks, mut factors) = (Sequence::<Sequence<Block>>::new(), Sequence::<Sequence<Factors>>::new());
        #[unroll]
        for step in 0..steps {
            let both = if comptime![tile.decodes(variant.v)] {
                let pass = comptime![(step / BLOCK_STEPS) as usize];
                if comptime![step.is_multiple_of(BLOCK_STEPS)] {
                    let own =
                        own_blocks(raw, lane, comptime![run * STRIP], 2 * first_panel + comptime![4 * pass as u32]);
                    let mut turned = Sequence::<Factors>::new();
                    turned.push(own[0usize].factors().transposed());
                    turned.push(own[1usize].factors().transposed());
                    blocks.push(own);
                    factors.push(turned);
                }
                value_operands(&blocks[pass], &factors[pass], comptime![step % BLOCK_STEPS])
            } else {
                load_transposed_matrices(matrices(halves, run, step, comptime![tile.keys]))
            };
            #[unroll]
            for strip in 0..strips {
                let first = comptime![2 * (strip * steps as usize + step as usize)];
                multiply(sums, fragments[strip], both, first, comptime![variant.v]);
            }
        }
    }
}
