//! The first few values of long segments, at the speed of memory.
//!
//! The first `k` values lie in the `k` *chunks* of neighbours whose own first values come first. So a block goes
//! through its segment with one comparison for each value, and one of its planes picks those chunks and reads them again.

use super::Call;
use super::combine::{Combine, across, least_across};
use super::operands::{Access, Ahead, Form, Input, Operands, Output};
use super::runs::{ENTRY_BYTES, Entry, MOST_PICKED, Runs, key_of, ranked, read_keys};
use super::share::{Deal, PLANE, Pattern, Share, Walk};
use super::sort::{filter, put_ranked};
use crate::ptx::U32x2;
use crate::target::math::max_or_nan;
use crate::target::memory::take_turn;
use crate::target::{block_index, shuffle_xor};
use crate::{Launch, Target};
use cubecl::prelude::*;
use kukri_formats::DType;

const CHUNK: u32 = 32;
/// The columns that a plane loads, of which each lane ends with one chunk.
const PLANE_COLUMNS: u32 = CHUNK * PLANE;
const MOST_PLANES: u32 = 4;
/// Of a column within its segment.
const COLUMN_MASK: u32 = MOST_PLANES * PLANE_COLUMNS - 1;
/// The values of the chunks that are read again.
const CHOSEN: u32 = MOST_PICKED as u32 * CHUNK;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    x: Form,
    pub(super) pattern: Pattern,
    descends: bool,
    is_last: bool,
}

pub type Arguments = (Runs, Ahead);

impl Kernel {
    /// Whether a key has room for a column.
    fn packs(self) -> bool {
        self.x.dtype != DType::F32
    }

    /// A lane's part of all the chunks, as values at their first columns.
    fn chunks(self) -> Pattern {
        Pattern { walk: Walk::Values, len: 1, turns: self.pattern.lanes / PLANE, lanes: PLANE_COLUMNS }
    }

    /// A lane's part of the chosen chunks.
    fn chosen(self) -> Pattern {
        Pattern { turns: CHOSEN / PLANE / self.pattern.len, lanes: 1, ..self.pattern }
    }
}

/// None if the rows are short, or cannot be read in pieces.
pub fn pattern(call: &Call) -> Option<Pattern> {
    let (columns, len) = (call.op.columns as u32, call.piece_len(&[0]));
    let lanes = columns.div_ceil(PLANE_COLUMNS).min(MOST_PLANES) * PLANE;
    let pattern = Pattern { walk: Walk::Pieces, len, turns: CHUNK / len, lanes };
    let suits =
        columns >= PLANE_COLUMNS && columns.is_multiple_of(len) && call.own_form(0, pattern).access == Access::Wide;
    suits.then_some(pattern)
}

pub fn launch(call: &Call, pattern: Pattern, runs: Runs) -> Launch {
    let kernel =
        Kernel { x: call.own_form(0, pattern), pattern, descends: runs.direction == 1, is_last: runs.count == 1 };
    let deal = Deal::new(call.op.lens, call.op.columns, pattern);
    let shared_bytes = CHOSEN * ENTRY_BYTES + (pattern.lanes + 1) * size_of::<u32>() as u32;
    call.launch(super::Kernel::Sift(kernel), deal, deal.groups, shared_bytes, (runs, call.ahead(0)))
}

#[cube]
pub fn sift(
    operands: &Operands,
    y: &mut Output,
    arguments: &(Runs, Ahead),
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    let (runs, x, pattern) = (&arguments.0, &operands.inputs[0usize], comptime![kernel.pattern]);
    let mut entries = Shared::<[U32x2]>::new_aligned_slice(CHOSEN as usize, 16usize);
    let mut chunk_keys = Shared::<[u32]>::new_slice(comptime![pattern.lanes as usize]);
    let share = operands.deal.own(pattern, comptime![pattern.lanes], target);
    x.prefetch_ahead(&share, &arguments.1, comptime![kernel.x]);
    take_turn(target);
    list_chunks(&mut chunk_keys, x, &share, runs.direction, kernel);
    sync_cube();

    // Planes at the same place in their blocks may share a scheduler, so blocks differ in which goes on.
    if UNIT_POS / PLANE == block_index(target) % comptime![pattern.lanes / PLANE] {
        let (lane, columns) = (UNIT_POS % PLANE, operands.deal.columns.low);
        let chunks = from_column(
            &share,
            share.segment * comptime![pattern.span()] + lane * CHUNK,
            columns,
            comptime![kernel.chunks()],
        );
        let mut keys = Array::<u32>::new(comptime![kernel.chunks().values()]);
        #[unroll]
        for round in 0..comptime![kernel.chunks().values()] {
            keys[round] =
                select(chunks.has(round), chunk_keys[comptime![round * PLANE as usize] + lane as usize], 0u32);
        }
        let (rank, within) = (lane * comptime![CHOSEN / PLANE] / CHUNK, lane * comptime![CHOSEN / PLANE] % CHUNK);
        let len = operands.deal.segment_len(share.segment, pattern);
        let chunk = if comptime![kernel.packs()] {
            ranked_packed(&keys, &chunks, rank, runs.len)
        } else {
            ranked(&mut keys, &chunks, rank, runs.len, PLANE)
        };
        let column = select(rank < runs.len && rank * CHUNK < len, chunk.column + within, u32::MAX);
        let chosen = from_column(&share, column, columns, comptime![kernel.chosen()]);
        let keys = read_keys(x, &chosen, runs.direction, comptime![kernel.x]);
        if comptime![kernel.packs()] {
            let own = ranked_packed(&keys, &chosen, lane, runs.len);
            let entry = Entry { key: select(lane < len, own.key, 0u32), column: own.column };
            runs.put(y, &share, share.segment, lane, entry, comptime![kernel.is_last]);
        } else {
            // Enough values come no later than the last chunk's first.
            let bar = least_across(select(rank < runs.len, chunk.key, u32::MAX), PLANE, target);
            let count = filter(&mut entries, &keys, &chosen, Entry { key: bar, column: u32::MAX.runtime() }, PLANE);
            put_ranked(&entries, count, &share, runs, y, PLANE, comptime![kernel.is_last]);
        }
    }
}

/// The same as [`ranked`] for halves, in a third of the instructions. It means nothing for a rank that no value has.
///
/// A key and its column make one word. Less the last word that was picked, the later ones wrap to the top.
#[cube]
fn ranked_packed(keys: &Array<u32>, share: &Share, rank: u32, count: u32) -> Entry {
    let mut words = Sequence::<u32>::new();
    #[unroll]
    for index in 0..comptime![share.pattern.values()] {
        words.push(keys[index] | ((share.column(index) & COLUMN_MASK) ^ COLUMN_MASK));
    }
    let mut own = 0u32;
    let mut last = 0u32;
    for next in 0..count {
        let mut step = 0u32;
        #[unroll]
        for index in 0..words.len() {
            step = max(step, words[index] - last);
        }
        last += across(step, Combine::Max, PLANE, comptime![share.target]);
        own = select(next == rank, last, own);
    }
    let column = share.segment * comptime![COLUMN_MASK + 1] + ((own & COLUMN_MASK) ^ COLUMN_MASK);
    Entry { key: own & comptime![!COLUMN_MASK], column }
}

/// Other values of a share's row, if it is that long.
#[cube]
fn from_column(share: &Share, first: u32, columns: u32, #[comptime] pattern: Pattern) -> Share {
    share.moved(share.at_0, first as usize, max(columns, first) - first, pattern)
}

/// Finds the key of the first value in each chunk.
#[cube]
fn list_chunks(keys: &mut Shared<[u32]>, x: &Input, share: &Share, direction: u32, #[comptime] kernel: Kernel) {
    let (pattern, turns, target) = comptime![(kernel.pattern, kernel.pattern.turns, share.target)];
    let last =
        f32::reinterpret(comptime![(if kernel.descends { f32::NEG_INFINITY } else { f32::NAN }).to_bits()].runtime());
    let values = x.read(share, comptime![kernel.x]);
    let mut firsts = Array::<f32>::new(turns as usize);
    #[unroll]
    for turn in 0..turns {
        let index = comptime![(turn * pattern.len) as usize];
        let mut first = values[index];
        #[unroll]
        for next in comptime![index + 1]..comptime![index + pattern.len as usize] {
            first = earlier(first, values[next], kernel, target);
        }
        firsts[turn as usize] = select(share.has(index), first, last);
    }
    let chunk = UNIT_POS % turns * comptime![pattern.lanes / turns] + UNIT_POS / turns;
    keys[chunk as usize] = key_of(own_turns_first(&mut firsts, kernel, target), direction, target);
}

/// A chunk lies in as many lanes as there are turns. They join their values, and each ends with a different turn's.
#[cube]
fn own_turns_first(firsts: &mut Array<f32>, #[comptime] kernel: Kernel, #[comptime] target: Target) -> f32 {
    #[unroll]
    for level in 0..comptime![kernel.pattern.turns.ilog2()] {
        let is_upper = UNIT_POS & comptime![1u32 << level] != 0;
        #[unroll]
        for pair in 0..comptime![kernel.pattern.turns as usize >> (level + 1)] {
            let (lower, upper) = (firsts[comptime![2 * pair]], firsts[comptime![2 * pair + 1]]);
            let given = u32::reinterpret(select(is_upper, lower, upper));
            let taken = f32::reinterpret(shuffle_xor(given, comptime![1u32 << level], target));
            firsts[pair] = earlier(select(is_upper, upper, lower), taken, kernel, target);
        }
    }
    firsts[0usize]
}

/// NaN counts as above infinity, and `min` passes over it.
#[cube]
fn earlier(a: f32, b: f32, #[comptime] kernel: Kernel, #[comptime] target: Target) -> f32 {
    if comptime![kernel.descends] { max_or_nan(a, b, target) } else { min(a, b) }
}
