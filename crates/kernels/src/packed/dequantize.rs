//! Packed weights to f32, exactly.

use super::decode::exact_weights;
use super::{CHUNK, Extent, Layout, QUARTER, STRIP};
use crate::Target;
use cubecl::prelude::*;

#[cube]
pub fn dequantize(
    tiles: &[u32],
    values: &mut [f32],
    extent: &Extent,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) {
    let (quarter, lane) = (UNIT_POS / 32, UNIT_POS % 32);
    for turn in range_stepped(CUBE_POS_X as usize, extent.tiles(), CUBE_COUNT_X as usize) {
        let first_row = (turn / extent.chunks()) as u32 * STRIP + lane / 4 * 2;
        let chunk = (turn % extent.chunks()) as u32;
        let weights = exact_weights(tiles, extent.tile(first_row, chunk), quarter, lane, layout, target);
        let first_column = chunk * CHUNK + quarter * QUARTER + lane % 4 * 2;
        #[unroll]
        for pair in 0..16usize {
            let row = first_row + comptime![pair as u32 % 2];
            let column = first_column + comptime![Layout::pair_column(pair as u32)];
            if row < extent.rows && column < extent.columns {
                let at = row as usize * extent.columns as usize + column as usize;
                values[at] = weights[comptime![2 * pair]];
                values[at + 1] = weights[comptime![2 * pair + 1]];
            }
        }
    }
}
