//! Attention by `cp.async` and `mma.sync`: for a few queries on every card, and for prompts where there is no wgmma.
//!
//! A block is teams that walk different keys, each with tiles of its own. All of a team's warps load and decode, and
//! those that have rows multiply. How many warps a team has changes no sum, so that may follow the queries.

mod finish;
mod products;
mod supply;
mod tile;

pub use tile::WarpTile;

use super::Arguments;
use super::convert::convert_queries;
use super::halves::{LINE_BYTES, STRIP, Share, afresh};
use super::item::{Item, Lengths, Place};
use super::softmax::Softmax;
use super::variant::Variant;
use super::walk::Walk;
use crate::functions::zeros;
use crate::ptx::*;
use cubecl::prelude::*;
use products::{accumulate, correct, score};
use supply::{Supply, fetch_next};

/// A warp's place in its block.
#[derive(CubeType)]
struct Role {
    shared: u32,
    team: u32,
    first_row: u32,
    first_panel: u32,
}

#[cube]
pub fn attend(arguments: &Arguments, #[comptime] tile: WarpTile, #[comptime] variant: Variant) {
    let (team_warps, warp_rows) = comptime![(tile.team_warps(), tile.strips * STRIP)];
    let [key_area, value_area] = comptime![tile.areas(variant)];
    let (shared, warp) = (declare_shared(), warp_index());
    // Each scheduler has warps of every team, and where rows are few it has one of those that multiply.
    let (team, member) = (warp / team_warps, (warp + warp / comptime![team_warps.max(4)]) % team_warps);
    let memory = shared + comptime![tile.first_team(variant)] + team * comptime![value_area.end];
    let first_row = member / comptime![tile.value_warps] * warp_rows;
    let first_panel = member % comptime![tile.value_warps] * comptime![tile.own_panels(variant.v)];
    let role = Role { shared, team, first_row, first_panel };

    // A constant where there is one team, which saves registers.
    let walker = team % comptime![tile.teams];
    let place = own_place(CUBE_POS_X, arguments, tile);
    let rows = place.rows(arguments);
    // All that can be done before the previous kernel ends goes by the lengths as they are now, which seldom change.
    let mut guess = Lengths::read(place.entry, arguments);
    if comptime![tile.cluster > 1] {
        finish::open_inbox(shared, rows, tile, variant);
    }
    loop {
        let item = Item::new(&place, &guess, arguments);
        let keys = Supply::new(memory, key_share(member, tile, variant), &arguments.k, &item, arguments, key_area);
        let values = Supply::new(memory, key_share(member, tile, variant), &arguments.v, &item, arguments, value_area);
        let starts_early = has_dependent_launch();
        if comptime![starts_early] {
            let mut unmasked = Walk::new(&item, walker, arguments, comptime![tile.keys], comptime![None]);
            supply::prefetch(&mut unmasked, &keys, &values, &item, arguments);
        }
        launch_dependents();
        wait_for_previous_kernel();
        let lengths = Lengths::read(afresh(place.entry, comptime![tile.direct && tile.strips > 1]), arguments);
        let mut ahead = Walk::new(&item, walker, arguments, comptime![tile.keys], comptime![variant.mask]);
        let mut walk = ahead.twin();
        for stage in 0..comptime![tile.flying_stages()] {
            fetch_next(&mut ahead, &keys, &values, stage, &item, arguments);
        }
        let share =
            Share::new(warp, comptime![tile.warps()], comptime![tile.rows()], comptime![tile.is_tight(variant)]);
        if share.first_row / warp_rows * warp_rows < rows {
            let (q, half, by_blocks) = comptime![(variant.q, variant.k.half(), tile.decodes(variant.k))];
            convert_queries(shared, query_factors(shared, tile, variant), &item, &share, arguments, q, half, by_blocks);
        }
        let lengths = lengths.clamped(arguments);
        if ballot(lengths.queries != item.queries || lengths.keys != item.keys) == 0 {
            work(&mut walk, &mut ahead, &keys, &values, &role, &item, arguments, tile, variant);
            break;
        }
        wait_for_copies(0u32);
        sync_warp();
        guess.queries = lengths.queries;
        guess.keys = lengths.keys;
    }
}

#[cube]
fn own_place(block: u32, arguments: &Arguments, #[comptime] tile: WarpTile) -> Place {
    if comptime![tile.cluster > 1] { Place::among_splits(block, arguments) } else { Place::numbered(block, arguments) }
}

#[cube]
fn key_share(member: u32, #[comptime] tile: WarpTile, #[comptime] variant: Variant) -> Share {
    Share::new(member, comptime![tile.team_warps()], comptime![tile.keys], comptime![tile.is_tight(variant)])
}

#[cube]
fn query_factors(shared: u32, #[comptime] tile: WarpTile, #[comptime] variant: Variant) -> u32 {
    shared + comptime![variant.q.tile_bytes(tile.rows())]
}

/// The warp's share of the queries is in place, and `ahead` has asked for the first tiles.
#[cube]
fn work(
    walk: &mut Walk,
    ahead: &mut Walk,
    keys: &Supply,
    values: &Supply,
    role: &Role,
    item: &Item,
    arguments: &Arguments,
    #[comptime] tile: WarpTile,
    #[comptime] variant: Variant,
) {
    let (stages, strips) = comptime![(tile.stages, tile.strips as usize)];
    let (shared, first_row) = (role.shared, role.first_row);
    let has_rows = item.row(first_row, arguments).query < item.queries;
    let mut sums = zeros(comptime![strips * 8 * tile.own_steps(variant.v) as usize]);
    if comptime![tile.cluster > 1] {
        cluster_wait();
    }
    sync_cube();
    let factors = query_factors(shared, tile, variant);
    let mut softmax =
        Softmax::new(item, first_row, factors, arguments, comptime![tile.strips], comptime![tile.keys], variant);
    let mut stage = 0u32;
    // A short walk notices even one needless correction, unless other warps hide it.
    let mut has_sums = false;
    while walk.goes_on() {
        wait_for_copies(comptime![tile.flying_stages() - 1]);
        let key_tile = keys.finish(&*walk, stage, item, arguments);
        sync_team(role.team, tile);
        if comptime![tile.flying_stages() < stages] {
            fetch_next(ahead, keys, values, select(stage == 0, stages, stage) - 1, item, arguments);
        }
        let mut scores = zeros(comptime![strips * tile.keys as usize / 2]);
        if has_rows {
            score(&mut scores, shared + first_row * LINE_BYTES, key_tile, &keys.raw(stage), tile, variant);
            if comptime![variant.k.is_scaled()] {
                softmax.unscale_keys(&mut scores, keys.factors());
            }
        }
        // Halves that warps write have one buffer for keys and one for values, each filled while the other is read.
        let value_tile = values.finish(&*walk, stage, item, arguments);
        if comptime![tile.areas(variant).iter().any(|area| !area.is_ready)] {
            sync_team(role.team, tile);
        }
        if has_rows {
            softmax.adjust(&mut scores, &*walk, item, arguments);
            let corrections = softmax.absorb(&mut scores, values.factors(), arguments);
            if comptime![tile.warps() > 4] || has_sums {
                correct(&mut sums, &corrections, tile, variant);
            }
            has_sums = true;
            accumulate(&mut sums, &scores, &softmax, value_tile, &values.raw(stage), role.first_panel, tile, variant);
        }
        if comptime![tile.flying_stages() == stages] {
            sync_warp();
            fetch_next(ahead, keys, values, stage, item, arguments);
        }
        walk.advance();
        stage = select(stage + 1 == stages, 0u32, stage + 1);
    }
    // Finding the item again frees its registers for the loop.
    let index = afresh(CUBE_POS_X, comptime![tile.is_tight(variant)]);
    let place = own_place(index, arguments, tile);
    let item = Item::new(&place, &Lengths { queries: item.queries, keys: item.keys }, arguments);
    let (rows, first_column) = (place.rows(arguments), role.first_panel * comptime![LINE_BYTES / 2]);
    finish::finish(&sums, &softmax, shared, rows, role.team, first_row, first_column, &item, arguments, tile, variant);
}

#[cube]
fn sync_team(team: u32, #[comptime] tile: WarpTile) {
    if comptime![tile.team_warps() == 1] {
        sync_warp();
    } else {
        #[unroll]
        for index in 0..comptime![tile.teams] {
            sync_named_if(team == index, comptime![1 + index], comptime![tile.team_warps()]);
        }
    }
}
