//! Packed weights to f32, exactly.

use super::exact::exact_weights;
use super::{CHUNK, Extent, Layout, STRIP};
use crate::Target;
use cubecl::prelude::*;

#[cube]
pub fn dequantize(
    tiles: &[u32],
    codebook: &[u32],
    values: &mut [f32],
    extent: &Extent,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) {
    let (quarter, lane, order) = (UNIT_POS / 32, UNIT_POS % 32, comptime![layout.order()]);
    for turn in range_stepped(CUBE_POS_X as usize, extent.tiles(), CUBE_COUNT_X as usize) {
        let first_row = (turn / extent.chunks()) as u32 * STRIP + lane / 4 * 2;
        let chunk = (turn % extent.chunks()) as u32;
        let weights = exact_weights(tiles, codebook, extent.tile(first_row, chunk), quarter, lane, layout, target);
        let first_column =
            chunk * CHUNK + quarter * comptime![order.column(0, 16)] + lane % 4 * comptime![order.column(1, 0)];
        #[unroll]
        for i in 0..32u32 {
            let row = first_row + comptime![i / 2 % 2];
            let column = first_column + comptime![order.column(0, Layout::pair_index(0, i / 2) + i % 2)];
            if row < extent.rows && column < extent.columns {
                values[row as usize * extent.columns as usize + column as usize] = weights[comptime![i as usize]];
            }
        }
    }
}
