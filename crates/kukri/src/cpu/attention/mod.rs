//! Attention, in f32.
//!
//! A `block` of rows walks over its KV head's keys a tile at a time. `bias` says which keys it sees, `decode` turns
//! them into strips that all its rows `multiply`, and `softmax` keeps their running totals.

mod bias;
mod block;
mod decode;
mod multiply;
mod operands;
mod softmax;

use super::pool::{Turn, thread_count};
use super::simd::{MAX_LANES, Simd, Strip};
use crate::{Result, backend::AttentionOperands};
use block::Block;
use kukri_ops::AttentionOp;
use operands::Call;

/// The keys, or the columns of values, that are decoded at once. It is also the length of a quantized block.
const STRIP: usize = MAX_LANES;

/// The keys in a step of the softmax. A strip for each, or for each column of a head of 128, takes 16 KiB.
const TILE: usize = 128;
type Tile = [Strip; TILE / STRIP];

/// Enough rows to make decoding cheap beside multiplying, and few enough for the second-level cache.
const BLOCK_ROWS: usize = 192;

/// Up to this many queries, a token's bits must not depend on how many there are.
const MOST_DRAFT_QUERIES: usize = 16;

/// Enough tasks for a large processor. It is no function of this one's threads, so that no result is.
const TASKS: usize = 128;

/// One thread adds up a block's splits, which must stay a small part of the work.
const MOST_SPLITS: usize = 32;

/// With this many, a thread takes all of a block's splits, so that their results never cross to another core.
const BLOCKS_PER_THREAD: usize = 4;

pub fn run<S: Simd>(simd: S, op: &AttentionOp, operands: &AttentionOperands, turn: &Turn) -> Result<()> {
    let call = Call::new(simd, op, operands, turn);
    let blocks = Block::count(&call);
    // Tiles are dealt to the splits by their absolute position, so more keys only add to each split's end.
    let splits = (TASKS / if op.queries <= MOST_DRAFT_QUERIES { op.kv_heads } else { blocks }).clamp(1, MOST_SPLITS);
    let keys = (0..op.batch).map(|entry| call.lengths(entry)[1]).fold(0, usize::max);
    let used = splits.min(keys.div_ceil(TILE));
    if used <= 1 || blocks >= BLOCKS_PER_THREAD * thread_count() {
        turn.for_each(blocks, |index| {
            let block = Block::new(&call, index);
            // SAFETY: each block is one task's.
            unsafe { block.finish(simd, (0..used).filter_map(|split| block.attend(simd, split, splits))) }
        });
        return Ok(());
    }
    // Rounds bound the memory of the splits' results.
    let per_round = 2 * TASKS / used;
    for first in (0..blocks).step_by(per_round) {
        let mut partials = Vec::from_iter((0..per_round.min(blocks - first) * used).map(|_| None));
        turn.for_each_of(partials.iter_mut().enumerate(), |(task, partial)| {
            *partial = Block::new(&call, first + task / used).attend(simd, task % used, splits);
        });
        turn.for_each_of((first..).zip(partials.chunks_mut(used)), |(index, partials)| {
            // SAFETY: each block is one task's.
            unsafe { Block::new(&call, index).finish(simd, partials.iter_mut().filter_map(Option::take)) }
        });
    }
    Ok(())
}
