//! Raw rows or tiles to their exact values, rounded to halves: what a dense product takes in the weight's place.

use super::convert::{Arguments, Conversion, Place};
use super::rows::TileRows;
use crate::Target;
use crate::packed::exact::{exact_weights, weigh};
use crate::packed::gather::Share;
use crate::packed::{CHUNK, Layout, Order, STRIP};
use crate::ptx::layer::address_of;
use crate::ptx::*;
use crate::target::memory::take_turn;
use cubecl::prelude::*;
use kukri_formats::DType;

/// From one quad's row to the next one's in shared memory, which puts them in different banks.
const PITCH_BYTES: u32 = 2 * CHUNK + 16;
/// Of a warp: one row for each quad.
pub const SHARED_BYTES: u32 = STRIP / 2 * PITCH_BYTES;

/// Where a lane writes its 16 bytes of each of a tile's rows, and how many of those exist.
#[derive(CubeType)]
struct Lines {
    address: u64,
    stride: u64,
    count: u32,
}

#[cube]
pub fn to_halves(
    weights: &[u32],
    y: &mut [u32],
    codebook: &[u32],
    arguments: &Arguments,
    #[comptime] kernel: Conversion,
) {
    let (rows, shared, layout) = (&arguments.rows, declare_shared(), comptime![kernel.layout]);
    let place = Place::new(arguments);
    let mut quarters = Sequence::<Array<f32>>::new();
    if comptime![kernel.alignment.is_some()] {
        let tile_rows = place.fetch(weights, rows, shared, kernel);
        #[unroll]
        for quarter in 0..4u32 {
            quarters.push(raw_weights(&tile_rows, codebook, quarter, layout));
        }
    } else {
        take_turn(Target::Cuda);
        let tile = place.tile(rows);
        #[unroll]
        for quarter in 0..4u32 {
            quarters.push(exact_weights(weights, codebook, tile, quarter, lane_index(), layout, Target::Cuda));
        }
    }
    let (first_row, column) = (place.corner.strip * STRIP, place.chunk * CHUNK + 8 * lane_index());
    let row = place.matrix as usize * rows.rows as usize + first_row as usize;
    let lines = Lines {
        address: address_of::<u32>(&*y) + 2 * (row * rows.columns as usize + column as usize) as u64,
        stride: 2 * u64::cast_from(rows.columns),
        count: select(column < rows.columns, rows.rows - first_row, 0u32),
    };
    let own = shared + comptime![kernel.stage_bytes()] + UNIT_POS / 32 * SHARED_BYTES;
    write_halves(&quarters, &lines, own, comptime![layout.order()], comptime![kernel.half.unwrap()]);
}

/// As [`exact_weights`].
#[cube]
fn raw_weights(rows: &TileRows, codebook: &[u32], #[comptime] quarter: u32, #[comptime] layout: Layout) -> Array<f32> {
    let (mut weights, codes) = (Array::<f32>::new(32usize), rows.gather(comptime![Share::Codes(quarter)]));
    if comptime![layout.order() == Order::Natural] {
        let header = rows.gather_for(quarter, comptime![Share::Header]);
        weigh(&mut weights, &codes, &header, codebook, 0u32, layout, Target::Cuda);
    } else {
        weigh(&mut weights, &codes, &rows.gather(comptime![Share::Header]), codebook, quarter, layout, Target::Cuda);
    }
    weights
}

/// The quads' first rows, and then their second, pass through `shared`, so that the warp writes whole rows.
#[cube]
fn write_halves(
    quarters: &Sequence<Array<f32>>,
    lines: &Lines,
    shared: u32,
    #[comptime] order: Order,
    #[comptime] half: DType,
) {
    let own = shared + lane_index() / 4 * PITCH_BYTES + lane_index() % 4 * comptime![2 * order.column(1, 0)];
    #[unroll]
    for second in 0..2u32 {
        #[unroll]
        for index in 0..32u32 {
            let (quarter, pair) = comptime![(index / 8, index % 8 * 2 + second)];
            let (weights, first) = (&quarters[comptime![quarter as usize]], comptime![2 * pair as usize]);
            let halves = narrow_pair(weights[first], weights[comptime![first + 1]], half);
            store::<u32, u32>(own + comptime![2 * order.column(0, Layout::pair_index(quarter, pair))], halves, 4u32);
        }
        sync_warp();
        #[unroll]
        for quad in 0..comptime![STRIP / 2] {
            let line = load::<u32, U32x4>(shared + quad * PITCH_BYTES + 16 * lane_index(), 16u32);
            let row = comptime![2 * quad + second];
            store_if::<u64, U32x4>(
                row < lines.count,
                lines.address + comptime![row as u64] * lines.stride,
                line,
                16u32,
            );
        }
        sync_warp();
    }
}
