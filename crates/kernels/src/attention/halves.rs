//! Tiles of 16-bit floats in shared memory, and how rows of them are copied there.
//!
//! A tile is panels of 64 columns. A panel's row is a line of eight chunks, swizzled as the copy engine does it, which
//! keeps `ldmatrix` free of bank conflicts and is what wgmma reads. Rows are padded with zeros to whole steps.

use super::Arguments;
use super::item::Item;
use super::variant::Operand;
use super::walk::Keys;
use crate::TensorMap;
use crate::ptx::*;
use cubecl::prelude::*;

pub const LINE_BYTES: u32 = TensorMap::LINE_BYTES;
/// Values in a chunk.
pub const CHUNK: u32 = 8;
/// Rows of a tensor core's first operand.
pub const STRIP: u32 = 16;

impl Operand {
    pub(super) fn panels(self) -> u32 {
        self.size.div_ceil(LINE_BYTES / 2)
    }

    pub(super) fn tile_bytes(self, rows: u32) -> u32 {
        self.panels() * rows * LINE_BYTES
    }
}

/// The rows of a tile that one warp fills.
#[derive(CubeType)]
pub struct Share {
    pub first_row: u32,
    #[cube(comptime)]
    pub rows: u32,
    #[cube(comptime)]
    pub tile_rows: u32,
    /// See [`own_lane`].
    #[cube(comptime)]
    is_tight: bool,
}

#[cube]
impl Share {
    pub fn new(warp: u32, #[comptime] warps: u32, #[comptime] tile_rows: u32, #[comptime] is_tight: bool) -> Share {
        let rows = comptime![tile_rows / warps];
        Share { first_row: warp * rows, rows, tile_rows, is_tight }
    }

    pub fn lane(&self) -> u32 {
        own_lane(comptime![self.is_tight])
    }

    pub fn chunk(&self, tile: u32, row: u32, chunk: u32) -> u32 {
        tile + chunk / 8 * comptime![self.tile_rows * LINE_BYTES] + row * LINE_BYTES + ((chunk ^ row) % 8) * 16
    }

    /// A lane's row in one `pass`, if its place among the rows of a pass is `place`. It may lie past the share.
    pub fn row(&self, place: u32, #[comptime] pass: u32, #[comptime] spread: Spread) -> u32 {
        self.first_row + place + comptime![pass * spread.rows_at_once()]
    }

    pub fn holds(&self, row: u32, #[comptime] spread: Spread) -> bool {
        comptime![self.rows.is_multiple_of(spread.rows_at_once())] || row < self.first_row + comptime![self.rows]
    }

    /// The row, or the share's last.
    pub fn nearest(&self, row: u32) -> u32 {
        min(row, self.first_row + comptime![self.rows - 1])
    }
}

/// How a warp's lanes cover some rows of some pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spread {
    pub rows: u32,
    pub pieces: u32,
    /// Along a row, if it has that many pieces.
    pub fewest_lanes: u32,
}

impl Spread {
    /// Eight chunks are a whole line of the cache, and meet every bank once.
    pub fn of_chunks(rows: u32, operand: Operand) -> Spread {
        Spread { rows, pieces: 2 * operand.steps(), fewest_lanes: 8 }
    }

    /// Along a row.
    pub fn lanes(self) -> u32 {
        (32 / self.rows.next_power_of_two()).max(self.fewest_lanes).min(self.pieces.next_power_of_two())
    }

    pub fn rows_at_once(self) -> u32 {
        32 / self.lanes()
    }

    pub fn row_passes(self) -> u32 {
        self.rows.div_ceil(self.rows_at_once())
    }

    pub fn piece_passes(self) -> u32 {
        self.pieces.div_ceil(self.lanes())
    }
}

/// Where registers are tight, what follows from `value` is found here and not kept from before.
#[cube]
pub fn afresh(value: u32, #[comptime] is_tight: bool) -> u32 {
    if comptime![is_tight] { unaligned::settled::<u32>(value) } else { value }
}

/// Without [`afresh`], the compiler would keep a loop's every address.
#[cube]
pub fn own_lane(#[comptime] is_tight: bool) -> u32 {
    afresh(UNIT_POS, is_tight) % 32
}

/// Whether a lane's piece in one `pass` is among the first `count`.
#[cube]
pub fn is_among(piece: u32, #[comptime] count: u32, #[comptime] pass: u32, #[comptime] spread: Spread) -> bool {
    comptime![(pass + 1) * spread.lanes() <= count] || piece < count
}

/// Where a lane points `ldmatrix` in a tile, for its `row` and `chunk` of the first strip and step.
#[cube]
pub fn first_matrices(tile: u32, row: u32, chunk: u32) -> u32 {
    tile + row * LINE_BYTES + (chunk ^ (row % 8)) * 16
}

/// The same for another strip, and `step` of 16 columns, in a tile of `rows`.
#[cube]
pub fn matrices(first: u32, #[comptime] strip: u32, #[comptime] step: u32, #[comptime] rows: u32) -> u32 {
    (first ^ comptime![step % 4 * 32]) + comptime![(step / 4 * rows + strip * STRIP) * LINE_BYTES]
}

/// Starts to copy the share of a tile from a cache of aligned halves.
#[cube]
pub fn copy(tile: u32, cache: u64, stride: u64, keys: &Keys, share: &Share, #[comptime] operand: Operand) {
    let (spread, lane) = (comptime![Spread::of_chunks(share.rows, operand)], share.lane());
    #[unroll]
    for pass in 0..comptime![spread.row_passes()] {
        let row = share.row(lane / comptime![spread.lanes()], pass, spread);
        copy_row(
            tile,
            row,
            cache + u64::cast_from(keys.first + row) * stride,
            keys.is_seen(row, share),
            lane,
            share,
            operand,
        );
    }
}

/// The same for an item's queries. Those past the last become zeros.
#[cube]
pub fn copy_queries(tile: u32, item: &Item, share: &Share, arguments: &Arguments, #[comptime] operand: Operand) {
    let (spread, lane) = (comptime![Spread::of_chunks(share.rows, operand)], share.lane());
    #[unroll]
    for pass in 0..comptime![spread.row_passes()] {
        let index = share.row(lane / comptime![spread.lanes()], pass, spread);
        let row = item.row(index, arguments);
        copy_row(tile, index, row.within(&arguments.q), row.query < item.queries, lane, share, operand);
    }
}

#[cube]
fn copy_row(tile: u32, row: u32, start: u64, exists: bool, lane: u32, share: &Share, #[comptime] operand: Operand) {
    let spread = comptime![Spread::of_chunks(share.rows, operand)];
    let lanes = comptime![spread.lanes()];
    let from = start + u64::cast_from(lane % lanes * 16);
    #[unroll]
    for pass in 0..comptime![spread.piece_passes()] {
        let chunk = lane % lanes + comptime![pass * lanes];
        copy_async(
            share.holds(row, spread) && is_among(chunk, comptime![spread.pieces], pass, spread),
            share.chunk(tile, row, chunk),
            from + comptime![u64::from(pass * lanes * 16)],
            exists && is_among(chunk, comptime![operand.size / CHUNK], pass, spread),
        );
    }
}
