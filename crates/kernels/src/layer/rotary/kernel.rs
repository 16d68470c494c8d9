//! What the blocks of one chain do.

use super::{Blocks, Norm, PITCH, Part, Settings, THREADS, WEIGHT};
use crate::layer::combine::{Combine, floats_across};
use crate::layer::operands::{Operands, Output};
use crate::layer::reduce::{or_zeros, rms_scale, sum_of_squares};
use crate::layer::rope::{self, Double, Unit};
use crate::layer::share::{Pattern, Share, Walk};
use crate::quantize::encode::{BLOCK, encode_block};
use crate::quantize::levels::{Levels, has_levels};
use crate::target::memory::{let_next_start, load_word_if, prefetch_if, store_if, wait_for_previous};
use crate::target::{Target, block_index, narrow, rounded_product, shuffle, widen};
use cubecl::prelude::*;
use kukri_formats::DType;

#[cube]
pub fn chain(
    operands: &Operands,
    y: &mut Output,
    settings: &Settings,
    rotation: &(rope::Settings, Sequence<Double>),
    #[comptime] part: Part,
    #[comptime] target: Target,
) {
    let (kernel, lanes) = comptime![(part.rope, part.rope.units.lanes)];
    let block = block_index(target) - settings.first_block;
    if block < settings.blocks {
        // The next kernel need not wait for the frequencies.
        let_next_start(target);
        let group = block * comptime![THREADS / lanes] + UNIT_POS / lanes;
        let share = operands.deal.share(group, UNIT_POS % lanes, comptime![kernel.units], target);
        let unit = Unit::new(share, &rotation.0, &rotation.1, kernel);
        let id_byte = settings.ids.row(&unit.first);
        // A layer's weights have pushed all but `x` out of the cache since it was last read.
        if comptime![part.turned.is_some()] {
            unit.prefetch(operands);
        }
        if comptime![part.weight().is_some()] {
            operands.inputs[WEIGHT].prefetch(&in_one_head(&unit.first), comptime![part.weight().unwrap()]);
            if comptime![kernel.is_neox()] {
                operands.inputs[WEIGHT].prefetch(&in_one_head(&unit.second), comptime![part.weight().unwrap()]);
            }
        }
        if comptime![part.scatters] {
            prefetch_if::<u32>(unit.share.has_row, &operands.earlier, id_byte, target);
        }
        wait_for_previous(target);

        let mut id = 0u32;
        if comptime![part.scatters] {
            id = load_word_if(unit.share.has_row, &operands.earlier, id_byte, target);
        }
        let values = values(operands, &unit, settings, &rotation.0, part);
        let skip = id as usize * settings.table_stride.get(target);
        let is_listed = comptime![!part.scatters] || id < settings.table_rows;
        if comptime![part.blocks.is_some()] {
            write_blocks(y, skip, is_listed, &unit, &values, settings.columns, comptime![part.blocks.unwrap()]);
        } else {
            unit.write(y, skip, is_listed, &values);
        }
    }
}

#[cube]
fn in_one_head(share: &Share) -> Share {
    share.moved(share.at_0, share.first, share.left, comptime![Pattern { turns: 1, ..share.pattern }])
}

/// The unit's values after the norm and RoPE. Every load is under way before the first is used.
#[cube]
fn values(
    operands: &Operands,
    unit: &Unit,
    settings: &Settings,
    rotation: &rope::Settings,
    #[comptime] part: Part,
) -> Sequence<f32> {
    let (kernel, pieces, target) = comptime![(part.rope, part.rope.pieces, unit.share.target)];
    let x = unit.read(&operands.inputs[0usize], pieces, comptime![kernel.x]);
    if comptime![part.norm.is_some()] {
        let norm = comptime![part.norm.unwrap()];
        let shares = norm_shares(unit, settings.columns, rotation.heads, norm);
        let mut heads = Sequence::<Sequence<f32>>::new();
        #[unroll]
        for round in 0..shares.len() {
            heads.push(operands.inputs[0usize].read(&shares[round], comptime![norm.x]));
        }
        let weight = if comptime![norm.weight.is_some()] {
            unit.read(
                &operands.inputs[WEIGHT],
                comptime![Pattern { turns: 1, ..pieces }],
                comptime![norm.weight.unwrap()],
            )
        } else {
            Sequence::<f32>::new()
        };
        let angles = unit.angles(operands, rotation);
        let scales = scales(&shares, &heads, unit, settings, norm);
        let mut normed = Sequence::<f32>::new();
        #[unroll]
        for index in 0..x.len() {
            let (len, side) = comptime![(pieces.len as usize, index / pieces.values())];
            let scaled = rounded_product(x[index], scales[comptime![index % pieces.values() / len]], target);
            if comptime![norm.weight.is_some()] {
                normed.push(rounded_product(scaled, weight[comptime![side * len + index % len]], target));
            } else {
                normed.push(scaled);
            }
        }
        rounded(
            &unit.turned(&rounded(&normed, comptime![norm.y], target), &angles),
            comptime![part.turned.unwrap()],
            target,
        )
    } else if comptime![part.turned.is_some()] {
        rounded(&unit.turned(&x, &unit.angles(operands, rotation)), comptime![part.turned.unwrap()], target)
    } else {
        x
    }
}

/// A group splits into *teams* as wide as the norm's own groups, which deal out its heads in rounds.
fn teams(unit: Pattern, norm: Norm) -> u32 {
    unit.lanes / norm.pattern.lanes
}

/// The thread's share of one head for each round.
#[cube]
fn norm_shares(unit: &Unit, columns: u32, heads: u32, #[comptime] norm: Norm) -> Sequence<Share> {
    let (pattern, teams, turns) = comptime![(norm.pattern, teams(unit.share.pattern, norm), unit.first.pattern.turns)];
    let first = unit.share.lane % comptime![pattern.lanes]
        * comptime![if pattern.walk == Walk::Values { 1 } else { pattern.len }];
    let mut rounds = Sequence::<Share>::new();
    #[unroll]
    for round in 0..comptime![turns.div_ceil(teams)] {
        let turn = comptime![round * teams] + unit.share.lane / comptime![pattern.lanes];
        let exists = unit.share.has_row && turn < turns && unit.first.at_0 + turn < heads && first < columns;
        rounds.push(unit.share.moved(
            unit.first.at_0 + turn,
            first as usize,
            select(exists, columns - first, 0u32),
            pattern,
        ));
    }
    rounds
}

/// For each of the unit's heads.
#[cube]
fn scales(
    shares: &Sequence<Share>,
    heads: &Sequence<Sequence<f32>>,
    unit: &Unit,
    settings: &Settings,
    #[comptime] norm: Norm,
) -> Sequence<f32> {
    let (lanes, teams, target) = comptime![(norm.pattern.lanes, teams(unit.share.pattern, norm), unit.share.target)];
    let mut scales = Sequence::<f32>::new();
    #[unroll]
    for round in 0..heads.len() {
        let squares =
            floats_across(sum_of_squares(&or_zeros(&heads[round], &shares[round])), Combine::FloatSum, lanes, target);
        let scale = u32::reinterpret(rms_scale(squares, settings.per_column, settings.epsilon, target));
        #[unroll]
        for team in 0..comptime![teams.min(unit.first.pattern.turns)] {
            let (from, width) = (comptime![team * lanes].runtime(), comptime![unit.share.pattern.lanes]);
            scales.push(f32::reinterpret(shuffle(scale, from, width, target)));
        }
    }
    scales
}

/// As a store and a load would leave them.
#[cube]
fn rounded(values: &Sequence<f32>, #[comptime] dtype: DType, #[comptime] target: Target) -> Sequence<f32> {
    let mut rounded = Sequence::<f32>::new();
    #[unroll]
    for index in 0..values.len() {
        rounded.push(widen(narrow(values[index], dtype, target), dtype, target));
    }
    rounded
}

/// A group's values, which are of one head, meet in shared memory, and its first lanes encode a block each.
#[cube]
fn write_blocks(
    y: &mut Output,
    skip: usize,
    wanted: bool,
    unit: &Unit,
    values: &Sequence<f32>,
    columns: u32,
    #[comptime] blocks: Blocks,
) {
    let (lanes, len, target) =
        comptime![(unit.share.pattern.lanes, unit.first.pattern.len as usize, unit.share.target)];
    let (format, count, block_len) = comptime![(blocks.format, blocks.count, BLOCK as u32)];
    let mut tile = Shared::<[f32]>::new_slice(comptime![(THREADS / lanes * count * PITCH) as usize]);
    let levels = Levels::new(comptime![has_levels(format)]);
    let first_slot = UNIT_POS / lanes * count;
    #[unroll]
    for index in 0..values.len() {
        let share = if comptime![index < len] { &unit.first } else { &unit.second };
        let column = share.column(comptime![index % len]);
        if share.has(0usize) {
            tile[((first_slot + column / block_len % count) * PITCH + column % block_len) as usize] = values[index];
        }
    }
    sync_cube();
    let block = unit.share.segment * count + unit.share.lane;
    if wanted && unit.share.has_row && unit.share.lane < count && block * block_len < columns {
        let mut own = Sequence::<f32>::new();
        #[unroll]
        for index in 0..BLOCK {
            own.push(tile[((first_slot + unit.share.lane) * PITCH) as usize + index]);
        }
        let words = encode_block(&own, &levels, format, target);
        let block_bytes = comptime![format.description().block_bytes as usize];
        let start = y.place.row(&unit.first) + skip + block as usize * block_bytes;
        #[unroll]
        for index in 0..comptime![block_bytes / 2] {
            let mut pair = Sequence::<u32>::new();
            pair.push(words[comptime![index / 2]] >> comptime![index as u32 % 2 * 16]);
            store_if(true, &mut y.halves, start + 2 * index, &pair, 2u32, target);
        }
    }
}
