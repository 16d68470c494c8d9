//! Attention by `cp.async` and `mma.sync`: for a few queries on every card, and for prompts where there is no wgmma.
//!
//! A block is teams that walk different keys, each with tiles of its own. All of a team's warps load and decode, and
//! those that have rows multiply. So one kernel, with one order of sums, serves from 1 to 16 queries.

use super::halves::{self, LINE_BYTES, STRIP, Share, fresh_lane};
use super::item::Item;
use super::output::{self, Destination, RUN, partial_bytes};
use super::softmax::{PIECE, Softmax, changes_sums, own_row};
use super::variant::{Operand, Route, Variant};
use super::walk::Walk;
use super::{Arguments, Rows, blocks};
use crate::Shape;
use crate::ptx::*;
use cubecl::prelude::*;

/// The swizzle repeats after this.
const ALIGNMENT: u32 = 8 * LINE_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WarpTile {
    pub keys: u32,
    pub teams: u32,
    /// A team's warps that take different rows, and the strips of 16 rows that each takes.
    pub row_warps: u32,
    pub strips: u32,
    /// A team's warps that take the same rows and different columns of the values. Each finds the scores itself.
    pub value_warps: u32,
    /// Tiles of keys that a team has, or has asked for.
    pub stages: u32,
}

/// Where a team keeps the keys or the values, from the start of its memory.
#[derive(Clone, Copy)]
struct Area {
    operand: Operand,
    halves: u32,
    /// The first stage: halves as they are copied, or raw rows. A converted cache has its rows' factors there.
    ring: u32,
    stage_bytes: u32,
    end: u32,
}

impl WarpTile {
    pub(super) fn shape(self) -> Shape {
        Shape::new("kukri_attention_warps", 32 * self.teams * self.team_warps(), 1)
    }

    pub fn rows(self) -> u32 {
        self.row_warps * self.strips * STRIP
    }

    fn team_warps(self) -> u32 {
        self.row_warps * self.value_warps
    }

    fn own_panels(self, v: Operand) -> u32 {
        v.panels().div_ceil(self.value_warps)
    }

    /// Of 16 columns of the values.
    fn own_steps(self, v: Operand) -> u32 {
        v.steps().min(4 * self.own_panels(v))
    }

    /// Whether the sums and the scores fit beside what the assembler was seen to need for the rest.
    pub(super) fn has_registers(self, variant: Variant) -> bool {
        let rest = 12 * self.strips + if variant.takes(Route::Converted) { 44 + self.keys / 2 } else { 24 };
        self.strips * (8 * self.own_steps(variant.v) + self.keys / 2 + 12) + rest <= self.shape().registers
    }

    fn area(self, start: u32, operand: Operand, panels: u32) -> Area {
        let tile_bytes = panels * self.keys * LINE_BYTES;
        let (ring, stage_bytes, stages) = match operand.route() {
            Route::Copied => (start, tile_bytes, self.stages),
            Route::Converted => (start + tile_bytes, 4 * self.keys, 1),
            Route::Decoded => (start + tile_bytes, self.keys * operand.raw_pitch(), self.stages),
        };
        Area {
            operand,
            halves: start,
            ring,
            stage_bytes,
            end: (ring + stages * stage_bytes).next_multiple_of(ALIGNMENT),
        }
    }

    fn areas(self, variant: Variant) -> [Area; 2] {
        let keys = self.area(0, variant.k, variant.k.panels());
        [keys, self.area(keys.end, variant.v, self.own_panels(variant.v) * self.value_warps)]
    }

    /// The queries come first, then their factors, then the teams.
    fn first_team(self, variant: Variant) -> u32 {
        variant.q.tile_bytes(self.rows()) + (4 * self.rows()).next_multiple_of(ALIGNMENT)
    }

    /// At the end all of it holds the teams' partial results.
    pub(super) fn shared_bytes(self, variant: Variant) -> u32 {
        let partials = if self.teams > 1 { self.teams * self.rows() * partial_bytes(variant.v.size) } else { 0 };
        partials.max(self.first_team(variant) + self.teams * self.areas(variant)[1].end)
    }
}

/// A warp's part in bringing its team the keys or the values.
#[derive(CubeType)]
struct Supply {
    memory: u32,
    cache: u64,
    stride: u64,
    share: Share,
    #[cube(comptime)]
    area: Area,
}

#[cube]
impl Supply {
    fn new(
        memory: u32,
        member: u32,
        rows: &Rows,
        item: &Item,
        arguments: &Arguments,
        #[comptime] tile: WarpTile,
        #[comptime] area: Area,
    ) -> Supply {
        let share = Share::new(member, comptime![tile.team_warps()], comptime![tile.keys]);
        Supply { memory, cache: item.cache(rows, arguments), stride: rows.row_stride, share, area }
    }

    fn stage(&self, stage: u32) -> u32 {
        self.memory + comptime![self.area.ring] + stage * comptime![self.area.stage_bytes]
    }

    fn factors(&self) -> u32 {
        self.stage(0u32)
    }

    fn fetch(&self, walk: &Walk, stage: u32) {
        let operand = comptime![self.area.operand];
        if comptime![operand.route() == Route::Copied] {
            halves::copy(self.stage(stage), self.cache, self.stride, walk, &self.share, operand);
        } else if comptime![operand.route() == Route::Decoded] {
            blocks::fetch(self.stage(stage), self.cache, self.stride, walk, &self.share, operand);
        }
    }

    /// Finishes the warp's share of a tile whose copies have arrived, and returns where the tile is.
    fn finish(&self, walk: &Walk, stage: u32) -> u32 {
        let (operand, tile) = (comptime![self.area.operand], self.memory + comptime![self.area.halves]);
        if comptime![operand.route() == Route::Converted] {
            halves::convert(tile, self.factors(), self.cache, self.stride, walk, &self.share, operand);
        } else if comptime![operand.route() == Route::Decoded] {
            blocks::decode(tile, self.stage(stage), self.cache, self.stride, walk, &self.share, operand);
        }
        if comptime![operand.route() == Route::Copied] { self.stage(stage) } else { tile }
    }
}

#[cube]
fn fetch_next(walk: &mut Walk, keys: &Supply, values: &Supply, stage: u32) {
    if walk.goes_on() {
        keys.fetch(&*walk, stage);
        values.fetch(&*walk, stage);
        walk.advance();
    }
    commit_copies();
}

#[cube]
pub fn attend(arguments: &Arguments, #[comptime] tile: WarpTile, #[comptime] variant: Variant) {
    let (teams, team_warps, stages) = comptime![(tile.teams, tile.team_warps(), tile.stages)];
    let (strips, masked) = comptime![(tile.strips as usize, variant.mask.is_some())];
    let [key_area, value_area] = comptime![tile.areas(variant)];
    launch_dependents();
    let (queries, warp) = (declare_shared(), warp_index());
    let query_factors = queries + comptime![variant.q.tile_bytes(tile.rows())];
    // Each scheduler has warps of every team, and where rows are few it has one of those that multiply.
    let (team, member) = (warp / team_warps, (warp + warp / team_warps) % team_warps);
    let memory = queries + comptime![tile.first_team(variant)] + team * comptime![value_area.end];
    let first_row = member / comptime![tile.value_warps] * comptime![tile.strips * STRIP];
    let first_panel = member % comptime![tile.value_warps] * comptime![tile.own_panels(variant.v)];

    let item = Item::numbered(CUBE_POS_X, arguments);
    let keys = Supply::new(memory, member, &arguments.k, &item, arguments, tile, key_area);
    let values = Supply::new(memory, member, &arguments.v, &item, arguments, tile, value_area);
    let mut walk = Walk::new(&item, team, arguments, comptime![tile.keys], masked);
    let mut ahead = Walk::new(&item, team, arguments, comptime![tile.keys], masked);
    wait_for_previous_kernel();
    for stage in 0..comptime![stages - 1] {
        fetch_next(&mut ahead, &keys, &values, stage);
    }
    let share = Share::new(warp, comptime![teams * team_warps], comptime![tile.rows()]);
    let warp_rows = comptime![tile.strips * STRIP];
    if share.first_row / warp_rows * warp_rows < item.rows(arguments) {
        halves::convert_queries(
            queries,
            query_factors,
            &item,
            &share,
            arguments,
            comptime![variant.q],
            comptime![variant.k.half()],
        );
    }
    sync_cube();

    let has_rows = item.row(first_row, arguments).query < item.queries;
    let mut softmax =
        Softmax::new(&item, first_row, query_factors, arguments, comptime![tile.strips], comptime![tile.keys], variant);
    let mut sums = zeros(comptime![strips * 8 * tile.own_steps(variant.v) as usize]);
    let mut stage = 0u32;
    while walk.goes_on() {
        wait_for_copies(comptime![stages - 2]);
        let key_tile = keys.finish(&walk, stage);
        sync_named(1 + team, team_warps);
        fetch_next(&mut ahead, &keys, &values, select(stage == 0, stages, stage) - 1);
        let mut scores = zeros(comptime![strips * tile.keys as usize / 2]);
        if has_rows {
            score(&mut scores, queries + first_row * LINE_BYTES, key_tile, tile, variant);
            if comptime![variant.k.is_scaled()] {
                softmax.unscale_keys(&mut scores, keys.factors());
            }
        }
        // Halves that warps write have one buffer for keys and one for values, each filled while the other is read.
        let value_tile = values.finish(&walk, stage) + first_panel * comptime![tile.keys * LINE_BYTES];
        if comptime![variant.k.route() != Route::Copied || variant.v.route() != Route::Copied] {
            sync_named(1 + team, team_warps);
        }
        if has_rows {
            let corrections = softmax.absorb(&mut scores, values.factors(), &walk, &item, arguments);
            accumulate(&mut sums, &scores, &corrections, &softmax, value_tile, tile, variant);
        }
        walk.advance();
        stage = select(stage + 1 == stages, 0u32, stage + 1);
    }
    // Finding the item again frees its registers for the loop.
    let item = Item::numbered(unaligned::settled::<u32>(CUBE_POS_X), arguments);
    finish(
        &sums,
        &softmax,
        queries,
        team,
        first_row,
        first_panel * comptime![LINE_BYTES / 2],
        &item,
        arguments,
        tile,
        variant,
    );
}

#[cube]
fn zeros(#[comptime] count: usize) -> Array<f32> {
    let mut array = Array::<f32>::new(count);
    #[unroll]
    for index in 0..count {
        array[index] = 0f32;
    }
    array
}

#[cube]
fn piece(sums: &Array<f32>, #[comptime] index: usize) -> F32x4 {
    let mut piece = F32x4::empty();
    #[unroll]
    for i in 0..4usize {
        piece.insert(i, sums[comptime![4 * index + i]]);
    }
    piece
}

/// Adds `a` times each of the two operands in `b` to two pieces, from number `first` on.
#[cube]
fn multiply(sums: &mut Array<f32>, a: U32x4, b: U32x4, #[comptime] first: usize, #[comptime] operand: Operand) {
    #[unroll]
    for index in 0..2usize {
        let (low, high) = (b.extract(comptime![2 * index]), b.extract(comptime![2 * index + 1]));
        let sum = mma(a, low, high, piece(&*sums, comptime![first + index]), comptime![operand.half()]);
        #[unroll]
        for i in 0..4usize {
            sums[comptime![4 * (first + index) + i]] = sum.extract(i);
        }
    }
}

/// Where a lane points `ldmatrix` in a tile, for its `row` and `chunk` of the first strip and step.
#[cube]
fn first_matrices(tile: u32, row: u32, chunk: u32) -> u32 {
    tile + row * LINE_BYTES + (chunk ^ (row % 8)) * 16
}

/// The same for another strip, and `step` of 16 columns, in a tile of `rows`.
#[cube]
fn matrices(first: u32, #[comptime] strip: u32, #[comptime] step: u32, #[comptime] rows: u32) -> u32 {
    (first ^ comptime![step % 4 * 32]) + comptime![(step / 4 * rows + strip * STRIP) * LINE_BYTES]
}

#[cube]
fn score(scores: &mut Array<f32>, queries: u32, keys: u32, #[comptime] tile: WarpTile, #[comptime] variant: Variant) {
    let lane = fresh_lane();
    let queries = first_matrices(queries, lane % 16, lane / 16);
    let keys = first_matrices(keys, lane % 8 + lane / 16 * 8, lane / 8 % 2);
    #[unroll]
    for step in 0..comptime![variant.k.steps()] {
        let mut fragments = Sequence::<U32x4>::new();
        #[unroll]
        for strip in 0..comptime![tile.strips] {
            fragments.push(load_matrices(matrices(queries, strip, step, comptime![tile.rows()])));
        }
        #[unroll]
        for run in 0..comptime![tile.keys / STRIP] {
            let both = load_matrices(matrices(keys, run, step, comptime![tile.keys]));
            #[unroll]
            for strip in 0..comptime![tile.strips as usize] {
                let first = comptime![strip * (tile.keys / PIECE) as usize + 2 * run as usize];
                multiply(scores, fragments[strip], both, first, comptime![variant.k]);
            }
        }
    }
}

#[cube]
fn accumulate(
    sums: &mut Array<f32>,
    weights: &Array<f32>,
    corrections: &Sequence<f32>,
    softmax: &Softmax,
    values: u32,
    #[comptime] tile: WarpTile,
    #[comptime] variant: Variant,
) {
    let (strips, steps) = comptime![(tile.strips as usize, tile.own_steps(variant.v) as usize)];
    let lane = fresh_lane();
    let values = first_matrices(values, lane % 16, lane / 16);
    if changes_sums(corrections) {
        #[unroll]
        for index in 0..comptime![strips * steps * 8] {
            sums[index] *= corrections[comptime![index / (steps * 8) * 2 + index / 2 % 2]];
        }
    }
    #[unroll]
    for run in 0..comptime![tile.keys / STRIP] {
        let mut fragments = Sequence::<U32x4>::new();
        #[unroll]
        for strip in 0..strips {
            fragments.push(softmax.fragment(weights, strip, comptime![run as usize]));
        }
        #[unroll]
        for step in 0..steps {
            let address = matrices(values, run, comptime![step as u32], comptime![tile.keys]);
            let both = load_transposed_matrices(address);
            #[unroll]
            for strip in 0..strips {
                multiply(sums, fragments[strip], both, comptime![2 * (strip * steps + step)], comptime![variant.v]);
            }
        }
    }
}

#[cube]
fn finish(
    sums: &Array<f32>,
    softmax: &Softmax,
    shared: u32,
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
    let rows = item.rows(arguments);
    let leads = first_column == 0 && lane_index().is_multiple_of(4);
    if comptime![tile.teams > 1] {
        sync_cube();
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
                output::store_row::<u32>(&to, &own, first_column, row);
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
                output::store_row::<u64>(&to, &own, first_column, row);
            }
        }
    }
    if comptime![tile.teams > 1] {
        sync_cube();
        let (runs, teams) = comptime![(size / RUN, tile.teams)];
        for run in range_stepped(UNIT_POS, rows * runs, CUBE_DIM) {
            let (first, row) = (shared + run / runs * pitch, item.row(run / runs, arguments));
            output::merge::<u32>(
                first,
                team_bytes,
                teams,
                run % runs * RUN,
                &row,
                item.split,
                item.queries,
                arguments,
                teams,
                size,
                y,
            );
        }
    }
}
