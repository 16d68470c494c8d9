//! A tile of a quantized cache, from its rows to shared memory and on to a tile of halves.
//!
//! Rows start at any byte, so a warp copies the aligned granules that hold them. Later a lane decodes whole blocks from
//! there. A row that nobody sees arrives as zeros, and so decodes to zeros.

use super::block::{BLOCK, Block};
use super::halves::{CHUNK, Share, Spread, is_among};
use super::variant::Operand;
use super::walk::Keys;
use crate::ptx::unaligned::GRANULE_BYTES;
use crate::ptx::*;
use cubecl::prelude::*;

impl Operand {
    fn granules(self) -> u32 {
        (self.row_bytes() + GRANULE_BYTES - 1).div_ceil(GRANULE_BYTES)
    }

    /// Decoding reads up to a word on either side of a block, so a row has a spare granule before it and room after it.
    /// An odd count spreads rows over the banks.
    pub(super) fn raw_pitch(self) -> u32 {
        ((1 + (self.row_bytes() + GRANULE_BYTES - 1 + 4).div_ceil(GRANULE_BYTES)) | 1) * GRANULE_BYTES
    }
}

/// Starts to copy the share of a tile to `raw`. One instruction takes whole rows, since a part of a sector costs as
/// much as all of it.
#[cube]
pub fn fetch(raw: u32, cache: u64, stride: u64, keys: &Keys, share: &Share, #[comptime] operand: Operand) {
    let (lanes, pitch, bytes) = comptime![(operand.granules().min(32), operand.raw_pitch(), operand.row_bytes())];
    let (lane, rows_at_once) = (share.lane(), comptime![32 / lanes]);
    let (place, own) = (lane / lanes, lane % lanes * GRANULE_BYTES);
    let row = share.first_row + place;
    let (to, seen) = (raw + GRANULE_BYTES + row * pitch + own, keys.seen >> place);
    #[unroll]
    for piece in 0..comptime![operand.granules().div_ceil(lanes)] {
        // A row that needs one granule fewer reads its last again, rather than what lies beyond.
        let offset = comptime![piece * lanes * GRANULE_BYTES];
        let mut byte = cache + u64::cast_from(keys.first + row) * stride + u64::cast_from(min(own + offset, bytes - 1));
        let is_in_row = own + offset < comptime![operand.granules() * GRANULE_BYTES];
        #[unroll]
        for pass in 0..comptime![share.rows.div_ceil(rows_at_once)] {
            let passed = comptime![pass * rows_at_once];
            let exists = is_in_row && place < comptime![rows_at_once.min(share.rows - passed)];
            let (from, is_seen) =
                (byte & comptime![!u64::from(GRANULE_BYTES - 1)], seen & comptime![1u32 << passed] != 0);
            copy_async(exists, to + comptime![passed * pitch + offset], from, is_seen);
            byte += stride * comptime![u64::from(rows_at_once)];
        }
    }
}

/// A tile that has arrived.
#[derive(CubeType)]
pub struct Raw {
    pub address: u32,
    /// The low bits of the cache's address and stride. Tiles are multiples of 16 rows, so all start alike.
    origin: u32,
    stride: u32,
    #[cube(comptime)]
    operand: Operand,
}

#[cube]
impl Raw {
    pub fn new(address: u32, cache: u64, stride: u64, #[comptime] operand: Operand) -> Raw {
        Raw { address, origin: u32::cast_from(cache), stride: u32::cast_from(stride), operand }
    }

    pub fn block(&self, row: u32, block: u32) -> Block {
        let operand = comptime![self.operand];
        let skipped = (self.origin + row * self.stride) % GRANULE_BYTES;
        let start = self.address + GRANULE_BYTES + row * comptime![operand.raw_pitch()] + skipped;
        Block::load(start + block * comptime![operand.format.description().block_bytes], operand)
    }

    /// Decodes what this warp fetched into a `tile` of halves.
    pub fn decode(&self, tile: u32, share: &Share) {
        let spread = comptime![Spread { rows: share.rows, pieces: self.operand.size / BLOCK, fewest_lanes: 4 }];
        let (lane, rows_at_once, passes) =
            (share.lane(), comptime![spread.rows_at_once()], comptime![spread.piece_passes()]);
        let count = comptime![spread.row_passes() * passes];
        sync_warp();
        // Each block loads while the one before is decoded.
        let (mut blocks, mut chunks, mut exist) =
            (Sequence::<Block>::new(), Sequence::<u32>::new(), Sequence::<bool>::new());
        #[unroll]
        for turn in 0..comptime![count + 1] {
            if comptime![turn < count] {
                // Neighbouring lanes take neighbouring rows, whose chunks the swizzle sends to different banks.
                let row = share.row(lane % rows_at_once, comptime![turn / passes], spread);
                let block = lane / rows_at_once + comptime![turn % passes * spread.lanes()];
                let exists = share.holds(row, spread)
                    && is_among(block, comptime![spread.pieces], comptime![turn % passes], spread);
                blocks.push(self.block(select(exists, row, share.first_row), select(exists, block, 0u32)));
                chunks.push(share.chunk(tile, row, block * comptime![BLOCK / CHUNK]));
                exist.push(exists);
            }
            #[unroll]
            for chunk in 0..comptime![if turn > 0 { BLOCK / CHUNK } else { 0 }] {
                let index = comptime![turn as usize - 1];
                let halves = blocks[index].chunk(comptime![chunk * CHUNK]);
                store_if::<u32, U32x4>(exist[index], chunks[index] ^ comptime![16 * chunk], halves, 16u32);
            }
        }
        sync_warp();
    }
}
