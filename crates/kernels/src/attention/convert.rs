//! From dense rows of any type and alignment to a tile of halves, through registers.

use super::Arguments;
use super::halves::{CHUNK, Share, Spread, is_among};
use super::item::Item;
use super::variant::Operand;
use super::walk::Keys;
use crate::Target;
use crate::linear::epilogue::load_values;
use crate::ptx::*;
use crate::target::widen;
use cubecl::prelude::*;
use kukri_formats::DType;

/// The biased exponent of a largest value that needs no scaling: the top of f16's range, less a bit for rounding.
const UNSCALED: u32 = 127 + 14;
/// Smaller rows are scaled no further, which keeps the sums that undo the scaling within f32.
const LOWEST_EXPONENT: u32 = 127 - 40;

/// Converts the share of a tile from any dense cache. See [`Source::store`] for `factors`.
#[cube]
pub fn convert(
    tile: u32,
    factors: u32,
    cache: u64,
    stride: u64,
    keys: &Keys,
    share: &Share,
    #[comptime] operand: Operand,
) {
    let spread = comptime![Spread::of_chunks(share.rows, operand)];
    for pass in 0..comptime![spread.row_passes()] {
        let row =
            share.row(share.lane() / comptime![spread.lanes()] + pass * comptime![spread.rows_at_once()], 0u32, spread);
        let is_seen = keys.is_seen(row, share);
        let address = cache + u64::cast_from(select(is_seen, keys.first + row, 0u32)) * stride;
        let step = comptime![operand.dense().unwrap().size() as u64].runtime();
        Source::load(address, step, is_seen, share, operand, spread, comptime![!operand.aligned]).store(
            tile,
            factors,
            row,
            share,
            comptime![operand.half()],
            false,
        );
    }
}

/// Converts the share of an item's queries to `half`. Those past the last become zeros.
///
/// `by_blocks`, the columns take the order in which a quad's lanes decode four blocks of a key.
#[cube]
pub fn convert_queries(
    tile: u32,
    factors: u32,
    item: &Item,
    share: &Share,
    arguments: &Arguments,
    #[comptime] operand: Operand,
    #[comptime] half: DType,
    #[comptime] by_blocks: bool,
) {
    let spread = comptime![Spread::of_chunks(share.rows, operand)];
    // As many passes at once as 64 registers hold, since each batch waits for memory.
    let batch = comptime![1 << (8 / spread.piece_passes()).clamp(1, spread.row_passes()).ilog2()];
    let place = share.lane() / comptime![spread.lanes()];
    for first in range_stepped(0u32, comptime![spread.row_passes()].runtime(), batch) {
        let (mut sources, first_place) = (Sequence::<Source>::new(), place + first * comptime![spread.rows_at_once()]);
        #[unroll]
        for pass in 0..batch {
            let row = item.row(share.row(first_place, pass, spread), arguments);
            let exists = row.query < item.queries;
            let address = select(exists, row.within(&arguments.q), arguments.q.address);
            sources.push(Source::load(address, arguments.q.step, exists, share, operand, spread, false));
        }
        #[unroll]
        for pass in 0..batch {
            sources[comptime![pass as usize]].store(
                tile,
                factors,
                share.row(first_place, pass, spread),
                share,
                half,
                by_blocks,
            );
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
        share: &Share,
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
            let chunk = min(share.lane() % lanes + comptime![pass * lanes], comptime![operand.size / CHUNK - 1]);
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
    fn store(
        &self,
        tile: u32,
        factors: u32,
        row: u32,
        share: &Share,
        #[comptime] half: DType,
        #[comptime] by_blocks: bool,
    ) {
        let (operand, spread) = comptime![(self.operand, self.spread)];
        let (lanes, is_scaled) = comptime![(spread.lanes(), operand.is_scaled_for(half))];
        let mut scale = 1f32;
        if comptime![is_scaled] {
            let exponent = select(self.exists, self.largest_exponent(), UNSCALED);
            scale = f32::reinterpret((comptime![UNSCALED + 127].runtime() - exponent) << 23);
            let undoing = (exponent - comptime![UNSCALED - 127]) << 23;
            store_if::<u32, u32>(
                share.holds(row, spread) && share.lane().is_multiple_of(lanes),
                factors + row * 4,
                undoing,
                4u32,
            );
        }
        #[unroll]
        for pass in 0..comptime![spread.piece_passes()] {
            let chunk = share.lane() % lanes + comptime![pass * lanes];
            let exists = self.exists && is_among(chunk, comptime![operand.size / CHUNK], pass, spread);
            let mut halves = U32x4::empty();
            #[unroll]
            for pair in 0..4usize {
                let first = comptime![(pass * CHUNK) as usize + 2 * pair];
                let both = narrow_pair(self.values[first] * scale, self.values[comptime![first + 1]] * scale, half);
                halves.insert(pair, select(exists, both, 0u32));
            }
            let is_wanted = share.holds(row, spread) && is_among(chunk, comptime![spread.pieces], pass, spread);
            if comptime![by_blocks] {
                #[unroll]
                for pair in 0..4u32 {
                    let address = share.chunk(tile, row, chunk / 16 * 16 + chunk % 4 * 4 + pair) + chunk / 4 % 4 * 4;
                    store_if::<u32, u32>(is_wanted, address, halves.extract(comptime![pair as usize]), 4u32);
                }
            } else {
                store_if::<u32, U32x4>(is_wanted, share.chunk(tile, row, chunk), halves, 16u32);
            }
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
