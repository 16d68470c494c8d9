//! Tiles of 16-bit floats in shared memory, and how dense rows get there.
//!
//! A tile is panels of 64 columns. A panel's row is a line of eight chunks, swizzled as the copy engine does it, which
//! keeps `ldmatrix` free of bank conflicts and is what wgmma reads. Rows are padded with zeros to whole steps.

use super::Arguments;
use super::item::Item;
use super::variant::Operand;
use super::walk::Walk;
use crate::linear::epilogue::load_values;
use crate::ptx::*;
use crate::target::widen;
use crate::{Target, TensorMap};
use cubecl::prelude::*;
use kukri_formats::DType;

pub const LINE_BYTES: u32 = TensorMap::LINE_BYTES;
/// Values in a chunk.
pub const CHUNK: u32 = 8;
/// Rows of a tensor core's first operand.
pub const STRIP: u32 = 16;

/// The biased exponent of a largest value that needs no scaling: the top of f16's range, less a bit for rounding.
const UNSCALED: u32 = 127 + 14;
/// Smaller rows are scaled no further, which keeps the sums that undo the scaling within f32.
const LOWEST_EXPONENT: u32 = 127 - 40;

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
}

#[cube]
impl Share {
    pub fn new(warp: u32, #[comptime] warps: u32, #[comptime] tile_rows: u32) -> Share {
        let rows = comptime![tile_rows / warps];
        Share { first_row: warp * rows, rows, tile_rows }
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
    pub fn nearest(&self, row: u32, #[comptime] spread: Spread) -> u32 {
        select(self.holds(row, spread), row, self.first_row + comptime![self.rows - 1])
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
    fn of_chunks(rows: u32, operand: Operand) -> Spread {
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

/// The lane's index, found anew. Otherwise the compiler would keep a loop's every address in registers that the sums need.
#[cube]
pub fn fresh_lane() -> u32 {
    unaligned::settled::<u32>(UNIT_POS) % 32
}

/// Whether a lane's piece in one `pass` is among the first `count`.
#[cube]
pub fn is_among(piece: u32, #[comptime] count: u32, #[comptime] pass: u32, #[comptime] spread: Spread) -> bool {
    comptime![(pass + 1) * spread.lanes() <= count] || piece < count
}

/// Starts to copy the share of the walk's tile from a cache of aligned halves.
#[cube]
pub fn copy(tile: u32, cache: u64, stride: u64, walk: &Walk, share: &Share, #[comptime] operand: Operand) {
    let spread = comptime![Spread::of_chunks(share.rows, operand)];
    let (lane, lanes) = (fresh_lane(), comptime![spread.lanes()]);
    #[unroll]
    for row_pass in 0..comptime![spread.row_passes()] {
        let row = share.row(lane / lanes, row_pass, spread);
        let is_seen = walk.sees(share.nearest(row, spread));
        let from = cache + u64::cast_from(walk.first_key() + row) * stride + u64::cast_from(lane % lanes * 16);
        #[unroll]
        for pass in 0..comptime![spread.piece_passes()] {
            let chunk = lane % lanes + comptime![pass * lanes];
            copy_async(
                share.holds(row, spread) && is_among(chunk, comptime![spread.pieces], pass, spread),
                share.chunk(tile, row, chunk),
                from + comptime![u64::from(pass * lanes * 16)],
                is_seen && is_among(chunk, comptime![operand.size / CHUNK], pass, spread),
            );
        }
    }
}

/// Converts the share of the walk's tile from any dense cache. See [`Source::store`] for `factors`.
#[cube]
pub fn convert(
    tile: u32,
    factors: u32,
    cache: u64,
    stride: u64,
    walk: &Walk,
    share: &Share,
    #[comptime] operand: Operand,
) {
    let spread = comptime![Spread::of_chunks(share.rows, operand)];
    for pass in 0..comptime![spread.row_passes()] {
        let row =
            share.row(fresh_lane() / comptime![spread.lanes()] + pass * comptime![spread.rows_at_once()], 0u32, spread);
        let is_seen = walk.sees(share.nearest(row, spread));
        let address = cache + u64::cast_from(select(is_seen, walk.first_key() + row, 0u32)) * stride;
        let step = comptime![operand.dense().unwrap().size() as u64].runtime();
        Source::load(address, step, is_seen, operand, spread, comptime![!operand.aligned]).store(
            tile,
            factors,
            row,
            share,
            comptime![operand.half()],
        );
    }
}

/// Converts the share of an item's queries to `half`. Those past the last become zeros.
#[cube]
pub fn convert_queries(
    tile: u32,
    factors: u32,
    item: &Item,
    share: &Share,
    arguments: &Arguments,
    #[comptime] operand: Operand,
    #[comptime] half: DType,
) {
    let spread = comptime![Spread::of_chunks(share.rows, operand)];
    // As many passes at once as 64 registers hold, since each batch waits for memory.
    let batch = comptime![1 << (8 / spread.piece_passes()).clamp(1, spread.row_passes()).ilog2()];
    let place = fresh_lane() / comptime![spread.lanes()];
    for first in range_stepped(0u32, comptime![spread.row_passes()].runtime(), batch) {
        let (mut sources, first_place) = (Sequence::<Source>::new(), place + first * comptime![spread.rows_at_once()]);
        #[unroll]
        for pass in 0..batch {
            let row = item.row(share.row(first_place, pass, spread), arguments);
            let exists = row.query < item.queries;
            let address = select(exists, row.within(&arguments.q), arguments.q.address);
            sources.push(Source::load(address, arguments.q.step, exists, operand, spread, false));
        }
        #[unroll]
        for pass in 0..batch {
            sources[comptime![pass as usize]].store(tile, factors, share.row(first_place, pass, spread), share, half);
        }
    }
}

/// A lane's chunks of one row, on their way.
#[derive(CubeType)]
struct Source {
    values: Sequence<f32>,
    exists: bool,
    #[cube(comptime)]
    operand: Operand,
    #[cube(comptime)]
    spread: Spread,
}

#[cube]
impl Source {
    /// A row that does not exist still needs an `address` that can be read. Past its end the last chunk is read again.
    /// A cache may be blocks at any byte, which are read `bytewise`.
    fn load(
        address: u64,
        step: u64,
        exists: bool,
        #[comptime] operand: Operand,
        #[comptime] spread: Spread,
        #[comptime] bytewise: bool,
    ) -> Source {
        let (dtype, lanes) = comptime![(operand.dense().unwrap(), spread.lanes())];
        let width = comptime![if operand.aligned { 16 / dtype.size() as u32 } else { 1 }];
        let step = if comptime![operand.aligned] { comptime![dtype.size() as u64].runtime() } else { step };
        let mut values = Sequence::<f32>::new();
        #[unroll]
        for pass in 0..comptime![spread.piece_passes()] {
            let chunk = min(fresh_lane() % lanes + comptime![pass * lanes], comptime![operand.size / CHUNK - 1]);
            #[unroll]
            for access in 0..comptime![CHUNK / width] {
                let column = chunk * CHUNK + comptime![access * width];
                if comptime![bytewise] {
                    values.push(load_bytewise(address + u64::cast_from(column) * step, dtype));
                } else {
                    load_values(&mut values, address + u64::cast_from(column) * step, width, dtype);
                }
            }
        }
        Source { values, exists, operand, spread }
    }

    /// Where the row takes a power of two, what undoes it goes to the row's word of `factors`.
    fn store(&self, tile: u32, factors: u32, row: u32, share: &Share, #[comptime] half: DType) {
        let (operand, spread) = comptime![(self.operand, self.spread)];
        let (lanes, is_scaled) = comptime![(spread.lanes(), operand.is_scaled_for(half))];
        let mut scale = 1f32;
        if comptime![is_scaled] {
            let exponent = select(self.exists, self.largest_exponent(), UNSCALED);
            scale = f32::reinterpret((comptime![UNSCALED + 127].runtime() - exponent) << 23);
            let undoing = (exponent - comptime![UNSCALED - 127]) << 23;
            store_if::<u32, u32>(
                share.holds(row, spread) && fresh_lane().is_multiple_of(lanes),
                factors + row * 4,
                undoing,
                4u32,
            );
        }
        #[unroll]
        for pass in 0..comptime![spread.piece_passes()] {
            let chunk = fresh_lane() % lanes + comptime![pass * lanes];
            let exists = self.exists && is_among(chunk, comptime![operand.size / CHUNK], pass, spread);
            let mut halves = U32x4::empty();
            #[unroll]
            for pair in 0..4usize {
                let first = comptime![(pass * CHUNK) as usize + 2 * pair];
                let both = narrow_pair(self.values[first] * scale, self.values[comptime![first + 1]] * scale, half);
                halves.insert(pair, select(exists, both, 0u32));
            }
            let is_wanted = share.holds(row, spread) && is_among(chunk, comptime![spread.pieces], pass, spread);
            store_if::<u32, U32x4>(is_wanted, share.chunk(tile, row, chunk), halves, 16u32);
        }
    }

    fn largest_exponent(&self) -> u32 {
        let mut largest = 0f32;
        #[unroll]
        for index in 0..self.values.len() {
            largest = max(largest, f32::abs(self.values[index]));
        }
        #[unroll]
        for bit in 0..comptime![self.spread.lanes().ilog2()] {
            largest = max(largest, exchange(largest, comptime![1u32 << bit]));
        }
        clamp(u32::reinterpret(largest) >> 23, LOWEST_EXPONENT, 254u32)
    }
}

#[cube]
fn load_bytewise(address: u64, #[comptime] dtype: DType) -> f32 {
    let first = unaligned::settled::<u64>(address);
    let mut bits = 0u32;
    #[unroll]
    for byte in 0..comptime![dtype.size() as u32] {
        bits |= unaligned::load_settled::<u64>(first, byte, 1u32) << comptime![8 * byte];
    }
    widen(bits, dtype, Target::Cuda)
}
