//! From the warps' sums to the block's result. A split's teams meet in shared memory, and splits may meet in a cluster.
//!
//! There each row has an owner. The others push their partial results into its inbox, where a barrier counts the bytes,
//! and it merges them exactly as [`merge::combine`] would.

use super::products::piece;
use super::tile::WarpTile;
use crate::attention::Arguments;
use crate::attention::item::Item;
use crate::attention::merge::{self, Merge, Run};
use crate::attention::output::{self, Destination, partial_bytes};
use crate::attention::softmax::{Softmax, own_row};
use crate::attention::variant::Variant;
use crate::ptx::*;
use cubecl::prelude::*;

#[cube]
fn rank(#[comptime] tile: WarpTile) -> u32 {
    CUBE_POS_X % comptime![tile.cluster]
}

#[cube]
fn owned_rows(rows: u32, #[comptime] tile: WarpTile) -> u32 {
    (rows + comptime![tile.cluster - 1] - rank(tile)) / comptime![tile.cluster]
}

/// Every thread calls it at the start, and waits for the cluster before [`finish`].
#[cube]
pub fn open_inbox(shared: u32, rows: u32, #[comptime] tile: WarpTile, #[comptime] variant: Variant) {
    let (barrier, splits) = (shared + comptime![tile.inbox_barrier(variant)], comptime![tile.cluster]);
    let bytes = owned_rows(rows, tile) * comptime![splits * Merge::new(variant.v.size, splits).sent_bytes()];
    if warp_index() == 0 {
        if elect() {
            barrier_init(barrier, 1u32);
        }
        sync_warp();
        if elect() {
            barrier_expect(barrier, bytes);
        }
    }
    fence_barrier_init();
    sync_warp();
    cluster_arrive(false);
}

#[cube]
fn receive(
    shared: u32,
    rows: u32,
    item: &Item,
    arguments: &Arguments,
    #[comptime] tile: WarpTile,
    #[comptime] variant: Variant,
) {
    let (splits, pitch) = comptime![(tile.cluster, partial_bytes(variant.v.size))];
    let merge = comptime![Merge::new(variant.v.size, splits)];
    let parts = comptime![merge.parts()];
    for index in range_stepped(warp_index(), owned_rows(rows, tile) * parts, comptime![tile.warps()]) {
        let first = shared + comptime![tile.inbox(variant)] + index / parts * comptime![splits * pitch];
        let row = item.row(index / parts * comptime![tile.cluster] + rank(tile), arguments);
        let mut run = Run::new(index % parts, merge);
        barrier_wait(shared + comptime![tile.inbox_barrier(variant)], 0u32);
        merge::add::<u32>(&mut run, first, pitch, splits.runtime());
        run.write(&row, 0u32, item.queries, arguments, comptime![variant.y]);
    }
}

#[cube]
pub fn finish(
    sums: &Array<f32>,
    softmax: &Softmax,
    shared: u32,
    rows: u32,
    team: u32,
    first_row: u32,
    first_column: u32,
    item: &Item,
    arguments: &Arguments,
    #[comptime] tile: WarpTile,
    #[comptime] variant: Variant,
) {
    let (size, y, pieces) = comptime![(variant.v.size, variant.y, 2 * tile.own_steps(variant.v) as usize)];
    let (pitch, team_bytes) = comptime![(partial_bytes(size), tile.rows() * partial_bytes(size))];
    let leads = first_column == 0;
    if comptime![tile.teams > 1] {
        sync_teams(tile);
    }
    if first_row < rows {
        #[unroll]
        for row in 0..comptime![2 * tile.strips as usize] {
            let mut own = Sequence::<F32x4>::new();
            #[unroll]
            for index in 0..pieces {
                own.push(piece(sums, comptime![row / 2 * pieces + index]));
            }
            let (index, base, total) = (first_row + own_row(row), softmax.bases[row], softmax.total(row));
            if comptime![tile.teams > 1] {
                let address = shared + team * team_bytes + index * pitch;
                let to = Destination::<u32>::partial(address, index < rows, leads, base, total, size);
                output::store_row::<u32>(&to, &own, first_column, row, comptime![tile.decodes(variant.v)]);
            } else {
                let to = output::destination(
                    &item.row(index, arguments),
                    item.split,
                    item.queries,
                    leads,
                    base,
                    total,
                    arguments,
                    size,
                    y,
                );
                output::store_row::<u64>(&to, &own, first_column, row, comptime![tile.decodes(variant.v)]);
            }
        }
    }
    if comptime![tile.teams > 1] {
        sync_teams(tile);
        let merge = comptime![Merge::new(size, tile.teams)];
        let (parts, cluster) = comptime![(merge.parts(), tile.cluster)];
        for index in range_stepped(warp_index(), rows * parts, comptime![tile.warps()]) {
            let (row, split) = (index / parts, item.split);
            let first = shared + row * pitch;
            let mut run = Run::new(index % parts, merge);
            merge::add::<u32>(&mut run, first, team_bytes, comptime![tile.teams].runtime());
            if comptime![cluster > 1] {
                let slot = shared + comptime![tile.inbox(variant)] + (row / cluster * cluster + split) * pitch;
                let barrier = shared + comptime![tile.inbox_barrier(variant)];
                run.send(in_block(slot, row % cluster), in_block(barrier, row % cluster));
            } else {
                run.write(&item.row(row, arguments), split, item.queries, arguments, y);
            }
        }
    }
    if comptime![tile.cluster > 1] {
        receive(shared, rows, item, arguments, tile, variant);
    }
}

/// After teams have passed named barriers, racecheck overlooks a single barrier of the block, but not two.
#[cube]
fn sync_teams(#[comptime] tile: WarpTile) {
    sync_cube();
    if comptime![tile.team_warps() > 1] {
        sync_cube();
    }
}
